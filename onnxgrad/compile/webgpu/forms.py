"""Other ways to compute what WebGPU has no kernel for, or a faulty one."""

from __future__ import annotations

import functools
import operator

import numpy as np

from ...convert.detours import Detour
from ...graph.builder import Builder
from ...graph.schemas import attribute
from ...graph.values import Node, Tensor


def _filled(op: Builder, node: Node) -> Tensor | None:
    y, value = node.outputs[0], np.reshape(node.attributes.get("value", 0), ())
    return op.Expand(op.constant(value, y.dtype), node.operands[0]) if y.is_float else None


def _is_nan(op: Builder, node: Node) -> Tensor:
    return op.Not(op.Equal(node.operands[0], node.operands[0]))


def _either(op: Builder, node: Node) -> Tensor:
    return op.Not(op.And(*map(op.Not, node.operands)))


def _sign(op: Builder, node: Node) -> Tensor | None:
    (x,) = node.operands
    return op.cast(x > 0, x.dtype) - op.cast(x < 0, x.dtype) if x.is_float else None


def _sum(op: Builder, node: Node) -> Tensor:
    return functools.reduce(operator.add, node.operands)


def _log_softmax(op: Builder, node: Node) -> Tensor:
    x, axes = op.widened(node.operands[0]), [attribute(node, "axis")]
    shifted = x - op.ReduceMax(x, axes)
    return op.cast(shifted - op.Log(op.ReduceSum(op.Exp(shifted), axes)), node.outputs[0].dtype)


def _log_sum_exp(op: Builder, node: Node) -> Tensor | None:
    """The kernel does not take the maximum out first, and overflows."""
    x, *axes = node.operands
    if not x.is_float or attribute(node, "noop_with_empty_axes"):
        return None
    wide, most = op.widened(x), float(np.finfo(np.float32).max)
    peak = op.Clip(op.ReduceMax(wide, *axes), -most, most)
    kept = op.Log(op.ReduceSum(op.Exp(wide - peak), *axes)) + peak
    return op.cast(op.ReduceSum(kept, *axes, keepdims=attribute(node, "keepdims")), x.dtype)


def _scaled_channels(op: Builder, node: Node, centred: Tensor, variance: Tensor) -> Tensor:
    scale, bias = (_for_each_channel(op, each, centred) for each in node.operands[1:3])
    y = centred * (scale / op.Sqrt(variance + attribute(node, "epsilon"))) + bias
    return op.cast(y, node.outputs[0].dtype)


def _for_each_channel(op: Builder, vector: Tensor, image: Tensor) -> Tensor:
    return op.reshape(op.cast(vector, image.dtype), [-1, *[1] * (image.rank - 2)])


def _batch_normalization(op: Builder, node: Node) -> Tensor | None:
    """The kernel is wrong on a matrix."""
    x = op.widened(node.operands[0])
    if x.shape is None or x.rank < 2 or attribute(node, "training_mode"):
        return None
    mean, variance = (_for_each_channel(op, each, x) for each in node.operands[3:])
    return _scaled_channels(op, node, x - mean, variance)


def _centred(op: Builder, x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """`x` less its mean, and that mean."""
    wide = op.widened(x)
    mean = op.ReduceMean(wide, axes)
    return op.cast(wide - mean, x.dtype), mean


def _instance_normalization(op: Builder, node: Node) -> Tensor | None:
    """The kernel loses a small variance beside a large mean."""
    x = op.widened(node.operands[0])
    if x.shape is None:
        return None
    axes = list(range(2, x.rank))
    centred, _ = _centred(op, x, axes)
    return _scaled_channels(op, node, centred, op.ReduceMean(centred * centred, axes))


def _layer_normalization(op: Builder, node: Node) -> Tensor | None:
    """The kernel has the same fault, and does not once the mean is taken out."""
    x, *affine = node.operands
    axis = attribute(node, "axis")
    if axis >= 0 and x.shape is None:
        return None
    centred, mean = _centred(op, x, list(range(axis, 0 if axis < 0 else x.rank)))
    y, *statistics = op.repeat(node, [centred, *affine])
    for old, new in zip(node.outputs[1:], [mean, *statistics[1:]], strict=False):
        op.replace(old, op.cast(new, old.dtype))
    return y


def _skip_layer_normalization(op: Builder, node: Node) -> Tensor:
    x, skip, scale, shift, bias = [*node.inputs, None, None][:5]
    assert x is not None and skip is not None
    total = x + skip if bias is None else x + skip + bias
    for output in node.outputs[3:]:
        op.replace(output, total)
    centred, _ = _centred(op, total, [-1])
    return op.LayerNormalization(centred, scale, shift, epsilon=attribute(node, "epsilon"))


def _gemm(op: Builder, node: Node) -> Tensor | None:
    """A scalar to add ends the process."""
    a, b, *c = node.operands
    if not c or c[0].shape:
        return None
    return op.Gemm(a, b, **node.attributes) + c[0] * float(attribute(node, "beta"))


def _convolution(op: Builder, node: Node) -> Tensor | None:
    """With no padding at the start, the kernel for one tap overlooks that at the end."""
    x, *weights = node.operands
    pads = list(attribute(node, "pads") or ())
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    if any(before) or not any(after):
        return None
    padded = op.pad_with_zeros(x, [0, 0, *before, 0, 0, *after])
    return op.Conv(padded, *weights, **node.attributes | {"pads": None})


FORMS: dict[str, Detour] = {
    "BatchNormalization": _batch_normalization,
    "ConstantOfShape": _filled,
    "Conv": _convolution,
    "Gemm": _gemm,
    "InstanceNormalization": _instance_normalization,
    "IsNaN": _is_nan,
    "LayerNormalization": _layer_normalization,
    "LogSoftmax": _log_softmax,
    "Or": _either,
    "ReduceLogSumExp": _log_sum_exp,
    "Sign": _sign,
    "Sum": _sum,
    "com.microsoft.SkipLayerNormalization": _skip_layer_normalization,
}


def has_a_fault(node: Node) -> bool:
    """Whether a node that has a kernel needs its form above. An exported graph keeps such nodes."""
    if node.operator == "Gemm":
        return len(node.operands) > 2 and not node.operands[2].shape
    if node.operator == "Conv":
        pads, taps = list(attribute(node, "pads") or ()), (node.operands[1].shape or ())[2:]
        has_one_tap = all(size == 1 or not isinstance(size, int) for size in taps)
        return has_one_tap and any(pads) and not any(pads[: len(pads) // 2])
    return node.operator in FORMS
