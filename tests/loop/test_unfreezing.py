"""`set_trainable`: what a weight keeps as it is frozen and unfrozen."""

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from onnxgrad import (
    SGD,
    AdamW,
    LoRA,
    ModelError,
    Schedule,
    Trainer,
    UsageError,
    apply_state,
)

from ..models import (
    assert_same_weights,
    initializers,
    language_model,
    mlp,
    regression,
    saved_weights,
    tokens,
)
from ..support import run_folder
from .by_numpy import Reference

pytestmark = pytest.mark.filterwarnings("ignore::onnxgrad.Notice")
BATCHES = [regression(seed=seed) for seed in range(6)]
STAGES = [
    ["w2", "b2"],
    ["w2", "b2"],
    ["w1", "w2", "b1"],
    ["w1", "w2", "b1"],
    ["w1", "b2"],
    ["w1", "b2"],
]


def in_stages(trainer, reference, update):
    for done, (batch, names) in enumerate(zip(BATCHES, STAGES, strict=True)):
        trainer.set_trainable(train=names)
        trainer.step(batch)
        gradients = reference.gradients(batch)
        reference.state = {name: x for name, x in reference.state.items() if name in names}
        for name in names:
            update(name, gradients[name], done)


def test_a_weight_counts_its_updates_from_when_it_is_unfrozen(provider, tmp_path):
    optimizer = AdamW(Schedule(0.1, warmup_steps=6))
    trainer, reference = Trainer(mlp(), "mse", optimizer, provider=provider), Reference()
    in_stages(trainer, reference, lambda name, g, done: reference.adamw(name, g, (done + 1) / 60))
    assert list(trainer.weights) == ["w1", "b2"]
    assert_same_weights(saved_weights(trainer, tmp_path), reference.weights, 1e-5)


def test_frozen_again_weights_reach_checkpoints_exports_and_apply(tmp_path):
    optimizer = SGD(0.1, momentum=0.9, dampening=0.5)
    trainer, reference = Trainer(mlp(), "mse", optimizer), Reference()
    in_stages(trainer, reference, lambda name, g, _: reference.sgd(name, g, 0.1, 0.9, 0.5))
    trainer.save_checkpoint(tmp_path / "checkpoint")
    apply_state(mlp(), tmp_path / "checkpoint", tmp_path / "applied.onnx")
    assert_same_weights(initializers(tmp_path / "applied.onnx"), reference.weights, 1e-5)

    fresh = Trainer(mlp(), "mse", optimizer)
    fresh.load_checkpoint(tmp_path / "checkpoint")
    fresh.export(tmp_path / "folder")
    save_file(run_folder(tmp_path / "folder", BATCHES[:1])[1], tmp_path / "folder/new.safetensors")
    apply_state(mlp(), tmp_path / "folder", tmp_path / "applied.onnx")
    assert fresh.step(BATCHES[0]) == trainer.step(BATCHES[0])
    assert_same_weights(saved_weights(fresh, tmp_path), saved_weights(trainer, tmp_path))
    assert_same_weights(
        initializers(tmp_path / "applied.onnx"), saved_weights(trainer, tmp_path), 1e-6
    )


def test_an_earlier_checkpoint_undoes_what_trained_since(tmp_path):
    trainer = Trainer(mlp(), "mse", train="*2")
    trainer.step(BATCHES[0])
    trainer.save_checkpoint(tmp_path / "checkpoint")
    before = saved_weights(trainer, tmp_path)
    trainer.set_trainable()
    trainer.step(BATCHES[1])
    trainer.load_checkpoint(tmp_path / "checkpoint")
    assert list(trainer.weights) == ["w2", "b2"]
    assert_same_weights(saved_weights(trainer, tmp_path), before)


def test_a_tied_pair_and_adapters_keep_their_training_when_frozen(tmp_path):
    batch = tokens()
    trainer = Trainer(language_model(), optimizer=SGD(0.5), lora=LoRA("val_1", 2), train="table")
    trainer.step(batch), trainer.step(batch)
    before, loss = saved_weights(trainer, tmp_path), trainer.evaluate(batch)["loss"]
    trainer.set_trainable(train="*.bias", freeze="*lora*")
    assert trainer.evaluate(batch)["loss"] == pytest.approx(loss, abs=1e-6)
    assert_same_weights(saved_weights(trainer, tmp_path), before)
    np.testing.assert_array_equal(before["table"], before["val_2"].T)
    assert not np.array_equal(before["table"], initializers(language_model())["table"])


def test_half_precision_weights_keep_their_digits_while_frozen():
    trainer = Trainer(mlp(dtype=np.float16), "mse", SGD(1e-4))
    trainer.step(BATCHES[0])
    before = trainer.weights
    trainer.set_trainable(train="b2")
    trainer.set_trainable()
    assert_same_weights(trainer.weights, before)


def test_an_objective_is_traced_again_for_the_new_weights():
    def penalty(op, model, batch):
        return sum((w**2).sum() for w in model.weights.values()) + model(batch["x"])["y"].mean() * 0

    trainer, batch = (
        Trainer(mlp(), objective=penalty, optimizer=SGD(0), train="b2"),
        {"x": BATCHES[0]["x"]},
    )
    trainer.step(batch)
    trainer.set_trainable(train="w1")
    assert trainer.step(batch) == pytest.approx((initializers(mlp())["w1"] ** 2).sum())


def test_a_refused_choice_changes_nothing(tmp_path):
    onnx.save(mlp(), tmp_path / "m.onnx")
    trainer, twin = (Trainer(tmp_path / "m.onnx", "mse") for _ in range(2))
    trainer.step(BATCHES[0]), twin.step(BATCHES[0])
    with pytest.raises(UsageError, match="matches no weight"):
        trainer.set_trainable(train="w3")
    with pytest.raises(UsageError, match="nothing to train"):
        trainer.set_trainable(freeze="*")
    onnx.save(mlp(hidden=6), tmp_path / "m.onnx")
    with pytest.raises(ModelError, match="has changed"):
        trainer.set_trainable(train="w1")
    trainer.step(BATCHES[1]), twin.step(BATCHES[1])
    assert_same_weights(trainer.weights, twin.weights)
