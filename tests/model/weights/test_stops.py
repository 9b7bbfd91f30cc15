"""Gradients that stop: by name, at a recorded detach, and at a padding row."""

import warnings

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import onnxgrad
from onnxgrad import SGD, Trainer

from ...support import floats, ints, normal, parse, run
from .exports import exported

X, W = floats(0.3, -1.6, 2.2), floats(2, 3, -1)
HEAD = "g (float[3] x) => (float[3] y)"


@pytest.fixture(autouse=True)
def no_other_notices():
    with warnings.catch_warnings():
        warnings.simplefilter("error", onnxgrad.Notice)
        yield


def product():
    return parse(HEAD + "{ h = Mul(x, w) s = Sin(h) y = Mul(h, s) }", w=W)


def slopes(model, **options):
    return onnxgrad.value_and_grad(model, **options)({"x": X})[1]


def test_every_entry_point_stops_at_a_name(cli, tmp_path):
    expected = np.sin(X * W) * W
    assert_allclose(slopes(product(), stop_gradient="s*")["x"], expected, rtol=1e-5)
    added = onnxgrad.add_gradients(product(), seed="ones", stop_gradient=["s"])
    assert_allclose(run(added, x=X)["x_grad"], expected, rtol=1e-5)
    added = onnxgrad.add_tangents(product(), stop_gradient="s")
    assert_allclose(run(added, x=X, x_tangent=X)["y_tangent"], expected * X, rtol=1e-5)
    path = tmp_path / "m.onnx"
    onnx.save(product(), path)
    cli("grad", path, "--seed", "ones", "--stop-gradient", "s", "-o", tmp_path / "g.onnx")
    assert_allclose(run(tmp_path / "g.onnx", x=X)["x_grad"], expected, rtol=1e-5)
    assert "cannot confirm" in cli("check", path, "--stop-gradient", "s").err


@pytest.mark.parametrize(("stop", "other"), [("x", "w"), ("w", "x")])
def test_an_input_or_a_weight_can_be_stopped(stop, other):
    found, h = slopes(product(), stop_gradient=stop), X * W
    assert not found[stop].any()
    assert_allclose(found[other], (np.sin(h) + h * np.cos(h)) * {"x": X, "w": W}[stop], rtol=1e-5)


def test_a_trainer_stops_in_the_model_that_the_key_names():
    def objective(op, models, batch):
        return sum(models[key](x=batch["x"])["y"].sum() for key in "ab")

    models = {"a": product(), "b": product()}
    trainer = Trainer(models, optimizer=SGD(1), objective=objective, stop_gradient="a/s")
    trainer.step({"x": X})
    h = X * W
    assert_allclose(trainer.weights["a/w"], W - np.sin(h) * X, rtol=1e-5)
    assert_allclose(trainer.weights["b/w"], W - (np.sin(h) + h * np.cos(h)) * X, rtol=1e-5)
    with pytest.raises(onnxgrad.UsageError, match="'s' matches no"):
        Trainer(models, objective=objective, stop_gradient="s")


@pytest.mark.parametrize(
    ("nodes", "call", "expected"),
    [
        ("y = Div(x, x)", "div(%x, %detach)", 1 / X),
        ("y = Div(x, x)", "div(%detach_1, %x)", -1 / X),
        ("s = Sin(x) y = Sub(x, s)", "rsub(%detach, %x)", 1 + 0 * X),
        ("s = Sin(x) detach = Identity(s) y = Mul(x, detach)", "mul(%x, %detach)", np.sin(X)),
    ],
)
def test_a_recorded_detach_holds(nodes, call, expected):
    model = exported(f"{HEAD} {{ {nodes} }}", {}, {"y": f"y: {call}"})
    assert_allclose(slopes(model)["x"], expected, rtol=1e-5)
    assert not np.allclose(slopes(model, stop_gradient=False)["x"], expected)


def test_calls_that_were_merged_without_their_detach_are_refused():
    model = exported(
        HEAD + "{ s = Sin(x) sub = Sub(s, x) y = Mul(sub, sub) }",
        {},
        {"sub": "sub: sub(%s, %detach)", "y": "y: mul(%sub, %sub_1)"},
    )
    with pytest.raises(onnxgrad.ModelError, match="optimize=False"):
        slopes(model)


