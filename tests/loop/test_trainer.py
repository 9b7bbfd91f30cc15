"""Steps, data, modes and saving."""

import re

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

import onnxgrad
from onnxgrad import SGD, Loss, Trainer
from onnxgrad.runtime.session import Session

from ..models import (
    assert_same_weights,
    classification,
    initializers,
    mlp,
    mlp_loss_and_gradients,
    noisy_mlp,
    regression,
)
from ..support import floats, normal, parse, run


def after_one_step(model, batch, loss="mse", **options):
    trainer = Trainer(model, loss, SGD(1), **options)
    return trainer.step(batch), trainer.weights


@pytest.mark.parametrize("batch_axis", ["n", 1, 3])
def test_steps_at_any_batch_size(batch_axis, provider):
    trainer, weights = (
        Trainer(mlp(batch_axis), "mse", SGD(0.1), provider=provider),
        initializers(mlp()),
    )
    for rows in (8, 3, 5, 1, 8):  # more shapes than get a session of their own
        loss, gradients = mlp_loss_and_gradients(weights, **regression(rows))
        assert trainer.evaluate(regression(rows), 2)["loss"] == pytest.approx(loss, rel=1e-5)
        assert trainer.step(regression(rows)) == pytest.approx(loss, rel=1e-5)
        weights = {name: w - 0.1 * gradients[name] for name, w in weights.items()}
    assert_same_weights(trainer.weights, weights, 1e-5)
    assert trainer.predict({"x": normal(7, 4)})["y"].shape == (7, 3)


@pytest.mark.parametrize(
    "laid_out", [np.asfortranarray, lambda x: np.repeat(x, 2, 0)[::2], lambda x: x.astype(">f4")]
)
def test_a_later_batch_in_another_order_of_memory(laid_out):
    trainer = Trainer(mlp(), "mse", SGD(0))
    trainer.step(regression())
    batch = regression(seed=1)
    loss, _ = mlp_loss_and_gradients(initializers(mlp()), **batch)
    assert trainer.step({n: laid_out(x) for n, x in batch.items()}) == pytest.approx(loss, rel=1e-5)


def test_weights_that_are_each_other_s_gradient():
    weights = {"a": normal(256, 128), "b": normal(256, 128, seed=1)}
    model = parse(
        "g (float[n] x) => (float y) { p = Mul(a, b) y = ReduceSum<keepdims=0>(p) }", **weights
    )
    _, after = after_one_step(model, {"x": floats(1)}, "y")
    a, b = weights.values()
    assert_same_weights(after, {"a": a - b, "b": b - a}, 1e-6)


def test_a_fixed_batch_weighs_ignored_labels_and_classes_as_one_batch_does():
    batch = classification(7) | {
        "target": np.array([0, -100, 2, 2, -100, 1, 0]),
        "values": normal(7, 3),
    }
    loss = [Loss("cross_entropy", class_weights=[1, 5, 2]), Loss("mse", target="values")]
    whole, weights = after_one_step(mlp(), batch, loss)
    for size in (1, 3):
        in_parts, other = after_one_step(mlp(size), batch, loss)
        assert in_parts == pytest.approx(whole, rel=1e-5)
        assert_same_weights(other, weights, 1e-5)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("spoilt", ["loss", "gradient"])
