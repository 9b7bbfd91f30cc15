"""`gradients` and `apply_gradients`."""

import numpy as np
import pytest

from onnxgrad import SGD, AdamW, DataError, NonFiniteError, Trainer, UsageError

from ..models import (
    assert_same_weights,
    classification,
    initializers,
    language_model,
    mlp,
    mlp_loss_and_gradients,
    noisy_mlp,
    regression,
    tokens,
)


def test_gradients_are_right_and_change_nothing(provider):
    trainer, batch = Trainer(mlp(), "mse", clip_norm=0.01, provider=provider), regression()
    loss, gradients = trainer.gradients(batch)
    trainer.gradients(regression(seed=1))
    expected = mlp_loss_and_gradients(initializers(mlp()), **batch)
    assert loss == pytest.approx(expected[0], 1e-5)
    assert_same_weights(gradients, expected[1], 1e-5)
    assert_same_weights(trainer.weights, initializers(mlp()))


def test_the_two_halves_are_a_step_with_its_clipping_dropout_and_statistics(provider, tmp_path):
    optimizer = AdamW(0.05, groups=[{"weights": "w1", "lr": 0.01}])
    halves, whole = (
        Trainer(noisy_mlp(), optimizer=optimizer, clip_norm=0.1, provider=provider)
        for _ in range(2)
    )
    for seed in range(3):
        loss, gradients = halves.gradients(batch := classification(seed=seed))
        halves.apply_gradients(gradients)
        assert loss == whole.step(batch)
    halves.save(tmp_path / "halves.onnx"), whole.save(tmp_path / "whole.onnx")
    assert_same_weights(
        initializers(tmp_path / "halves.onnx"), initializers(tmp_path / "whole.onnx")
    )


def test_a_trainer_that_has_seen_no_batch_applies_them():
    server = Trainer(
        mlp(), optimizer=SGD(0.5), objective=lambda op, model, batch: model(batch)["y"].sum()
    )
    before = server.weights
    server.apply_gradients({name: np.ones(x.shape) for name, x in before.items()})
    assert_same_weights(server.weights, {name: x - 0.5 for name, x in before.items()}, 1e-6)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"w3": np.ones(3)}, UsageError, "'w3' is not a weight"),
        ({"w2": np.ones((3, 5))}, DataError, "'w2' has shape"),
        ({"b2": 1.0}, DataError, "'b2' has shape"),
        ({"w2": None}, UsageError, "no gradient for 'w2'"),
        ({"b2": np.array([0, np.nan, 0])}, NonFiniteError, "'b2' is not finite"),
    ],
)
def test_wrong_gradients_are_refused_before_anything_changes(change, error, message):
    trainer, twin = Trainer(mlp(), "mse"), Trainer(mlp(), "mse")
    gradients = trainer.gradients(regression())[1] | change
    with pytest.raises(error, match=message):
        trainer.apply_gradients({name: g for name, g in gradients.items() if g is not None})
    trainer.step(regression()), twin.step(regression())
    assert_same_weights(trainer.weights, twin.weights)


def test_a_tied_pair_has_one_gradient():
    trainer = Trainer(language_model())
    gradients = trainer.gradients(tokens())[1]
    assert gradients.keys() == trainer.weight_shapes.keys()
    with pytest.raises(UsageError, match="tied to 'table'"):
        trainer.apply_gradients(gradients | {"val_2": gradients["table"].T})


def test_accumulating_is_left_to_the_user():
    trainer = Trainer(mlp(), "mse", accumulate=2)
    with pytest.raises(UsageError, match="accumulate=1"):
        trainer.apply_gradients(trainer.gradients(regression())[1])
