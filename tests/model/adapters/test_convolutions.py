"""LoRA on the kernels of convolutions."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import onnxgrad
from onnxgrad import SGD, LoRA, Trainer

from ...models import initializers
from ...support import normal, operators_in, parse, run

KINDS = {
    "Conv<dilations=[2], pads=[1, 2]>": (6, 4, 3),
    "Conv<strides=[2, 1], group=2>": (6, 2, 2, 3),
    'Conv<group=4, auto_pad="SAME_UPPER">': (4, 1, 3, 3),
    "Conv": (2, 4, 2, 1, 2),
    "ConvTranspose<strides=[2, 2], group=2, output_padding=[1, 0]>": (4, 3, 2, 2),
}


def convolution(nodes, x, **weights):
    sizes, unknown = ", ".join(map(str, x.shape[1:])), ", ?" * (x.ndim - 1)
    return parse(f"g (float[n, {sizes}] x) => (float[n{unknown}] y) {{ {nodes} }}", 13, **weights)


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_follows_the_chain_rule_and_is_merged(kind, tmp_path):
    w = normal(*KINDS[kind])
    x = normal(2, 4, *[5] * (w.ndim - 2))

    def forward(kernel):
        return run(convolution(f"y = {kind}(x, w)", x, w=kernel), x=x)["y"]

    model, y = convolution(f"y = {kind}(x, w)", x, w=w), forward(w)
    trainer = Trainer(model, "mse", SGD(0.1), lora=LoRA("w", rank=2, alpha=6))
    down = trainer.weights["w.lora_A"]
    trainer.step((x, 0 * y))
    trainer.save(tmp_path / "saved.onnx")
    # A convolution is linear in its kernel, so one run gives the slope in each element.
    units = np.eye(w.size, dtype="f").reshape(-1, *w.shape)
    slope = np.reshape([2 * (forward(unit) * y).mean() for unit in units], (len(w), -1))
    projected = down @ down.T @ slope if "Transpose" in kind else slope @ down @ down.T
    expected = w - 0.1 * 9 * projected.reshape(w.shape)
    assert_allclose(initializers(tmp_path / "saved.onnx")["w"], expected, atol=1e-4)
    assert operators_in(onnx.load(tmp_path / "saved.onnx")) == operators_in(model)
    assert_allclose(trainer.predict(x)["y"], forward(expected.astype("f")), atol=1e-3)


@pytest.mark.filterwarnings("ignore::onnxgrad.Notice")
def test_an_adapter_stays_beside_a_quantized_kernel(tmp_path):
    x, w = normal(2, 4, 5), (normal(3, 4, 2) * 30).astype(np.int8)
    model = convolution("f = DequantizeLinear(w, s) y = Conv(x, f)", x, w=w, s=np.float32(0.02))
    trainer = Trainer(model, "mse", SGD(0.3), lora=LoRA("w", rank=2))
    losses = [trainer.step((x, normal(2, 3, 4))) for _ in range(5)]
    assert losses[-1] < 0.9 * losses[0]
    trainer.save(tmp_path / "saved.onnx")
    onnx.checker.check_model(tmp_path / "saved.onnx")
    assert_allclose(run(tmp_path / "saved.onnx", x=x)["y"], trainer.predict(x)["y"], atol=1e-5)


def test_a_pattern_that_matches_a_matrix_matches_no_kernel():
    x = normal(2, 4, 5)
    model = convolution("h = Conv(x, k) y = MatMul(h, m)", x, k=normal(3, 4, 2), m=normal(4, 2))
    for targets, adapted in (("*", "m"), ("k*", "k"), (["*", "k"], "km")):
        names = Trainer(model, "mse", lora=LoRA(targets)).weight_shapes
        assert sorted(names) == [f"{w}.lora_{part}" for w in adapted for part in "AB"]


def test_an_integer_convolution_is_refused_with_the_way_out():
    nodes = "q, s, z = DynamicQuantizeLinear(x) i = ConvInteger(q, w, z) y = Cast<to=1>(i)"
    model = convolution(nodes, normal(2, 4, 5), w=np.ones((3, 4, 2), np.uint8))
    with pytest.raises(onnxgrad.UsageError, match="QDQ"):
        Trainer(model, "mse", lora=LoRA("w"))
