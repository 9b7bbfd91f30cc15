"""An objective that draws random numbers is tried whole against parts, as any other is."""

import pytest

from onnxgrad import Trainer, UsageError

from ..models import mlp, regression


def noisy_errors(op, model, batch):
    y = model(batch["x"])["y"]
    return (y + 0.01 * op.RandomNormalLike(y) - batch["target"]) ** 2


def test_a_noisy_mean_accumulates():
    trainer = Trainer(mlp(), objective=lambda *a: noisy_errors(*a).mean(), accumulate=2)
    plain = Trainer(mlp(), "mse").evaluate(regression())["loss"]
    assert trainer.step(regression()) == pytest.approx(plain, rel=0.05)


def test_a_noisy_sum_over_the_rows_does_not_depend_on_the_batch_size():
    def objective(op, model, batch):
        return noisy_errors(op, model, batch).sum(0).mean()

    trainer, data = Trainer(mlp(), objective=objective, accumulate=2), regression()
    expected = Trainer(mlp(), "mse").evaluate(data)["loss"] * len(data["x"])
    assert trainer.evaluate(data, 2)["loss"] == pytest.approx(expected, rel=0.05)
    with pytest.raises(UsageError, match="accumulated batches would not equal"):
        trainer.step(data)
