"""Jacobians and Hessians, against closed forms, finite differences and PyTorch."""

from collections import Counter

import numpy as np
import pytest

import onnxgrad
from onnxgrad import DataError, NotDifferentiableError, Notice, UsageError
from onnxgrad.gradients.halves import Halves

from ..models import initializers, mlp, mlp_loss_and_gradients
from ..support import assert_close, floats, normal, parse, runner, slopes_along

both_modes = pytest.mark.parametrize("mode", ["forward", "reverse"])


@pytest.fixture
def passes(monkeypatch):
    """Counts the forward passes, and the linear ones by the shape of their seed."""
    counts, first, second = Counter(), Halves.first, Halves.second

    def counting_first(halves, inputs):
        counts["first"] += 1
        return first(halves, inputs)

    def counting_second(halves, inputs, saved, seeds):
        counts[seeds[0].shape] += 1
        return second(halves, inputs, saved, seeds)

    monkeypatch.setattr(Halves, "first", counting_first)
    monkeypatch.setattr(Halves, "second", counting_second)
    return counts


def by_differences(function, point, of, wrt):
    units = np.eye(point[wrt].size).reshape(-1, *point[wrt].shape)
    columns = [slopes_along(function, point, {wrt: unit})[of] for unit in units]
    return np.stack(columns, -1).reshape(columns[0].shape + point[wrt].shape)


@both_modes
def test_an_input_a_weight_and_an_inner_value(mode, passes):
    model = mlp()
    w1, b1, w2, _ = initializers(model).values()
    functions = {n: onnxgrad.jacobian(model, wrt=n, mode=mode) for n in ("x", "w1", "a")}
    for rows in (2, 1, 0):
        x = normal(rows, 4)
        slope, same = 1 - np.tanh(x @ w1 + b1) ** 2, np.eye(rows)
        for name, expected in {
            "x": np.einsum("nm,ih,nh,ho->nomi", same, w1, slope, w2),
            "w1": np.einsum("ni,nh,ho->noih", x, slope, w2),
            "a": np.einsum("nm,nh,ho->nomh", same, slope, w2),
        }.items():
            passes.clear()
            assert_close(functions[name]({"x": x}), expected, 1e-5, name)
            seed = expected.shape[2:] if mode == "forward" else expected.shape[:2]
            assert passes == Counter({"first": 1, seed: np.prod(seed) * bool(rows)})


def test_the_mode_follows_the_sizes_of_each_call(passes):
    model = parse("g (float[n] x, float[m, n] a) => (float[m] y) { s = Sin(x) y = MatMul(a, s) }")
    function = onnxgrad.jacobian(model, wrt="x")
    for m, n, forward_passes in ((2, 5, 1), (5, 3, 2), (6, 2, 1), (1, 4, 2)):
        passes.clear()
        x, a = normal(n), normal(m, n)
        assert_close(function({"x": x, "a": a}), a * np.cos(x), 1e-5)
        assert passes == {"first": forward_passes, (min(m, n),): min(m, n)}


def test_fixed_sizes_choose_the_mode_before_the_first_call(passes):
    onnxgrad.jacobian(mlp(batch=2), of="h")({"x": normal(2, 4)})
    assert passes == {"first": 1, (2, 4): 8}


@both_modes
def test_a_loop_and_an_output_whose_size_depends_on_the_data(mode):
    model = parse(
        """g (double[n] x) => (double[m] y) {
            trips = Constant<value_int=3>() zero = Constant<value=double {0}>()
            last = Loop(trips, "", x) <body = b (int64 i, bool go, double[n] s) => (bool on, double[n] t) {
                on = Identity(go) c = Softmax(s) t = Mul(c, x)
            }>
            positive = Greater(x, zero) y = Compress(last, positive)
        }"""
    )
    point, options = {"x": np.array([0.5, -1, 2, 1])}, {"mode": mode}
    expected = by_differences(runner(model), point, "y", "x")
    assert_close(onnxgrad.jacobian(model, **options)(point), expected, 1e-7)
    gradient = onnxgrad.value_and_grad(model)
    expected = by_differences(lambda at: gradient(at)[1], point, "x", "x")
    assert_close(onnxgrad.hessian(model, **options)(point), expected, 1e-7)


@both_modes
def test_the_hessian_of_a_sum(mode):
    model, x = mlp(), normal(2, 4)
    w1, b1, w2, _ = initializers(model).values()
    h = np.tanh(x @ w1 + b1)
    expected = np.einsum("nm,ih,jh,nh,ho->nimj", np.eye(2), w1, w1, -2 * h * (1 - h * h), w2)
    assert_close(onnxgrad.hessian(model, mode=mode)({"x": x}), expected, 1e-5)
    linear = onnxgrad.hessian(model, wrt="w2", mode=mode)({"x": x})
    assert linear.shape == (5, 3, 5, 3) and not linear.any()


