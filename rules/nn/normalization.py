"""Normalizations. Half precision is widened, since a variance underflows in it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxgrad.rulekit import Builder, Cotangents, Mode, Outputs, RuleSet, Site, Tensor, row_rules

rules = RuleSet()

rules.declare(
    *(f"{kind}Normalization" for kind in ("Layer", "RMS", "Instance", "Group", "Batch")),
    weights={1: "weight", 2: "bias"},
)


class Standardized(NamedTuple):
    values: Tensor
    mean: Tensor
    variance: Tensor
    inverse_deviation: Tensor


def _mean(op: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return op.ReduceMean(x, list(axes)) if axes else x


def standardize(op: Builder, x: Tensor, axes: Sequence[int], epsilon: float) -> Standardized:
    mean = _mean(op, x, axes)
    centred = x - mean
    variance = _mean(op, centred * centred, axes)
    inverse = _inverse_root(op, variance, epsilon)
    return Standardized(centred * inverse, mean, variance, inverse)


def _inverse_root(op: Builder, variance: Tensor, epsilon: float) -> Tensor:
    inverse = op.Reciprocal(op.Sqrt(variance + epsilon))
    inverse.unbounded = variance.unbounded or epsilon == 0
    return inverse


def _through_standardizing(
    op: Builder, g: Tensor, unit: Tensor, inverse: Tensor, axes: Sequence[int]
) -> Tensor:
    return (g - _mean(op, g, axes) - unit * _mean(op, g * unit, axes)) * inverse


def _trailing_axes(x: Tensor, axis: int) -> list[int]:
    if x.shape is None and axis < 0:
        return list(range(axis, 0))
    return list(range(axis % x.rank, x.rank))


def _per_channel(op: Builder, parameter: Tensor, x: Tensor) -> Tensor:
    wide = op.cast(parameter, x.dtype)
    if x.shape is None:
        return op.reshape(wide, [op.dim(wide, 0), op.full(op.Shape(op.Shape(x)) - 2, 1, np.int64)])
    return op.Unsqueeze(wide, list(range(1, x.rank - 1))) if x.rank > 2 else wide


def _channel_sums(op: Builder, x: Tensor) -> Tensor:
    x = op.reshape(x, op.around(x, 1)) if x.shape is None else x
    return op.sum(op.sum(x, range(2, x.rank)), [0]) if x.rank > 1 else op.sum(x, [0], True)


def _like(op: Builder, gradients: Sequence[Tensor], inputs: Sequence[Tensor | None]) -> Cotangents:
    pairs = zip(gradients, inputs, strict=True)
    return [None if x is None else op.cast(op.unbroadcast(g, x), x.dtype) for g, x in pairs]


@rules.vjp("LayerNormalization", all_outputs=True, ignores=["stash_type"])
def layer_normalization(
    op: Builder,
    g: list[Tensor | None],
    y: list[Tensor],
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
) -> Cotangents:
    wide, axes = op.widened(x), _trailing_axes(x, axis)
    if x.dtype == np.float32:  # the operator's own statistics are never more precise than this
        again = op.emit("LayerNormalization", x, scale, bias, axis=axis, epsilon=epsilon, outputs=3)
        if len(y) == 1:
            op.replace(y[0], again[0])
        _, mean, inverse = again
        unit = op.assume((x - mean) * inverse, x)
    else:
        unit, _, _, inverse = standardize(op, wide, axes, epsilon)
    gy, gmean, ginverse = (
        None if e is None else op.cast(e, wide.dtype) for e in [*g, None, None][:3]
    )
    gy = op.zeros_like(wide) if gy is None else gy
    dx = _through_standardizing(op, gy * op.cast(scale, wide.dtype), unit, inverse, axes)
    count = op.scalar(op.count(x, axes), wide.dtype)
    if gmean is not None:
        dx += gmean / count
    if ginverse is not None:
        dx -= unit * (ginverse * inverse * inverse / count)
    return _like(op, [op.assume(dx, x), gy * unit, gy], [x, scale, bias])


@rules.vjp("RMSNormalization", ignores=["stash_type"])
def rms_normalization(
    op: Builder, g: Tensor, y: Tensor, x: Tensor, scale: Tensor, *, axis: int, epsilon: float
) -> Cotangents:
    wide, axes = op.widened(x), _trailing_axes(x, axis)
    inverse = _inverse_root(op, _mean(op, wide * wide, axes), epsilon)
    unit, g = wide * inverse, op.cast(g, wide.dtype)
    scaled = g * op.cast(scale, wide.dtype)
    dx = (scaled - unit * _mean(op, scaled * unit, axes)) * inverse
    return _like(op, [op.assume(dx, x), g * unit], [x, scale])


@rules.vjp("InstanceNormalization")
def instance_normalization(
    op: Builder, g: Tensor, y: Tensor, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float
) -> Cotangents:
    g, axes = op.widened(g), range(2, x.rank)
    unit, _, _, inverse = standardize(op, op.widened(x), axes, epsilon)
    dx = _through_standardizing(op, g, unit, inverse * _per_channel(op, scale, g), axes)
    return [op.cast(d, x.dtype) for d in (dx, _channel_sums(op, g * unit), _channel_sums(op, g))]


@rules.decomposition("GroupNormalization", ignores=["stash_type"])
def group_normalization(
    op: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float
) -> Tensor:
    wide = op.widened(x)
    groups = op.reshape(
        wide, [op.dim(x, 0), num_groups, op.count(x, range(1, x.rank)) // num_groups]
    )
    unit = op.reshape_like(standardize(op, groups, [2], epsilon).values, x)
    return op.cast(unit * _per_channel(op, scale, wide) + _per_channel(op, bias, wide), x.dtype)


rules.declare(
    "BatchNormalization",
    statistics=(3, 4),
    settings=(3, "a running statistic of BatchNormalization"),
)


@rules.vjp("BatchNormalization", ignores=["momentum"], note="training mode is decomposed")
def batch_normalization(
    op: Builder,
    g: Tensor,
    y: Tensor,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    site: Site,
) -> Cotangents:
    g, wide = op.widened(g), op.widened(x)
    inverse = _inverse_root(op, op.cast(variance, g.dtype), epsilon)
    gain = op.cast(scale, g.dtype) * inverse
    dbias = _channel_sums(op, g)
    dscale = _channel_sums(op, g * (wide - _per_channel(op, mean, g))) * inverse
    found = (
        g * _per_channel(op, gain, g),
        dscale,
        dbias,
        -dbias * gain,
        dscale * gain * inverse * -0.5,
    )
    return [op.cast(d, own.dtype) for d, own in zip(found, site.node.operands, strict=True)]


@rules.rewrite("BatchNormalization")
def batch_normalization_in_training(
    op: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int,
) -> Outputs | None:
    """The training kernel overwrites its inputs on the CPU, and does not load on CUDA."""
    if not training_mode:
        return None
    y, *seen = _with_batch_statistics(op, x, scale, bias, epsilon)
    return [
        y,
        *(_blended(op, *pair, momentum) for pair in zip((mean, variance), seen, strict=True)),
    ]


@rules.mode("BatchNormalization")
def batch_normalization_in_mode(
    op: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *running: Tensor,
    epsilon: float,
    momentum: float,
    training_mode: int,
    mode: Mode,
) -> Outputs:
    """The trainer tracks the unbiased variance, as PyTorch does and the specification does not."""
    if not (training_mode if mode.training is None else mode.training):
        y = op.BatchNormalization(x, scale, bias, *running, epsilon=epsilon)
        return [y, *running, *running]
    y, mean, variance = _with_batch_statistics(op, x, scale, bias, epsilon)
    values = mode.saw_batch(op.count(x, [0, *range(2, x.rank)]))
    count = op.scalar(values, variance.dtype)
    after = []
    for statistic, seen in zip(
        running, (mean, variance * (count / op.Max(count - 1, 1))), strict=True
    ):
        after.append(_blended(op, mode.latest(statistic), seen, momentum))
        mode.update(statistic, after[-1])
    return [y, *after, *after]


def _with_batch_statistics(
    op: Builder, x: Tensor, scale: Tensor, bias: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The normalized `x`, and the mean and variance of each channel."""
    wide = op.widened(x)
    _, mean, variance, inverse = standardize(op, wide, [0, *range(2, x.rank)], epsilon)
    y = (wide - mean) * (_per_channel(op, scale, wide) * inverse) + _per_channel(op, bias, wide)
    return op.cast(y, x.dtype), mean, variance


