"""Head(n, replace=True), against NumPy and plain onnxruntime."""

import warnings

import numpy as np
import onnx
import pytest

import onnxgrad
from onnxgrad import SGD, Head, LoRA, Loss, Notice, Trainer, UsageError
from onnxgrad.files.tensor_files import read_tensors

from ...support import ints, normal, operators_in, parse, run, run_folder

X, TARGET = normal(6, 4), ints(0, 1, 2, 2, 1, 0)
STORED = {
    "V": normal(4, 5),
    "W": normal(5, 7),
    "Wt": normal(7, 5),
    "K": normal(7, 5, 1, 1),
    "K3": normal(7, 5, 3, 3),
    "b": normal(7),
    "half": normal(5, 7, dtype=np.float16),
    "codes": (normal(5, 7) * 30).astype(np.int8),
    "bytes": (normal(5, 7) * 30 + 128).astype(np.uint8),
    "step": np.float32(0.001),
    "zero": np.uint8(0),
    "two": np.float32(2),
    "image": ints(-1, 5, 1, 1),
    "matrix": ints(5, 7),
    "rows": ints(-1, 7),
    "free": ints(0, -1),
    "seven": ints(7),
    "sides": ints(2, 3),
    "first": ints(0),
    "k2": ints(2),
    "k5": ints(5),
}
CONV = "i = Reshape(h, image) c = Conv(i, K, b)"
QDQ = "q = QuantizeLinear(z, step, zero) y = DequantizeLinear(q, step, zero)"


def classifier(tail, outputs="float[N, 7] y", **settings):
    text = f"g (float[N, 4] x) => ({outputs}) {{ a = MatMul(x, V) h = Tanh(a) {tail} }}"
    read = {name for node in parse(text).graph.node for name in node.input}
    return parse(text, **settings, **{n: a for n, a in STORED.items() if n in read})


def replacing(model, *arguments, on=None, **options):
    with warnings.catch_warnings(action="error", category=Notice):
        return Trainer(model, *arguments, head=Head(3, on, replace=True), **options)


def logits_of(weights):
    weight = weights["head.weight"]
    weight = weight.reshape(3, 5).T if weight.ndim > 2 else weight
    return np.tanh(X @ weights["V"]) @ weight + weights["head.bias"]


def softmax(z):
    return np.exp(z) / np.exp(z).sum(-1, keepdims=True)


def saved(trainer, tmp_path):
    trainer.save(tmp_path / "saved.onnx")
    model = onnx.load(tmp_path / "saved.onnx")
    onnx.checker.check_model(model, full_check=True)
    return model


def stored_in(model):
    return {tensor.name for tensor in model.graph.initializer}


def same(z):
    return z


TAILS = {
    "y = Gemm<transB=1, alpha=0.5, beta=2.0>(h, Wt, b)": same,
    "y = Gemm(h, W)": same,
    "t = Transpose(h) y = Gemm<transA=1>(t, W, b)": same,
    "y = MatMul(h, W)": same,
    "w = Transpose(Wt) z = MatMul(h, w) y = Add(b, z)": same,
    "w = Cast<to=1>(half) y = MatMul(h, w)": same,
    "w = Reshape(Wt, matrix) y = Gemm(h, w, b)": same,
    f"w = DequantizeLinear(codes, step) z = Gemm(h, w, b) {QDQ}": same,
    "u, s, o = DynamicQuantizeLinear(h) m = MatMulInteger(u, bytes, o) f = Cast<to=1>(m)"
    " r = Mul(s, step) z = Mul(f, r) y = Add(z, b)": same,
    f"{CONV} y = Flatten(c)": same,
    f"{CONV} y = Squeeze(c, sides)": same,
    f"{CONV} y = Reshape(c, free)": same,
    f"{CONV} r = Relu(c) p = GlobalAveragePool(r) y = Reshape(p, rows)": same,
    f"{CONV} n = Shape<end=1>(c) s = Concat<axis=0>(n, seven) y = Reshape(c, s)": same,
    f"{CONV} s = Softmax<axis=1>(c) y = Reshape(s, rows)": softmax,
    "z = Gemm(h, W, b) y = Softmax(z)": softmax,
    f"g = Gemm(h, W, b) z = Softmax(g) {QDQ}": softmax,
    "z = Gemm(h, W, b) y = LogSoftmax(z)": lambda z: np.log(softmax(z)),
}


@pytest.mark.parametrize("tail", TAILS)
def test_the_new_layer_trains_on_cross_entropy_and_the_old_one_is_gone(tail, tmp_path):
    model = onnx.shape_inference.infer_shapes(classifier(tail))
    trainer = replacing(model, optimizer=SGD(0.5))
    before = trainer.weights
    assert set(before) == {"V", "head.weight", "head.bias"}
    p = softmax(logits_of(before))
    loss = trainer.step({"x": X, "target": TARGET})
    assert loss == pytest.approx(-np.log(p[range(6), TARGET]).mean(), rel=1e-5)
    change = before["head.bias"] - trainer.weights["head.bias"]
    np.testing.assert_allclose(change, 0.5 * (p - np.eye(3)[TARGET]).mean(0), atol=1e-6)

    model = saved(trainer, tmp_path)
    assert [(y.name, y.type.tensor_type.shape.dim[1].dim_value) for y in model.graph.output] == [
        ("y", 3)
    ]
    assert not stored_in(model) & {"W", "Wt", "K", "b", "half", "codes", "bytes", "step", "rows"}
    expected = TAILS[tail](logits_of(trainer.weights))
    np.testing.assert_allclose(run(model, x=X)["y"], expected, atol=1e-5)
    np.testing.assert_allclose(trainer.predict({"x": X})["y"], expected, atol=1e-5)