def test_a_non_finite_step_changes_nothing(spoilt, accumulate):
    model = parse(
        "g (float[n, 2] x) => (float[n, 2] y) { h = Mul(x, w) y = Sqrt(h) }", w=floats(2, 3)
    )
    good = {"x": [[1, 2]], "target": [[0.5, 0.5]]}
    trainer, untroubled = (Trainer(model, "mse", accumulate=accumulate) for _ in range(2))
    trainer.step(good)
    with pytest.raises(onnxgrad.NonFiniteError, match=f"the {spoilt} "):
        trainer.step(good | {"x": [[1, -1 if spoilt == "loss" else 0]]})
    trainer.step(good)
    untroubled.step(good), untroubled.step(good)
    assert_same_weights(trainer.weights, untroubled.weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None}, "has no 'x'; it has 'target'"),
        ({"x": normal(8, 5)}, r"'x' has shape \[8, 5\], but the model expects \[\?, 4\]"),
        ({"x": np.full((8, 4), "a")}, "'x' holds <U1"),
        ({"x": [[1], [1, 2]]}, "'x' is not an array|one entry for each example"),
        ({"target": np.arange(8)}, "'target' holds the label 3, but labels are 0 to 2"),
        ({"target": np.full(8, -1)}, "the label -1"),
        ({"target": np.full(8, 2**31 - 1)}, "the label 2147483647"),
        ({"target": np.full(8, -(2**63))}, "the label -9223372036854775808"),
        ({"target": np.full(8, 0.5)}, "'target' holds 0.5"),
        ({"target": np.zeros(7, int)}, "'target' has (shape .7., but the loss expects .8.|7 rows)"),
        ({"target": np.eye(3)[[0] * 8]}, "for one-hot targets"),
    ],
)
def test_bad_batches(change, message):
    trainer = Trainer(mlp())
    trainer.step(classification())
    before = trainer.weights
    batch = {name: x for name, x in (classification() | change).items() if x is not None}
    for call in (trainer.step, trainer.fit, trainer.evaluate):
        with pytest.raises(onnxgrad.DataError, match=message):
            call(batch)
    assert_same_weights(trainer.weights, before)


@pytest.mark.filterwarnings("ignore:'notes' in the data is not used")
def test_every_form_of_data_trains_alike(tmp_path):
    data = classification(10)
    np.savez_compressed(tmp_path / "data.npz", **data, notes=np.array([{}]))
    save_file(data, tmp_path / "data.safetensors")
    for name, array in data.items():
        np.save(tmp_path / f"{name}.npy", np.asfortranarray(array))
    batches = [
        {name: array[start : start + 4] for name, array in data.items()} for start in (0, 4, 8)
    ]
    loose = {"x": data["x"].astype(">f8"), "target": data["target"].astype(np.int32)[:, None]}
    forms = [data, tmp_path, tmp_path / "data.npz", str(tmp_path / "data.safetensors"), loose]
    forms += [tuple(data.values()), [tuple(batch.values()) for batch in batches]]
    by_hand = Trainer(mlp())
    losses = [by_hand.step(batch) for batch in batches * 2]
    for form in forms:
        trainer = Trainer(mlp())
        history = trainer.fit(form, epochs=2, batch_size=4, shuffle=False)
        assert_same_weights(trainer.weights, by_hand.weights)
        assert history[0]["loss"] == pytest.approx(np.average(losses[:3], weights=[4, 4, 2]))
    with pytest.raises(onnxgrad.DataError, match="used up"):
        by_hand.fit(iter(batches), epochs=2)


def test_fit_shuffles_by_seed_and_validates(tmp_path):
    def fitted(seed):
        trainer = Trainer(mlp(), optimizer=onnxgrad.Adam(0.05), random_seed=seed)
        return trainer, trainer.fit(
            classification(100), 8, 16, validation=classification(50, seed=1)
        )

    (trainer, history), (_, again), (_, other) = fitted(0), fitted(0), fitted(1)
    assert history == again != other
    held_out = classification(50, seed=1)
    right = trainer.predict(held_out, batch_size=16)["y"].argmax(1) == held_out["target"]
    assert history[-1]["val_accuracy"] == pytest.approx(right.mean())
    assert right.mean() > 0.8
    history.plot(tmp_path / "loss.svg")
    assert "<svg" in (tmp_path / "loss.svg").read_text()


