"""`fit` equals a plain loop over whole batches, or refuses, whatever the model does with rows."""

import contextlib

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import onnxgrad
from onnxgrad import SGD, Loss, Trainer, losses
from onnxgrad.engine.stepper import Stepper

from ..models import assert_same_weights, mlp, noisy_mlp, regression
from ..support import ints, normal, parse, run

STEPS, RATE, W = 3, 0.5, normal(4, 3)
CONSTANTS = {"w": W, "first": ints(0), "zero": np.int64(0), "one": np.int64(1)}
# What comes before the product: its nodes, the axis of its rows, and the same in NumPy.
KINDS = {
    "independent": ("h = CumSum(x, one)", 0, lambda x: x.cumsum(1)),
    "interacting": ("m = ReduceMean(x, first) h = Sub(x, m)", 0, lambda x: x - x.mean(0)),
    "time-major": ("h = CumSum(x, zero)", 1, lambda x: x.cumsum(0)),
}


def model_of(kind, fixed):
    nodes, axis, _ = KINDS[kind]
    sizes = ", ".join(["t", str(fixed or "n")][:: 1 if axis else -1])
    return parse(
        f"g (float[{sizes}, 4] x) => (float[{sizes}, 3] y) {{ {nodes} y = MatMul(h, w) }}",
        **CONSTANTS,
    )


def plain_loop(kind, data, batch_size, accumulate):
    (_, axis, before), w = KINDS[kind], W.astype(float)
    for epoch in range(2):
        order = np.random.RandomState([0, epoch]).permutation(data["x"].shape[axis])
        batches = np.split(order, range(batch_size, len(order), batch_size))
        for start in range(0, len(batches), accumulate):
            total, count = 0, 0
            for rows in batches[start : start + accumulate]:
                h, labels = before(data["x"].take(rows, axis)), data["target"].take(rows, axis)
                h, labels = h[labels >= 0], labels[labels >= 0]
                p = np.exp(h @ w) / np.exp(h @ w).sum(1, keepdims=True)
                total, count = total + h.T @ (p - np.eye(3)[labels]), count + len(labels)
            w = w - RATE * total / max(count, 1)
    return w


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@example("time-major", 2, 7, 3, 2, 0.3, 2)
@example("interacting", 2, 6, 2, 1, 0.0, None)
@given(
    kind=st.sampled_from(list(KINDS)),
    fixed=st.sampled_from([None, None, 2, 3]),
    rows=st.integers(2, 9),
    batch_size=st.integers(1, 5),
    accumulate=st.integers(1, 3),
    masked=st.sampled_from([0.0, 0.3, 0.8]),
    interrupted_at=st.none() | st.integers(0, 4),
)
def test_fit_equals_a_plain_loop_or_refuses(
    tmp_path_factory, kind, fixed, rows, batch_size, accumulate, masked, interrupted_at
):
    rng, shape = np.random.default_rng(rows), (STEPS, rows) if KINDS[kind][1] else (rows, STEPS)
    data = {
        "x": normal(*shape, 4),
        "target": np.where(rng.random(shape) < masked, -100, rng.integers(3, size=shape)),
    }
    checkpoint = tmp_path_factory.mktemp("run") / "checkpoint"

    def fitted(stop_at):
        trainer = Trainer(
            model_of(kind, fixed), optimizer=SGD(RATE), accumulate=accumulate, threads=1
        )
        take, seen = Stepper.take, iter(range(99))

        def interrupting(stepper, batch):
            if next(seen) == stop_at:
                raise KeyboardInterrupt
            return take(stepper, batch)

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(Stepper, "take", interrupting)
            trainer.fit(data, 2, batch_size, checkpoint=checkpoint)
            return trainer
        return fitted(None)

    sizes = {min(batch_size, rows), rows % batch_size or batch_size}
    if kind == "interacting" and accumulate > 1:
        with pytest.raises(onnxgrad.UsageError, match="would not equal one batch"):
            fitted(interrupted_at)
    elif kind == "interacting" and fixed and sizes != {fixed}:
        with pytest.raises(
            onnxgrad.DataError, match=r"cannot be cut or filled.*rows of a batch meet"
        ):
            fitted(interrupted_at)
    else:
        assert_allclose(
            fitted(interrupted_at).weights["w"],
            plain_loop(kind, data, batch_size, accumulate),
            atol=1e-4,
        )