def test_onnxruntimes_own_rounding_nodes_go_too(tmp_path):
    rounding = QDQ.replace("= ", "= com.microsoft.")
    trainer = replacing(classifier(f"z = Gemm(h, W, b) {rounding}", domains={"com.microsoft": 1}))
    w, h = trainer.weights, np.tanh(X @ STORED["V"])
    got = run(saved(trainer, tmp_path), x=X)["y"]
    np.testing.assert_allclose(got, h @ w["head.weight"] + w["head.bias"], atol=1e-5)


def test_scores_of_one_pixel_take_plain_labels():
    model = classifier("i = Reshape(h, image) y = Conv(i, K, b)", "float[N, 7, 1, 1] y")
    scores, labels = softmax(run(model, x=X)["y"][:, :, 0, 0]), np.arange(len(X)) % 7
    loss = Trainer(model).evaluate({"x": X, "target": labels})["loss"]
    assert loss == pytest.approx(-np.log(scores[np.arange(len(X)), labels]).mean(), 1e-5)


def test_a_layer_that_computes_in_integers(tmp_path):
    tail = "u = QuantizeLinear(h, step, zero) q = QLinearMatMul(u, step, zero, bytes, step, zero, step, zero)"
    trainer = replacing(classifier(f"{tail} y = DequantizeLinear(q, step, zero)"), freeze="V")
    w, h = trainer.weights, np.rint(np.tanh(X @ STORED["V"]) * 1000).clip(0, 255) / 1000
    got = run(saved(trainer, tmp_path), x=X)["y"]
    np.testing.assert_allclose(got, h @ w["head.weight"] + w["head.bias"], atol=1e-3)


def test_an_old_file_with_class_names_and_weights_among_its_inputs(tmp_path):
    model = classifier(
        f"{CONV} s = Softmax(c) y = Identity(s)", "float[N, 7, 1, 1] y", opset=7, ir_version=3
    )
    for tensor in model.graph.initializer:
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        )
    onnx.helper.set_model_props(model, {"names": "{0: 'cat'}", "id2label": "{}", "author": "me"})
    trainer = replacing(model, Loss("cross_entropy", class_axis=1))
    p = softmax(logits_of(trainer.weights))
    loss = trainer.evaluate({"x": X, "target": TARGET.reshape(6, 1, 1)})["loss"]
    assert loss == pytest.approx(-np.log(p[range(6), TARGET]).mean(), rel=1e-5)
    model = saved(trainer, tmp_path)
    assert {x.name for x in model.graph.input} == {"x", "V", "image", "head.weight", "head.bias"}
    assert [entry.key for entry in model.metadata_props] == ["author"]
    np.testing.assert_allclose(run(model, x=X)["y"].squeeze(), p, atol=1e-5)


def test_float16_and_an_old_layer_that_is_called_head(tmp_path):
    model = parse(
        "g (float16[N, 5] x) => (float16[N, 7] y) { z = MatMul(x, W) y = Softmax(z) }",
        W=STORED["half"],
    )
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "head.weight"
    trainer, x = replacing(model), normal(6, 5, dtype=np.float16)
    trainer.step({"x": x, "target": TARGET})
    w, model = trainer.weights, saved(trainer, tmp_path)
    got = run(model, x=x)["y"]
    assert got.dtype == np.float16 and stored_in(model) == {"head.weight", "head.bias"}
    np.testing.assert_allclose(got, softmax(x @ w["head.weight"] + w["head.bias"]), atol=3e-3)


@pytest.mark.parametrize("rows, classes", [(7, 7), (1, 1), (1, 7)])
def test_a_fixed_batch_as_long_as_the_old_classes(rows, classes, tmp_path):
    model = parse(
        f"g (float[{rows}, 5, 1, 1] x) => (float[{rows}, {classes}] y)"
        " { c = Conv(x, K) y = Reshape(c, shape) }",
        K=normal(classes, 5, 1, 1),
        shape=ints(rows, classes),
    )
    assert run(saved(replacing(model), tmp_path), x=normal(rows, 5, 1, 1))["y"].shape == (rows, 3)