def test_an_epoch_ends_with_an_update_from_what_was_accumulated():
    trainer = Trainer(mlp(), "mse", SGD(1), accumulate=5)
    trainer.fit(regression(), epochs=1, batch_size=4)
    assert_same_weights(trainer.weights, after_one_step(mlp(), regression())[1], 1e-6)


def test_save_changes_only_weight_values(tmp_path):
    model = mlp()
    model.opset_import[0].version, model.ir_version = 11, 6
    weight = model.graph.initializer.pop(0)
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w1"], value=weight))
    trainer = Trainer(model, "mse", freeze="b2")
    trainer.step(regression())
    trainer.save(tmp_path / "tuned.onnx")
    for tensor in (model.graph.node[0].attribute[0].t, *model.graph.initializer[:2]):
        assert tensor.raw_data != trainer.weights[tensor.name].tobytes()
        tensor.raw_data = trainer.weights[tensor.name].tobytes()
    assert onnx.load(tmp_path / "tuned.onnx") == model


@pytest.mark.parametrize(("dtype", "master"), [(np.float16, np.float32), (np.float64, np.float64)])
def test_other_precisions_keep_their_type_in_the_file(tmp_path, dtype, master):
    model = mlp(dtype=dtype)
    trainer, start = Trainer(model, "mse", SGD(1e-5)), initializers(model)
    batch = {name: array.astype(dtype) for name, array in regression().items()}
    trainer.step(batch)  # far too small a step for float16 to hold
    gradients = mlp_loss_and_gradients(start, **batch)[1]
    assert trainer.weights["b2"].dtype == master
    assert_allclose(trainer.weights["b2"] - start["b2"], -1e-5 * gradients["b2"], atol=2e-7)
    trainer.save(tmp_path / "tuned.onnx")
    assert run(tmp_path / "tuned.onnx", x=batch["x"])["y"].dtype == dtype
    assert trainer.predict(batch)["y"].dtype == dtype


def test_a_loss_that_the_model_outputs():
    model = parse(
        "g (float[n, 2] x) => (float loss) { d = Sub(w, x) loss = ReduceSumSquare<keepdims=0>(d) }",
        w=floats(2, 3),
    )
    loss, weights = after_one_step(model, {"x": [[1, 1]]}, "loss")
    assert (loss, list(weights["w"])) == (5, [0, -1])


def test_unreachable_weights_are_reported_and_skipped():
    with pytest.warns(onnxgrad.Notice, match="cannot reach 'w2', 'b2'"):
        trainer = Trainer(mlp(), Loss("mse", on="h"))
    assert list(trainer.weights) == ["w1", "b1"]


@pytest.mark.parametrize(
    ("exported", "option", "on"), [(0, None, 0), (0, True, 1), (1, None, 1), (1, False, 0)]
)
def test_training_mode(tmp_path, exported, option, on):
    model, batch = noisy_mlp(exported), regression(64)
    trainer, start = Trainer(model, "mse", SGD(0), training_mode=option), initializers(model)
    plain = ((run(noisy_mlp(0), x=batch["x"])["y"] - batch["target"]) ** 2).mean()
    assert trainer.evaluate(batch)["loss"] == pytest.approx(plain, rel=1e-5)
    assert (trainer.step(batch) != pytest.approx(plain, rel=1e-5)) == on
    trainer.save(tmp_path / "tuned.onnx")
    saved, seen = initializers(tmp_path / "tuned.onnx"), batch["x"] @ start["w1"]
    for name, statistic in (("mean", seen.mean(0)), ("var", seen.var(0, ddof=1))):
        assert_allclose(saved[name], start[name] + 0.1 * on * (statistic - start[name]), atol=1e-5)


