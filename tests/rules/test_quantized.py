"""Straight-through estimates, against NumPy formulas on the dequantized values."""

import numpy as np
import onnx
import pytest

import onnxgrad

from ..support import (
    assert_close,
    floats,
    normal,
    numeric_gradient,
    parse,
    run,
    runner,
    skip_on_old_runtime,
)

STEP, ZERO = np.float32(0.02), np.uint8(128)
GRIDS = {"s": STEP, "z": ZERO, "ys": np.float32(0.03), "yz": np.uint8(100)}


def narrow(values, kind):
    return np.asarray(values).astype(onnx.helper.tensor_dtype_to_np_dtype(kind))


def levels(*shape, low=-20, high=20, dtype=np.int8):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def model_of(nodes, x, **stored):
    text = f"g (float[{', '.join(map(str, x.shape))}] x) => (float[] y) {{ {nodes} }}"
    return parse(text.replace("ms.", "com.microsoft."), domains={"com.microsoft": 1}, **stored)


def estimate(nodes, x, wrt=("x",), exact=False, **stored):
    """The seed and the outputs of the gradient model, whose forward values must not change."""
    model = model_of(nodes, x, **stored)
    y = run(model, x=x)["y"]
    if exact:
        result = onnxgrad.add_gradients(model, wrt=wrt)
    else:
        with pytest.warns(onnxgrad.Notice, match="straight-through"):
            result = onnxgrad.add_gradients(model, wrt=wrt)
    seed = normal(*y.shape, seed=1)
    got = run(result, x=x, y_seed=seed)
    np.testing.assert_array_equal(got["y"], y)
    return seed, got


def rounded(x):
    return np.clip(np.round(x / STEP), -128, 127) * STEP


def inside(x, step, zero, low=0, high=255):
    level = np.round(x / step) + zero
    return (level >= low) & (level <= high)


def float_gradient(nodes, x, seed, **stored):
    """Finite differences of the float layer that a quantized one stands for."""
    return numeric_gradient(runner(model_of(nodes, x, **stored)), {"x": x}, {"y": seed}, "x")


FAKE = "q = {0}QuantizeLinear{1}(x, s, z) y = {0}DequantizeLinear{1}(q, s, z)"
GRANULARITIES = {
    "tensor": ("", np.float32(0.25), lambda p: p),
    "rows": ("<axis=0>", floats(0.1, 0.2, 0.3), lambda p: p[:, None]),
    "columns": ("<axis=-1>", floats(0.1, 0.2, 0.3, 0.4, 0.5), lambda p: p),
    "blocks": (
        "<axis=1, block_size=2>",
        np.linspace(0.1, 0.5, 9, dtype=np.float32).reshape(3, 3),
        lambda p: p.repeat(2, 1)[:, :5],
    ),
}
RANGES = {"UINT8": (0, 255), "INT8": (-128, 127), "INT4": (-8, 7), "UINT4": (0, 15)}


@pytest.mark.parametrize("kind", RANGES)
@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_fake_quantization_passes_what_does_not_saturate(granularity, kind):
    attributes, scale, spread = GRANULARITIES[granularity]
    low, high = RANGES[kind]
    x, zero = normal(3, 5) * (high - low) / 5, np.arange(scale.size).reshape(scale.shape) % 3
    stored = {"s": scale, "z": narrow(zero, getattr(onnx.TensorProto, kind))}
    seed, got = estimate(FAKE.format("", attributes), x, ["x", "s"], **stored)
    steps, kept = x / spread(scale), inside(x, spread(scale), spread(zero), low, high)
    assert kept.any()
    assert not kept.all()
    assert_close(got["x_grad"], seed * kept, 1e-6)
    level = np.clip(np.round(steps) + spread(zero), low, high) - spread(zero)
    owners = np.broadcast_to(spread(np.arange(scale.size).reshape(scale.shape)), x.shape)
    sums = np.bincount(owners.ravel(), (seed * (level - steps * kept)).ravel())
    assert_close(got["s_grad"], sums.reshape(scale.shape), 1e-4)


def test_float8_saturates_at_its_largest_value():
    stored = {"s": np.float32(0.5), "z": narrow(0, onnx.TensorProto.FLOAT8E4M3FN)}
    seed, got = estimate(FAKE.format("", ""), floats(1.1, -200, 230, -1000), **stored)
    assert_close(got["x_grad"], seed * [1, 1, 0, 0], 1e-6)


def test_contrib_fake_quantization():
    seed, got = estimate(FAKE.format("ms.", ""), floats(1, 3, -3), s=STEP, z=ZERO)
    assert_close(got["x_grad"], seed * [1, 0, 0], 1e-6)


