"""Windows over images whose channels are last, as tables of which pixel each tap reads."""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

import numpy as np

from ...graph.builder import Builder, Size
from ...graph.schemas import attribute
from ...graph.types import Array
from ...graph.values import Node, Tensor
from .layouts import ANY_BATCH, shape_of

Pair = tuple[int, ...]

_MOST_UNROLLED = 1 << 25  # elements: beyond this, memory matters more than time
_USUAL_BATCH = 8
_OUTSIDE = -1  # as an index, the last row, where zeros are put


class Windows(NamedTuple):
    batch: int
    sizes: Pair  # of the image
    counts: Pair  # of the windows
    kernel: Pair
    strides: Pair
    before: Pair
    dilations: Pair = (1, 1)

    @staticmethod
    def of(node: Node, image: Tensor, result: Tensor, kernel: Pair) -> Windows:
        """From the attributes of a Conv or a pool that makes `result` from `image`."""
        strides, pads, dilations = (
            tuple(attribute(node, name) or default)[:2]
            for name, default in (("strides", (1, 1)), ("pads", (0, 0)), ("dilations", (1, 1)))
        )
        (batch, _, *sizes), counts = shape_of(image), shape_of(result)[2:]
        return Windows(batch, tuple(sizes), counts, tuple(kernel), strides, pads, dilations)

    @property
    def positions(self) -> int:
        """The number of windows in a batch, for choosing a form. An unknown batch size is guessed."""
        return (_USUAL_BATCH if self.batch == ANY_BATCH else self.batch) * math.prod(self.counts)

    def unroll_cheaply(self, channels: int) -> bool:
        """Whether all the taps are a small multiple of the image, and not too many."""
        taps = math.prod(self.kernel) * self.positions
        return math.prod(self.kernel) <= 4 * math.prod(self.strides) and (
            taps * channels <= _MOST_UNROLLED
        )

    def table(self) -> Array:
        """[taps, windows] for one image, with _OUTSIDE wherever a tap falls there."""
        axes = zip(self.counts, self.kernel, self.strides, self.before, self.dilations, strict=True)
        down, across = (
            np.add.outer(np.arange(k) * dilation, np.arange(count) * stride - start)
            for count, k, stride, start, dilation in axes
        )
        down, across = down[:, None, :, None], across[None, :, None, :]
        height, width = self.sizes
        inside = (down >= 0) & (down < height) & (across >= 0) & (across < width)
        return np.where(inside, down * width + across, _OUTSIDE).reshape(-1, math.prod(self.counts))


def pick(op: Builder, image: Tensor, table: Array) -> Tensor:
    """The pixels that a table of [layers, places] names, as [layers, batch, places, channels]."""
    _, height, width, channels = shape_of(image)
    pixels = op.reshape(image, [-1, channels])
    return _gathered(op, pixels, table, height * width, op.dim(image, 0))


def add_back(op: Builder, picked: Tensor, table: Array, windows: Windows) -> Tensor:
    """The transpose of `pick`. It gathers too, which is many times faster than a scatter."""
    flat, channels = table.ravel(), op.dim(picked, -1)
    order = np.argsort(flat, kind="stable")[np.count_nonzero(flat == _OUTSIDE) :]
    pixel = flat[order]
    turn = np.arange(len(order)) - np.searchsorted(pixel, pixel)
    sources = np.full((turn.max(initial=0) + 1, 1, math.prod(windows.sizes)), _OUTSIDE)
    sources[turn, 0, pixel] = order
    rows = op.reshape(picked, [-1, channels])
    batch = op.dim(rows, 0) // flat.size
    layers = (_gathered(op, rows, layer, table.shape[1], batch) for layer in sources)
    total = functools.reduce(operator.add, layers)
    return op.reshape(total, [windows.batch, *windows.sizes, channels])


def _gathered(op: Builder, rows: Tensor, table: Array, each: int, batch: Size) -> Tensor:
    """`rows` are [layers, batch, each], and the table numbers them as if the batch were 1."""
    present = (table != _OUTSIDE)[:, None]
    if not present.all():
        rows = op.Concat(rows, op.full([1, op.dim(rows, 1)], 0, rows.dtype), axis=0)
    layer, within = (present * part[:, None] for part in np.divmod(table, each))
    start, step, layer_step = (
        x.astype(np.int32) for x in (within - ~present, present * each, layer * each)
    )
    if isinstance(batch, int):
        images = np.arange(batch, dtype=np.int32)[:, None]
        return op.Gather(rows, start + layer_step * batch + step * images)
    first = op.cast(batch, np.int32) * layer_step + start if layer.any() else op.constant(start)
    return op.Gather(rows, first + op.Unsqueeze(op.cast(op.arange(batch), np.int32), [1]) * step)