@pytest.mark.parametrize(
    ("nodes", "mean", "variance"),
    [
        ("k = Dropout(h, r, on)", 1, 1 / 3),
        ("n = RandomNormalLike<mean=1.0, scale=2.0>(h) k = Mul(h, n)", 1, 4),
        ("n = RandomUniformLike<high=6.0>(h) k = Mul(h, n)", 3, 3),
    ],
)
def test_noise_has_the_right_moments(nodes, mean, variance):
    model = parse(
        f"g (float[n, 2] x) => (float[n, 2] k) {{ h = Mul(x, w) {nodes} }}",
        w=floats(1, 1),
        r=np.float32(0.25),
        on=np.True_,
    )
    ones = np.ones((20000, 2))
    loss, _ = after_one_step(model, {"x": ones, "target": ones * mean})
    assert loss == pytest.approx(variance, rel=0.03)


def test_recomputation_gives_the_same_step():
    layers = " ".join(
        f"t{k} = Transpose(h{k}) u{k} = Transpose(t{k}) m{k} = MatMul(u{k}, w{k % 4})"
        f" a{k} = {'Dropout(m3, r, on)' if k == 3 else f'Tanh(m{k})'} h{k + 1} = Add(a{k}, h{k})"
        for k in range(9)
    )
    weights = {f"w{k}": normal(4, 4, seed=k) / 4 for k in range(4)}
    model = parse(
        f"g (float[n, 4] h0) => (float[n, 4] h9) {{ {layers} }}",
        r=np.float32(0.5),
        on=np.True_,
        **weights,
    )
    batch = {"h0": normal(6, 4), "target": normal(6, 4, seed=1)}
    assert_same_weights(
        after_one_step(model, batch, recompute=True)[1], after_one_step(model, batch)[1], 1e-5
    )

    def products(recompute):
        timings = Trainer(model, "mse", recompute=recompute).profile(batch)
        return sum(
            timing.nodes
            for timing in timings
            if timing.operator.endswith(("MatMul", "Product", "Gemm"))
        )

    assert products(True) > products(False)  # the runtime did not merge the two passes


def test_one_interrupted_run_does_not_skew_a_profile(monkeypatch):
    end_profiling = Session.end_profiling

    def with_known_times(session):
        path = end_profiling(session)
        lines = re.sub(r'"dur" :\d+', '"dur" :1000', path.read_text()).splitlines()
        last = max(k for k, line in enumerate(lines) if '"op_name"' in line)
        lines[last] = lines[last].replace('"dur" :1000', '"dur" :900000')
        path.write_text("\n".join(lines))
        return path

    monkeypatch.setattr(Session, "end_profiling", with_known_times)
    timings = Trainer(mlp(), "mse").profile(regression())
    assert len(timings) > 1
    assert all(timing.milliseconds == timing.nodes for timing in timings)


def test_weights_in_a_branch_that_is_not_taken():
    model = parse(
        """g (float[n, 2] x) => (float[n, 2] y) { rows = Shape<end=1>(x) one = Constant<value_ints=[1]>()
            lone = Equal(rows, one)
            y = If(lone) <then_branch = a () => (t) <float[2] w1 = {2, 3}> { t = Mul(x, w1) },
                else_branch = b () => (e) { e = Add(x, w2) }> }""",
        w2=floats(5, 6),
    )
    trainer = Trainer(model, "mse", SGD(1))
    trainer.step({"x": [[1, 1]], "target": [[1, 1]]})
    trainer.step({"x": [[0, 0]] * 2, "target": [[4, 4]] * 2})
    assert_array_equal([trainer.weights["w1"], trainer.weights["w2"]], [[1, 1], [4, 4]])


def test_statistics_that_the_exporter_merged_are_not_updated():
    model = parse(
        """g (float[n, 2] x) => (float[n, 2] y) { copy = Identity(mean)
            h = BatchNormalization(x, w, b, mean, var) y = BatchNormalization(h, w, b, copy, var) }""",
        **{name: floats(k, k + 1) for k, name in enumerate(("mean", "var", "w", "b"))},
    )
    with pytest.raises(onnxgrad.UsageError, match="'mean' cannot be updated"):
        Trainer(model, "mse", training_mode=True)
