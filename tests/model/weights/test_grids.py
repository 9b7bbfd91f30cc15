"""Quantization-aware training, against the straight-through rule written in NumPy."""

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from onnxgrad import SGD, Trainer, UsageError, apply_state

from ...models import initializers, regression
from ...support import assert_close, normal, parse, run, run_folder

pytestmark = pytest.mark.filterwarnings("ignore::onnxgrad.Notice")
INT4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
BIAS_SCALE = np.float32(1e-3)
# The type and its range, the attributes, and the shape of the scale with how it repeats.
FORMS = {
    "int8": (np.int8, -128, 127, "", (), 1),
    "uint8 by column": (np.uint8, 0, 255, "<axis=1>", (3,), 1),
    "int8 by row": (np.int8, -128, 127, "<axis=0>", (4,), 1),
    "int4 in blocks": (INT4, -8, 7, "<axis=0, block_size=2>", (2, 3), 2),
}


def quantized(form):
    dtype, low, high, attributes, shape, repeats = FORMS[form]
    rng = np.random.default_rng(0)
    levels = rng.integers(low, high + 1, (4, 3))
    levels[0] = low, high, high
    scale = np.asarray(rng.uniform(1, 2, shape) / (high - low), np.float32)
    zero = np.asarray(rng.integers(-2, 3, shape) + (low + high + 1) // 2)
    model = parse(
        f"""g (float[n, 4] x) => (float[n, 3] y) {{
            w = DequantizeLinear{attributes}(q, scale, zero) b = DequantizeLinear(bias, step)
            p = MatMul(x, w) y = Add(p, b) }}""",
        q=levels.astype(dtype),
        scale=scale,
        zero=zero.astype(dtype),
        bias=np.array([100, -200, 0], np.int32),
        step=BIAS_SCALE,
    )
    spread = [
        x[:, None] if shape == (4,) else np.repeat(x, repeats, 0) if shape else x
        for x in (scale, zero)
    ]
    return model, levels, *spread, low, high


@pytest.mark.parametrize("form", FORMS)
def test_a_float_copy_trains_and_the_same_layout_is_saved(form, provider, tmp_path):
    model, levels, scale, zero, low, high = quantized(form)
    trainer = Trainer(model, "mse", SGD(0.2), train="*", provider=provider)
    w, b = (levels - zero) * scale.astype(float), np.array([0.1, -0.2, 0])
    for seed in range(5):
        x, target = regression(seed=seed).values()
        free = np.rint(w / scale) + zero
        error = (
            x @ ((np.clip(free, low, high) - zero) * scale)
            + np.rint(b / BIAS_SCALE) * BIAS_SCALE
            - target
        )
        assert trainer.step({"x": x, "target": target}) == pytest.approx((error**2).mean(), 1e-4)
        w = w - 0.2 * (x.T @ error * 2 / error.size) * ((free >= low) & (free <= high))
        b = b - 0.2 * error.sum(0) * 2 / error.size
    assert_close(trainer.weights["q"], w, 1e-5)
    trainer.save(tmp_path / "tuned.onnx")
    tuned, before = onnx.load(tmp_path / "tuned.onnx"), initializers(model)
    after = initializers(tuned)
    assert tuned.graph.node == model.graph.node
    assert {n: (x.dtype, x.shape) for n, x in after.items()} == {
        n: (x.dtype, x.shape) for n, x in before.items()
    }
    np.testing.assert_array_equal(
        after["q"].astype(int), np.clip(np.rint(w / scale) + zero, low, high)
    )
    assert (after["q"].astype(int) != levels).any() and np.array_equal(
        after["scale"], before["scale"]
    )
    exact = x @ ((after["q"].astype(int) - zero) * scale) + after["bias"] * BIAS_SCALE
    assert_close(trainer.predict({"x": x})["y"], exact, 1e-5)
    assert_close(run(tuned, x=x)["y"], exact, 3e-2)  # onnxruntime may also round the input


def test_the_float_copy_lasts_through_freezing_checkpoints_and_exports(tmp_path):
    model, batches = quantized("int8")[0], [regression(seed=seed) for seed in range(3)]
    trainer, resumed = (Trainer(model, "mse", SGD(0.05), train="q") for _ in range(2))
    trainer.step(batches[0])
    copy = trainer.weights["q"]
    trainer.set_trainable(train="bias")
    trainer.step(batches[1])
    trainer.save_checkpoint(tmp_path / "checkpoint")
    resumed.load_checkpoint(tmp_path / "checkpoint")
    resumed.export(tmp_path / "folder")
    losses, state = run_folder(tmp_path / "folder", batches[2:])
    save_file(state, tmp_path / "folder/new.safetensors")
    apply_state(model, tmp_path / "folder", tmp_path / "applied.onnx")
    resumed.set_trainable(train=["q", "bias"], freeze="q")
    assert resumed.step(batches[2]) == pytest.approx(losses[0], 1e-2)
    resumed.save(tmp_path / "saved.onnx")
    applied, saved = (initializers(tmp_path / name) for name in ("applied.onnx", "saved.onnx"))
    np.testing.assert_array_equal(applied["q"], saved["q"])
    np.testing.assert_allclose(applied["bias"], saved["bias"], atol=1)
    resumed.set_trainable(train="q")
    np.testing.assert_array_equal(resumed.weights["q"], copy)


def test_they_train_only_when_chosen_and_never_with_their_scale():
    model = quantized("int8")[0]
    with pytest.raises(UsageError, match="nothing to train"):
        Trainer(model, "mse")
    with pytest.raises(UsageError, match="cannot both train"):
        Trainer(model, "mse", train=["q", "scale"])
    with pytest.raises(UsageError, match="cannot train 'zero'"):
        Trainer(model, "mse", train="zero")


def test_integers_that_something_else_reads_are_refused():
    model = parse(
        """g (float[n, 4] x) => (float[n, 3] y) {
            a = DequantizeLinear(q, scale) b = Cast<to=1>(q) w = Add(a, b) y = MatMul(x, w) }""",
        q=(normal(4, 3) * 9).astype(np.int8),
        scale=np.float32(0.1),
    )
    with pytest.raises(UsageError, match="nothing reads but DequantizeLinear"):
        Trainer(model, "mse", train="q")


def test_int8_activations_that_the_backward_pass_reshapes(tmp_path):
    """onnxruntime's optimizer makes an invalid graph of these, unless they are dequantized by hand."""
    levels, x, target = (
        (normal(2, 3, 3, 3) * 30).astype(np.int8),
        normal(4, 3, 5, 5),
        normal(4, 2, 3, 3),
    )
    model = parse(
        """g (float[n, 3, 5, 5] x) => (float[n, 2, 3, 3] y) {
            q = QuantizeLinear(x, step, zero) h = DequantizeLinear(q, step, zero)
            w = DequantizeLinear("conv.weight_quantized", scale) y = Conv(h, w) }""",
        17,
        **{"conv.weight_quantized": levels},
        step=np.float32(0.05),
        zero=np.int8(3),
        scale=np.float32(0.01),
    )
    windows = np.lib.stride_tricks.sliding_window_view(np.rint(x / 0.05) * 0.05, (3, 3), (2, 3))
    error = np.einsum("ncxyij,fcij->nfxy", windows, levels * 0.01) - target
    expected = levels * 0.01 - np.einsum("ncxyij,nfxy->fcij", windows, error) * 2 / error.size
    trainer, batch = Trainer(model, "mse", SGD(1), train="*.weight"), {"x": x, "target": target}
    trainer.export(tmp_path)
    trainer.step(batch)
    for weights in (trainer.weights, run_folder(tmp_path, [batch])[1]):
        assert_close(weights["conv.weight_quantized"], expected, 1e-5)
