"""What a manifest tells a client about its batches, and about running on WebGPU."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import onnx

from ..compile.common_passes import nodes_of
from ..compile.target import Graph
from ..compile.webgpu.forms import has_a_fault
from ..compile.webgpu.kernels import may_run_on_webgpu
from ..compile.webgpu.target import keep_on_the_cpu
from ..files.model import Model
from ..graph.builder import Builder
from ..graph.tracer import MOST_CONSTANT_ELEMENTS
from ..graph.types import dtype_of
from ..graph.values import Node, Tensor, ancestors, with_nested
from ..objectives.attacher import Labels
from ..runtime.webgpu import ON_THE_CPU

_KEEP_ALL_VALUES = "Flatten Identity Reshape Squeeze Transpose Unsqueeze".split()
_KEEP_SOME_VALUES = "Expand Gather Slice Split Tile".split()
_LOOKUPS = ("Gather", "GatherElements", "GatherND", "com.microsoft.GatherBlockQuantized")


def described(model: Model, names: Collection[str]) -> dict[str, dict[str, Any]]:
    """The type and the shape of these inputs. A size that is free is a name."""
    entries = {entry.name: entry.type for entry in model.proto.graph.input}
    return {name: _described(name, entries[name]) for name in names}


def _described(name: str, of: onnx.TypeProto) -> dict[str, Any]:
    if not of.HasField("tensor_type"):
        return {"dtype": of.WhichOneof("value"), "shape": None}
    tensor, dtype = of.tensor_type, dtype_of(of.tensor_type.elem_type)
    sizes = [
        dim.dim_value if dim.HasField("dim_value") else dim.dim_param or f"{name}_{axis}"
        for axis, dim in enumerate(tensor.shape.dim)
    ]
    return {
        "dtype": "string" if dtype.kind == "O" else dtype.name,
        "shape": sizes if tensor.HasField("shape") else None,
    }


def mark_of(model: Model) -> int:
    """Of its nodes and constants, so that two exports with other graphs have other manifests."""
    constants = (x for x in model.data if x.size <= MOST_CONSTANT_ELEMENTS)
    settings = b"".join(x.to_proto().SerializeToString() for x in constants)
    return zlib.crc32(settings, zlib.crc32(model.proto.SerializeToString()))


class Indices:
    """GPU kernels do not check an index. So a client checks `limits`, and the CPU does the rest."""

    def __init__(self, labels: Collection[Labels]) -> None:
        self.limits: dict[str, dict[str, int]] = {}
        self._limited: dict[str | None, bool] = {}  # by table: whether all its lookups are
        self._knows_labels = bool(labels) and all(each.classes for each in labels)
        for name, classes, ignored in labels:
            if classes:
                self.limits.setdefault(name, {"least": 0, "most": classes - 1, "ignored": ignored})

    def add(self, op: Builder, inputs: Mapping[str, Tensor], outputs: Iterable[Tensor]) -> None:
        """Note the inputs that index a table just as they are, as token ids do."""
        names = {x: name for name, x in inputs.items() if x.dtype.kind in "iu"}
        for node in filter(_reads_a_table, with_nested(ancestors(outputs, op.scope))):
            table, name = node.operands[0], names.get(_source_of(node.operands[1]))
            axis = node.attributes.get("gather_axis", node.attributes.get("axis", 0))
            size = None if table.shape is None or node.op_type == "GatherND" else table.shape[axis]
            is_limited = False
            if name and isinstance(size, int) and node.outputs[0].scope is op.scope:
                own = self.limits.setdefault(name, {"least": -size, "most": size - 1})
                own |= {"least": max(own["least"], -size), "most": min(own["most"], size - 1)}
                is_limited = "ignored" not in own
            self._limited[table.name] = self._limited.get(table.name, True) and is_limited

    def are_unchecked_in(self, node: Node) -> bool:
        if node.operator in _LOOKUPS and node.complaint:  # it picks a label's score
            return not self._knows_labels
        if _reads_a_table(node):
            return not self._limited.get(node.operands[0].name)
        if node.operator not in (*_LOOKUPS, "ScatterElements", "ScatterND"):
            return False
        source = _source_of(node.operands[1], *_KEEP_SOME_VALUES)  # as the edges of a graph do
        is_given = source.node is None and source.stored is None and source.name is not None
        return is_given and source.name not in self.limits


def _reads_a_table(node: Node) -> bool:
    if node.operator not in _LOOKUPS or node.operands[1].const is not None:
        return False
    return node.operands[0].node is None and node.operands[0].name is not None


def _source_of(x: Tensor, *through: str) -> Tensor:
    while node := x.made_by(*_KEEP_ALL_VALUES, "Cast", *through):
        if node.op_type == "Cast" and x.dtype.itemsize < 4:
            break
        x = node.operands[0]
    return x


def mark_for_webgpu(indices: Indices, scalars: Iterable[Tensor], graph: Graph) -> None:
    """By their names, the nodes that a client must keep off WebGPU. The graph stays as it is.

    Among them is the arithmetic on `scalars` alone, for which a GPU's Tanh is too coarse.
    """
    on_host = set(scalars)
    for node in nodes_of(graph):
        varying = {x for x in node.operands if x.const is None}
        if varying and varying <= on_host and node.outputs[0].shape == ():
            on_host.add(node.outputs[0])
        is_safe = may_run_on_webgpu(node) and not (has_a_fault(node) or node.outputs[0] in on_host)
        if not is_safe or indices.are_unchecked_in(node):
            keep_on_the_cpu(node)


def kept_off_webgpu(model: Model) -> list[str]:
    return [node.name for node in model.nodes if node.name.startswith(ON_THE_CPU)]
