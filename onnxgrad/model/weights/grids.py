"""Training a weight that a file stores as integers, behind DequantizeLinear.

The trainer holds a float copy. The graph rounds that onto the file's grid and passes the gradient
straight through, and saving writes the integers again. Scales and zero points stay as they are.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx

from ...files.model import Model, make_stub, once_per_model, stub_index
from ...files.wiring import wiring_of
from ...graph.builder import Builder
from ...graph.stored import Stored
from ...graph.types import FLOAT32, FLOAT64, Array, DType, code_of
from ...graph.values import Tensor

_DEQUANTIZE = "DequantizeLinear"
_INTEGERS = re.compile(r"(u?)int(2|4|8|16|32)")


@dataclass(frozen=True)
class Grid:
    """The values that a quantized weight can take: (level - zero) * scale."""

    dtype: DType
    scale_name: str
    scale: Stored
    zero: Stored | None
    axis: int
    block_size: int

    def _spread(self, stored: Stored | None, shape: tuple[int, ...]) -> Array:
        """A scale or a zero point, in a shape that broadcasts to the weight's."""
        values = np.zeros((), FLOAT32) if stored is None else stored.numpy().astype(FLOAT32)
        if values.size == 1:
            return values.reshape(())
        if self.block_size:
            return values.take(np.arange(shape[self.axis]) // self.block_size, self.axis)
        return values.reshape(-1, *[1] * (len(shape) - 1 - self.axis % len(shape)))

    def _terms(self, shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
        """The scale, the same with no 0 to divide by, and the zero point."""
        scale = self._spread(self.scale, shape)
        return scale, scale + (scale == 0), self._spread(self.zero, shape)

    @property
    def _range(self) -> tuple[int, int]:
        found = _INTEGERS.fullmatch(self.dtype.name)
        assert found
        count = 1 << int(found[2])
        return (0, count - 1) if found[1] else (-count // 2, count // 2 - 1)

    def floats_of(self, levels: Array) -> Array:
        scale, _, zero = self._terms(levels.shape)
        return np.asarray((levels.astype(FLOAT32) - zero) * scale)

    def levels_of(self, floats: Array) -> Array:
        _, divisor, zero = self._terms(floats.shape)
        levels = (np.rint(floats.astype(FLOAT32) / divisor) + zero).astype(FLOAT64)
        return np.asarray(np.clip(levels, *self._range).astype(np.int64).astype(self.dtype))

    def rounded(self, op: Builder, x: Tensor) -> Tensor:
        """What `levels_of` and then `floats_of` give. As in PyTorch, saturation stops the gradient."""
        scale, divisor, zero = map(op.constant, self._terms(x.static_shape or ()))
        level = op.Round(op.stop_gradient(x) / divisor) + zero
        kept = op.Clip(level, *map(float, self._range))
        inside = op.cast(op.Equal(kept, level), x.dtype)
        return op.straight_through((kept - zero) * scale, x * inside)


@once_per_model
def find_grids(model: Model) -> dict[str, Grid]:
    """The stored integers that nothing reads but DequantizeLinear, always in the same way."""
    wiring = wiring_of(model)
    # Branches may each have a tensor of one name, and then a node's input does not tell which.
    made = Counter(name for node in model.nodes for name in node.output)
    made.update(tensor.name for graph in model.graphs for tensor in graph.initializer)
    given_out = {entry.name for graph in model.graphs for entry in graph.output}
    grids = {}
    for name, stored in model.stored.items():
        if _INTEGERS.fullmatch(stored.dtype.name) and stored.size and name not in given_out:
            readers = [wiring.nodes[index] for index in wiring.readers[name]]
            ways = {_grid_in(node, name, model) for node in readers}
            is_clear = all(made[x] <= 1 for node in readers for x in node.input if x)
            if is_clear and len(ways) == 1 and (grid := ways.pop()):
                grids[name] = grid
    return grids


def _grid_in(node: onnx.NodeProto, name: str, model: Model) -> Grid | None:
    if node.op_type != _DEQUANTIZE or node.input[0] != name or len(node.input) < 2:
        return None
    scale, zero = [*node.input, ""][1:3]
    if scale not in model.stored or (zero and zero not in model.stored):
        return None
    numbers = {"axis": 1, "block_size": 0} | {a.name: a.i for a in node.attribute}
    parameters = model.stored[scale], model.stored.get(zero)
    return Grid(
        model.stored[name].dtype, scale, *parameters, numbers["axis"], numbers["block_size"]
    )


def with_float_copies(model: Model, grids: Mapping[str, Grid], unread: bool = False) -> Model:
    """Floats under the integers' names, and a Cast for each DequantizeLinear of them.

    With `unread`, the trainer holds the values already, and the floats take no memory.
    """
    if not grids:
        return model
    changed = replace(model, proto=model.copy_of_proto(), data=list(model.data))
    copies: dict[int | None, Array] = {}
    for name, grid in grids.items():
        levels = model.stored[name]
        nothing = np.broadcast_to(np.zeros((), FLOAT32), levels.shape)
        copies[model.indices[name]] = nothing if unread else grid.floats_of(levels.numpy())
    for tensor, _ in changed.stubs_in(changed.proto):
        if (floats := copies.get(stub_index(tensor))) is not None:
            tensor.CopyFrom(make_stub(tensor.name, Stored.of(floats), changed.data))
    for graph in changed.graphs:
        for entry in (*graph.input, *graph.value_info):
            if entry.name in grids:
                entry.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        for node in graph.node:
            if node.op_type == _DEQUANTIZE and node.input[0] in grids:
                stated = next((a.i for a in node.attribute if a.name == "output_dtype"), 0)
                to = stated or code_of(grids[node.input[0]].scale.dtype)
                cast = onnx.helper.make_node("Cast", node.input[:1], node.output, node.name, to=to)
                node.CopyFrom(cast)
    return replace(changed)  # without what it has cached of the old graph


def as_stored(model: Model, values: Mapping[str, Array]) -> dict[str, Array]:
    """The values, with the float copies of quantized weights as the file's integers."""
    grids = _grids_among(model, values)
    return {name: grids[name].levels_of(x) if name in grids else x for name, x in values.items()}


def _grids_among(model: Model, names: Collection[str]) -> dict[str, Grid]:
    dtypes = (model.stored[name].dtype for name in names if name in model.stored)
    return find_grids(model) if any(_INTEGERS.fullmatch(each.name) for each in dtypes) else {}
