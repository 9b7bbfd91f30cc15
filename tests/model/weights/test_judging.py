"""Buffers, merged and tied parameters, and runs that began under the first rules."""

import json
import warnings

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import onnxgrad
from onnxgrad import SGD, Trainer

from ...models import initializers
from ...support import normal, parse, run
from .exports import exported

X, TARGET = normal(3, 4), normal(3, 4, seed=1)
W, ONES = normal(4, 4) / 2, np.ones(4, "f")
HEAD = "g (float[n, 4] x) => (float[n, 4] y)"
P = "PARAMETER"


@pytest.fixture(autouse=True)
def no_other_notices():
    with warnings.catch_warnings():
        warnings.simplefilter("error", onnxgrad.Notice)
        yield


def trained(model, **options):
    return sorted(Trainer(model, "mse", **options).weight_shapes)


def recorded():
    return exported(
        HEAD
        + "{ a = MatMul(x, val_0) b = MatMul(a, val_1) c = Mul(b, s) d = Add(c, mask) y = Add(d, pe) }",
        {"w": P, "r": "BUFFER", "s": P, "mask": P, "pe": "BUFFER"},
        folded={"val_0": ["w"], "val_1": ["r"]},
        val_0=W,
        val_1=normal(4, 4, seed=2),
        s=np.float32(0.7),
        mask=normal(4),
        pe=normal(4, seed=1),
    )


def test_the_exporters_record_decides_and_inspect_says_why(cli, tmp_path):
    assert trained(recorded()) == ["mask", "s", "val_0"]
    assert trained(recorded(), train="pe") == ["pe"]
    onnx.save(recorded(), tmp_path / "m.onnx")
    report = json.loads(cli("inspect", tmp_path / "m.onnx", "--json").out)
    assert "parameter 'w'" in report["weights"][0]["reason"]
    assert "a buffer" in {each["name"]: each["reason"] for each in report["frozen"]}["pe"]
    assert "a parameter, as the exporter recorded" in cli("inspect", tmp_path / "m.onnx").out


ANGLES = np.arange(3)[:, None] * [1, 0.01]
SINES = np.hstack([np.sin(ANGLES), np.cos(ANGLES)]).astype("f")


@pytest.mark.parametrize(
    ("nodes", "value", "trains"),
    [
        ("a = Div(x, k) b = Sub(a, k) d = Div(b, c) y = MatMul(d, w)", normal(4), False),
        ("a = Sub(x, k) d = Mul(a, c) y = MatMul(d, w)", normal(4), False),
        ("d = Mul(x, c) y = MatMul(d, w)", normal(4), True),
        ("h = MatMul(x, w) y = Div(h, c)", normal(4), True),
        ("h = MatMul(x, w) y = Add(h, c)", SINES, False),
        ("h = MatMul(x, w) y = Add(h, c)", normal(3, 4), True),
        ("h = MatMul(x, w) a = Add(h, c) y = Mul(h, a)", np.full((1, 1), 3, "f"), False),
        ("h = MatMul(x, w) a = Add(h, c) y = Relu(a)", np.full(4, 3, "f"), False),
        ("h = MatMul(x, w) y = Add(h, c)", np.full(1, 0.37, "f"), True),
    ],
)
def test_buffers_are_told_by_their_use(nodes, value, trains):
    model = parse(f"{HEAD} {{ {nodes} }}", w=W, c=value, k=np.float32(2))
    assert trained(model) == ["c"] * trains + ["w"]


def test_centres_that_each_input_is_compared_with_train():
    nodes = "u = Unsqueeze(x, last) d = Sub(u, centres) y = MatMul(d, w)"
    model = parse(f"{HEAD} {{ {nodes} }}", w=normal(6), centres=normal(6), last=np.array([-1]))
    assert trained(model) == ["centres", "w"]


def merged():
    return exported(
        HEAD + "{ a = Mul(x, g) t = Tanh(a) b = Mul(t, g) y = Add(b, g) }",
        {"g": P, "h": P},
        {"a": "a: mul(%x, %p_g)", "b": "b: mul(%t, %p_h)", "y": "y: add(%b, 1.0)"},
        g=ONES,
    )


