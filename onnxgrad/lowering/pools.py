"""MaxPool and its gradient without indices, which are ten times slower to find and to use."""

from __future__ import annotations

import math

from ..graph.schemas import attribute
from ..graph.types import FLOAT32
from ..graph.values import Node, Tensor
from .layouts import Images, Layout, blocked_kernel, is_image, shape_of
from .windows import Windows, add_back, pick

GRADIENT = "onnxgrad.MaxPoolGradient"


def _windows(node: Node, x: Tensor, y: Tensor, block: int) -> Windows | None:
    """Only windows that are apart: comparing every tap of overlapping ones is no faster."""
    if x.dtype != FLOAT32 or not (is_image(x) and is_image(y)) or shape_of(x)[1] % block:
        return None
    if attribute(node, "auto_pad") != "NOTSET" or attribute(node, "ceil_mode"):
        return None
    windows = Windows.of(node, x, y, attribute(node, "kernel_shape"))
    apart = windows.dilations == (1, 1) and windows.kernel == windows.strides
    small = math.prod(windows.kernel) <= 16 and windows.unroll_cheaply(shape_of(x)[1])
    return windows if apart and small else None


def lower_pool(node: Node, images: Images) -> None:
    (x,), y = node.operands, node.outputs[0]
    if windows := _windows(node, x, y, images.block):
        pads = attribute(node, "pads") or [0] * 4
        style = {"kernel_shape": windows.kernel, "strides": windows.strides, "pads": pads}
        blocks = images.get(x, Layout.BLOCKED)
        images.put(
            y, Layout.BLOCKED, blocked_kernel(images.op, "MaxPool", [blocks], shape_of(y), **style)
        )


def lower_gradient(node: Node, images: Images) -> bool:
    op, block, (g, x, y) = images.op, images.block, node.operands
    windows = _windows(node, x, y, block)
    if windows is None:
        return False
    # Each block of channels is an image of its own, with its channels last.
    windows = windows._replace(batch=windows.batch * shape_of(x)[1] // block)
    g_rows, rows, best = (op.reshape(images.get(v, Layout.BLOCKED), [-1, block]) for v in (g, x, y))
    table = windows.table()
    taps = pick(op, rows, table, math.nan)  # padding equals nothing
    seen, *later = op.split(op.Equal(taps, best), 0, [1] * len(table))
    firsts = [seen]
    for is_best in later:
        before, seen = seen, seen | is_best
        firsts.append(op.Xor(seen, before))
    g_rows.unbounded = g.unbounded
    dx = add_back(op, op.keep(op.Concat(*firsts, axis=0), g_rows), table, windows)
    images.put(node.outputs[0], Layout.BLOCKED, op.reshape_like(dx, x))
    return True
