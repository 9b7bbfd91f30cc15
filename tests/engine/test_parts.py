"""Accumulated and evaluated batches give what one batch of all their rows gives, or are refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import onnxgrad
from onnxgrad import SGD, Trainer, losses

from ..models import noisy_mlp, regression
from ..support import floats, normal, parse, run

W = normal(4, 3)
DATA = {"x": normal(8, 4), "t": normal(8, 3, seed=1), "mask": floats(1, 0, 0, 0, 0, 0, 1, 1)}
MASK = DATA["mask"]


def linear(rows="n"):
    return parse(f"g (float[{rows}, 4] x) => (float[{rows}, 3] y) {{ y = MatMul(x, w) }}", w=W)


def errors(model, batch):
    return ((model(batch["x"])["y"] - batch["t"]) ** 2).sum(1)


# Each is a function of the rows' errors and their mask, which serves NumPy too.
REDUCTIONS = {
    "sum": lambda e, m, larger: (e * m).sum(),
    "mean and sum": lambda e, m, larger: (e * m).mean() + 0.1 * e.sum(),
    "clamped count": lambda e, m, larger: e.sum() / larger(m.sum(), 1),
    "high floor": lambda e, m, larger: (e * m).sum() / larger(m.sum(), 5),
    "count and epsilon": lambda e, m, larger: (e * m).sum() / (m.sum() + 0.5),
    "ratio of means": lambda e, m, larger: (e * m).mean() / m.mean(),
    "ratio with epsilon": lambda e, m, larger: (e * m).mean() / (m.mean() + 0.1),
}


def objective_of(name):
    def objective(op, model, batch):
        penalty = 0.3 * (model.weights["w"] ** 2).sum()
        return REDUCTIONS[name](errors(model, batch), batch["mask"], op.Max) + penalty

    return objective


def in_numpy(name, w):
    each = ((DATA["x"] @ w - DATA["t"]) ** 2).sum(1)
    return REDUCTIONS[name](each, MASK, max) + 0.3 * (w**2).sum()


@pytest.mark.parametrize("name", REDUCTIONS)
def test_parts_add_up_to_the_whole(name, tmp_path):
    def trainer():
        return Trainer(linear(), objective=objective_of(name), optimizer=SGD(1.0), accumulate=4)

    first, resumed = trainer(), trainer()
    assert_allclose(first.evaluate(DATA, 3)["loss"], in_numpy(name, W), rtol=1e-5)
    batches = [{key: x[k : k + 2] for key, x in DATA.items()} for k in range(0, 8, 2)]
    for batch in batches[:2]:
        first.step(batch)
    first.save_checkpoint(tmp_path / "checkpoint")
    resumed.load_checkpoint(tmp_path / "checkpoint")
    for batch in batches[2:]:
        resumed.step(batch)
    units = np.eye(12).reshape(12, 4, 3) * 1e-4
    slopes = [(in_numpy(name, W + unit) - in_numpy(name, W - unit)) / 2e-4 for unit in units]
    assert_allclose((W - resumed.weights["w"]).ravel(), slopes, rtol=1e-3, atol=1e-3)


def in_batch_negatives(op, model, batch):
    y = model(batch["x"])["y"]
    return losses.cross_entropy(y @ batch["t"].T, op.Range(0, op.dim(y, 0), 1))


def root_of_a_mean(op, model, batch):
    return op.Sqrt(errors(model, batch).mean())


def by_the_number_of_rows(op, model, batch):
    each = errors(model, batch)
    return (each * op.Where(op.dim(each, 0) > 3, 2.0, 1.0)).mean()


@pytest.mark.parametrize("objective", [in_batch_negatives, root_of_a_mean, by_the_number_of_rows])
def test_rows_that_meet_are_evaluated_at_once_and_never_accumulated(objective):
    data = {key: DATA[key] for key in ("x", "t")}
    trainer = Trainer(linear(), objective=objective, accumulate=4)
    assert trainer.evaluate(data, 2) == pytest.approx(trainer.evaluate([data]))
    with pytest.raises(onnxgrad.UsageError, match=r"would not equal one batch.*accumulate=1"):
        trainer.fit(data, 1, 2)
    with pytest.raises(onnxgrad.UsageError, match="no gradient of its own"):
        trainer.gradients(data, per_sample=True)


def test_a_metric_whose_rows_meet_does_not_stop_accumulating():
    def objective(op, model, batch):
        each = errors(model, batch)
        return {"loss": each.mean(), "worst": each.max()}

    data = {key: DATA[key] for key in ("x", "t")}
    trainer = Trainer(linear(), objective=objective, optimizer=SGD(0.0), accumulate=2)
    worst = trainer.fit(data, 1, 2, validation=data)[0]["val_worst"]
    assert_allclose(worst, ((DATA["x"] @ W - DATA["t"]) ** 2).sum(1).max(), rtol=1e-5)


def test_too_many_rows_that_meet_are_refused_before_training():
    many = {"x": np.zeros((9000, 4)), "t": np.zeros((9000, 3))}
    trainer = Trainer(linear(), objective=in_batch_negatives)
    with pytest.raises(onnxgrad.DataError, match="ready batches"):
        trainer.fit(many, 1, validation=many)
    assert not trainer.history


def test_batch_statistics_are_not_accumulated():
    with pytest.raises(onnxgrad.UsageError, match="BatchNormalization"):
        Trainer(noisy_mlp(), "mse", accumulate=2).step(regression())


def test_a_row_of_a_weight_that_is_expanded_to_the_batch(recwarn):
    text = "g (float[n, 4] x) => (float[n, 3] y, float[n, 3] s) { y = MatMul(x, w) n = Shape(y) s = Expand(b, n) }"
    b = normal(3)

    def gaussian(op, model, batch):
        out = model(batch["x"])
        return (((out["y"] - batch["t"]) / op.Exp(out["s"])) ** 2).mean() + out["s"].mean()

    trainer = Trainer(parse(text, w=W, b=b), objective=gaussian)
    found = trainer.gradients({key: DATA[key] for key in ("x", "t")}, per_sample=True)[1]
    squares = ((DATA["x"] @ W - DATA["t"]) / np.exp(b)) ** 2
    assert_allclose(found["b"], (1 - 2 * squares) / 3, rtol=1e-4, atol=1e-5)
    assert not recwarn


def test_no_rows_have_no_gradients():
    empty = {"x": DATA["x"][:0], "target": DATA["t"][:0]}
    each, gradients = Trainer(linear(), "mse").gradients(empty, per_sample=True)
    assert (each.shape, gradients["w"].shape) == ((0,), (0, 4, 3))


def test_weights_and_statistics_are_all_that_training_changed():
    client, server = Trainer(noisy_mlp(), "mse"), Trainer(noisy_mlp(), "mse")
    client.step(regression())
    server.set_weights(client.weights | client.statistics)
    assert list(client.statistics) == ["mean", "var"]
    assert_allclose(server.predict(DATA["x"])["y"], client.predict(DATA["x"])["y"], atol=1e-6)


def test_a_state_with_unnamed_axes_is_cut_with_its_rows(tmp_path, cli):
    text = """g (float[?, 4] x, float[2, ?, 3] state) => (float[?, 3] y)
        { h = Gather(state, zero) a = MatMul(x, w) y = Add(a, h) }"""
    model = parse(text, w=W, zero=np.int64(0))
    inputs = {"x": DATA["x"], "state": normal(2, 8, 3)}
    history = Trainer(model, "mse", SGD(0.0)).fit(
        inputs | {"target": run(model, **inputs)["y"]}, 1, 3
    )
    assert history[0]["loss"] < 1e-10
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    np.savez(tmp_path / "d.npz", **inputs)
    assert cli("check", tmp_path / "m.onnx", "--data", tmp_path / "d.npz").status == 0


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [1, 0, 3, 2]])
def test_what_the_graph_cannot_prove_of_a_fixed_batch_is_tried(order):
    text = """g (float[4, 4] x) => (float[4, 3] y)
        { h = MatMul(x, w) s = Sin(place) i = Asin(s) r = Mul(i, ten)
          k = Round(r) j = Cast<to=7>(k) y = Gather(h, j) }"""
    model = parse(text, w=W, place=floats(*order) / 10, ten=np.float32(10))
    trainer, batch = Trainer(model, "mse", train="w"), {"x": DATA["x"][:6], "target": DATA["t"][:6]}
    if order == sorted(order):
        assert_allclose(trainer.predict(batch["x"])["y"], batch["x"] @ W, atol=1e-5)
        assert_allclose(trainer.step(batch), ((batch["x"] @ W - batch["target"]) ** 2).mean(), 1e-5)
        return
    for call in (trainer.step, trainer.predict):
        with pytest.raises(onnxgrad.DataError, match="rows of a batch meet in the Gather"):
            call(batch if call == trainer.step else batch["x"])


def test_a_time_major_model_that_the_graph_cannot_prove_is_found_by_running_it():
    text = """g (float[t, n, 4] x) => (float[t, n, 3] y)
        { h = MatMul(x, w) y = Slice(h, last, before, zero, last) }"""
    model = parse(text, w=W, last=[-1], before=[-(2**62)], zero=[0])
    x = normal(6, 8, 4)
    history = Trainer(model, "mse", SGD(0.0)).fit((x, run(model, x=x)["y"]), 1, 3)
    assert history[0]["loss"] < 1e-10
