"""Undoing an exporter's copies: equal parameters that it stored once, and one that it repeated."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import onnx

from ...files.graph_edits import set_nodes
from ...files.model import Model, make_stub
from ...files.surgery import Surgery
from ...graph.stored import Stored
from ...graph.types import FLOATS, Array
from .aliases import is_anonymous
from .own_parameters import is_uniform
from .records import Records

_MODULE_STATE = re.compile(r"\.(weight|bias|running_mean|running_var)$")
_LOOKUP = re.compile(r"embedding(_\d+)?")
_SPREAD = re.compile(r"(expand|expand_as|repeat|tile|broadcast_to)(_\d+)?")


def with_copies_undone(model: Model) -> Model:
    """An equivalent model with one tensor for each parameter, or `model` if it is so already."""
    if model.proto.ir_version < 4:
        return model
    return _with_one_row(_with_own_tensors(model))


def copies_in(model: Model) -> dict[str, str]:
    """Maps each Identity output that seems to be a parameter of its own to the tensor it copies.

    The TorchScript exporter stores equal tensors once, as in a model that was never trained.
    """
    nodes, modules = model.proto.graph.node, defaultdict(set)
    is_pytorch = model.proto.producer_name == "pytorch"
    for node in nodes:
        # The second call of a module is named as the first, with a number after it.
        module = re.sub(r"_\d+(?=/)", "", node.name).rpartition("/")[0]
        for name in node.input if module else ():
            modules[name].add(module)

    def is_own_tensor(copy: str, of: str) -> bool:
        if _MODULE_STATE.search(copy):
            return True
        elsewhere = bool(modules[copy]) and modules[copy].isdisjoint(modules[of])
        return is_pytorch and (elsewhere or not is_anonymous(copy) or is_second_matrix(copy, of))

    def is_second_matrix(copy: str, of: str) -> bool:
        """One call of a module multiplies by two matrices of zeros, as with two new adapters."""
        products = (n for n in nodes if n.op_type == "MatMul" and "/" in n.name)
        calls = [
            (n.name.rpartition("/")[0], x) for n in products for x in n.input if x in (copy, of)
        ]
        both = any((call, of) in calls for call, x in calls if x == copy)
        return both and not model.stored[of].numpy().any()

    return {
        node.output[0]: node.input[0]
        for node in nodes
        if node.op_type == "Identity"
        and node.input[0] in model.indices
        and model.stored[node.input[0]].dtype in FLOATS
        and not node.metadata_props
        and node.output[0] not in model.outputs
        and is_own_tensor(node.output[0], node.input[0])
    }


def _with_own_tensors(model: Model) -> Model:
    """Give each parameter that the exporter stored as an Identity of another its own tensor.

    A parameter that two modules share has one name, so a named copy is a separate parameter. A
    transposed copy has lost its name. It counts as separate if all its values are equal, or if the
    named copies show that whole layers were cloned.
    """
    copies = copies_in(model)
    varied = {copy for copy, of in copies.items() if not is_uniform(model.stored[of])}
    is_cloned = not all(map(is_anonymous, varied))
    own = {copy: of for copy, of in copies.items() if is_cloned or copy not in varied}
    if not own:
        return model
    proto, data = model.copy_of_proto(), list(model.data)
    set_nodes(
        proto.graph, [node for node in proto.graph.node if own.keys().isdisjoint(node.output)]
    )
    proto.graph.initializer.extend(
        make_stub(copy, model.stored[of], data) for copy, of in own.items()
    )
    return replace(model, proto=proto, data=data)


def _with_one_row(model: Model) -> Model:
    """Restore a parameter, such as a class token, that was stored once for each row of a batch."""
    spread = dict(_spread_over_rows(Records(model)))
    if not spread:
        return model
    rows = {name: _first_along(model.stored[name].numpy(), axes) for name, axes in spread.items()}
    surgery = Surgery(model.with_values({name: Stored.of(row) for name, row in rows.items()}))
    graph, expanded = surgery.proto.graph, {}
    for name in spread:
        shape = surgery.store(f"{name}/shape", np.array(model.stored[name].shape, np.int64))
        expanded[name] = surgery.node(name, "Expand", name, shape)
        next(tensor for tensor in graph.initializer if tensor.name == name).dims[:] = rows[
            name
        ].shape
        for entry in (each for each in graph.value_info if each.name == name):
            entry.type.CopyFrom(
                onnx.helper.make_tensor_type_proto(
                    entry.type.tensor_type.elem_type, rows[name].shape
                )
            )
    for node in surgery.nodes:
        node.input[:] = [expanded.get(name, name) for name in node.input]
    return surgery.finish()


def _first_along(values: Array, axes: Collection[int]) -> Array:
    return np.array(values[tuple(slice(1 if k in axes else None) for k in range(values.ndim))])


def _spread_over_rows(records: Records) -> Iterator[tuple[str, list[int]]]:
    model = records.model
    sizes = {dim.dim_value for x in model.inputs for dim in x.type.tensor_type.shape.dim[:1]} - {
        0,
        1,
    }
    for name in (tensor.name for tensor in model.proto.graph.initializer):
        if not (name in records.folded and records.parameters(name)) or name in model.outputs:
            continue
        stored, steps = model.stored[name], records.folded[name]
        if any(map(_LOOKUP.fullmatch, (name, *steps))) and not is_uniform(stored):
            values = stored.numpy()
            longer = (k for k, size in enumerate(values.shape[:-1]) if size > 1)
            if repeated := [k for k in longer if (values == values.take([0], k)).all()]:
                yield name, repeated
                continue
        if len(stored.shape) < 2 or sizes.isdisjoint(stored.shape):
            continue
        values = stored.numpy()
        if any(map(_SPREAD.fullmatch, (name, *steps))):
            axes = range(values.ndim)
        else:
            # Without a recorded expansion, equal rows may be how the parameter began.
            axes = range(len(steps) > 1 and not is_uniform(stored))
        equal = (
            k for k in axes if values.shape[k] in sizes and (values == values.take([0], k)).all()
        )
        if (axis := next(equal, None)) is not None:
            yield name, [axis]
