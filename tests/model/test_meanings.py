"""A loss reads an output for what it holds. The oracle is NumPy on plain onnxruntime's output."""

import json

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import onnxgrad
from onnxgrad import SGD, Loss, Trainer, losses

from ..support import floats, ints, normal, numeric_gradient, parse, run, runner

X, W = normal(5, 4), normal(4, 3)
LABELS, YES = ints(0, 2, 1, 1, 0), (normal(5, 3) > 0).astype(np.float32)
CONSTANTS = {"one": np.float32(1), "half": np.float32(0.5), "last": ints(1), "first": ints(0)}
CONSTANTS |= {"step": np.float32(1 / 255), "zero": np.uint8(0), "eps": np.float32(1e-7)}
BRANCH = "b () => (float[n, 3] inner) {{ inner = {}(z) }}"
EITHER_WAY = "k = Size(x) c = Cast<to=9>(k) y = If(c) <then_branch={0}, else_branch={0}>"

SOFTMAXES = [
    "y = Softmax(z)",
    "p = Softmax(z) u = Unsqueeze(p, last) y = Flatten(u)",
    "m = ReduceMax(z, last) s = Sub(z, m) e = Exp(s) t = ReduceSum(e, last) y = Div(e, t)",
    "e = Exp(z) t = ReduceSum(e, last) r = Reciprocal(t) y = Mul(r, e)",
    "t = ReduceLogSumExp(z, last) s = Sub(z, t) y = Exp(s)",
    "t = Transpose(z) p = Softmax<axis=0>(t) y = Transpose(p)",
    "p = Softmax(z) h = Mul(z, half) q = Softmax(h) s = Add(p, q) y = Mul(s, half)",
    "p = Softmax(z) y = Clip(p, eps, one)",
    "p = Sigmoid(z) t = ReduceSum(p, last) y = Div(p, t)",
    EITHER_WAY.format(BRANCH.format("Softmax")),
]
SIGMOIDS = [
    "y = Sigmoid(z)",
    "m = Neg(z) e = Exp(m) d = Add(one, e) y = Div(one, d)",
    "e = Exp(z) d = Add(e, one) y = Div(e, d)",
    "h = Mul(z, half) t = Tanh(h) s = Add(t, one) y = Mul(s, half)",
    "p = Sigmoid(z) y = Sub(one, p)",
    "p = Sigmoid(z) u = Unsqueeze(p, first) y = ReduceMean<keepdims=0>(u, first)",
    EITHER_WAY.format(BRANCH.format("Sigmoid")),
]
LOG_SOFTMAXES = ["y = LogSoftmax(z)", "e = Exp(z) t = ReduceSum(e, last) l = Log(t) y = Sub(z, l)"]
LOGITS = ["y = Identity(z)", "y = Tanh(z)", "y = Relu(z)", "p = Sigmoid(z) y = Mul(z, p)"]


def ending_in(tail, w=W):
    text = f"g (float[n, 4] x) => (float[n, 3] y) {{ z = MatMul(x, w) {tail} }}"
    return parse(text, w=w, **{name: x for name, x in CONSTANTS.items() if name in tail})


def log_loss(p):
    return -np.log(p[np.arange(len(p)), LABELS]).mean()


def binary_log_loss(p):
    return -np.log(np.where(YES, p, 1 - p)).mean()


def softmax(z, axis=-1):
    return np.exp(z) / np.exp(z).sum(axis, keepdims=True)


def assert_loss_is(model, loss, target, definition):
    """In the trainer and in a gradient graph, with the slope in the input."""
    forward, batch = runner(model), {"x": X, "target": target}

    def reference(point):
        return {"loss": np.array(definition(forward(point)["y"].astype(float)))}

    expected = reference({"x": X})["loss"]
    assert_allclose(Trainer(model, loss, threads=1).step(batch), expected, rtol=1e-4)
    values, gradients = onnxgrad.value_and_grad(model, wrt="x", loss=loss, threads=1)(batch)
    assert_allclose(values["loss"], expected, rtol=1e-4)
    slopes = numeric_gradient(reference, {"x": X}, {"loss": 1}, "x")
    assert_allclose(gradients["x"], slopes, atol=5e-3)


@pytest.mark.parametrize("tail", SOFTMAXES)
def test_a_softmax_however_it_is_written(tail):
    assert_loss_is(ending_in(tail), "cross_entropy", LABELS, log_loss)


@pytest.mark.parametrize("tail", SIGMOIDS)
def test_a_sigmoid_however_it_is_written(tail):
    assert_loss_is(ending_in(tail), "bce", YES, binary_log_loss)


@pytest.mark.parametrize("tail", LOGITS)
def test_scores_that_are_bounded_in_another_way_are_logits(tail):
    assert_loss_is(ending_in(tail), "nll", LABELS, lambda z: log_loss(softmax(z)))


