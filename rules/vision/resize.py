"""Resize, which is linear and acts on one axis at a time.

The weights along an axis are found by resizing small probes, so the gradient rounds and treats
borders exactly as the runtime's forward kernel does.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxgrad.rulekit import Builder, Cotangents, RuleSet, Size, Tensor, UnsupportedError, row_rules

from ..tensor.indexing import scatter_along

rules = RuleSet()

_RADIUS = {"linear": 1, "cubic": 2}
# Up to these sizes a product with the whole interpolation matrix beats a scatter.
_LONGEST_DENSE_AXIS = 1024
_MOST_DENSE_ELEMENTS = 1 << 22
# The coordinates and roundings with which a whole factor repeats every element equally often.
_REPEATING = {("asymmetric", "floor"), ("tf_half_pixel_for_nn", "floor")} | {
    (coordinates, rounding)
    for coordinates in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}


@dataclass(frozen=True)
class _Resize:
    """One node. `roi`, `scales` and `sizes` have entries for `axes` only."""

    op: Builder
    x: Tensor
    y: Tensor
    axes: list[int]
    roi: Tensor | None
    scales: Tensor | None
    sizes: Tensor | None
    policy: str
    style: Mapping[str, Any]

    def entry(self, setting: Tensor, axis: int, skip: int = 0) -> Tensor:
        return self.op.Gather(setting, [skip + self.axes.index(axis)])

    def known_scale(self, axis: int) -> float | None:
        if axis not in self.axes:
            return 1
        if self.scales is not None:
            scale = self.entry(self.scales, axis).const
            return None if scale is None else float(scale.item())
        if self.policy != "stretch" or self.x.shape is None or self.y.shape is None:
            return None
        old, new = self.x.shape[axis], self.y.shape[axis]
        if old == new:
            return 1
        return new / old if isinstance(old, int) and isinstance(new, int) and old else None

    def repeats(self) -> list[int] | None:
        """How often each axis repeats its elements, if the node does nothing else."""
        rounding = self.style["coordinate_transformation_mode"], self.style["nearest_mode"]
        if self.style["mode"] != "nearest" or rounding not in _REPEATING:
            return None
        scales = [self.known_scale(axis) for axis in range(self.x.rank)]
        whole = [int(scale) for scale in scales if scale and scale == int(scale)]
        return whole if len(whole) == len(scales) else None

    def leaves_alone(self, axis: int) -> Tensor:
        """onnxruntime copies an axis whose scale is 1, and a tensor whose shape stays."""
        op = self.op
        same = [
            op.Equal(op.vector([old]), op.vector([new]))
            for old, new in zip(op.dims(self.x), op.dims(self.y), strict=True)
        ]
        if self.scales is None and self.policy == "stretch":
            return same[axis]
        known = [self.known_scale(other) for other in self.axes]
        copied = op.constant([all(scale is None or 1 <= scale < 2 for scale in known)])
        if copied.const:
            for other in self.axes:
                copied = copied & same[other]
        if self.scales is None:
            return copied
        return copied | op.Equal(self.entry(self.scales, axis), 1)

    def probe(self, signals: Tensor, axis: int, **changes: Any) -> Tensor:
        """Each row of a matrix, resized as `axis` is."""
        op = self.op
        roi = scales = sizes = None
        if self.roi is not None:
            bounds = (self.entry(self.roi, axis, skip) for skip in (0, len(self.axes)))
            start, end = (op.cast(bound, np.float32) for bound in bounds)
            roi = op.Concat([0, 0], start, [0, 1, 1], end, [1], axis=0)
        # Every kernel takes images. Their width changes too, or they might merely be copied.
        rows, length = op.dims(signals)
        width: Size = 1
        if self.scales is not None:
            scales = op.Concat([1, 1], self.entry(self.scales, axis), [2], axis=0)
        elif self.policy == "stretch":
            sizes = op.vector([1, rows, op.dim(self.y, axis), 2])
        else:
            assert self.sizes is not None
            width, new_width = self._deciding_sizes(self.sizes)
            sizes = op.vector([self.entry(self.sizes, axis), new_width])
            roi = None if roi is None else op.Gather(roi, [2, 3, 6, 7])
            changes |= {"axes": [2, 3], "keep_aspect_ratio_policy": self.policy}
        image = op.Expand(op.Unsqueeze(signals, [0, 3]), op.vector([1, rows, length, width]))
        resized = op.Resize(image, roi, scales, sizes, **{**self.style, **changes})
        return op.reshape(op.slice(resized, 3, 0, 1), [rows, op.dim(self.y, axis)])

    def _deciding_sizes(self, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """The old and the requested size of the axis whose ratio all axes take."""
        op = self.op
        old = op.vector([op.dim(self.x, axis) for axis in self.axes])
        ratios = op.cast(sizes, np.float32) / op.cast(old, np.float32)
        chosen = op.ArgMin(ratios) if self.policy == "not_larger" else op.ArgMax(ratios)
        return op.Gather(old, chosen), op.Gather(sizes, chosen)

    def taps(self, axis: int) -> tuple[Tensor, Tensor]:
        """Which inputs each output reads and with what weight, both as [taps, outputs]."""
        op, mode = self.op, self.style["mode"]
        length = op.dim(self.x, axis)
        positions = op.Unsqueeze(op.arange(length), [0])
        nearest = {"mode": "nearest", "antialias": 0, "exclude_outside": 0}
        if mode != "nearest":
            nearest["nearest_mode"] = "round_prefer_floor"
        found = self.probe(op.cast(positions, np.int32), axis, extrapolation_value=-1.0, **nearest)
        centres = op.cast(found, np.int64)
        if mode == "nearest":
            return op.Max(centres, 0), op.cast(centres >= 0, np.float32)
        reach: Size = _RADIUS[mode]
        if self.style["antialias"]:  # shrinking widens the filter
            reach = reach * (length // op.maximum(op.dim(self.y, axis), 1) + 1)
            reach = op.minimum(reach * (1 if self.policy == "stretch" else 2) + 1, length)
        # Each probe has a 1 at every `period`-th input. An output reads at most one of those, so
        # its value is that input's weight.
        period = 2 * reach + 1
        phases = op.Unsqueeze(op.arange(period), [1])
        combs = op.cast(op.Equal(positions % period, phases), np.float32)
        first = centres - reach
        teeth = first + (phases - first) % period
        weights = self.probe(combs, axis, extrapolation_value=0.0)
        return op.Min(op.Max(teeth, 0), op.vector([length - 1])), weights

    def transpose(self, g: Tensor, axis: int) -> Tensor:
        """Send `g` back along one axis."""
        op = self.op
        old, new = op.dim(self.x, axis), op.dim(self.y, axis)
        before, _, after = op.around(g, axis)
        sizes = op.dims(g)
        sizes[axis] = old

        def by_product() -> list[Tensor]:
            matrix = op.scatter_add(op.full([old, new], 0, np.float32), *self.taps(axis), 0)
            matrix = op.cast(matrix, g.dtype)
            if axis == g.rank - 1:
                return [op.reshape(g @ op.Transpose(matrix), sizes)]
            return [op.reshape(matrix @ op.reshape(g, [before, new, after]), sizes)]

        def by_scatter() -> list[Tensor]:
            sources, weights = self.taps(axis)
            count = op.count(sources)
            weights = op.Unsqueeze(op.cast(weights, g.dtype), [2])
            shares = op.reshape(g, [before, 1, new, after]) * weights
            shares = op.reshape(shares, [before, count, after])
            total = scatter_along(op, shares, op.reshape(sources, [count]), 1, old)
            return [op.reshape(total, sizes)]

        short = op.vector([old]) <= _LONGEST_DENSE_AXIS
        dense = short & (op.vector([old * new]) <= _MOST_DENSE_ELEMENTS)
        (result,) = op.cond(
            self.leaves_alone(axis), lambda: [g], lambda: op.cond(dense, by_product, by_scatter)
        )
        return op.reshape(result, sizes)


rules.declare("Resize", settings=(1, "a setting of Resize"), structural=True)


@rules.vjp("Resize", note="`roi` and `scales` are settings, and get no gradient")
def resize(
    op: Builder,
    g: Tensor,
    y: Tensor,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: list[int] | None,
    keep_aspect_ratio_policy: str,
    **style: Any,
) -> Cotangents:
    if style["mode"] not in ("nearest", *_RADIUS):
        raise UnsupportedError(f"its mode {style['mode']!r} is not supported")
    if keep_aspect_ratio_policy != "stretch" and min(axes or [0]) < 0:
        raise UnsupportedError(
            "runtimes disagree on keep_aspect_ratio_policy with negative axes: give positive ones"
        )
    axes = [axis % x.rank for axis in axes or range(x.rank)]
    sizes = None if sizes is None or sizes.shape == (0,) else sizes
    scales = scales if sizes is None else None
    roi = roi if style["coordinate_transformation_mode"] == "tf_crop_and_resize" else None
    policy = keep_aspect_ratio_policy if sizes is not None and len(axes) > 1 else "stretch"
    node = _Resize(op, x, y, axes, roi, scales, sizes, policy, style)

    repeats = node.repeats()
    if repeats and repeats[:2] == [1, 1] and 3 <= x.rank <= 5 and g.dtype != np.float64:
        # Summing blocks, by the fastest kernel that does so.
        means = op.AveragePool(g, kernel_shape=repeats[2:], strides=repeats[2:])
        return means * math.prod(repeats)
    total = op.widened(g)
    for axis in sorted(axes):
        if node.known_scale(axis) != 1:
            total = node.transpose(total, axis)
    return op.cast(total, g.dtype)


rules.declare("Resize", rows=row_rules.along(row_rules.resized_axes, None))