@pytest.mark.filterwarnings("error")
def test_dequantizing_a_weight_is_no_estimate():
    x, w = normal(2, 3), levels(2, 3)
    seed, got = estimate("v = DequantizeLinear(w, s) y = Mul(x, v)", x, ["s"], True, w=w, s=STEP)
    assert_close(got["s_grad"], (seed * x * w).sum(), 1e-5)


@pytest.mark.parametrize(
    "move",
    [
        "r = Transpose(q)",
        "r = Reshape(q, flat)",
        "r = Concat<axis=1>(q, q)",
        "r = Gather<axis=2>(q, at)",
        "r = MaxPool<kernel_shape=[2, 2]>(q)",
    ],
)
def test_gradients_pass_moves_of_quantized_values(move):
    x = (np.random.default_rng(0).permutation(12).reshape(1, 1, 3, 4) * STEP * 5).astype(np.float32)
    settings = {"flat": np.array([-1]), "at": np.array([2, 0, 2])}
    nodes = f"q = QuantizeLinear(x, s, z) {move} y = DequantizeLinear(r, s, z)"
    seed, got = estimate(nodes, x, s=STEP, z=ZERO, **settings)
    expected = float_gradient(f"q = Identity(x) {move} y = Identity(r)", x, seed, **settings)
    assert_close(got["x_grad"], expected, 1e-3)


W, W_SCALE, W_ZERO = levels(4, 3), floats(0.05, 0.1, 0.02), np.array([1, -2, 0], np.int8)
DYNAMIC = "q, s, z = DynamicQuantizeLinear(x) "


@pytest.mark.parametrize(
    "nodes",
    [
        DYNAMIC + "n = MatMulInteger(q, w, z, wz) f = Cast<to=1>(n) t = Mul(s, ws) y = Mul(f, t)",
        DYNAMIC + "y = ms.MatMulIntegerToFloat(q, w, s, ws, z, wz, b)",
        "y = ms.DynamicQuantizeMatMul(x, w, ws, wz, b)",
    ],
    ids=["standard", "to_float", "fused"],
)
def test_dynamically_quantized_product(nodes):
    x = normal(2, 2, 4)
    seed, got = estimate(nodes, x, ["x", "ws"], w=W, ws=W_SCALE, wz=W_ZERO, b=normal(3))
    assert_close(got["x_grad"], seed @ ((W - W_ZERO) * W_SCALE).T, 1e-5)
    step = (x.max() - x.min()) / 255
    sums = (np.round(x / step) * step) @ (W - W_ZERO)
    assert_close(got["ws_grad"], (seed * sums).sum((0, 1)), 1e-5)


def test_dynamic_scale_alone_has_its_true_gradient():
    model = model_of("q, y, z = DynamicQuantizeLinear(x)", floats(0, 0, 0))
    with pytest.warns(onnxgrad.Notice):
        result = onnxgrad.add_gradients(model)
    assert_close(run(result, x=floats(3, -1, 2))["x_grad"] * 255, [1, -1, 0], 1e-6)


def test_integer_convolution():
    x, w = normal(1, 2, 3, 3), levels(2, 2, 2, 2, low=0, dtype=np.uint8)
    call = "n = ConvInteger<pads=[1, 0, 0, 1]>(q, w, z, wz) f = Cast<to=1>(n) y = Mul(f, s)"
    seed, got = estimate(DYNAMIC + call, x, w=w, wz=np.uint8(7))
    expected = float_gradient("y = Conv<pads=[1, 0, 0, 1]>(x, w)", x, seed, w=w - np.float32(7))
    assert_close(got["x_grad"], expected, 1e-3)