def test_labels_features_and_a_temperature_stay(tmp_path):
    model = classifier(
        "g = Gemm(h, W, b) z = Div(g, two) y = Softmax(z) label = ArgMax<axis=1, keepdims=0>(y)"
        " top, best = TopK(y, k2)",
        "int64[N] label, float[N, 5] h, float[N, 2] top, float[N, 7] y, float[N, 7] z",
    )
    trainer = replacing(model)
    p = softmax(logits_of(trainer.weights) / 2)
    loss = trainer.evaluate({"x": X, "target": TARGET})["loss"]
    assert loss == pytest.approx(-np.log(p[range(6), TARGET]).mean(), rel=1e-5)
    got = run(saved(trainer, tmp_path), x=X)
    assert (got["label"] == p.argmax(1)).all() and got["z"].shape == (6, 3)
    np.testing.assert_allclose(got["top"], np.sort(p)[:, :0:-1], atol=1e-5)


def test_other_losses_read_the_probabilities():
    trainer, target = replacing(classifier("z = MatMul(h, W) y = Softmax(z)"), "mse"), normal(6, 3)
    expected = np.mean((softmax(logits_of(trainer.weights)) - target) ** 2)
    assert trainer.evaluate({"x": X, "target": target})["loss"] == pytest.approx(expected, rel=1e-5)


def test_on_chooses_among_layers_and_a_shared_weight_stays(tmp_path):
    model = classifier("y = Gemm(h, W, b) other = MatMul(h, W)", "float[N, 7] y, float[N, 7] other")
    with pytest.raises(UsageError, match=r"say whose last layer.*'y', 'other'"):
        replacing(model)
    new = saved(replacing(model, on="y", freeze="W"), tmp_path)
    assert stored_in(new) == {"V", "W", "head.weight", "head.bias"}
    np.testing.assert_array_equal(run(new, x=X)["other"], run(model, x=X)["other"])


@pytest.mark.parametrize(
    "tail, outputs, message",
    [
        ("y = Erf(h)", "float[N, 5] y", "Erf node 'y' makes 'y', and is not a Gemm"),
        (
            "i = Reshape(h, image) y = Conv<pads=[1,1,1,1]>(i, K3)",
            "float[N, 7, 1, 1] y",
            "not a 1x1",
        ),
        ("t = Transpose(h) y = MatMul(h, t)", "float[N, N] y", "does not multiply by a stored"),
        (
            "z = MatMul(h, W) y = Mul(z, b)",
            "float[N, 7] y",
            "Mul node 'y' combines its scores with 'b'",
        ),
        ("z = MatMul(h, W) s = Softmax(z) y = Mul(s, two)", "float[N, 7] y", "changes the probab"),
        ("y = MatMul(h, W) t, i = TopK(y, k5)", "float[N, 7] y, int64[N, 5] i", "TopK lists 5"),
        (
            "y = MatMul(h, W) q = QuantizeLinear(y, step)",
            "float[N, 7] y, uint8[N, 7] q",
            "as integers",
        ),
        (
            "y = MatMul(h, W) i = ArgMax<axis=1>(y) name = Gather(rows, i)",
            "float[N, 7] y, int64[N, 1] name",
            "Gather node 'name' comes after it",
        ),
        ("z = MatMul(h, W) y = ReduceMax(z)", "float[1, 1] y", "no score for each class"),
    ],
)
def test_what_cannot_be_replaced_is_named(tail, outputs, message):
    with pytest.raises(UsageError, match=message):
        replacing(classifier(tail, outputs))


@pytest.mark.parametrize("option", [{"pooling": "max"}, {"mask": "m"}])
def test_options_without_effect_are_refused(option):
    with pytest.raises(UsageError, match="no use for a pooling or a mask"):
        Head(3, replace=True, **option)


def test_with_lora_through_a_checkpoint_an_export_and_apply(tmp_path):
    model, batch = classifier("z = Gemm(h, W, b) y = Softmax(z)"), {"x": X, "target": TARGET}
    first, second = (replacing(model, optimizer=SGD(0.5), lora=LoRA("*", 2)) for _ in "12")
    assert set(first.weights) == {"V.lora_A", "V.lora_B", "head.weight", "head.bias"}
    first.step(batch)
    first.save_checkpoint(tmp_path / "run")
    first.export(tmp_path / "step")
    expected = first.predict({"x": X})["y"]
    for state in ("run", "step/state.safetensors"):
        onnxgrad.apply_state(model, tmp_path / state, tmp_path / "applied.onnx")
        np.testing.assert_allclose(run(tmp_path / "applied.onnx", x=X)["y"], expected, atol=1e-6)
    assert operators_in(saved(first, tmp_path)) == ["MatMul", "Tanh", "MatMul", "Add", "Softmax"]
    second.load_checkpoint(tmp_path / "run")
    losses = [first.step(batch) for _ in range(2)]
    assert [second.step(batch) for _ in range(2)] == losses
    np.testing.assert_allclose(run_folder(tmp_path / "step", [batch] * 2)[0], losses, rtol=1e-5)
    with pytest.raises(UsageError, match="'W' takes no adapter"):
        replacing(model, lora=LoRA("W"))


def test_the_recipe_of_an_added_head_is_as_in_earlier_checkpoints(tmp_path):
    Trainer(classifier("y = MatMul(h, W)"), head=Head(3)).save_checkpoint(tmp_path / "run")
    recipe = read_tensors(tmp_path / "run")[1]["adaptation"]["head"]
    assert recipe == {"outputs": 3, "on": None, "pooling": "mean", "mask": None}
