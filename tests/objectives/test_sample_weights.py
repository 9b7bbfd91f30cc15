"""A whole weight means what repeating the row does, so repeated rows are the oracle."""

import numpy as np
import pytest

from onnxgrad import SGD, DataError, Loss, Trainer, UsageError

from ..models import (
    assert_same_weights,
    classification,
    initializers,
    language_model,
    mlp,
    regression,
    tokens,
)
from ..support import normal, parse, run, run_folder

COUNTS = np.array([2, 0, 1, 3])


def repeated(batch, axis=0):
    return {name: np.repeat(x, COUNTS, axis) for name, x in batch.items()}


def sequences(shape="n, t"):
    return parse(
        f"g (float[{shape}, 4] x) => (float[{shape}, 3] y) {{ y = MatMul(x, w) }}", w=normal(4, 3)
    )


X, LABELS = (
    normal(4, 5, 4),
    np.array([[0, 1, -100, -100, 2], [1] * 5, [2, 0, 1, 1, -100], [-100, 0, 0, 2, 1]]),
)
CHANCES = np.random.default_rng(0).dirichlet([1] * 3, (4, 5)).astype(np.float32)
CASES = {
    **{
        kind: (kind, CHANCES)
        for kind in ("mse", "l1", "huber", "cosine", "kl_div", "bce_with_logits", "dice")
    },
    "labels": ("cross_entropy", LABELS),
    "class weights": (Loss("cross_entropy", class_weights=[1, 2, 5], label_smoothing=0.1), LABELS),
    "class axis": (Loss("cross_entropy", class_axis=1), LABELS[:, :3]),
    "soft": (Loss("cross_entropy", labels=False), CHANCES),
    "nll": ("nll", LABELS),
    "focal": ("focal", LABELS),
    "dice on labels": (Loss("dice", labels=True), LABELS),
    "ctc": ("ctc", np.array([[1, 2], [2, -100], [1, -100], [2, 1]])),
    "function": (lambda op, y, target: op.Abs(y - target), CHANCES),
    "two": ([Loss("mse"), Loss("l1", weight=0.5)], CHANCES),
}


def assert_like_repeating(model, loss, batch, plain, **options):
    weighted, oracle = (Trainer(model, loss, SGD(0.5), **options) for _ in range(2))
    batch = batch | {"sample_weight": COUNTS / 7}
    assert weighted.evaluate(batch)["loss"] == pytest.approx(oracle.evaluate(plain)["loss"], 1e-5)
    assert weighted.step(batch) == pytest.approx(oracle.step(plain), 1e-5)
    assert_same_weights(weighted.weights, oracle.weights, 1e-5)


@pytest.mark.parametrize("case", CASES)
def test_each_loss(case):
    loss, target = CASES[case]
    batch = {"x": X, "target": target}
    assert_like_repeating(sequences(), loss, batch, repeated(batch))


def test_against_the_formula(provider):
    batch, weights = regression(), np.linspace(0, 3, 8)
    each = ((run(mlp(), x=batch["x"])["y"] - batch["target"]) ** 2).mean(1)
    trainer = Trainer(mlp(), "mse", SGD(0), provider=provider)
    weighted = batch | {"sample_weight": weights}
    assert trainer.step(weighted) == pytest.approx(np.average(each, weights=weights), 1e-5)
    assert trainer.step(batch) == pytest.approx(each.mean(), 1e-5)
    assert trainer.step(tuple(batch.values())) == pytest.approx(each.mean(), 1e-5)
    (epoch,) = trainer.fit(weighted, 1, batch_size=3, validation=batch)
    assert epoch["loss"] == pytest.approx(np.average(each, weights=weights), 1e-5)
    assert epoch["val_loss"] == pytest.approx(each.mean(), 1e-5)


def test_a_fixed_batch_size():
    assert_like_repeating(mlp(3), "cross_entropy", classification(4), repeated(classification(4)))


def test_a_time_major_model():
    model = parse(
        """g (float[t, n, 4] x) => (float[t, n, 3] y) {
            zero = Constant<value_int=0>() s = CumSum(x, zero) y = MatMul(s, w) }""",
        w=normal(4, 3),
    )
    batch = {"x": normal(4, 4, 4), "target": LABELS[:, :4]}
    assert_like_repeating(model, "cross_entropy", batch, repeated(batch, 1))


def test_logits_with_the_tokens_of_all_rows_on_one_axis():
    model = parse(
        "g (float[n, t, 4] x) => (float[m, 3] y) { f = Flatten<axis=2>(x) y = MatMul(f, w) }",
        w=normal(4, 3),
    )
    batch = {"x": X, "target": LABELS}
    flat = [each | {"target": each["target"].ravel()} for each in (batch, repeated(batch))]
    assert_like_repeating(model, "cross_entropy", *flat)


def test_a_language_model():
    assert_like_repeating(language_model(), "cross_entropy", tokens(), repeated(tokens()))


def test_accumulated_batches_share_one_weighted_mean():
    batch = regression(4) | {"sample_weight": COUNTS}
    parted, whole = Trainer(mlp(), "mse", SGD(0.5), accumulate=2), Trainer(mlp(), "mse", SGD(0.5))
    parted.fit(batch, 1, batch_size=2, shuffle=False)
    whole.step(repeated(regression(4)))
    assert_same_weights(parted.weights, whole.weights, 1e-6)


def test_from_a_file_and_in_an_export(tmp_path):
    batch = regression(4) | {"sample_weight": COUNTS.astype(np.float32)}
    np.savez(tmp_path / "data.npz", **batch)
    trainer, oracle = (Trainer(mlp(), "mse", SGD(0.5)) for _ in range(2))
    trainer.export(tmp_path / "weighted", batch)
    trainer.export(tmp_path / "plain")
    trainer.fit(tmp_path / "data.npz", 1)
    oracle.step(repeated(regression(4)))
    assert_same_weights(trainer.weights, oracle.weights, 1e-6)
    for folder, each in (("weighted", batch), ("plain", repeated(regression(4)))):
        state = run_folder(tmp_path / folder, [each])[1]
        assert_same_weights({name: state[name] for name in oracle.weights}, oracle.weights, 1e-6)


@pytest.mark.parametrize(
    "weights, message",
    [
        ([1, 1, -1, 1], "cannot be negative"),
        ([1, 1, np.nan, 1], "finite"),
        ([1, 1], "one number for each row"),
        ([1], "one number for each row"),
        (np.ones((4, 2)), "sample_weight"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    trainer = Trainer(mlp(), "mse")
    with pytest.raises(DataError, match=message):
        trainer.step(regression(4) | {"sample_weight": np.array(weights)})
    assert_same_weights(trainer.weights, initializers(mlp()))


def test_a_loss_that_cannot_take_them_refuses_them():
    batch = regression(4) | {"sample_weight": COUNTS}
    with pytest.raises(UsageError, match="has joined the rows"):
        Trainer(mlp(), lambda op, y, target: ((y - target) ** 2).mean()).step(batch)
    with pytest.raises(UsageError, match="does not read"):
        Trainer(mlp(), objective=lambda op, model, batch: model(batch["x"])["y"].mean()).step(batch)