GRAPH = parse(
    """g (float[n, 4] x, int64[2, e] edges) => (float[n, 3] y) { h = MatMul(x, w)
        i = Gather(edges, zero) m = Gather(h, i) s = ReduceSum(m, first) y = Add(h, s) }""",
    **CONSTANTS,
)


def test_the_nodes_of_a_graph_are_neither_shuffled_nor_cut():
    data = {"x": normal(9, 4), "edges": np.array([[0, 0, 5], [1, 2, 3]])}
    data["target"] = run(GRAPH, **data)["y"]
    trainer = Trainer(GRAPH, "mse", SGD(0))
    assert trainer.fit(data, 1)[0]["loss"] < 1e-10
    with pytest.raises(onnxgrad.DataError, match=r"meet in the Gather node.*ready batches"):
        trainer.fit(data, 1, batch_size=4)


@pytest.mark.parametrize(
    ("inputs", "nodes", "shapes"),
    [
        ("float[n, 4] x, float[n, n] a", "h = MatMul(a, x)", {"a": (5, 5)}),
        ("float[5, 4] x", "h = MatMul(mixing, x)", {}),
        ("float[5, 4] x", "h = Add(x, places)", {}),
        (
            "float[n, 4] x, float[1, m, 4] s",
            "q = Squeeze(s, first) h = Mul(x, q)",
            {"s": (1, 5, 4)},
        ),
        ("float[n, 4] x", "h = Slice(x, last, start, first, last)", {}),
    ],
)
def test_rows_that_are_tied_to_their_places_are_not_shuffled(inputs, nodes, shapes):
    stored = {
        "mixing": normal(5, 5),
        "places": normal(5, 4, seed=1),
        "last": ints(-1),
        "start": ints(-999),
    }
    model = parse(
        f"g ({inputs}) => (float[] y) {{ {nodes} y = MatMul(h, w) }}", **CONSTANTS, **stored
    )
    data = {name: normal(*shape) for name, shape in {"x": (5, 4), **shapes}.items()}
    assert (
        Trainer(model, "mse", SGD(0)).fit(data | {"target": run(model, **data)["y"]}, 1)[0]["loss"]
        < 1e-10
    )


def test_an_initial_state_has_its_rows_where_the_file_names_them():
    model = parse(
        """g (float[n, t, 4] x, float[1, n, 3] h0) => (float[1, n, 3] y) {
            s = Transpose<perm=[1, 0, 2]>(x) all, y = RNN<hidden_size=3>(s, w, r, "", "", h0) }""",
        w=normal(1, 3, 4),
        r=normal(1, 3, 3),
    )
    data = {"x": normal(7, 2, 4), "h0": normal(1, 7, 3)}
    expected, trainer = run(model, **data)["y"], Trainer(model, "mse", SGD(0))
    assert trainer.fit(data | {"target": expected}, 1, 3)[0]["loss"] < 1e-10
    assert_allclose(trainer.predict(data, batch_size=3)["y"], expected, atol=1e-6)


@pytest.mark.parametrize(
    "nodes",
    [
        "f = Reshape(x, flat) i = Add(offsets, at) h = Gather(f, i)",
        "s = Add(x, repeated) h = Gather<axis=1>(s, one)",
    ],
)
def test_what_an_exporter_folded_for_a_fixed_batch_keeps_rows_apart(nodes):
    stored = {
        "flat": ints(-1, 4),
        "offsets": ints(0, 2, 4),
        "repeated": np.tile(normal(2, 4), (3, 1, 1)),
    }
    model = parse(
        f"g (float[3, 2, 4] x, int64[3] at) => (float[3, 3] y) {{ {nodes} y = MatMul(h, w) }}",
        **CONSTANTS,
        **stored,
    )
    data = {"x": normal(5, 2, 4), "at": np.ones(5, np.int64)}
    expected = (data["x"][:, 1] + ("repeated" in nodes) * stored["repeated"][0, 1]) @ W
    assert_allclose(Trainer(model, "mse").predict(data)["y"], expected, atol=1e-5)


