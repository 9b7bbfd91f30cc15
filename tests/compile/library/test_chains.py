"""Chain against onnxruntime's operators, and its functions against float64."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxgrad.errors import RunError

from ...support import normal
from .passes import compare, named, sessions

STEPS = {
    "add": lambda op, a, b: a + b,
    "sub": lambda op, a, b: a - b,
    "mul": lambda op, a, b: a * b,
    "div": lambda op, a, b: a / (abs(b) + 1),
    "sum": lambda op, a, b: op.Sum(a, -b, a),
    "extremes": lambda op, a, b: op.Max(a, b) - op.Min(a, b, 0.5),
    "root": lambda op, a, b: op.Reciprocal(op.Sqrt(a * a + 1)),
    "exp": lambda op, a, b: op.Exp(op.Clip(a, None, 1.0)),
    "clip": lambda op, a, b: op.Clip(a, -0.5, 0.7) + op.Clip(b, 0.1),
    "gates": lambda op, a, b: op.Sigmoid(a) * op.Tanh(b),
    "gelu": lambda op, a, b: op.Gelu(a) + op.Gelu(b, approximate="tanh") + op.Erf(a),
    "kinks": lambda op, a, b: op.Relu(a) + op.LeakyRelu(b, alpha=0.3) + op.Elu(a, alpha=0.5),
    "hard": lambda op, a, b: op.HardSigmoid(a, alpha=0.4, beta=0.1) * op.HardSwish(b),
    "softmax": lambda op, a, b: op.Softmax(a, axis=-1),
    "centred": lambda op, a, b: a - a.mean(-1, keepdims=True),
    "row sums": lambda op, a, b: op.Tanh((a * b).sum(-1, keepdims=True)),
}
SIZES = st.sampled_from([1, 2, 5, 17, 64])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_random_runs_of_nodes(data):
    shape = [*data.draw(st.lists(SIZES, max_size=2)), data.draw(SIZES | st.just(1100))]
    thinned = [[n if data.draw(st.booleans()) else 1 for n in shape] for _ in range(2)]
    shapes = [shape, thinned[0], thinned[1][data.draw(st.integers(0, len(shape) - 1)) :]]
    picks = st.tuples(st.sampled_from(list(STEPS)), st.integers(1, 3), st.integers(1, 3))
    steps = data.draw(st.lists(picks, min_size=1, max_size=6))

    def build(op, *inputs):
        values = list(inputs)
        for name, a, b in steps:
            values.append(STEPS[name](op, values[-a], values[-b]))
        last = values[-1] * inputs[0] + 1
        return [last, values[3], op.sum(last, range(len(shape) - 1)) * 2]

    arrays = [normal(*each, seed=seed) for seed, each in enumerate(shapes)]
    used = compare(build, *arrays, tolerance=1e-4, free_rows=data.draw(st.booleans()))
    assert used["Chain"] or math.prod(shape) < 32 or shape[-1] == 1


def test_truths_inside_and_outside():
    def build(op, a, b, mask):
        test = (a < b) | ~mask & (a >= 0) | op.IsNaN(b)
        equal = op.cast(op.Equal(a, b) | (a > 1) & (b <= 0), np.float32)
        return [op.Where(test, a, 2 * b) + equal, op.cast(test, np.int64)]

    a, b = np.round(normal(9, 40)), np.round(normal(9, 40, seed=1))
    b[2, 3] = np.nan
    assert compare(build, a, b, normal(40) > 0, tolerance=0)["Chain"]


@pytest.mark.parametrize("rows", [0, 1, 300])
def test_halves_of_rows_and_column_sums(rows):
    def build(op, x, gain):
        left, right = op.split(x, -1, [24, 24])
        both = op.Concat(right * gain, op.Sigmoid(left) * right, axis=-1)
        return [both, op.sum(right * gain, [0])]

    _, native, used = sessions(build, normal(7, 48), normal(24), free_rows=True)
    x, gain = normal(rows, 48), normal(24)
    found = native.run({"x0": x, "x1": gain})
    left, right = np.hsplit(x.astype(float), 2)
    expected = np.hstack([right * gain, right / (1 + np.exp(-left))])
    np.testing.assert_allclose(found["y0"], expected, atol=1e-6)
    np.testing.assert_allclose(found["y1"], (right * gain).sum(0), atol=1e-4)
    assert used["Chain"] and not {"Split", "Concat", "ReduceSum"} & set(used)


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("Exp", np.exp),
        ("Tanh", np.tanh),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("Erf", np.vectorize(math.erf)),
    ],
)
def test_functions_are_right_to_their_last_digits(name, exact):
    sizes = np.concatenate([np.geomspace(1e-30, 85, 4000), np.linspace(0, 6, 4000), [np.inf]])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32)
    _, native, used = sessions(lambda op, x: [-op.emit(name, x)[0]], x)
    np.testing.assert_allclose(-native.run({"x0": x})["y0"], exact(x.astype(float)), rtol=5e-7)
    assert set(used) == {"Chain"}


def test_what_is_not_finite_is_passed_on():
    """A step is refused by its NaN, so none may be lost."""
    x = normal(5, 40)
    x[0, 3], x[1, 39], x[2, :7], x[3] = np.nan, np.inf, -np.inf, -np.inf

    def build(op, x):
        return [op.Softmax(x * 2, axis=-1), op.Relu(x * 2), op.Min(-x, 1) + op.Max(0, x)]

    assert compare(build, x)["Chain"]


def test_threads_do_not_change_the_rounding():
    def build(op, a, b):
        return [op.sum(op.Tanh(a) * b, [0]), op.Softmax(a + b, axis=-1)]

    arrays = normal(900, 301), normal(900, 301, seed=1)
    one, three = (sessions(build, *arrays, threads=n)[1].run(named("x", arrays)) for n in (1, 3))
    np.testing.assert_equal(one, three)


def test_shapes_that_do_not_fit_are_refused():
    def build(op, a, b):
        return [op.Tanh(a + b)]

    _, native, used = sessions(build, normal(7, 40), normal(7, 40), free_rows=True)
    with pytest.raises(RunError, match="cannot be broadcast"):
        native.run({"x0": normal(7, 40), "x1": normal(6, 40)})
    assert used["Chain"]
