"""NumPy's notation on an objective's tensors gives NumPy's values, and gradients that fit them."""

import numpy as np
import pytest

import onnxgrad
from onnxgrad.rulekit import Builder

from ..support import assert_close, ints, normal, numeric_gradient, parse

X = normal(4, 3, 5, dtype=float)
GIVEN = {"i": ints(2, -1, 0, 2), "j": ints(1, 0, -2, 2), "m": np.array([True, False, True, True])}

EXPRESSIONS = """
    x ** 2 | 2 ** x | abs(x) ** 1.5 | abs(x) ** x | -x | x % 0.7 | x // 0.7 + x | 1 / (2 + abs(x))
    x * (x > 0) | x[:, 0, 0] * (i == 2) | x[:, 0, 0] * (i != j) | x[:, 0, 0] * (m ^ (i > 0))
    x[:, 0, 0] * (i / 2) | x[:, 0, 0] * (i // 2) | x[:, 0, 0] * (i % 3) | x[:, 0, 0] + i * 0.5
    x[:, 0, 0] * (m + m) | x[:, 0, 0] * (1 - m) | x * m.sum() | x * m.mean() | x * i.mean() | x * m.max()
    x.T | x[0].T | x[0, 0].T | np.ones((2, 3)) @ x | x.reshape(-1, 5) | x.reshape((x.shape[0], -1))
    x / x.shape[0] | x * x.astype(int) | x * m.astype(float)[:, None, None]
    x.sum() | x.sum(1) | x.sum((0, -1), keepdims=True) | x.sum(()) | x.mean(axis=-1) | x.mean()
    x.max() | x.max(axis=1, keepdims=True) | x.min((0, 2)) | x.min(0)
    x[1] | x[-1, 2] | x[1:] | x[:, :-1] | x[::-1] | x[3:0:-2] | x[..., 1::2] | x[-9:9] | x[2:2].sum() + x
    x[None] | x[:, None, 1] | x[..., None, 0] | x[...] | x[:, 1, ..., None] | x[: i[0]] | x[i[0]]
    x[i] | x[:, j] | x[[0, 0, 3]] | x[i, j] | x[:, j, i] | x[i, :, j] | x[0, :, j] | x[:, 1, j]
    x[i[:, None], j] | x[i, None, j] | x[1:, j[None], 2] | x[m] | x[x > 0] | x[m, 1] | x[:, x[0] > 0]
    x[i, ..., j] | x[:, j, ..., i] | sum(x[0]) | x[-9::-1].sum() + x | x[-3::-1]
    x[:, 0, 0] * (i & j) | x[:, 0, 0] * (i ^ ~j) | x * (m[None] @ m[:, None])[0, 0]
"""


@pytest.mark.parametrize("specialized", [0, 1])
@pytest.mark.parametrize("line", EXPRESSIONS.strip().splitlines(), ids=str.strip)
def test_value_and_gradient(monkeypatch, line, specialized):
    monkeypatch.setattr("onnxgrad.engine.stepper.MOST_SPECIALIZED", specialized)
    model = parse(
        "g (double[n, 3, 5] x) => (double[n, 3, 5] y) { y = Add(x, w) }", w=np.zeros_like(X)
    )
    for text in line.split(" | "):
        expected = eval(text.strip(), {"np": np, "x": X, **GIVEN})
        seed = normal(*np.shape(expected), seed=1, dtype=float)

        def objective(op, model, batch, text=text, seed=seed):
            model(batch["x"])  # tells the sizes that the file fixes
            given = {name: batch[name] for name in GIVEN}
            x = batch["x"] + op.reshape_like(model.weights["w"], batch["x"])
            y = eval(text.strip(), {"np": np, "x": x, **given})
            assert y.ndim == seed.ndim, text
            return {"loss": (y * seed).sum(), "size": op.Size(y)}

        def weighted(point, text=text, seed=seed):
            return {"y": np.array((eval(text.strip(), {"np": np, **point, **GIVEN}) * seed).sum())}

        trainer = onnxgrad.Trainer(model, objective=objective, optimizer=onnxgrad.SGD(1), train="w")
        (entry,) = trainer.fit([{"x": X, **GIVEN}], 1)
        assert entry["size"] == np.size(expected), text
        assert entry["loss"] == pytest.approx((expected * seed).sum(), abs=1e-9), text
        assert_close(
            -trainer.weights["w"], numeric_gradient(weighted, {"x": X}, {"y": 1}, "x"), 1e-6, text
        )


def test_a_loss_function_masks_with_not_equal():
    model = parse("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    function = onnxgrad.value_and_grad(model, loss=lambda op, y, t: (y - t) ** 2 * (t != 9))
    assert function({"x": [3, 5], "target": [1, 9]})[0]["loss"] == 8


def test_a_rule_keeps_integer_division_and_can_look_for_a_tensor_in_a_list():
    op = Builder()
    a, b, c = (op.distinct(op.constant(value)) for value in ([1.0, 2.0], [1.0, 2.0], [1, 2, 3]))
    assert (op.constant(-7) / 2).const == -3
    assert a in [c, b, a] and b not in [a, c, None] and [c, a].index(a) == 1
    assert (a == b).dtype == bool