def test_arrays_longer_than_a_fixed_first_axis_are_cut_along_it():
    model = parse(
        """g (float[3, 5, 4] x) => (float[3, 5, 3] y) {
            a = Transpose<perm=[1, 0, 2]>(x) b = Transpose<perm=[1, 2, 0]>(x) s = MatMul(a, b)
            m = MatMul(s, a) h = Transpose<perm=[1, 0, 2]>(m) y = MatMul(h, w) }""",
        w=W,
    )
    x = normal(6, 5, 4)
    target = np.concatenate([run(model, x=part)["y"] for part in (x[:3], x[3:])])
    (entry,) = Trainer(model, "mse", SGD(0)).fit({"x": x, "target": target}, 1, 3, shuffle=False)
    assert entry["loss"] < 1e-8


def step_of(model, loss, batch):
    trainer = Trainer(model, loss, SGD(1))
    return trainer.evaluate(batch)["loss"], trainer.step(batch), trainer.weights


@pytest.mark.parametrize("fixed", [1, 4])
@pytest.mark.parametrize(
    "loss",
    [
        lambda op, y, t: ((y - t) ** 2).sum(),
        lambda op, y, t: op.Sqrt(((y - t) ** 2).sum(1)),
        lambda op, y, t: ((y - t) ** 2 * (t > 0)).sum() / (t > 0).sum(),
        [Loss("cosine"), Loss("huber", weight=3)],
    ],
)
def test_a_fixed_batch_with_a_loss_whose_rows_stay_apart(loss, fixed):
    *expected, weights = step_of(mlp(), loss, regression(6))
    *found, others = step_of(mlp(fixed), loss, regression(6))
    assert found == pytest.approx(expected, rel=1e-5)
    assert_same_weights(others, weights, 1e-4)


@pytest.mark.parametrize("fixed", [1, 4])
@pytest.mark.parametrize(
    "loss",
    [
        lambda op, y, t: losses.cross_entropy(y @ t.T, op.arange(op.dim(y, 0))),
        lambda op, y, t: op.Sqrt(((y - t) ** 2).mean()),
        lambda op, y, t: (y - y.mean(0) - t) ** 2,
        lambda op, y, t: abs(y - t).max(),
    ],
)
def test_a_fixed_batch_with_a_loss_whose_rows_meet_is_refused(loss, fixed):
    with pytest.raises(onnxgrad.DataError, match="rows of a batch meet in"):
        Trainer(mlp(fixed), loss).step(regression(6))


def test_batch_statistics_are_never_taken_of_a_part():
    model = noisy_mlp()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    with pytest.raises(onnxgrad.DataError, match="BatchNormalization"):
        Trainer(model, "mse").step(regression())
    assert Trainer(model, "mse", training_mode=False).step(regression()) > 0


def test_batch_statistics_of_one_value_are_refused_and_fit_leaves_no_lone_row():
    trainer, whole = Trainer(noisy_mlp(), "mse"), Trainer(noisy_mlp(), "mse")
    trainer.fit(regression(9), 1, batch_size=8, shuffle=False)
    whole.step(regression(9))
    assert_same_weights(trainer.weights | trainer.statistics, whole.weights | whole.statistics)
    for rows in (1, 2, 3, 1):  # in a session of its own, and then in the general one
        refused = pytest.raises(onnxgrad.Error, match="one value for each channel")
        with refused if rows == 1 else contextlib.nullcontext():
            trainer.step(regression(rows))


def test_predicting_part_of_a_fixed_batch_cuts_each_output_on_its_own_axis():
    text = """g (float[{0}, 4] x) => (float[3, {0}] t, float[3] fixed) {{
        y = MatMul(x, w) t = Transpose(y) fixed = Gather(w, one) }}"""
    x, expected = normal(6, 4), run(parse(text.format("n"), **CONSTANTS), x=normal(6, 4))
    assert_same_weights(
        Trainer(parse(text.format(4), **CONSTANTS), "mse").predict(x), expected, 1e-6
    )


def test_a_slice_that_keeps_the_first_rows_is_not_taken_for_all_of_them():
    def first_rows(op, y, t):
        return (y[:128] - t[:128]) ** 2

    with pytest.raises(onnxgrad.DataError, match="rows of a batch meet in the Slice"):
        Trainer(mlp(256), first_rows).step(regression(300))