@pytest.mark.parametrize("tail", LOG_SOFTMAXES)
def test_log_probabilities(tail):
    assert_loss_is(ending_in(tail), "bce_with_logits", YES, lambda y: binary_log_loss(np.exp(y)))


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        ("nll", LABELS),
        ("focal", LABELS),
        ("kl_div", softmax(YES)),
        (Loss("dice", labels=True), LABELS),
        (Loss("cross_entropy", labels=False, label_smoothing=0.1), softmax(YES)),
    ],
)
def test_each_loss_is_the_same_on_all_three(loss, target):
    tails = "y = Identity(z)", "y = Softmax(z)", "y = LogSoftmax(z)"
    first, *others = (
        Trainer(ending_in(tail), loss, threads=1).gradients({"x": X, "target": target})
        for tail in tails
    )
    for value, gradients in others:
        assert_allclose(value, first[0], rtol=1e-5)
        assert_allclose(gradients["w"], first[1]["w"], atol=1e-5)


@pytest.mark.parametrize(
    "tail", [SOFTMAXES[k] for k in (1, 2, 9)] + [SIGMOIDS[k] for k in (1, 5, 6)]
)
def test_a_confident_mistake_keeps_its_gradient(tail):
    z, is_sigmoid = floats(-40, 40, 0), tail in SIGMOIDS
    model = ending_in(tail, np.outer(floats(1, 0, 0, 0), z))
    batch = {"x": floats([1, 0, 0, 0]), "target": floats([1, 0, 1]) if is_sigmoid else ints(0)}
    trainer = Trainer(model, "bce" if is_sigmoid else "cross_entropy", train="w", threads=1)
    loss, gradients = trainer.gradients(batch)
    assert_allclose(loss, (80 + np.log(2)) / 3 if is_sigmoid else 80, rtol=1e-4)
    expected = floats(-1, 1, -0.5) / 3 if is_sigmoid else floats(-1, 1, 0)
    assert_allclose(gradients["w"][0], expected, atol=1e-4)


def test_probabilities_that_were_quantized_are_read_from_before():
    tail = "p = Softmax(z) q = QuantizeLinear(p, step, zero) y = DequantizeLinear(q, step, zero)"
    loss = Trainer(ending_in(tail), threads=1).step({"x": X, "target": LABELS})
    assert_allclose(loss, log_loss(softmax(X @ W)), rtol=1e-5)


def test_a_binary_model_that_stores_each_score_twice():
    text = "g (float[n, 4] x) => (float[n, 2] y) { z = MatMul(x, w) y = Sigmoid(z) }"
    model, labels = parse(text, w=W[:, :1] * floats(-1, 1)), ints(0, 1, 1, 0, 1)
    expected = -np.log(run(model, x=X)["y"][np.arange(5), labels]).mean()
    assert_allclose(Trainer(model).step((X, labels)), expected, rtol=1e-5)


def test_an_objective_reads_a_models_probabilities():
    def objective(op, model, batch):
        return losses.cross_entropy(model(batch["x"])["y"][:, :], batch["target"])

    trainer = Trainer(ending_in(SOFTMAXES[2]), objective=objective, threads=1)
    assert_allclose(trainer.step({"x": X, "target": LABELS}), log_loss(softmax(X @ W)), rtol=1e-5)


def test_a_gradient_in_the_probabilities_is_not_bypassed():
    model = ending_in("p = Softmax(z) y = Identity(p)")
    found = onnxgrad.value_and_grad(model, wrt="p", loss="nll")({"x": X, "target": LABELS})[1]
    assert_allclose(found["p"], -np.eye(3)[LABELS] / softmax(X @ W) / 5, rtol=1e-4)


def test_from_logits_overrides_what_the_graph_shows():
    twice = Loss("cross_entropy", from_logits=True)
    assert_loss_is(ending_in("y = Softmax(z)"), twice, LABELS, lambda p: log_loss(softmax(p)))


def test_boxes_beside_scores_are_refused():
    model = ending_in(
        "a, b = Split<axis=1, num_outputs=2>(z) p = Sigmoid(b) y = Concat<axis=1>(a, p)"
    )
    with pytest.raises(
        onnxgrad.UsageError, match=r"probabilities beside other values.*from_logits"
    ):
        Trainer(model, "bce")


@pytest.mark.parametrize("tail", ["y = Identity(z)", "y = Sigmoid(z)"])
def test_one_score_is_that_of_a_yes(tail):
    model = parse(f"g (float[n, 4] x) => (float[n, 1] y) {{ z = MatMul(x, w) {tail} }}", w=W[:, :1])
    labels, z = ints(0, 1, 1, 0, 1), (X @ W)[:, 0]
    found = Trainer(model, threads=1).evaluate({"x": X, "target": labels})
    assert_allclose(found["loss"], (np.logaddexp(0, z) - z * labels).mean(), rtol=1e-5)
    assert found["accuracy"] == np.mean((z > 0) == labels)


