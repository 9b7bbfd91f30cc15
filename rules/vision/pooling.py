"""Pools and their inverse."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from onnxgrad.rulekit import (
    Builder,
    Cotangents,
    Outputs,
    RuleSet,
    Site,
    Size,
    Tensor,
    UnsupportedError,
    row_rules,
)

from ..tensor.indexing import scatter_along, survivors
from .pool_routing import route_to_maxima
from .windows import DILATED_AUTO_PAD, Window, fit_spatial, spatial_sizes, spread, window_of

rules = RuleSet()

_MOST_UNCHECKED_TAPS = 16  # along an axis whose size is known only at run time


def _without_idle_taps(op: Builder, window: Window, sizes: list[Size]) -> Window:
    """Drop the taps that never reach the input: a window may be far larger than its image."""
    kernel = []
    for k, size, before, gap in zip(
        window.kernel, sizes, window.before, window.dilations, strict=True
    ):
        reach = size + before
        matters = isinstance(reach, int) or not isinstance(k, int) or k > _MOST_UNCHECKED_TAPS
        kernel.append(op.minimum(k, (reach + gap - 1) // gap) if matters else k)
    return replace(window, kernel=kernel)


def _spread_evenly(op: Builder, g: Tensor, x: Tensor, window: Window) -> Tensor:
    """Give each element the sum of `g` over the windows that hold it."""
    planes = op.count(x, [0, 1])
    counts, sizes = (spatial_sizes(op, each, window.rank) for each in (g, x))
    tiled = window.kernel == window.strides == window.extents
    window = _without_idle_taps(op, window, sizes)
    if tiled:
        singles: list[Size] = [size for count in counts for size in (count, 1)]
        repeats = [size for k in window.kernel for size in (1, k)]
        tiles = op.Expand(op.reshape(g, [planes, *singles]), op.vector([1, *repeats]))
        spans = [count * k for count, k in zip(counts, window.kernel, strict=True)]
        covered = op.reshape(tiles, [planes, 1, *spans])
        return op.reshape_like(fit_spatial(op, covered, window, sizes), x)
    ones = op.full([1, 1, *window.kernel], 1, g.dtype)
    return op.reshape_like(spread(op, op.reshape(g, [planes, 1, *counts]), ones, window, sizes), x)


@rules.rewrite("AveragePool", "LpPool", "MaxPool")
def pool_with_explicit_pads(
    op: Builder, x: Tensor, *, outputs: int, site: Site, **attributes: Any
) -> Outputs | None:
    """onnxruntime works out auto_pad as if there were no dilation, and inference does not."""
    if (
        not attributes["auto_pad"].startswith("SAME")
        or max(attributes.get("dilations") or [1]) == 1
    ):
        return None
    op_type, window = site.node.op_type, window_of(op, x, attributes | {"dilations": None})
    explicit: dict[str, Any] = attributes | {"auto_pad": None, "pads": window.pads}
    if window.pads is not None:
        return op.emit(op_type, x, outputs=outputs, **explicit)
    # With such strides the padding can be negative, and onnxruntime then reads what it cropped.
    may_crop = any(s > k for s, k in zip(window.strides, attributes["kernel_shape"], strict=True))
    if outputs > 1 or may_crop or not x.is_float:
        # The wrongly inferred size would mislead other nodes' rules, so the model is refused.
        raise ValueError(DILATED_AUTO_PAD)

    def pooled(image: Tensor) -> Tensor:
        pads = [0, 0, *window.before, 0, 0, *window.after]
        padded = op.Pad(image, op.vector(pads), -math.inf if op_type == "MaxPool" else -0.0)
        return op.emit(op_type, padded, **explicit)[0]

    if op_type == "AveragePool" and not attributes["count_include_pad"]:
        inside = pooled(op.full([1, 1, *spatial_sizes(op, x, window.rank)], 1, x.dtype))
        return pooled(x) / op.Where(inside > 0, inside, 1)
    return pooled(x)


@rules.vjp("AveragePool")
def average_pool(
    op: Builder, g: Tensor, y: Tensor, x: Tensor, *, count_include_pad: int, **attributes: Any
) -> Cotangents:
    window = window_of(op, x, attributes)
    each = zip(spatial_sizes(op, x, window.rank), window.before, window.after, strict=True)
    rooms = [sum(sizes) - extent for sizes, extent in zip(each, window.extents, strict=True)]
    fits = all(isinstance(room, int) and room >= 0 for room in rooms)
    all_inside = fits and window.pads is not None and not any(window.pads)
    if (all_inside or count_include_pad) and not attributes["ceil_mode"]:
        share = op.constant(1 / math.prod(attributes["kernel_shape"]), g.dtype)
        return _spread_evenly(op, g * _if_window_fits(op, share, rooms, window), x, window)
    shares = op.constant(1, g.dtype)
    for axis, size in enumerate(spatial_sizes(op, x, window.rank)):
        before, after = window.before[axis], window.after[axis]
        starts = op.arange(op.dim(g, 2 + axis)) * window.strides[axis] - before
        offsets = op.arange(window.kernel[axis]) * window.dilations[axis]
        taps = op.Unsqueeze(starts, [1]) + offsets
        counted = taps < size + after if count_include_pad else (taps >= 0) & (taps < size)
        counts = op.Max(op.sum(op.cast(counted, g.dtype), [1]), 1)
        shares = op.Unsqueeze(shares, [axis]) / counts
    shares.unbounded = False
    return _spread_evenly(op, g * shares, x, window)


def _if_window_fits(op: Builder, scalar: Tensor, rooms: list[Size], window: Window) -> Tensor:
    """Refuse a window larger than its padded input, or stop the run if only that can tell.

    With a stride, onnxruntime pools such an input, and its kernels divide by different counts.
    """
    lack: Size = 0
    for room, stride in zip(rooms, window.strides, strict=True):
        if isinstance(room, int) and room < 0:
            raise UnsupportedError(
                "its window is larger than its padded input, where onnxruntime's kernels divide"
                " by different counts: set ceil_mode=1 or count_include_pad=0"
            )
        lack = op.maximum(lack, -room) if stride > 1 else lack
    if isinstance(lack, int):
        return scalar
    with op.named("AveragePool_window_is_larger_than_its_padded_input"):
        return op.sum(op.reshape(scalar, [1 + lack]))  # stops the run on every provider


@rules.vjp("LpPool")
def lp_pool(
    op: Builder, g: Tensor, y: Tensor, x: Tensor, *, p: int, **attributes: Any
) -> Cotangents:
    window = window_of(op, x, attributes)
    return _spread_evenly(op, _per_norm(op, g, y, p), x, window) * _signed_power(op, x, p)


@rules.vjp("GlobalLpPool")
def global_lp_pool(op: Builder, g: Tensor, y: Tensor, x: Tensor, *, p: int) -> Cotangents:
    return _per_norm(op, g, y, p) * _signed_power(op, x, p)


def _per_norm(op: Builder, g: Tensor, norm: Tensor, p: int) -> Tensor:
    return g / op.Pow(op.Where(op.Equal(norm, 0), 1, norm), float(p - 1))


def _signed_power(op: Builder, x: Tensor, p: int) -> Tensor:
    return x if p == 2 else op.Sign(x) * op.Pow(op.Abs(x), float(p - 1))


@rules.vjp("GlobalAveragePool")
def global_average_pool(op: Builder, g: Tensor, y: Tensor, x: Tensor) -> Cotangents:
    size = op.around(x, 1)[2] if x.shape is None else op.count(x, range(2, x.rank))
    area = op.scalar(size, op.widened(g).dtype)
    return op.expand_like(g * op.cast(op.Reciprocal(area), g.dtype), x)


@rules.vjp("GlobalMaxPool", note="the first maximum gets the gradient")
def global_max_pool(op: Builder, g: Tensor, y: Tensor, x: Tensor) -> Cotangents:
    planes = op.Flatten(x, axis=2)
    dx = op.scatter_add(op.zeros_like(planes), op.ArgMax(planes, axis=1), op.Flatten(g, axis=2), 1)
    return op.reshape_like(dx, x)


@rules.vjp("MaxPool", note="the first maximum gets the gradient")
def max_pool(
    op: Builder, g: Tensor, y: Tensor, x: Tensor, *, site: Site, **attributes: Any
) -> Cotangents:
    if len(site.node.outputs) == 2 and not attributes["storage_order"]:
        indices = site.node.outputs[1]
    else:
        # A copy keeps the node's opset, on which the inferred size under ceil_mode depends.
        both = replace(site.node, attributes=site.node.attributes | {"storage_order": 0}, name="")
        values, indices = op.add(both, [y.type, replace(y.type, dtype=np.dtype(np.int64))])
        if len(site.node.outputs) == 1:
            op.replace(y, op.assume(values, y))
    # MaxUnpool would overwrite the sum where windows overlap.
    flat = scatter_along(op, op.Reshape(g, [-1]), op.Reshape(indices, [-1]), 0, op.count(x))

    def without_indices(g: Tensor, x: Tensor) -> Tensor:
        window = window_of(op, x, attributes)
        window = _without_idle_taps(op, window, spatial_sizes(op, x, window.rank))
        return route_to_maxima(op, g, x, window)

    known = attributes | {"without_indices": without_indices}
    return op.known_as("MaxPoolGradient", op.reshape_like(flat, x), g, x, y, **known)


@rules.vjp("MaxUnpool", ignores=["kernel_shape", "pads", "strides"])
def max_unpool(
    op: Builder, g: Tensor, y: Tensor, x: Tensor, indices: Tensor, shape: Tensor | None = None
) -> Cotangents:
    flat, targets = op.Reshape(g, [-1]), op.Reshape(indices, [-1])
    return op.reshape_like(op.keep(survivors(op, flat, targets, 0), op.Gather(flat, targets)), x)


rules.declare(
    "AveragePool",
    "LpPool",
    "MaxPool",
    rows=row_rules.first_axis(otherwise=row_rules.Effect.ORDERED),
)
rules.declare("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", rows=row_rules.first_axis())
