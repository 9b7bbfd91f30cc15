"""Where the positions of a batch lie in a tensor, however it is reshaped or transposed."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ...graph.traits import traits_of
from ...graph.types import Dim, Shape, product_of, quotient_of
from ...graph.values import OWN_DOMAIN, Node, Tensor

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")


class Grid(NamedTuple):
    """The positions of one kind of sequence."""

    rows: Dim
    length: Dim


class Placing(NamedTuple):
    """How far apart in a tensor's memory the rows and the positions are. A reshape keeps that."""

    grid: Grid
    row_stride: Dim  # 0 where there is only one row
    position_stride: Dim

    @staticmethod
    def of(grid: Grid, row_stride: Dim, position_stride: Dim) -> Placing:
        return Placing(grid, 0 if grid.rows == 1 else row_stride, position_stride)

    @staticmethod
    def leading(grid: Grid, width: Dim) -> Placing:
        """As in [rows, length, width]."""
        return Placing.of(grid, product_of([grid.length, width]), width)


@functools.lru_cache(4096)
def locate(shape: Shape, stride: Dim, size: Dim) -> tuple[int, Dim] | None:
    """The axis that holds a dimension of this stride and size, and its stride within that axis."""
    for axis in range(len(shape)):
        within = quotient_of([stride], shape[axis + 1 :])
        if within is not None and quotient_of([shape[axis]], [within, size]) is not None:
            return axis, within
    return None


def stride_of(shape: Shape, axis: int, within: Dim = 1) -> Dim:
    return product_of([within, *shape[axis + 1 :]])


def in_operand(node: Node, position: int, y: Tensor, placing: Placing) -> Placing | None:
    """Where the positions lie in an operand, if each one of `y` reads only its own there."""
    x = node.inputs[position]
    if x is None or x.shape is None or y.shape is None:
        return None
    if node.operator in RESHAPES:
        return None if position else placing
    if node.domain == OWN_DOMAIN:
        return placing if x.shape == y.shape else None
    strides = []
    for stride, size in zip(placing[1:], placing.grid, strict=True):
        found = locate(y.shape, stride, size) if stride else None
        axis = None if found is None else _source_axis(node, position, y, found[0])
        if stride and (found is None or axis is None):
            return None
        strides.append(0 if found is None or axis is None else stride_of(x.shape, axis, found[1]))
    return Placing(placing.grid, *strides)


def _source_axis(node: Node, position: int, y: Tensor, axis: int) -> int | None:
    """The operand's axis that becomes `axis` of `y`.

    Their sizes must be provably equal, or one position might be broadcast to all.
    """
    rule, x = traits_of(node.operator).rows, node.inputs[position]
    if rule is None or any(each.shape is None for each in (*node.operands, *node.outputs)):
        return None
    assert x is not None and x.shape is not None and y.shape is not None
    for own, size in enumerate(x.shape):
        answer = rule(node, position, own) if size == y.shape[axis] else None
        if isinstance(answer, tuple):
            answer = answer[[each is y for each in node.outputs].index(True)]
        if answer == axis:
            return own
    return None