def _blended(op: Builder, old: Tensor, new: Tensor, momentum: float) -> Tensor:
    return old * momentum + op.reshape_like(op.cast(new, old.dtype), old) * (1 - momentum)


@rules.decomposition("MeanVarianceNormalization")
def mean_variance_normalization(
    op: Builder, x: Tensor, *, axes: list[int], epsilon: float = 1e-9
) -> Tensor:
    wide = op.widened(x)
    centred = wide - _mean(op, wide, axes)
    count = op.scalar(op.count(x, axes), wide.dtype)
    deviation = op.ReduceL2(centred, axes) / op.Sqrt(count)
    return op.cast(centred / (deviation + epsilon), x.dtype)


@rules.decomposition("LpNormalization")
def lp_normalization(op: Builder, x: Tensor, *, axis: int, p: int) -> Tensor:
    norm = op.ReduceL1(x, [axis]) if p == 1 else op.ReduceL2(x, [axis])
    at_origin = op.Equal(norm, 0)
    return x * op.cast(~at_origin, x.dtype) / op.Where(at_origin, 1, norm)


@rules.decomposition("LRN")
def local_response_normalization(
    op: Builder, x: Tensor, *, size: int, alpha: float, beta: float, bias: float
) -> Tensor:
    squares, channels = op.pad(x * x, 1, (size - 1) // 2, size // 2), op.dim(x, 1)
    shifted = (op.assume(op.slice(squares, 1, k, k + channels), x) for k in range(size))
    return x * op.Pow(op.Sum(*shifted) * (alpha / size) + bias, op.constant(-beta, x.dtype))


rules.declare(
    "LayerNormalization",
    "RMSNormalization",
    rows=row_rules.along(row_rules.from_its_axis_on, row_rules.Effect.POOLED),
)
rules.declare("InstanceNormalization", "GroupNormalization", "LRN", rows=row_rules.first_axis())
rules.declare("BatchNormalization", rows=row_rules.along(lambda node: [1], None))
