"""LoRA and heads."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import onnxgrad
from onnxgrad import Head, LoRA, Trainer

from ...models import initializers, language_model, mlp, mlp_loss_and_gradients, regression, tokens
from ...support import floats, normal, operators_in, parse, run

pytestmark = pytest.mark.filterwarnings("ignore::onnxgrad.Notice")


def test_lora_starts_as_the_model_and_follows_the_chain_rule():
    trainer = Trainer(mlp(), "mse", onnxgrad.SGD(1), lora=LoRA("w1", rank=2, alpha=6))
    down = trainer.weights["w1.lora_A"]
    loss, gradients = mlp_loss_and_gradients(initializers(mlp()), **regression())
    assert trainer.step(regression()) == pytest.approx(loss, rel=1e-5)
    assert list(trainer.weights) == ["w1.lora_A", "w1.lora_B"]
    assert_allclose(trainer.weights["w1.lora_B"], -3 * down.T @ gradients["w1"], atol=1e-5)


def test_a_rank_in_place_of_the_targets_is_named():
    with pytest.raises(onnxgrad.UsageError, match="write rank=2"):
        LoRA(2)


INT8 = np.clip(normal(4, 3) * 40, -63, 63).astype(np.int8)
QUANTIZED = {"s": np.float32(0.02), "z": np.int8(0), "xs": np.float32(0.03), "xz": np.uint8(128)}
PRODUCTS = {
    "y = Gemm<transB=1, alpha=0.5>(x, w)": {"w": normal(3, 4)},
    "t = Transpose(x) y = Gemm<transA=1>(t, w)": {"w": normal(4, 3)},
    "t = Transpose(w) y = MatMul(x, t)": {"w": normal(3, 4)},
    "p = MatMul(x, w) m = ReduceMean(w) y = Add(p, m)": {"w": normal(4, 3)},
    "f = DequantizeLinear(w, s, z) y = MatMul(x, f)": {"w": INT8, **QUANTIZED},
    """q, qs, qz = DynamicQuantizeLinear(x) both = Mul(qs, s) i = MatMulInteger(q, w, qz, z)
    f = Cast<to=1>(i) y = Mul(f, both)""": {"w": INT8, **QUANTIZED},
    """q = QuantizeLinear(x, xs, xz) i = QLinearMatMul(q, xs, xz, w, s, z, xs, xz)
    y = DequantizeLinear(i, xs, xz)""": {"w": INT8, **QUANTIZED},
}


@pytest.mark.parametrize("nodes", PRODUCTS)
def test_a_saved_adapter_computes_what_was_trained(tmp_path, nodes):
    model = parse(f"g (float[n, 4] x) => (float[n, 3] y) {{ {nodes} }}", 13, **PRODUCTS[nodes])
    trainer, batch = (
        Trainer(model, "mse", onnxgrad.Adam(0.03), lora=LoRA(rank=2, alpha=4)),
        regression(),
    )
    losses = [trainer.step(batch) for _ in range(30)]
    assert losses[-1] < 0.8 * losses[0]
    trainer.save(tmp_path / "tuned.onnx")
    saved = onnx.load(tmp_path / "tuned.onnx")
    onnx.checker.check_model(saved)
    quantized = "s" in PRODUCTS[nodes]
    assert (operators_in(saved) == operators_in(model)) == (
        not quantized and "ReduceMean" not in nodes
    )
    assert_allclose(
        run(saved, x=batch["x"])["y"], trainer.predict(batch)["y"], atol=0.07 if quantized else 1e-5
    )
    if quantized and not nodes.startswith("f = DequantizeLinear"):
        with pytest.raises(onnxgrad.UsageError, match=r"it is int8.*Use LoRA"):
            Trainer(model, "mse", train="w")


@pytest.mark.parametrize("opset", [12, 13, 21])
@pytest.mark.parametrize("pooling", ["mean", "max", "first", "none"])
def test_a_head_pools_the_real_tokens(tmp_path, pooling, opset):
    model, batch = language_model(opset), tokens()
    batch["target"] = batch["ids"] % 2 if pooling == "none" else batch["ids"][:, 0] % 2
    trainer = Trainer(
        model, optimizer=onnxgrad.Adam(0.05), head=Head(2, "h", pooling), lora=LoRA("*.query.*")
    )
    losses = [trainer.step(batch) for _ in range(20)]
    assert losses[-1] < losses[0]
    trainer.save(tmp_path / "tuned.onnx")
    onnx.checker.check_model(tmp_path / "tuned.onnx")
    w, real = initializers(tmp_path / "tuned.onnx"), batch["attention_mask"][..., None] > 0
    h = np.tanh(w["table"][batch["ids"]] @ w["val_1"] + w["layer.query.bias"])
    pooled = {
        "mean": h.mean(1, where=real),
        "max": h.max(1, where=real, initial=-9),
        "first": h[:, 0],
        "none": h,
    }
    found = run(tmp_path / "tuned.onnx", ids=batch["ids"], attention_mask=batch["attention_mask"])
    assert list(found) == ["scores", "logits"]
    assert_allclose(found["logits"], pooled[pooling] @ w["head.weight"] + w["head.bias"], atol=1e-5)


def test_a_head_on_feature_maps():
    model = parse("g (float[n, 2, h, w] x) => (float[n, 2, h, w] y) { y = Mul(x, k) }", k=floats(2))
    trainer, x = Trainer(model, head=Head(3)), normal(5, 2, 4, 3)
    expected = 2 * x.mean((2, 3)) @ trainer.weights["head.weight"] + trainer.weights["head.bias"]
    assert_allclose(trainer.predict(x)["logits"], expected, atol=1e-6)
