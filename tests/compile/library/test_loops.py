"""Recurrence against onnxruntime's Loop."""

import numpy as np
import pytest

import onnxgrad
from onnxgrad.errors import RunError
from onnxgrad.graph.control import Trip

from ...models import assert_same_weights
from ...support import normal, parse
from .passes import compare, sessions

pytestmark = pytest.mark.usefixtures("with_products")


@pytest.mark.parametrize(("rows", "hidden"), [(5, 7), (19, 24), (13, 400)])
@pytest.mark.parametrize(
    ("layer", "gates"),
    [
        ("RNN<>", 1),
        ("LSTM<>", 4),
        ('LSTM<direction="reverse", clip=0.8,>', 4),
        ("GRU<>", 3),
        ("GRU<linear_before_reset=1,>", 3),
    ],
)
def test_recurrent_layers_train_as_without_the_library(monkeypatch, layer, gates, rows, hidden):
    node = layer.replace(">", f"hidden_size={hidden}>")
    model = parse(
        f"g (float[t, n, 6] x) => (float[t, 1, n, {hidden}] y) {{ y = {node}(x, w, r, b) }}",
        w=normal(1, gates * hidden, 6) / 2,
        r=normal(1, gates * hidden, hidden) / np.float32(hidden**0.5),
        b=normal(1, 2 * gates * hidden) / 4,
    )
    batches = [
        {"x": normal(t, rows, 6), "target": normal(t, 1, rows, hidden)} for t in (4, 4, 1, 3)
    ]

    def trained():
        trainer = onnxgrad.Trainer(model, "mse", onnxgrad.SGD(1), threads=2)
        operators = {timing.operator for timing in trainer.profile(batches[0])}
        return [trainer.step(batch) for batch in batches], trainer.weights, operators

    losses, weights, operators = trained()
    assert "Recurrence" in operators and "Identity" not in operators  # which any Loop has
    monkeypatch.setenv("ONNXGRAD_NATIVE", "0")
    expected, expected_weights, operators = trained()
    assert "Identity" in operators and losses == pytest.approx(expected, rel=1e-5)
    assert_same_weights(weights, expected_weights, 1e-5)


def looped(body):
    def build(op, h, xs, w, own):
        def step(trip, state):
            new = op.assume(body(op, state[0], op.Gather(xs, trip), w, own), h)
            return Trip([new, new * state[1]], [new, state[0], new])

        first, second, *stacks = op.loop(op.scalar(op.dim(xs, 0)), [h, own], step)
        return [first, second, op.flip(stacks[0], [0]), *stacks[1:]]

    return build


def arrays(trips=3, rows=14):
    return normal(rows, 14), normal(trips, rows, 14), normal(14, 14) / 4, normal(rows, 14, seed=2)


@pytest.mark.parametrize(
    ("body", "suits"),
    [
        (lambda op, h, x, w, own: op.Tanh(h @ w + x) * own, True),
        (lambda op, h, x, w, own: op.Softmax(op.Gemm(h, w, transB=1) + x, axis=-1), True),
        # Each of these mixes the rows, or has no fixed matrix.
        (lambda op, h, x, w, own: op.Tanh(w @ h + x), False),
        (lambda op, h, x, w, own: op.Tanh(op.Gemm(h, w, transA=1) + x), False),
        (lambda op, h, x, w, own: op.Tanh(h @ x), False),
        (lambda op, h, x, w, own: op.Tanh(h @ w + w), False),
        (lambda op, h, x, w, own: op.Tanh(x + op.sum(h * x, [0])), False),
        (lambda op, h, x, w, own: op.Softmax(h + x, axis=0), False),
    ],
)
def test_only_a_body_that_keeps_rows_apart(body, suits):
    """All sizes are equal, so that no shape gives a mistake away."""
    assert bool(compare(looped(body), *arrays())["Recurrence"]) == suits


def test_no_trips_and_too_many():
    def build(op, h, xs, trips):
        def step(trip, state):
            return Trip([op.Tanh(state[0] + op.Gather(xs, trip))], [])

        return op.loop(trips, [h], step)

    h, xs, *_ = arrays()
    assert compare(build, h, xs, np.array(0))["Recurrence"]
    with pytest.raises(RunError, match="out of bounds"):
        sessions(build, h, xs, np.array(4))[1].run({"x0": h, "x1": xs, "x2": np.array(4)})
