"""Operators on quantized values. Each stays as it is, and borrows the float layer's derivative.

They dequantize by arithmetic: onnxruntime would fuse a DequantizeLinear into the product that
reads it, and round the cotangent.
"""

from typing import Any

import numpy as np

from onnxgrad.rulekit import Builder, Outputs, RuleSet, Site, Tensor

from ..contrib.fused_attention import attend_to_projections
from ..contrib.fused_layers import embed_layer_normalization
from .conversions import Granularity

rules = RuleSet()


def _centred(op: Builder, x: Tensor, zero: Tensor | None) -> Tensor:
    values = op.cast(x, np.float32)
    return values if zero is None else op.assume(values - op.cast(zero, np.float32), x)


def dequantized(op: Builder, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return op.assume(_centred(op, x, zero) * op.cast(scale, np.float32), x)


def _per_tensor(op: Builder, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return dequantized(op, x, op.reshape(scale, []), _scalar(op, zero))


def _scalar(op: Builder, x: Tensor | None) -> Tensor | None:
    return None if x is None else op.reshape(x, [])


def _quantized(op: Builder, y: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    """Without a zero point, the result has the type of `like`."""
    zero = op.constant(0, like.dtype) if zero is None else op.reshape(zero, [])
    return op.QuantizeLinear(y, op.cast(op.reshape(scale, []), np.float32), zero)


def _per_row(op: Builder, parameter: Tensor) -> Tensor:
    if parameter.shape in ((), (1,)):
        return op.reshape(parameter, [])
    return op.Unsqueeze(parameter, [1]) if parameter.rank == 1 else parameter


def plus_bias(op: Builder, y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + op.cast(bias, y.dtype)


@rules.rewrite("Cast", ignores=["to", "saturate", "round_mode"])
def with_rounded_bias(op: Builder, total: Tensor, *, site: Site) -> Tensor | None:
    """A float bias that the graph rounds, to add it to a layer's integers, passes straight through."""
    node = total.made_by("Add")
    if node is None or total.is_float:
        return None
    for product, bias in (node.operands, node.operands[::-1]):
        is_layer = product.made_by("ConvInteger", "MatMulInteger")
        if is_layer and (unrounded := _before_rounding(op, bias)) is not None:
            value = op.emit("Cast", total, **site.node.attributes)[0]
            slope = op.cast(product, value.dtype) + op.cast(unrounded, value.dtype)
            return op.straight_through(value, op.assume(slope, value))
    return None


def _before_rounding(op: Builder, x: Tensor) -> Tensor | None:
    if node := x.made_by("Reshape", "Unsqueeze", "Squeeze", "Identity"):
        inner = _before_rounding(op, node.operands[0])
        return (
            None
            if inner is None
            else op.emit(node.op_type, inner, *node.inputs[1:], **node.attributes)[0]
        )
    if (node := x.made_by("Cast")) and (source := node.operands[0]).is_float:
        rounding = source.made_by("Floor", "Round", "Ceil")
        return rounding.operands[0] if rounding else source
    return None


def _channels_first(op: Builder, x: Tensor, channels_last: int) -> Tensor:
    return op.move_axis(x, -1, 1) if channels_last else x


def _channels_back(op: Builder, y: Tensor, channels_last: int) -> Tensor:
    return op.move_axis(y, 1, -1) if channels_last else y


rules.declare("MatMulInteger", matrix=1)


@rules.decomposition("MatMulInteger", "com.microsoft.MatMulInteger16", estimate=True)
def mat_mul_integer(
    op: Builder, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a_zero = None if a_zero is None else _per_row(op, a_zero)
    return _centred(op, a, a_zero) @ _centred(op, b, b_zero)


@rules.decomposition("ConvInteger", estimate=True)
def conv_integer(
    op: Builder,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    **window: Any,
) -> Tensor:
    w_zero = None if w_zero is None else Granularity(op, w, 0).spread(w_zero)
    return op.Conv(_centred(op, x, _scalar(op, x_zero)), _centred(op, w, w_zero), **window)


rules.declare("QLinearMatMul", matrix=3)


@rules.decomposition("QLinearMatMul", estimate=True)
def qlinear_mat_mul(
    op: Builder,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    left = dequantized(op, a, _per_row(op, a_scale), _per_row(op, a_zero))
    return _quantized(op, left @ dequantized(op, b, b_scale, b_zero), y_scale, y_zero, a)


@rules.decomposition("QLinearConv", "com.microsoft.QLinearConv", estimate=True)
def qlinear_conv(
    op: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: int = 0,
    **window: Any,
) -> Tensor:
    image = _channels_first(op, _per_tensor(op, x, x_scale, x_zero), channels_last)
    filters = Granularity(op, w, 0)
    kernel = dequantized(op, w, filters.spread(w_scale), filters.spread(w_zero))
    shift = None if bias is None else dequantized(op, bias, x_scale * w_scale, None)
    y = op.Conv(image, kernel, shift, **window)
    return _quantized(op, _channels_back(op, y, channels_last), y_scale, y_zero, x)


rules.declare("com.microsoft.QGemm", matrix=3)


@rules.decomposition("com.microsoft.QGemm", estimate=True)
def qgemm(
    op: Builder,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    left = _centred(op, a, _scalar(op, a_zero))
    right = _centred(op, b, _per_row(op, b_zero) if transB else b_zero)
    sums = plus_bias(op, op.Gemm(left, right, transA=transA, transB=transB), c)
    y = sums * (a_scale * b_scale * alpha)
    return y if y_scale is None else _quantized(op, y, y_scale, y_zero, a)


rules.declare("com.microsoft.MatMulIntegerToFloat", matrix=1)


@rules.decomposition("com.microsoft.MatMulIntegerToFloat", estimate=True)
def mat_mul_integer_to_float(
    op: Builder,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    # onnxruntime fuses any two factors of the product into these scales, in either order.
    scale = op.cast(a_scale, np.float32) * op.cast(b_scale, np.float32)
    y = mat_mul_integer(op, a, b, a_zero, b_zero) * scale
    return op.cast(plus_bias(op, y, bias), a_scale.dtype)


rules.declare("com.microsoft.DynamicQuantizeMatMul", matrix=1)


@rules.decomposition("com.microsoft.DynamicQuantizeMatMul", estimate=True)
def dynamic_quantize_mat_mul(
    op: Builder,
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    rounded = dequantized(op, *op.emit("DynamicQuantizeLinear", a, outputs=3))
    sums = op.straight_through(rounded, a, once=True) @ _centred(op, b, b_zero)
    return plus_bias(op, sums * b_scale, bias)


@rules.decomposition("com.microsoft.QAttention", estimate=True)
def quantized_attention(
    op: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float | None = None,
) -> Outputs:
    projected = mat_mul_integer_to_float(op, x, w, x_scale, w_scale, x_zero, w_zero, bias)
    parts = op.split(projected, 2, [op.dim(w, 1) // 3] * 3)
    return attend_to_projections(
        op, parts, mask, past, None, num_heads, unidirectional, scale, mask_filter_value
    )


@rules.decomposition("com.microsoft.QEmbedLayerNormalization", estimate=True)
def quantized_embed_layer_normalization(
    op: Builder, tokens: Tensor, segments: Tensor | None, *rest: Any, epsilon: float = 1e-12
) -> Outputs:
    """Three tables, a scale and a shift come before the mask; their grids come after it."""
    quantized, mask, scales, zeros = rest[:5], rest[5], rest[6:11], rest[11:]
    floats: list[Any] = [
        None if values is None else _per_tensor(op, values, scale, zero)
        for values, scale, zero in zip(quantized, scales, zeros, strict=True)
    ]
    return embed_layer_normalization(op, tokens, segments, *[*floats, mask], epsilon=epsilon)


@rules.decomposition("com.microsoft.DynamicQuantizeLSTM", estimate=True)
def dynamic_quantize_lstm(
    op: Builder, x: Tensor, w: Tensor, r: Tensor, *rest: Any, outputs: int, **settings: Any
) -> Outputs:
    """Between the matrices and their grids come the optional inputs of LSTM."""
    *optional, w_scale, w_zero, r_scale, r_zero = rest

    def matrices(levels: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        scale, zero = (op.Unsqueeze(p, [1, 2] if p.rank == 1 else [1]) for p in (scale, zero))
        return op.Transpose(dequantized(op, levels, scale, zero), perm=[0, 2, 1])

    w, r = matrices(w, w_scale, w_zero), matrices(r, r_scale, r_zero)
    return op.emit("LSTM", x, w, r, *optional, outputs=outputs, **settings)


@rules.decomposition("com.microsoft.NhwcMaxPool", estimate=True)
def channels_last_max_pool(op: Builder, x: Tensor, **window: Any) -> Tensor:
    return op.move_axis(op.MaxPool(op.move_axis(x, -1, 1), **window), 1, -1)


@rules.decomposition("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul", estimate=True)
def qlinear_arithmetic(
    op: Builder,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    site: Site,
) -> Tensor:
    operands = _per_tensor(op, a, a_scale, a_zero), _per_tensor(op, b, b_scale, b_zero)
    (y,) = op.emit(site.node.op_type.removeprefix("QLinear"), *operands)
    return _quantized(op, y, y_scale, y_zero, a)


@rules.decomposition(
    *(f"com.microsoft.QLinear{name}" for name in ("Sigmoid", "LeakyRelu")),
    *(f"com.microsoft.QLinear{name}" for name in ("AveragePool", "GlobalAveragePool")),
    estimate=True,
)
def qlinear_unary(
    op: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    channels_last: int = 0,
    site: Site,
    **attributes: Any,
) -> Tensor:
    values = _channels_first(op, _per_tensor(op, x, x_scale, x_zero), channels_last)
    (y,) = op.emit(site.node.op_type.removeprefix("QLinear"), values, **attributes)
    return _quantized(op, _channels_back(op, y, channels_last), y_scale, y_zero, x)


@rules.decomposition("com.microsoft.QLinearSoftmax", estimate=True)
def qlinear_softmax(
    op: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    values = _per_tensor(op, x, x_scale, x_zero)
    if opset < 13:
        y = op.reshape_like(op.Softmax(op.Flatten(values, axis=axis), axis=1), x)
    else:
        y = op.Softmax(values, axis=axis)
    return _quantized(op, y, y_scale, y_zero, x)


@rules.decomposition("com.microsoft.QLinearConcat", estimate=True)
def qlinear_concat(
    op: Builder, y_scale: Tensor, y_zero: Tensor, *triples: Tensor, axis: int
) -> Tensor:
    parts = [_per_tensor(op, *triples[at : at + 3]) for at in range(0, len(triples), 3)]
    return _quantized(op, op.Concat(*parts, axis=axis), y_scale, y_zero, triples[0])


@rules.decomposition("com.microsoft.QLinearWhere", estimate=True)
def qlinear_where(
    op: Builder,
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    branches = _per_tensor(op, a, a_scale, a_zero), _per_tensor(op, b, b_scale, b_zero)
    return _quantized(op, op.Where(condition, *branches), y_scale, y_zero, a)
