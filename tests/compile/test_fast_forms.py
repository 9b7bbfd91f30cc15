"""Forms chosen for speed give what the plain ones give."""

import numpy as np
import pytest

import onnxgrad

from ..models import classification, initializers, mlp
from ..support import HAS_BLOCKED_KERNELS, assert_close, normal, parse, runner, slopes_along

NUMBERS = {
    name: np.float32(value)
    for name, value in {
        "half": 0.5,
        "one": 1,
        "two": 2,
        "three": 3,
        "root": np.sqrt(2),
        "cubic": 0.044715,
        "scale": np.sqrt(2 / np.pi),
        "eps": 1e-5,
    }.items()
}
ERF = "d = Div(h, root) e = Erf(d) s = Add(e, one)"
TANH = "c = Pow(h, three) k = Mul(cubic, c) u = Add(h, k) v = Mul(u, scale) t = Tanh(v) s = Add(one, t)"
NORM = """m = ReduceMean<axes=[-1]>(h) c = Sub(h, m) q = Pow(c, two) v = ReduceMean<axes=[-1]>(q)
    p = Add(v, eps) r = Sqrt(p) n = Div(c, r)"""
RMS = "q = Pow(h, two) v = ReduceMean<axes=[-1]>(q) p = Add(v, eps) r = Sqrt(p)"


def check_step(model, x):
    """One SGD step moves the weights by the loss's slope, found on the unfused file."""
    target = normal(*runner(model)({"x": x})["y"].shape, seed=5)
    trainer, start = onnxgrad.Trainer(model, "mse", onnxgrad.SGD(1)), initializers(model)
    operators = {timing.operator for timing in trainer.profile({"x": x, "target": target})}
    loss = trainer.step({"x": x, "target": target})

    def plain_loss(weights):
        for tensor in model.graph.initializer:
            tensor.raw_data = weights[tensor.name].tobytes()
        return {
            "loss": np.array(((runner(model)({"x": x})["y"].astype(float) - target) ** 2).mean())
        }

    assert loss == pytest.approx(plain_loss(start)["loss"], rel=1e-5)
    for name, after in trainer.weights.items():
        direction = normal(*after.shape, seed=3)
        slope = slopes_along(plain_loss, start, {name: direction})["loss"]
        assert_close(
            np.array(((start[name] - after) * direction).sum()), slope, 2e-3, name, floor=0.3
        )
    return operators


@pytest.mark.parametrize(
    ("nodes", "gone", "fused"),
    [
        (f"{ERF} p = Mul(h, s) y = Mul(p, half)", "Div", "gelu"),
        (f"{ERF} p = Mul(half, s) y = Mul(h, p)", "Div", "gelu"),
        (f"{ERF} p = Mul(h, s) y = Mul(p, two)", None, ""),
        (f"{TANH} p = Mul(h, half) y = Mul(p, s)", "Tanh", "gelu"),
        (f"{TANH.replace('three', 'two')} p = Mul(h, half) y = Mul(p, s)", None, ""),
        ("s = Sigmoid(h) y = Mul(h, s)", None, "silu"),
        (
            f"{NORM} a = Mul(n, gain) y = Add(a, bias)",
            "Sqrt",
            "standardizing layer_norm_scale layer_norm_bias",
        ),
        (
            f"{NORM} a = Mul(n, gain) b = Mul(a, bias) y = Add(b, c)",
            "Sqrt",
            "standardizing layer_norm_scale",
        ),
        (f"{RMS} i = Div(one, r) n = Mul(h, i) y = Mul(gain, n)", "Pow", "rms_norm"),
        (f"{RMS} i = Reciprocal(r) n = Mul(i, h) y = Add(n, r)", None, "rms_norm"),
        (f"{RMS} i = Div(two, r) y = Mul(h, i)", None, ""),
        (f"{RMS} y = Div(h, r)", "Pow", "standardizing"),
        (f"{NORM.replace('[-1]', '[0]')} y = Mul(n, gain)", None, ""),
    ],
)
def test_fusions(nodes, gone, fused, forms, native):
    weights = {"w": normal(4, 4), "gain": normal(4), "bias": normal(4, seed=1)}
    model = parse(
        f"g (float[n, 4] x) => (float[n, 4] y) {{ h = MatMul(x, w) {nodes} }}",
        13,
        **weights,
        **NUMBERS,
    )
    assert gone not in check_step(model, normal(6, 4))
    assert forms - {"single run", "scaled sum", "chain"} == set(fused.split())


@pytest.mark.parametrize(
    "layer",
    [
        "ConvTranspose<pads=[1, 0, 2, 1]>(h, dense, b)",
        "ConvTranspose<group=16, strides=[2, 3], pads=[1, 0, 3, 1], output_padding=[1, 0]>(h, w, b)",
    ],
)
def test_blocked_transposed_convolutions(layer):
    weights = {"v": normal(16, 16, 1, 1) / 4, "w": normal(16, 1, 3, 3), "b": normal(16)}
    weights["dense"] = normal(16, 16, 3, 2) / 8
    model = parse(
        f"g (float[n, 16, 7, 6] x) => (float[] y) {{ h = Conv(x, v) y = {layer} }}", **weights
    )
    assert ("ReorderInput" in check_step(model, normal(3, 16, 7, 6))) == HAS_BLOCKED_KERNELS


def test_a_pointwise_convolution_over_a_large_area(forms):
    model = parse(
        "g (float[n, 2, 17, 17] x) => (float[] y) { y = Conv(x, w) }", w=normal(3, 2, 1, 1)
    )
    assert "Gemm" not in check_step(model, normal(2, 2, 17, 17))
    assert "pointwise product" in forms


def test_relu_moves_behind_max_pool(forms):
    model = parse(
        """g (float[n, 1, 6] x) => (float[] y) {
            h = Conv(x, w) r = Relu(h) y = MaxPool<kernel_shape=[3], strides=[2], pads=[1, 1]>(r) }""",
        w=normal(2, 1, 2),
    )
    assert "FusedConv" not in check_step(model, normal(3, 1, 6))
    assert "pool_before_relu" in forms


@pytest.mark.parametrize(
    ("nodes", "form"),
    [
        ("p = Gather(w, picks) y = Add(h, p)", "short table"),
        ("y = RNN<hidden_size=4>(h, v, r)", "hoisted"),
        ("t = Transpose<perm=[0, 2, 1]>(h) y = MatMul(h, t)", "fused transposes"),
    ],
)
def test_other_forms(nodes, form, forms):
    weights = {"w": normal(4, 4), "v": normal(1, 4, 4) / 2, "r": normal(1, 4, 4, seed=1) / 2}
    text = f"g (float[n, 3, 4] x) => (float[] y) {{ h = Conv(x, k) {nodes} }}"
    model = parse(text, k=normal(3, 3, 1) / 2, picks=np.array([1, 1, 3]), **weights)
    check_step(model, normal(2, 3, 4))
    assert form in forms or (form == "fused transposes" and not HAS_BLOCKED_KERNELS)


def test_cross_entropy_is_not_differentiated_through_its_logarithm():
    operators = {timing.operator for timing in onnxgrad.Trainer(mlp()).profile(classification())}
    assert "Softmax" in operators and "Exp" not in operators
