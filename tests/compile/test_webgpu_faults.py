"""Nodes that WebGPU's own kernels get wrong, against the file on the CPU."""

import numpy as np
import pytest

import onnxgrad

from ..support import assert_close, floats, ints, normal, numeric_gradient, parse, runner

CHANNELS = {"s": normal(3), "b": normal(3, seed=1)}
FAULTS = {
    "grouped": ("Conv<group=2>(x, w)", normal(1, 4, 5, 5), {"w": normal(6, 2, 3, 3)}),
    "padded at the end": (
        "Conv<pads=[0, 0, 1, 1]>(x, w)",
        normal(1, 2, 3, 3),
        {"w": normal(2, 2, 1, 1)},
    ),
    "normalized matrix": (
        "BatchNormalization(x, s, b, b, v)",
        normal(5, 3),
        CHANNELS | {"v": floats(1, 2, 3)},
    ),
    "broadcast": ('Einsum<equation="ij,ij->i">(x, w)', normal(3, 1), {"w": normal(3, 4)}),
    "wrapped and cropped": ('Pad<mode="wrap">(x, p)', normal(5), {"p": ints(-1, 3)}),
    "no axes": ("ReduceSumSquare<noop_with_empty_axes=1>(x)", normal(4), {}),
    "overflow": ("ReduceLogSumExp(x)", normal(4) + 100, {}),
    "scalar bias": ("Gemm(x, w, c)", normal(2, 3), {"w": normal(3, 4), "c": np.float32(2)}),
    "from before the start": (
        "Slice(x, s, e, a, k)",
        normal(4),
        {"s": ints(-9), "e": ints(-20), "a": ints(0), "k": ints(-1)},
    ),
    "scale near 1": (
        'Resize<mode="linear">(x, "", k)',
        normal(1, 1, 3, 3),
        {"k": floats(1, 1, 1.2, 1.2)},
    ),
}


def model_of(node, x, stored):
    return parse(f"g (float{list(x.shape)} x) => (float[] y) {{ y = {node} }}", **stored)


@pytest.mark.parametrize(("node", "x", "stored"), FAULTS.values(), ids=FAULTS)
def test_values_and_gradients_are_right(webgpu, node, x, stored):
    model = model_of(node, x, stored)
    forward = runner(model)
    y = forward({"x": x})["y"]
    seed = normal(*y.shape, seed=2)
    function = onnxgrad.value_and_grad(model, wrt="x", provider=webgpu)
    values, gradients = function({"x": x, "y_seed": seed})
    assert_close(values["y"], y, 1e-5)
    assert_close(gradients["x"], numeric_gradient(forward, {"x": x}, {"y": seed}, "x"), 1e-2)


def test_a_small_variance_beside_a_large_mean(webgpu):
    x = normal(2, 3, 16) + 1000
    model = model_of("InstanceNormalization(x, s, b)", x, CHANNELS)
    values, _ = onnxgrad.value_and_grad(model, wrt="x", provider=webgpu)({"x": x})
    wide = x.astype(float)
    unit = (wide - wide.mean(2, keepdims=True)) / wide.std(2, keepdims=True)
    assert_close(values["y"], unit * CHANNELS["s"][:, None] + CHANNELS["b"][:, None], 1e-3)


@pytest.mark.parametrize(
    "nodes",
    [
        "h = LayerNormalization(x, s)",
        "h = com.microsoft.SkipLayerNormalization<epsilon=1e-5>(x, zeros, s)",
        """m = ReduceMean(x, last) c = Sub(x, m) q = Pow(c, two) v = ReduceMean(q, last)
            e = Add(v, tiny) d = Sqrt(e) u = Div(c, d) p = Mul(u, s) h = Add(p, none)""",
    ],
    ids=["standard", "fused", "written out"],
)
@pytest.mark.parametrize("trained", ["gain", "*"])
def test_layer_normalization_beside_a_large_mean(webgpu, nodes, trained):
    x, s = normal(1, 3, 16) + 1000, normal(16)
    stored = {"s": s, "gain": floats(1), "zeros": 0 * x, "none": 0 * s, "last": ints(-1)}
    stored |= {"two": np.float32(2), "tiny": np.float32(1e-5)}
    text = f"g (float[1, 3, 16] x) => (float[1, 3, 16] y) {{ {nodes} y = Mul(h, gain) }}"
    model = parse(text, domains={"com.microsoft": 1}, **stored)
    wide = x.astype(float)
    y = (wide - wide.mean(2, keepdims=True)) / wide.std(2, keepdims=True) * s
    trainer = onnxgrad.Trainer(model, "mse", train=trained, provider=webgpu)
    assert_close(trainer.predict({"x": x})["y"], y, 1e-3)
    assert trainer.step({"x": x, "target": 0 * x}) == pytest.approx(np.mean(y**2), rel=1e-3)


def test_a_pad_is_not_fused_into_the_faulty_convolution(webgpu):
    model = parse(
        "g (float[n, 3, 4, 4] x) => (float[n, 2, 5, 5] y) { p = Pad(x, q) y = Conv(p, w, b) }",
        q=ints(0, 0, 0, 0, 0, 0, 1, 1),
        w=normal(2, 3, 1, 1),
        b=normal(2),
    )
    feeds = {"x": normal(2, 3, 4, 4)}
    found = onnxgrad.Trainer(model, "mse", provider=webgpu).predict(feeds)["y"]
    assert_close(found, runner(model)(feeds)["y"], 1e-5)
