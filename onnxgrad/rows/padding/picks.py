"""Nodes that read only some positions, and masks that say which."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...graph.builder import Builder, Size
from ...graph.schemas import attribute
from ...graph.types import FLOAT32, INT64
from ...graph.values import Node, Tensor

MaskMaker = Callable[[Builder, Sequence[Size]], Tensor]  # 1 or 0, as [rows, length]


def by_index(node: Node, axes: int) -> MaskMaker | None:
    """The mask of the positions that a Gather or Slice reads.

    The positions are the operand's first `axes` axes. They are numbered, and the same node is run
    on those numbers.
    """
    x, y, axis = node.operands[0], node.outputs[0], axes - 1
    if node.op_type == "Gather":
        if attribute(node, "axis") % x.rank != axis:
            return None
    else:
        cut = node.inputs[3] if len(node.inputs) > 3 else None
        is_few = y.shape is not None and y.shape[axis] == 1
        if not is_few or cut is None or cut.const is None or cut.const.tolist() != [axis]:
            return None

    def mask(op: Builder, sizes: Sequence[Size]) -> Tensor:
        count = op.product(sizes)
        numbers = op.reshape(op.arange(count), sizes if axes == 2 else [count])
        if node.op_type == "Gather":
            picked = op.Gather(numbers, op.cast(node.operands[1], INT64), axis=axis)
        else:
            picked = op.Slice(numbers, *node.inputs[1:])
        picked = op.Reshape(picked, [-1])
        ones = op.full_like(picked, 1, FLOAT32)
        return op.reshape(op.ScatterElements(op.full([count], 0, FLOAT32), picked, ones), sizes)

    return mask


def by_mask(node: Node, position: int, axes: int) -> MaskMaker | None:
    y, is_product = node.outputs[0], node.op_type == "Mul"
    factor = node.operands[1 - position if is_product else 0]
    if not (is_product or position):
        return None
    while (step := factor.made_by("Expand", "Cast")) and _keeps_zeros(step):
        factor = step.operands[0]
    if factor.shape is None:
        return None
    shape = (1,) * (y.rank - factor.rank) + factor.shape
    if shape[axes - 1] == 1 or any(size != 1 for size in shape[axes:]):
        return None

    def mask(op: Builder, sizes: Sequence[Size]) -> Tensor:
        is_set = op.cast(factor, bool)
        flags = op.cast(~is_set if position == 2 else is_set, FLOAT32)
        flags = op.reshape(flags, ([1] * (y.rank - factor.rank) + op.dims(factor))[:axes])
        return op.reshape(
            op.Expand(flags, op.vector(sizes if axes == 2 else [op.product(sizes)])), sizes
        )

    return mask


def _keeps_zeros(node: Node) -> bool:
    """Whether the result is 0 exactly where the input is. Casting a fraction may give a new 0."""
    return node.op_type == "Expand" or not node.operands[0].is_float


def where_not_finite(x: Tensor) -> MaskMaker:
    def mask(op: Builder, sizes: Sequence[Size]) -> Tensor:
        total = op.sum(op.widened(x), [-1])
        return op.reshape(op.cast(op.IsNaN(total - total), FLOAT32), sizes)

    return mask