def test_the_hessian_of_a_loss_in_a_weight():
    model, batch = mlp(dtype=np.float64), {"x": normal(6, 4), "target": normal(6, 3)}
    gradients = lambda weights: mlp_loss_and_gradients(weights, **batch)[1]  # noqa: E731
    expected = by_differences(gradients, initializers(model), "w1", "w1")
    assert_close(onnxgrad.hessian(model, wrt="w1", loss="mse")(batch), expected, 1e-7)


def test_against_pytorch(torch):
    model = parse(
        """g (float[n, 2, 4, 4] x) => (float[n, 12] y) {
            c = Conv<pads=[1, 1, 1, 1]>(x, w) t = Tanh(c)
            p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(t) f = Flatten(p) y = LogSoftmax(f)
        }""",
        w=(w := normal(3, 2, 3, 3) / 3),
    )

    def same(x):
        hidden = torch.conv2d(x, torch.tensor(w), padding=1).tanh()
        return torch.max_pool2d(hidden, 2).flatten(1).log_softmax(1)

    x, oracle = normal(2, 2, 4, 4), torch.autograd.functional
    first = oracle.jacobian(same, torch.tensor(x))
    second = oracle.hessian(lambda x: same(x).sum(), torch.tensor(x))
    for mode in ("forward", "reverse"):
        assert_close(onnxgrad.jacobian(model, mode=mode)({"x": x}), first.numpy(), 1e-4)
        assert_close(onnxgrad.hessian(model, mode=mode)({"x": x}), second.numpy(), 1e-4)


@both_modes
def test_stops_and_ties(mode):
    model = parse(
        """g (float[n] x) => (float[n] y, float top) {
            s = Sin(x) q = Mul(x, x) y = Mul(q, s) top = ReduceMax<keepdims=0>(x)
        }"""
    )
    x = floats(2, 1, 2)
    options = {"of": "y", "stop_gradient": iter(["s"]), "mode": mode}
    assert_close(onnxgrad.jacobian(model, **options)({"x": x}), np.diag(2 * x * np.sin(x)), 1e-5)
    options["stop_gradient"] = "s"
    assert_close(onnxgrad.hessian(model, **options)({"x": x}), np.diag(2 * np.sin(x)), 1e-5)
    split = onnxgrad.jacobian(model, of="top", ties="split", mode=mode)
    assert split({"x": x}).tolist() == [0.5, 0, 0.5]


@both_modes
def test_all_lines_see_one_random_draw(mode):
    model = parse(
        """g (float[1] x) => (float[2] y) {
            r = RandomNormalLike(x) p = Mul(r, x) y = Concat<axis=0>(p, p)
        }"""
    )
    first, second = onnxgrad.jacobian(model, mode=mode)({"x": floats(1)})
    assert first == second != 0


def test_a_weight_that_is_an_input_too_can_be_given():
    model = parse("g (float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", w=floats(2, 3))
    function, x = onnxgrad.jacobian(model, wrt="x"), floats(1, 1)
    assert function({"x": x}).tolist() == [[2, 0], [0, 3]]
    assert function({"x": x, "w": floats(4, 5)}).tolist() == [[4, 0], [0, 5]]


def test_on_a_device(gpu):
    for function in (onnxgrad.jacobian, onnxgrad.hessian):
        point = {"x": normal(2, 4)}
        assert_close(function(mlp(), provider=gpu)(point), function(mlp())(point), 1e-4)


def test_a_result_past_the_limit_is_refused_before_any_line(passes):
    with pytest.raises(UsageError, match=r"\[20000, 3, 20000, 4\].*17\.9 GiB.*limit of 2 GiB"):
        onnxgrad.jacobian(mlp(batch=20000))
    with pytest.raises(UsageError, match=r"this Hessian .* limit of 2 GiB"):
        onnxgrad.hessian(mlp())({"x": normal(20000, 4)})
    assert passes == {"first": 1}


def test_mistakes():
    for options, message in [
        ({"wrt": "w*"}, "one value as `wrt`: name one of 'w1', 'w2'"),
        ({"of": ["h", "y"]}, "one value as `of`"),
        ({"of": []}, "`of` names nothing"),
        ({"wrt": "z"}, "'z' matches no"),
        ({"mode": "backward"}, "mode must be"),
        ({"threads": 0}, "threads must be"),
    ]:
        with pytest.raises(UsageError, match=message):
            onnxgrad.jacobian(mlp(), **options)
    foreign = parse("g (float[2] x) => (float[2] y) { y = my.Foo(x) }", domains={"my": 1})
    with pytest.raises(NotDifferentiableError, match=r"my\.Foo"):
        onnxgrad.hessian(foreign)
    function = onnxgrad.jacobian(mlp())
    with pytest.raises(DataError, match="has no 'x'"):
        function({})
    with pytest.warns(Notice, match="'y_seed' is not used"):
        function({"x": normal(1, 4), "y_seed": normal(1, 3)})
