"""Keeping images in whichever order of memory the last operator left them in."""

from __future__ import annotations

import enum
import math
from typing import Any

from ...graph.builder import Builder
from ...graph.types import FLOAT32, Type
from ...graph.values import Node, Tensor

ANY_BATCH = -1  # as Reshape reads it


class Operators(enum.Enum):
    """What a graph may be made of."""

    STANDARD = enum.auto()  # ONNX's own, for a file
    RUNTIME = enum.auto()  # and those of this onnxruntime
    NATIVE = enum.auto()  # and those of the optional library


class Layout(enum.Enum):
    PLAIN = enum.auto()  # [batch, channels, height, width]
    ROWS = enum.auto()  # [batch, height, width, channels]
    BLOCKED = enum.auto()  # [batch, channels / block, height, width, block], with the plain shape


def shape_of(x: Tensor) -> tuple[int, ...]:
    """The sizes, with ANY_BATCH for a first one that is not known. Empty if another is not."""
    sizes = [size for size in (x.shape or ())[1:] if isinstance(size, int)]
    if not x.shape or len(sizes) < x.rank - 1:
        return ()
    return (x.shape[0] if isinstance(x.shape[0], int) else ANY_BATCH, *sizes)


def is_image(x: Tensor) -> bool:
    return len(shape_of(x)) == 4 and all(shape_of(x))


def blocked_kernel(
    op: Builder, op_type: str, inputs: list[Tensor], shape: tuple[int, ...], **attributes: Any
) -> Tensor:
    node = Node(op_type, tuple(inputs), attributes, "com.microsoft.nchwc", 1)
    return op.add(node, [Type(FLOAT32, shape)])[0]


class Images:
    """The forms in which each image exists. One is converted only when another is asked for."""

    def __init__(self, op: Builder, block: int, operators: Operators) -> None:
        """`block` is 0 without blocked kernels."""
        self.op, self.block, self.operators = op, block, operators
        self._forms: dict[Tensor, dict[Layout, Tensor]] = {}

    def can_block(self, x: Tensor) -> bool:
        return self.block > 0 and x.static_shape is not None

    def layout_of(self, x: Tensor) -> Layout:
        """The one that it was made in."""
        return next(iter(self._forms.get(x, [Layout.PLAIN])))

    def put(self, y: Tensor, layout: Layout, value: Tensor) -> None:
        if layout is Layout.PLAIN:
            self.op.replace(y, value)
        else:
            self._forms[y] = {layout: value}

    def get(self, x: Tensor, layout: Layout) -> Tensor:
        forms = self._forms.setdefault(x, {Layout.PLAIN: x})
        if layout not in forms:
            forms[layout] = self.op.cast(self._converted(x, layout), x.dtype)
            if layout is Layout.PLAIN:
                self.op.replace(x, forms[layout])
        return forms[layout]

    def _converted(self, x: Tensor, wanted: Layout) -> Tensor:
        op, own, shape = self.op, self.layout_of(x), shape_of(x)
        value, (batch, channels, *area) = self._forms[x][own], shape
        if Layout.BLOCKED not in (own, wanted):
            return op.move_axis(value, *((1, 3) if own is Layout.PLAIN else (3, 1)))
        value = op.cast(value, FLOAT32)  # masks have no kernel to reorder them
        last = int(Layout.ROWS in (own, wanted))
        if own is Layout.BLOCKED:
            result = (batch, *area, channels) if last else shape
            settings = {"channels": channels, "channels_last": last}
            return blocked_kernel(op, "ReorderOutput", [value], result, **settings)
        if (origin := self._regrouped_from(x)) is not None:
            return op.reshape(self.get(origin, Layout.BLOCKED), shape)
        return blocked_kernel(op, "ReorderInput", [value], shape, channels_last=last)

    def _regrouped_from(self, x: Tensor) -> Tensor | None:
        """An image of which `x` is a Reshape that keeps the planes, and so the blocks, whole."""
        origin = x
        while origin not in self._forms or origin is x:
            if (node := origin.made_by("Reshape")) is None:
                return None
            origin = node.operands[0]
        whole = not any(shape_of(each)[1] % self.block for each in (x, origin))
        same_area = math.prod(shape_of(origin)[2:]) == math.prod(shape_of(x)[2:])
        return origin if whole and same_area else None
