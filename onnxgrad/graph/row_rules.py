"""Row rules, with which a rule pack says what an operator does to the batch axis.

A row rule takes a node, the position of an input and the axis on which that input has its rows. It
gives the axis on which the outputs have them, a tuple with one for each output, an `Effect`, or
None if it cannot tell.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from typing import TypeAlias

from .schemas import attribute
from .values import Node


class Effect(enum.Enum):
    RESHAPED = enum.auto()  # the elements keep their order, so the sizes tell where the rows go
    SUMMED = enum.auto()
    AVERAGED = enum.auto()
    CONTRACTED = enum.auto()  # multiplied by another input, and summed, as in a matrix product
    POOLED = enum.auto()  # rows meet in some other way, in which their order does not matter
    ORDERED = enum.auto()  # rows meet as the steps of a sequence do
    INDEXED = enum.auto()  # the second input picks among them


Answer: TypeAlias = int | tuple[int, ...] | Effect | None
RowRule: TypeAlias = Callable[[Node, int, int], Answer]
AxesOf: TypeAlias = Callable[[Node], Iterable[int] | None]


def rank_of(node: Node, position: int) -> int:
    x = node.inputs[position]
    assert x is not None
    return x.rank


def elementwise(node: Node, position: int, axis: int) -> Answer:
    """Each element by itself, with broadcasting."""
    return axis + node.outputs[0].rank - rank_of(node, position)


def reshaped(node: Node, position: int, axis: int) -> Answer:
    return Effect.RESHAPED if position == 0 else None


def first_axis(*positions: int, otherwise: Effect | None = None) -> RowRule:
    """These inputs, by default only the first, are batches along their first axis."""

    def rule(node: Node, position: int, axis: int) -> Answer:
        if position not in (positions or (0,)):
            return None
        return 0 if axis == 0 else otherwise

    return rule


def along(axes_of: AxesOf, effect: Effect | None) -> RowRule:
    """The row rule of an operator that mixes elements only along some axes, which it may drop."""

    def rule(node: Node, position: int, axis: int) -> Answer:
        rank, axes = rank_of(node, 0), axes_of(node)
        if axes is None or rank_of(node, position) != rank:
            return None
        used = {each % rank for each in axes}
        if axis in used:
            return effect
        return axis - sum(each < axis for each in used) if node.outputs[0].rank < rank else axis

    return rule


def its_axis(node: Node) -> list[int]:
    return [attribute(node, "axis")]


def from_its_axis_on(node: Node) -> range:
    return range(attribute(node, "axis") % rank_of(node, 0), rank_of(node, 0))


def listed_in(position: int) -> AxesOf:
    """The axes that the input at `position` lists. If it is absent or empty, all axes."""

    def axes_of(node: Node) -> Iterable[int] | None:
        axes = node.inputs[position] if position < len(node.inputs) else None
        if axes is None or axes.shape == (0,):
            return () if attribute(node, "noop_with_empty_axes") else range(rank_of(node, 0))
        return None if axes.const is None else axes.const.ravel().tolist()

    return axes_of


def resized_axes(node: Node) -> list[int] | None:
    """The axes on which the output's size differs from the input's."""
    x, y = node.operands[0].shape, node.outputs[0].shape
    if x is None or y is None or len(x) != len(y):
        return None
    return [axis for axis, (old, new) in enumerate(zip(x, y, strict=True)) if old != new]
