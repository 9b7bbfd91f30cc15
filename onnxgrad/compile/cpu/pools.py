"""MaxPool and its gradient without indices, which are ten times slower to find and to use."""

from __future__ import annotations

import math

import numpy as np

from ...graph.builder import Builder
from ...graph.schemas import attribute
from ...graph.types import FLOAT32
from ...graph.values import Node, Tensor
from ...runtime.library import DOMAIN
from .layouts import Images, Layout, Operators, blocked_kernel, is_image, shape_of
from .tap_tables import Pair, Windows, add_back, pick

GRADIENT = "onnxgrad.MaxPoolGradient"

_MOST_TAPS = 9
_UNPOOLED_CHANNELS = 8  # at a time
_LEAST_CHANNELS = 16  # gathering shorter runs is slow


def _windows(node: Node, images: Images, x: Tensor, y: Tensor) -> Windows | None:
    if x.dtype != FLOAT32 or not (is_image(x) and is_image(y)):
        return None
    if attribute(node, "auto_pad") != "NOTSET":
        return None
    windows = Windows.of(node, x, y, attribute(node, "kernel_shape"))
    if _in_blocks(images, x) and _can_unpool(images, x) and windows.dilations == (1, 1):
        return None if attribute(node, "ceil_mode") else windows
    # Otherwise only windows that tile the image: comparing overlapping taps is no faster.
    whole = tuple(size // k for size, k in zip(windows.sizes, windows.kernel, strict=True))
    tiles = (windows.strides, windows.dilations, windows.counts) == (windows.kernel, (1, 1), whole)
    small = math.prod(windows.kernel) <= _MOST_TAPS and windows.unroll_cheaply(shape_of(x)[1])
    return windows if tiles and small and not any(attribute(node, "pads") or ()) else None


def _can_unpool(images: Images, x: Tensor) -> bool:
    return images.operators is Operators.NATIVE and shape_of(x)[1] % _UNPOOLED_CHANNELS == 0


def _corner_maxima(images: Images, x: Tensor, windows: Windows, corner: Pair) -> Tensor:
    """The maximum of the top left `corner` of each window, as rows of one block each."""
    op, (batch, channels, *sizes) = images.op, shape_of(x)
    counts = [(n - k) // s + 1 for n, k, s in zip(sizes, corner, windows.strides, strict=True)]
    style = {"kernel_shape": corner, "strides": windows.strides}
    blocks = images.get(x, Layout.BLOCKED)
    pooled = blocked_kernel(op, "MaxPool", [blocks], (batch, channels, *counts), **style)
    pooled = op.reshape(pooled, [-1, *counts, images.block])
    for axis, count in enumerate(windows.counts, 1):  # a corner may fit where no window does
        pooled = op.slice(pooled, axis, 0, count)
    return op.reshape(pooled, [-1, images.block])


def _in_blocks(images: Images, x: Tensor) -> bool:
    return images.can_block(x) and shape_of(x)[1] % images.block == 0


def _taps(images: Images, x: Tensor, windows: Windows) -> list[Tensor]:
    """Each as a matrix with the channels last."""
    op, image = images.op, images.get(x, Layout.ROWS)
    each = (pick(op, image, tap[None]) for tap in windows.table())
    return [op.reshape(tap, [-1, shape_of(x)[1]]) for tap in each]


def lower_pool(node: Node, images: Images) -> None:
    op, (x,), y = images.op, node.operands, node.outputs[0]
    if (windows := _windows(node, images, x, y)) is None:
        return
    if _in_blocks(images, x):
        style = {"kernel_shape": windows.kernel, "strides": windows.strides}
        style["pads"] = attribute(node, "pads") or (0,) * 4
        blocks = images.get(x, Layout.BLOCKED)
        images.put(y, Layout.BLOCKED, blocked_kernel(op, "MaxPool", [blocks], shape_of(y), **style))
    elif shape_of(x)[1] >= _LEAST_CHANNELS:
        maxima = op.Max(*_taps(images, x, windows))
        shape = [windows.batch, *windows.counts, shape_of(x)[1]]
        images.put(y, Layout.ROWS, op.reshape(maxima, shape))


def lower_gradient(node: Node, images: Images) -> bool:
    op, (g, x, y) = images.op, node.operands
    if (windows := _windows(node, images, x, y)) is None:
        return False
    layout, width = Layout.ROWS, shape_of(x)[1]
    if _in_blocks(images, x):  # each block is an image of its own, with its channels last
        windows = windows._replace(batch=windows.batch * width // images.block)
        layout, width = Layout.BLOCKED, images.block
    elif width < _LEAST_CHANNELS:
        return False
    if _can_unpool(images, x):
        arriving = op.reshape(images.get(g, layout), [-1, *windows.counts, width])
        dx = _unpooled(
            op, arriving, op.reshape(images.get(x, layout), [-1, *windows.sizes, width]), windows
        )
    else:
        if layout is Layout.ROWS:
            rivals = _taps(images, x, windows)
        else:  # the first maximum is at the first tap whose corner of the window holds one
            corners = [(down + 1, across + 1) for down, across in np.ndindex(windows.kernel)]
            rivals = [_corner_maxima(images, x, windows, corner) for corner in corners]
        arriving, best = (op.reshape(images.get(v, layout), [-1, width]) for v in (g, y))
        mask = op.reshape(_first_equal(op, rivals, best), [len(rivals), -1, width])
        shares = op.Where(mask, arriving, 0) if g.unbounded else op.cast(mask, FLOAT32) * arriving
        dx = add_back(op, shares, windows.table(), windows)
    images.put(node.outputs[0], layout, dx if layout is Layout.ROWS else op.reshape_like(dx, x))
    return True


def _unpooled(op: Builder, g: Tensor, x: Tensor, windows: Windows) -> Tensor:
    settings = [*windows.kernel, *windows.strides, *windows.before, *windows.dilations]
    return op.add(Node("Unpool", (g, x), {"settings": settings}, DOMAIN, 1), [x.type])[0]


def _first_equal(op: Builder, rivals: list[Tensor], best: Tensor) -> Tensor:
    """For each of `rivals`, a mask of where it is the first to equal `best`, joined on axis 0."""
    firsts, seen = [], None
    for rival in rivals[:-1]:
        holds_best = op.Equal(rival, best)
        firsts.append(holds_best if seen is None else holds_best & ~seen)
        seen = holds_best if seen is None else seen | holds_best
    return op.Concat(*firsts, op.full_like(best, True, bool) if seen is None else ~seen, axis=0)
