"""Converting a node to the base opset, or to the oldest later opset that can express it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import ModelError
from ..graph.builder import Builder, Size
from ..graph.inference import FAILURES, infer
from ..graph.schemas import attribute, attribute_types, defaults_of, find_schema, first_opset
from ..graph.types import FLOAT32, INT64
from ..graph.values import BASE_OPSET, Node, Tensor

REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare".split()
# The opset from which these attributes are inputs, in this order.
_BECAME_INPUTS: dict[str, tuple[int, Sequence[str]]] = {
    "Clip": (11, ["min", "max"]),
    "DFT": (20, ["", "axis"]),
    "Dropout": (12, ["ratio"]),
    "Pad": (11, ["pads", "value"]),
    "ReduceSum": (13, ["axes"]),
    "Reshape": (5, ["shape"]),
    "Slice": (10, ["starts", "ends", "axes"]),
    "Split": (13, ["split"]),
    "Squeeze": (13, ["axes"]),
    "TopK": (10, ["k"]),
    "Unsqueeze": (13, ["axes"]),
    "Upsample": (9, ["scales"]),
} | {f"Reduce{kind}": (18, ["axes"]) for kind in REDUCTIONS}
_POOLS = ("AveragePool", "LpPool", "MaxPool")


def restate(op: Builder, node: Node, opset: int, count: int) -> list[Tensor] | None:
    """Convert `node` in place, or return its outputs if it has to be replaced by other nodes."""
    if node.op_type in _POOLS and node.attributes.get("auto_pad", "NOTSET") not in ("NOTSET", ""):
        node.attributes.pop("pads", None)  # the kernel ignores them, and inference does not
    if opset > BASE_OPSET:
        _lower_version(node, opset, count)
        return None
    node.opset = first_opset(node.op_type) or BASE_OPSET
    if opset < 7:
        _drop_legacy_attributes(node)
    _attributes_to_inputs(op, node, opset)
    attributes, op_type = node.attributes, node.op_type
    if op_type == "Split" and (len(node.operands) == 1 or node.operands[1].shape == (0,)):
        node.inputs = node.inputs[:1]  # the kernel reads an empty list of sizes as equal parts
        attributes.setdefault("num_outputs", count)
    elif op_type == "Scatter":
        node.op_type = "ScatterElements"
    elif op_type == "GridSample" and "mode" in attributes:
        attributes["mode"] = attributes["mode"].removeprefix("bi")
    elif op_type == "RoiAlign" and opset < 16:
        attributes.setdefault("coordinate_transformation_mode", "output_half_pixel")
    elif op_type == "BatchNormalization" and opset < 14:
        return _old_batch_normalization(op, node, count)
    elif op_type == "GroupNormalization" and opset < 21:
        _spread_over_channels(op, node)
    elif op_type in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:
        return _flattening_softmax(op, node)
    elif op_type == "Upsample" or (op_type == "Resize" and opset < 11):
        x, scales = node.operands
        return [_old_resize(op, x, scales, attributes.get("mode", "nearest"))]
    elif op_type == "Resize":  # an empty tensor used to stand for an absent input
        node.inputs = tuple(None if x is None or x.shape == (0,) else x for x in node.inputs)
    elif op_type == "AveragePool" and opset < 19 and not attributes.get("ceil_mode"):
        _pad_to_a_whole_window(op, node)
    elif op_type in _POOLS and _size_is_overstated(node):
        node.opset = 22
    return None


def _lower_version(node: Node, opset: int, count: int) -> None:
    own, base = find_schema(node.op_type, opset), find_schema(node.op_type)
    node.opset = max(own.since_version, BASE_OPSET) if own else BASE_OPSET
    if node.opset == BASE_OPSET or base is None or _changed_meaning(node):
        return
    newer = {name for name in node.attributes if name not in attribute_types(base)}
    if any(node.attributes[name] != defaults_of(own).get(name) for name in newer):
        return
    older = {name: value for name, value in node.attributes.items() if name not in newer}
    try:
        infer(Node(node.op_type, node.inputs, older), count, with_shapes=False)
    except FAILURES:
        return
    node.attributes, node.opset = older, BASE_OPSET


def _changed_meaning(node: Node) -> bool:
    if node.op_type == "Mod":
        return node.operands[0].is_float and not attribute(node, "fmod")
    return node.op_type == "HammingWindow" or (node.op_type in _POOLS and _size_is_overstated(node))


def _size_is_overstated(pool: Node) -> bool:
    """Before opset 22, inference counts a ceil_mode window that starts in the padding."""
    if not pool.attributes.get("ceil_mode"):
        return False
    versions = [Node(pool.op_type, pool.inputs, pool.attributes, opset=v) for v in (21, 22)]
    old, new = (infer(version, 1)[0].shape or () for version in versions)
    return any(isinstance(a, int) and a != b for a, b in zip(old, new, strict=True))


def _pad_to_a_whole_window(op: Builder, pool: Node) -> None:
    """With a stride, a window may overhang its padded input. The old kernel counts all of it."""
    x, kernel = pool.operands[0], pool.attributes["kernel_shape"]
    if not attribute(pool, "count_include_pad") or attribute(pool, "auto_pad").startswith("SAME"):
        return
    rank = len(kernel)
    pads = attribute(pool, "pads") or [0] * 2 * rank
    lacking: list[Size] = [0] * rank
    for axis, stride in enumerate(attribute(pool, "strides") or ()):
        least = kernel[axis] - pads[axis] - pads[rank + axis]
        if stride > 1 and least > 1:
            lacking[axis] = op.maximum(least - op.dim(x, 2 + axis), 0)
    if any(not isinstance(amount, int) or amount for amount in lacking):
        pool.inputs = (op.pad_with_zeros(x, [0] * (rank + 4) + lacking),)


def _drop_legacy_attributes(node: Node) -> None:
    if node.attributes.pop("broadcast", 0) and "axis" in node.attributes:
        raise ModelError("broadcasting along an `axis` predates opset 7, and no runtime has it")
    for name in ("consumed_inputs", "is_test", "output_sequence"):
        node.attributes.pop(name, None)


def _attributes_to_inputs(op: Builder, node: Node, opset: int) -> None:
    since, names = _BECAME_INPUTS.get(node.op_type, (0, []))
    if opset >= since:
        return
    if node.op_type == "DFT":
        node.attributes.setdefault("axis", 1)
    inputs = [*node.inputs, *[None] * (1 + len(names) - len(node.inputs))]
    for position, name in enumerate(names, 1):
        value: Any = node.attributes.pop(name, None)
        if value is not None:
            own_type = name in ("min", "max", "value")
            dtype = FLOAT32 if name in ("ratio", "scales") else INT64
            value = [value] if name == "k" else value
            inputs[position] = op.constant(value, node.operands[0].dtype if own_type else dtype)
    while inputs[-1] is None:
        inputs.pop()
    node.inputs = tuple(inputs)


def _old_batch_normalization(op: Builder, node: Node, count: int) -> list[Tensor] | None:
    if not node.attributes.pop("spatial", 1):  # one statistic for each position
        x, *parameters = node.operands
        flat = [op.Reshape(parameter, [-1]) for parameter in parameters]
        y = op.BatchNormalization(op.Flatten(x), *flat, **node.attributes)
        return [op.reshape_like(y, x)]
    if count > 1:
        node.attributes["training_mode"] = 1
    return None


def _spread_over_channels(op: Builder, node: Node) -> None:
    x, *per_group = node.operands
    groups = node.attributes["num_groups"]
    grid = op.vector([groups, op.dim(x, 1) // groups])
    spread = [op.Reshape(op.Expand(op.Unsqueeze(p, [1]), grid), [-1]) for p in per_group]
    node.inputs = (x, *spread)


def _flattening_softmax(op: Builder, node: Node) -> list[Tensor] | None:
    x, axis = node.operands[0], node.attributes.setdefault("axis", 1)
    if axis == -1 or (x.shape is not None and axis == x.rank - 1):
        return None
    return [op.reshape_like(op.emit(node.op_type, op.Flatten(x, axis=axis))[0], x)]


def _old_resize(op: Builder, x: Tensor, scales: Tensor, mode: str) -> Tensor:
    def resize(x: Tensor, factors: Tensor, rounding: str) -> Tensor:
        if factors.const is not None and np.all(factors.const == 1):
            return x
        style = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        return op.Resize(x, None, factors, mode=mode.removeprefix("bi"), **style)

    # Stored scales feed Resize directly where possible, so that they are not taken for weights.
    if mode != "nearest" or (scales.stored is not None and scales.stored.numpy().min() >= 1):
        return resize(x, scales, "floor")
    if scales.stored is not None and scales.stored.numpy().max() <= 1:
        return resize(x, scales, "ceil")
    # The old operator rounds down along axes that grow, and up along those that shrink.
    return resize(resize(x, op.Min(scales, 1), "ceil"), op.Max(scales, 1), "floor")