@pytest.mark.parametrize("tail", ["y = Identity(z)", "y = Softmax<axis=1>(z)"])
def test_classes_are_where_the_last_layer_put_them(tail):
    text = f"g (float[n, 2, 3, 3] x) => (float[n, 3, 3, 3] y) {{ z = Conv(x, w) {tail} }}"
    x, w = normal(2, 2, 3, 3), normal(3, 2, 1, 1)
    labels = np.arange(18).reshape(2, 3, 3) % 3
    p = softmax(np.einsum("nchw,kc->nkhw", x, w[..., 0, 0]), 1)
    loss = Trainer(parse(text, w=w), threads=1).step({"x": x, "target": labels})
    assert_allclose(loss, -np.log(np.take_along_axis(p, labels[:, None], 1)).mean(), rtol=1e-5)


@pytest.mark.parametrize("rows", ["n", 1])
@pytest.mark.parametrize("loss", ["ctc", "cross_entropy"])
def test_a_time_major_output(rows, loss):
    head, w, x = f"g (float[{rows}, 4, 4] x)", normal(4, 3), normal(4, 4, 4)
    plain = parse(f"{head} => (float[{rows}, 4, 3] y) {{ y = MatMul(x, w) }}", w=w)
    turned = parse(
        f"{head} => (float[4, {rows}, 3] y) {{ t = Transpose<perm=[1, 0, 2]>(x) y = MatMul(t, w) }}",
        w=w,
    )
    labels = np.arange(16).reshape(4, 4) // 3 % 2 + 1
    target, same = (labels[:, 2:],) * 2 if loss == "ctc" else (labels, labels.T)
    ours, theirs = Trainer(turned, loss, SGD(1.0)), Trainer(plain, loss, SGD(1.0))
    ours.fit({"x": x, "target": same}, 1, 2, shuffle=False)
    theirs.fit({"x": x, "target": target}, 1, 2, shuffle=False)
    assert_allclose(ours.weights["w"], theirs.weights["w"], atol=1e-5)
    assert_allclose(ours.predict(x)["y"].swapaxes(0, 1), theirs.predict(x)["y"], atol=1e-4)


def test_rows_that_only_the_graph_shows_need_a_time_axis():
    text = "g (float[t, n, 4] x) => (float[t, n, 3] y) { h = CumSum(x, zero) y = MatMul(h, w) }"
    model = parse(text, w=W, zero=np.int64(0))
    batch = {"x": normal(4, 4, 4), "target": np.ones((4, 1), int)}
    with pytest.raises(onnxgrad.UsageError, match="time_axis=0"):
        Trainer(model, "ctc").step(batch)
    plain = parse("g (float[n, t, 4] x) => (float[n, t, 3] y) { y = MatMul(x, w) }", w=W)
    expected = Trainer(plain, "ctc").step(batch | {"x": batch["x"].cumsum(0).swapaxes(0, 1)})
    assert_allclose(Trainer(model, Loss("ctc", time_axis=0)).step(batch), expected, rtol=1e-5)


def test_a_loss_on_a_logarithm_that_the_file_rounds_to_infinity():
    model = ending_in("p = Sigmoid(z) y = Log(p)", np.full((4, 3), -5, np.float32))
    batch = {"x": np.ones((1, 4), np.float32), "target": np.zeros((1, 3), np.float32)}
    found = onnxgrad.value_and_grad(model, wrt="w", loss="mse")(batch)[1]
    assert_allclose(found["w"], np.full((4, 3), -40 / 3), rtol=1e-5)


@pytest.mark.parametrize(
    ("tail", "holds", "loss"),
    [
        (SOFTMAXES[2], "probabilities", "cross_entropy"),
        (SIGMOIDS[3], "probabilities", "bce"),
        (LOG_SOFTMAXES[1], "log-probabilities", "cross_entropy"),
        (LOGITS[0], "logits", "cross_entropy"),
        (LOGITS[3], "any numbers", "mse"),
    ],
)
def test_inspect_shows_the_finding(tmp_path, cli, tail, holds, loss):
    onnx.save(ending_in(tail), tmp_path / "m.onnx")
    report = json.loads(cli("inspect", tmp_path / "m.onnx", "--json").out)
    assert report["outputs"][0]["holds"] == holds and f"--loss {loss}" in report["next"][-1]


def test_predict_gives_inner_values():
    model = ending_in("y = Softmax(z)")
    found = Trainer(model).predict(X, 2, outputs=["z", "y"])
    assert_allclose(found["z"], X @ W, atol=1e-5)
    assert_allclose(found["y"], run(model, x=X)["y"], atol=1e-6)


def test_once_a_value_has_a_seed_the_others_add_nothing():
    function = onnxgrad.value_and_grad(ending_in("y = Tanh(z)"), of=["y", "z"], wrt="x")
    assert_allclose(function({"x": X, "z_seed": YES})[1]["x"], YES @ W.T, atol=1e-5)