KERNEL, SUMS = levels(3, 2, 2, 2), levels(3, dtype=np.int32) * 40
OTHER = levels(4, low=60, high=250, dtype=np.uint8)
QUANTIZED = GRIDS | {"w": W, "ws": W_SCALE, "wz": W_ZERO, "k": KERNEL, "kz": W_ZERO * 0}
QUANTIZED |= {"c": SUMS, "o": OTHER, "wt": W.T, "which": np.array([True, False, True, True])}
DEQUANTIZED = {
    "w": (W - W_ZERO) * W_SCALE,
    "k": KERNEL * W_SCALE[:, None, None, None],
    "c": (SUMS * W_SCALE * STEP).astype(np.float32),
    "o": (OTHER - np.float32(128)) * STEP,
    "which": QUANTIZED["which"],
}
FIRST, LAST = "t = Transpose<perm=[0, 3, 1, 2]>(x)", "y = Transpose<perm=[0, 2, 3, 1]>(u)"
LAYERS = {
    "QLinearMatMul(q, s, z, w, ws, wz, ys, yz)": ("y = MatMul(x, w)", (2, 3, 4)),
    "QLinearConv<strides=[1, 2]>(q, s, z, k, ws, kz, ys, yz, c)": (
        "y = Conv<strides=[1, 2]>(x, k, c)",
        (1, 2, 3, 4),
    ),
    "ms.QLinearConv<channels_last=1>(q, s, z, k, ws, kz, ys, yz, c)": (
        f"{FIRST} u = Conv(t, k, c) {LAST}",
        (1, 3, 4, 2),
    ),
    "ms.QGemm<transB=1, alpha=2.0>(q, s, z, wt, ws, wz, c, ys, yz)": (
        "y = Gemm<alpha=2.0, beta=2.0>(x, w, c)",
        (5, 4),
    ),
    "ms.QGemm<transA=1>(q, s, z, w, ws, wz, c, ys, yz)": ("y = Gemm<transA=1>(x, w, c)", (4, 5)),
    "ms.QLinearAdd(q, s, z, o, s, z, ys, yz)": ("y = Add(x, o)", (6, 1)),
    "ms.QLinearMul(q, s, z, q, s, z, ys, yz)": ("y = Mul(x, x)", (3, 4)),
    "ms.QLinearSigmoid(q, s, z, ys, yz)": ("y = Sigmoid(x)", (3, 4)),
    "ms.QLinearLeakyRelu<alpha=0.3>(q, s, z, ys, yz)": ("y = LeakyRelu<alpha=0.3>(x)", (2, 4)),
    "ms.QLinearSoftmax<opset=13, axis=1>(q, s, z, ys, yz)": ("y = Softmax<axis=1>(x)", (2, 3, 2)),
    "ms.QLinearSoftmax<opset=12, axis=1>(q, s, z, ys, yz)": (
        "f = Flatten(x) p = Softmax(f) size = Shape(x) y = Reshape(p, size)",
        (2, 3, 2),
    ),
    "ms.QLinearConcat<axis=0>(ys, yz, o, s, z, q, s, z)": ("y = Concat<axis=0>(o, x)", (3,)),
    "ms.QLinearWhere(which, q, s, z, o, s, z, ys, yz)": ("y = Where(which, x, o)", (4,)),
    "ms.QLinearAveragePool<kernel_shape=[2, 2], pads=[1, 0, 0, 0]>(q, s, z, ys, yz)": (
        "y = AveragePool<kernel_shape=[2, 2], pads=[1, 0, 0, 0]>(x)",
        (1, 2, 3, 3),
    ),
    "ms.QLinearGlobalAveragePool<channels_last=1>(q, s, z, ys, yz)": (
        f"{FIRST} u = GlobalAveragePool(t) {LAST}",
        (1, 2, 2, 3),
    ),
}


@pytest.mark.parametrize("call", LAYERS)
def test_quantized_layer_has_the_float_layers_gradient(call):
    layer, shape = LAYERS[call]
    x = rounded(normal(*shape) * 1.5)
    nodes = f"q = QuantizeLinear(x, s, z) r = {call} y = DequantizeLinear(r, ys, yz)"
    seed, got = estimate(nodes, x, **QUANTIZED)
    kept = inside(run(model_of(layer, x, **DEQUANTIZED), x=x)["y"], GRIDS["ys"], GRIDS["yz"])
    assert_close(got["x_grad"], float_gradient(layer, x, seed * kept, **DEQUANTIZED), 2e-3)


def test_scale_of_a_quantized_layer_has_a_gradient():
    x = rounded(normal(5, 4))
    nodes = "q = QuantizeLinear(x, s, z) y = ms.QGemm(q, s, z, w, ws, wz, c)"
    seed, got = estimate(nodes, x, ["ws"], **QUANTIZED)
    assert_close(got["ws_grad"], (seed * (x @ (W - W_ZERO) + SUMS * STEP)).sum(0), 1e-5)


def test_quantized_attention():
    x, w = rounded(normal(2, 3, 4)), levels(4, 12)
    shared = {"b": normal(12), "mask": np.array([2, 3], np.int32)}
    nodes = "q = QuantizeLinear(x, s, z) y = ms.QAttention<num_heads=2>(q, w, b, s, ys, mask, z)"
    seed, got = estimate(nodes, x, w=w, **GRIDS, **shared)
    layer = "y = ms.Attention<num_heads=2>(x, w, b, mask)"
    assert_close(got["x_grad"], float_gradient(layer, x, seed, w=w * GRIDS["ys"], **shared), 2e-3)