@pytest.mark.parametrize(
    "nodes",
    ["d = Sub(r, x) y = Add(x, d)", "d = Sub(r, x) y = Add(d, x)", "d = Sub(x, r) y = Sub(x, d)"],
)
def test_a_lost_detach_is_put_back_around_a_step_and_else_pointed_out(nodes):
    stepping, smooth = (parse(f"{HEAD} {{ r = {kind}(x) {nodes} }}") for kind in ("Round", "Sin"))
    stepping.producer_name = smooth.producer_name = "pytorch"
    assert_allclose(slopes(stepping)["x"], 1)
    assert not slopes(stepping, stop_gradient=False)["x"].any()
    with pytest.warns(onnxgrad.Notice, match=r"stop_gradient=\['d'\]"):
        slopes(smooth)
    assert_allclose(slopes(smooth, stop_gradient="d")["x"], 1)


@pytest.mark.parametrize("source", ["", "skl2onnx", "dynamo", "gradient"])
def test_a_value_may_cancel_itself_where_no_detach_can_be_lost(source):
    text = HEAD + "{ r = Sin(x) d = Sub(r, x) y = Add(x, d) }"
    calls = {"r": "r: sin(%x)", "d": "d: sub(%r, %x)", "y": "y: add(%x, %d)"}
    model = exported(text, {}, calls if source == "dynamo" else {})
    if source == "gradient":
        for node in model.graph.node:
            node.name = f"/Norm/grad/{node.op_type}"
    elif source != "dynamo":
        model.producer_name = source
    assert_allclose(slopes(model)["x"], np.cos(X), atol=1e-6)


@pytest.mark.parametrize("given", [True, 1, [3], b"s"])
def test_what_is_no_name_is_refused(given):
    with pytest.raises(onnxgrad.UsageError, match="stop_gradient takes"):
        onnxgrad.add_gradients(product(), stop_gradient=given)
    with pytest.raises(onnxgrad.UsageError, match="stop_gradient takes"):
        Trainer(product(), "mse", stop_gradient=given)


def test_an_embedding_whose_table_is_no_matrix_is_refused():
    text = "g (int64[n] i) => (float[n] y) { y = Gather(e, i) }"
    model = exported(text, {"e": "PARAMETER"}, {"y": "y: embedding(%p_e, %i, 1)"}, e=W)
    with pytest.raises(onnxgrad.ModelError, match="not a matrix"):
        Trainer(model, "mse")


def test_a_padding_row_gets_no_gradient_from_its_lookups():
    text, table = "g (int64[n] i) => (float[n, 2] y) { y = Gather(e, i) }", normal(3, 2)
    model = exported(text, {"e": "PARAMETER"}, {"y": "y: embedding(%p_e, %i, 1)"}, e=table)
    indices = ints(0, 1, 1, 2, 2)
    found = run(onnxgrad.add_gradients(model, seed="ones"), i=indices)
    assert_allclose(found["e_grad"], [[1, 1], [0, 0], [2, 2]])
    trainer = Trainer(model, "mse", SGD(1))
    trainer.step((indices, np.zeros((5, 2), "f")))
    assert_allclose(trainer.weights["e"], table * [[0.8], [1], [0.6]], rtol=1e-5)
    with pytest.warns(onnxgrad.Notice, match="padding_idx"):
        Trainer(exported(text, {}, e=table * floats(1, 0, 1)[:, None]), "mse")


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_a_detach_holds_for_an_adapter_too(dtype):
    """Only y = h + h.detach() @ v leads back to the first adapter, by its first term."""
    w, x = np.eye(2, dtype="f2" if dtype == "float16" else "f"), normal(3, 2)
    model = exported(
        f"g ({dtype}[n, 2] x) => ({dtype}[n, 2] y) {{ h = MatMul(x, w) k = MatMul(h, v) y = Add(h, k) }}",
        {"w": "PARAMETER", "v": "PARAMETER"},
        {"k": "k: matmul(%detach, %p_v)"},
        w=w,
        v=2 * w,
    )
    x = x.astype(w.dtype)
    trainer = Trainer(model, "mse", SGD(0.1), lora=onnxgrad.LoRA(rank=2))
    trainer.step((x, 0 * x))  # the second adapter now has a path of its own
    before, slope = trainer.weights, trainer.predict(x)["y"].astype("f") / 3
    trainer.step((x, 0 * x))
    expected = before["w.lora_B"] - 0.1 * (x @ before["w.lora_A"]).T @ slope
    assert_allclose(trainer.weights["w.lora_B"], expected, atol=2e-3)