def test_merged_parameters_train_apart_and_a_merged_number_stays(tmp_path):
    trainer = Trainer(merged(), "mse", SGD(1))
    trainer.step((X, TARGET))
    slope = 2 * (np.tanh(X) + 1 - TARGET) / X.size
    g, h = 1 - (slope * X / np.cosh(X) ** 2).sum(0), 1 - (slope * np.tanh(X)).sum(0)
    trainer.save_checkpoint(tmp_path / "run")
    trainer.save(tmp_path / "saved.onnx")
    onnxgrad.apply_state(merged(), tmp_path / "run", tmp_path / "applied.onnx")
    for name in ("saved.onnx", "applied.onnx"):
        assert_allclose(run(tmp_path / name, x=X)["y"], np.tanh(X * g) * h + 1, atol=1e-5)
    assert trained(tmp_path / "saved.onnx") == ["g", "h"]


def test_a_merge_that_cannot_be_undone_is_refused():
    model = exported(HEAD + "{ a = Mul(x, g) y = Mul(a, g) }", {"g": P, "h": P}, g=ONES)
    with pytest.raises(onnxgrad.ModelError, match="'h' as copies"):
        Trainer(model, "mse")


@pytest.mark.parametrize("call", ["linear(%x, %p_w, %p_b)", "addmm(%p_b, %x, %p_w)"])
def test_a_dropped_bias_of_zeros_trains(call):
    model = exported(
        HEAD + "{ y = Gemm<transB=1>(x, w) }",
        {"w": P, "b": P},
        {"y": f"y: {call}"},
        w=W,
    )
    trainer = Trainer(model, "mse", SGD(1))
    trainer.step((X, TARGET))
    assert_allclose(trainer.weights["b"], -2 * (X @ W.T - TARGET).sum(0) / X.size, atol=1e-6)


def twice(second, value):
    return parse(f"{HEAD} {{ h = MatMul(x, w) y = MatMul(h, {second}) }}", w=W, **{second: value})


def test_a_folded_transpose_is_tied_and_a_named_one_is_not(tmp_path):
    trainer = Trainer(twice("val_1", W.T), "mse", SGD(1))
    trainer.step((X, TARGET))
    trainer.save(tmp_path / "saved.onnx")
    slope = 2 * (X @ W @ W.T - TARGET) / X.size
    expected, saved = W - X.T @ slope @ W - slope.T @ X @ W, initializers(tmp_path / "saved.onnx")
    assert_allclose(saved["w"], expected, atol=1e-5)
    assert_allclose(saved["val_1"], expected.T, atol=1e-5)
    assert trained(twice("decoder", W.T)) == ["decoder", "w"]


def test_a_tie_between_two_modules_is_pointed_out():
    model = parse(HEAD + "{ h = MatMul(x, val_0) y = MatMul(h, val_1) }", val_0=W, val_1=W.T)
    for node, name in zip(model.graph.node, ["/enc/MatMul", "/dec/MatMul"], strict=True):
        node.name = name
    with pytest.warns(onnxgrad.Notice, match="so they stay tied"):
        assert len(trained(model)) == 1


@pytest.mark.parametrize(("source", "count"), [("table", 1), ("out", 2)])
def test_the_record_says_whether_an_embedding_is_tied(source, count):
    model = exported(
        "g (int64[n] x) => (float[n, 4] y) { h = Gather(table, x) y = MatMul(h, val_0) }",
        dict.fromkeys(["table", source], P),
        folded={"val_0": [source]},
        table=W,
        val_0=W.T,
    )
    assert len(trained(model)) == count


def test_a_weight_that_was_folded_for_each_call_trains_as_one():
    model = exported(
        HEAD + "{ h = MatMul(x, val_0) y = MatMul(h, val_1) }",
        {"w": P},
        folded={"val_0": ["w"], "val_1": ["w"]},
        val_0=W,
        val_1=W,
    )
    assert trained(model) == ["val_0"]


def test_a_copy_in_another_order_is_refused():
    model = twice("val_1", W[::-1])
    model.producer_name = "pytorch"
    with pytest.raises(onnxgrad.ModelError, match="'w', 'val_1' seem to be one parameter"):
        Trainer(model, "mse")
    assert list(Trainer(model, "mse", train=["w", "val_1"]).weight_shapes) == ["w", "val_1"]


def pipeline():
    model = parse(HEAD + "{ a = Mul(x, s) y = MatMul(a, w) }", s=normal(4), w=W)
    model.producer_name = "skl2onnx"
    return model