def packed(values, bits):
    """Fields of `bits` bits along the last axis, the first in the low end of each byte."""
    fields = np.unpackbits(values[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(fields.reshape(*values.shape[:-1], -1), axis=-1, bitorder="little")


@pytest.mark.parametrize(
    ("bits", "zeros"),
    [*((bits, zeros) for bits in (2, 4, 8) for zeros in ("absent", "packed")), (4, "float")],
)
def test_product_with_packed_weights(bits, zeros):
    skip_on_old_runtime(bits != 4, "only 4 bits")
    x, scales = normal(2, 2, 40), np.abs(normal(5, 3)) / 2**bits
    w, zero = (levels(*s, low=0, high=2**bits, dtype=np.uint8) for s in ((5, 3, 16), (5, 3)))
    stored = {"w": packed(w, bits), "ws": scales, "b": normal(5), "wz": packed(zero, bits)}
    if zeros == "float":
        zero = stored["wz"] = zero + np.float32(0.25)
    elif zeros == "absent":
        zero = np.full((5, 3), 2 ** (bits - 1))
    given = '""' if zeros == "absent" else "wz"
    nodes = f'y = ms.MatMulNBits<K=40, N=5, bits={bits}, block_size=16>(x, w, ws, {given}, "", b)'
    seed, got = estimate(nodes, x, ["x", "ws", "b"], **stored)
    centred = w.astype(float) - zero[..., None]
    weights = (centred * scales[..., None]).reshape(5, 48)[:, :40]
    assert_close(got["y"], x @ weights.T + stored["b"], 1e-5)
    assert_close(got["x_grad"], seed @ weights, 1e-5)
    assert_close(got["b_grad"], seed.sum((0, 1)), 1e-5)
    dweights = np.pad(np.einsum("abn,abk->nk", seed, x), [(0, 0), (0, 8)]).reshape(5, 3, 16)
    assert_close(got["ws_grad"], (dweights * centred).sum(2), 1e-5)


def test_reordered_blocks_are_refused():
    stored = {"w": np.zeros((1, 1, 8), np.uint8), "ws": floats(1), "at": np.zeros(16, np.int32)}
    nodes = 'y = ms.MatMulNBits<K=16, N=1, block_size=16>(x, w, ws, "", at)'
    with pytest.raises(onnxgrad.NotDifferentiableError, match="g_idx"):
        onnxgrad.add_gradients(model_of(nodes, normal(1, 16), **stored), wrt=["x"])


@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize("kind", ["UINT8", "UINT4", "INT4"])
def test_scales_of_a_quantized_table(kind, with_zeros):
    skip_on_old_runtime(kind == "UINT8" and with_zeros, "no such form")
    table, zero = (levels(*s, low=0, high=8, dtype=np.uint8) for s in ((3, 48), (3, 3)))
    code = getattr(onnx.TensorProto, kind)
    t, tz = (packed(a, 4) if kind == "UINT8" else narrow(a, code) for a in (table, zero))
    stored = {"t": t, "tz": tz, "at": np.array([2, 0, 2]), "ts": np.ones((3, 3), np.float32)}
    nodes = f"y = ms.GatherBlockQuantized<block_size=16>(t, at, ts{', tz' * with_zeros})"
    seed, got = estimate(nodes, floats(0), ["ts"], **stored)
    expected = np.zeros((3, 3))
    # The result is linear in the scales, which are all one.
    np.add.at(expected, stored["at"], (seed * got["y"]).reshape(3, 3, 16).sum(2))
    assert_close(got["ts_grad"], expected, 1e-5)


def test_scales_of_a_dynamically_quantized_model_are_not_weights():
    nodes = DYNAMIC + "n = MatMulInteger(q, w, z) f = Cast<to=1>(n) t = Mul(s, ws) y = Mul(f, t)"
    _, got = estimate(nodes, normal(2, 4), None, w=W, ws=W_SCALE)
    assert set(got) == {"y", "x_grad"}


CODES = {"w": levels(53, low=0, high=256, dtype=np.uint8), "ws": np.abs(normal(7))}
BNB4 = "y = ms.MatMulBnb4<K=21, N=5, block_size=16, quant_type={}, transB={}>(x, w, ws)"


@pytest.mark.parametrize("kind", [0, 1], ids=["fp4", "nf4"])
def test_product_with_a_codebook(kind):
    """The kernel's product with the identity is the matrix. Its odd size ends in half a byte."""
    nodes, identity = BNB4.format(kind, 1), np.eye(21, dtype=np.float32)
    matrix = run(model_of(nodes, identity, **CODES), x=identity)["y"]
    seed, got = estimate(nodes, normal(2, 3, 21), **CODES)
    assert len({*(CODES["w"] >> 4), *(CODES["w"] & 15)}) == 16
    assert_close(got["x_grad"], seed @ matrix.T, 1e-6)


def test_a_codebook_product_that_is_not_transposed_is_refused():
    with pytest.raises(onnxgrad.NotDifferentiableError, match="transB=0"):
        onnxgrad.add_gradients(model_of(BNB4.format(1, 0), normal(2, 5), **CODES), wrt=["x"])


@pytest.mark.parametrize("grid", [(2,), (2, 8)], ids=["per_layer", "per_gate"])
def test_dynamically_quantized_lstm(grid):
    x, stored, plain = normal(3, 2, 4), {"b": normal(2, 16), "n": np.int32([3, 2])}, {}
    for name, inputs in (("w", 4), ("r", 2)):
        values, scale = levels(2, inputs, 8), (2 + np.tanh(normal(*grid, seed=inputs))) / 50
        zero = np.full(grid, 0 if len(grid) == 2 else inputs, np.int8)
        stored |= {name: values, f"{name}s": scale, f"{name}z": zero}
        matrices = (values - zero.reshape(2, 1, -1)) * scale.reshape(2, 1, -1)
        plain[name] = matrices.transpose(0, 2, 1)
    call = 'LSTM<hidden_size=2, direction="bidirectional">(x, w, r, b, n'
    nodes = f'y = ms.DynamicQuantize{call}, "", "", "", ws, wz, rs, rz)'
    seed, got = estimate(nodes, x, **stored)
    layer, plain = f"y = {call})", plain | {"b": stored["b"], "n": stored["n"]}
    assert_close(got["y"], run(model_of(layer, x, **plain), x=x)["y"], 2e-2)
    assert_close(got["x_grad"], float_gradient(layer, x, seed, **plain), 1e-3)


def test_max_pool_with_channels_last():
    x = (np.random.default_rng(0).permutation(24).reshape(1, 3, 4, 2) * STEP * 5).astype(np.float32)
    window = "MaxPool<kernel_shape=[2, 2], strides=[1, 2]>"
    nodes = f"q = QuantizeLinear(x, s, z) r = ms.Nhwc{window}(q) y = DequantizeLinear(r, s, z)"
    seed, got = estimate(nodes, x, s=STEP, z=ZERO)
    assert_close(got["x_grad"], float_gradient(f"{FIRST} u = {window}(t) {LAST}", x, seed), 1e-3)


def test_product_of_16_bit_integers():
    nodes = "q = QuantizeLinear(x, s, z) n = ms.MatMulInteger16(q, w) y = Cast<to=1>(n)"
    seed, got = estimate(nodes, normal(2, 4), s=STEP, z=np.int16(0), w=W.astype(np.int16))
    assert_close(got["x_grad"], seed @ W.T / STEP, 1e-6)


def test_scale_of_a_quantized_embedding_layer():
    shapes = {"words": (5, 4), "places": (3, 4), "gain": (4,), "shift": (4,)}
    stored = {name: levels(*shape) for name, shape in shapes.items()}
    stored |= {"ids": np.int32([[4, 0, 2]]), "s": STEP * 3, "z": np.int8(2)}
    nodes = (
        'y, n = ms.QEmbedLayerNormalization(ids, "", words, places, "", gain, shift, "",'
        ' x, s, "", s, s, z, z, "", z, z)'
    )
    x = floats(0.25)
    seed, got = estimate(nodes, x, **stored)
    assert_close(got["x_grad"], float_gradient(nodes, x, seed, **stored), 2e-3)


@pytest.mark.filterwarnings("ignore::onnxgrad.Notice")
def test_a_bias_that_the_graph_rounds_passes_straight_through():
    model = parse(
        """g (float[1, 1, 2, 2] x) => (float[1, 2, 2, 2] y) {
            q, s, z = DynamicQuantizeLinear(x) c = ConvInteger(q, w, z) both = Mul(s, scale)
            d = Div(bias, both) f = Floor(d) i = Cast<to=6>(f) r = Reshape(i, shape)
            a = Add(c, r) g = Cast<to=1>(a) y = Mul(g, both) }""",
        w=np.uint8([3, 5]).reshape(2, 1, 1, 1),
        scale=np.float32(0.1),
        bias=normal(2),
        shape=[1, 2, 1, 1],
    )
    found = onnxgrad.value_and_grad(model, wrt="bias")({"x": normal(1, 1, 2, 2)})[1]
    np.testing.assert_allclose(found["bias"], [4, 4], rtol=1e-5)
