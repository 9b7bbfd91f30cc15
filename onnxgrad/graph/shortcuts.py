"""Nodes that need not be emitted, because a value that exists already equals theirs."""

from __future__ import annotations

from .schemas import attribute
from .values import Node, Tensor

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def shortcut(node: Node) -> Tensor | None:
    if node.domain or len(node.outputs) != 1 or not node.operands:
        return None
    x, y, op_type = node.operands[0], node.outputs[0], node.op_type
    same_type = x.shape is not None and x.type == y.type
    if op_type == "Identity" or (op_type == "Cast" and x.dtype == y.dtype):
        return x
    if op_type in ("Concat", "Sum", "Max", "Min") and len(node.inputs) == 1:
        return x
    if op_type == "Concat":
        return _only_filled_operand(node)
    if op_type in ("Reshape", "Expand", "Flatten") and same_type:
        return x
    if op_type in _NEUTRAL:
        simpler = _without_neutral_operand(node)
        return _without_expand(node) if simpler is None else simpler
    if op_type == "Neg" and (inner := _local(x, "Neg")):
        return inner.operands[0]
    if op_type == "Reshape" and not x.meaning and (inner := _local(x, "Reshape")):
        origin = inner.operands[0]
        return origin if origin.shape is not None and origin.type == y.type else None
    if op_type == "Transpose":
        return _merged_transposes(node)
    if op_type == "SequenceAt" and (inner := _local(x, "SequenceConstruct")):
        position, count = node.operands[1].const, len(inner.inputs)
        if position is not None and -count <= position.item() < count:
            return inner.operands[int(position.item())]
    return None


def _only_filled_operand(node: Node) -> Tensor | None:
    """The one operand of a Concat that is not empty, as when keys join an empty cache."""
    axis = attribute(node, "axis")
    filled = [x for x in node.operands if x.shape is None or x.shape[axis] != 0]
    return filled[0] if len(filled) == 1 and filled[0].shape is not None else None


def _local(x: Tensor, op_type: str) -> Node | None:
    """The node of this type that makes `x`, if it is in the current scope.

    A value captured from outside is never looked through, since a body must deliver its gradient.
    """
    return x.made_by(op_type) if x.scope is x.tracer.scope else None


def _without_neutral_operand(node: Node) -> Tensor | None:
    a, b = node.operands
    orders = [(a, b), (b, a)] if node.op_type in ("Add", "Mul") else [(a, b)]
    for kept, other in orders:
        if other.const is None or (other.const != _NEUTRAL[node.op_type]).any():
            continue
        if other.shape in ((), kept.shape):
            return kept
        if other.const.size == 1 and kept.shape is not None and kept.rank >= other.rank:
            return kept
    return None


def _without_expand(node: Node) -> Tensor | None:
    """Skip an Expand before arithmetic whose other operand already has the full shape."""
    y = node.outputs[0]
    for position, x in enumerate(node.operands):
        expand, other = _local(x, "Expand"), node.operands[1 - position]
        if expand and y.shape is not None and other.shape == y.shape:
            operands = [other]
            operands.insert(position, expand.operands[0])
            return y.tracer.assume(y.tracer.emit(node.op_type, *operands)[0], y)
    return None


def _merged_transposes(node: Node) -> Tensor | None:
    x, perm = node.operands[0], attribute(node, "perm")
    if perm is None:
        return None
    if list(perm) == sorted(perm):
        return x
    inner = _local(x, "Transpose")
    first = attribute(inner, "perm") if inner else None
    if inner is None or first is None:
        return None
    return x.tracer.emit("Transpose", inner.operands[0], perm=[first[axis] for axis in perm])[0]
