"""Which nodes WebGPU may run. Some of its kernels give wrong values with no error.

Those listed agreed with the CPU's on random shapes and settings, in the plug-in's version 0.4.0.
Any other node is kept on the CPU.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...graph.schemas import attribute
from ...graph.values import Node

_MOST_SPLIT_OUTPUTS = 7  # a device need only let a kernel have 8 buffers

_SOUND = frozenset(
    """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool Cast Ceil Clip Concat
    Cos Cosh CumSum DepthToSpace DequantizeLinear Div Elu Equal Erf Exp Expand Flatten Floor GRU
    Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual
    HardSigmoid HardSwish Identity If LSTM LayerNormalization LeakyRelu Less LessOrEqual Log MatMul
    Max Min Mish Mul Neg Not PRelu Pow RMSNormalization Range Reciprocal ReduceMax ReduceMean
    ReduceMin ReduceProd ReduceSum Relu Reshape Shape Sigmoid SimplifiedLayerNormalization Sin Sinh
    Softmax Softplus Sqrt Squeeze Sub Swish Tan Tanh ThresholdedRelu Tile TopK Transpose Trilu
    Unsqueeze Where""".split()
) | {
    f"com.microsoft.{name}"
    for name in """BiasGelu FastGelu GatherBlockQuantized Gelu MatMulNBits QuickGelu
    SkipSimplifiedLayerNormalization""".split()
}


def _rank(node: Node) -> int:
    """Of a convolution's kernel, or 5 if it may be that of a volume."""
    return len(node.operands[1].shape or range(5))


def _reduces(node: Node) -> bool:
    """With no axes to reduce, these kernels also leave out their square or logarithm."""
    return not attribute(node, "noop_with_empty_axes")


def _starts_inside(node: Node) -> bool:
    """Going backwards from before the start gives nothing, and should give the first element."""
    _, starts, _, _, steps = [*node.inputs, None, None][:5]
    if steps is None or (steps.const is not None and (steps.const > 0).all()):
        return True
    return starts is not None and starts.const is not None and bool((starts.const >= -1).all())


def _resizes_alike(node: Node) -> bool:
    """Where a scale is too near 1 to change a size, the CPU copies and WebGPU does not."""
    _, _, scales, sizes = [*node.inputs, None, None, None][:4]
    transformation = attribute(node, "coordinate_transformation_mode")
    if attribute(node, "antialias") or transformation in (
        "half_pixel_symmetric",
        "tf_crop_and_resize",
    ):
        return False
    known = None if scales is None else scales.const
    return sizes is not None or (known is not None and bool(np.all((known <= 1) | (known >= 2))))


def _scatters_alike(node: Node) -> bool:
    return bool(attribute(node, "reduction") != "mean")


_SOUND_IF: dict[str, Callable[[Node], bool]] = {
    "Conv": lambda node: _rank(node) < 5 or attribute(node, "group") == 1,
    "ConvTranspose": lambda node: _rank(node) < 5,
    # The rules spell out what is broadcast wherever they know the ranks.
    "Einsum": lambda node: all(x.shape is not None for x in node.operands),
    "MaxPool": lambda node: len(node.outputs) == 1 and not attribute(node, "storage_order"),
    "Pad": lambda node: attribute(node, "mode") != "wrap",
    "Resize": _resizes_alike,
    "ScatterElements": _scatters_alike,
    "ScatterND": _scatters_alike,
    "Slice": _starts_inside,
    "Split": lambda node: len(node.outputs) <= _MOST_SPLIT_OUTPUTS,
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare"), _reduces),
}


def may_run_on_webgpu(node: Node) -> bool:
    test = _SOUND_IF.get(node.operator)
    return test(node) if test else node.operator in _SOUND
