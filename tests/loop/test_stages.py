"""The options of `fit` that a resumed run must repeat exactly, over one stage or several."""

import json
import os
import shutil

import numpy as np
import onnx
import pytest

from onnxgrad import (
    SGD,
    AdamW,
    DataError,
    Head,
    LoRA,
    Notice,
    Trainer,
    UsageError,
)
from onnxgrad.loop.stages import Stages

from ..models import (
    assert_same_weights,
    classification,
    initializers,
    mlp,
    noisy_mlp,
    regression,
    saved_weights,
)
from ..support import run

pytestmark = pytest.mark.filterwarnings("ignore::onnxgrad.Notice")
BATCHES = [regression(seed=seed) for seed in range(6)]

# The two sets disagree, so the validation loss soon rises.
TRAINING = classification(24) | {"sample_weight": np.linspace(0, 2, 24)}
HELD_OUT = classification(12, seed=1) | {"target": np.arange(12) % 3}


def test_patience_stops_and_keep_best_goes_back():
    trainer, seen = Trainer(noisy_mlp(), optimizer=AdamW(0.05)), []
    history = trainer.fit(
        TRAINING,
        40,
        8,
        HELD_OUT,
        patience=2,
        keep_best=True,
        on_epoch=lambda _: seen.append(trainer.weights),
    )
    losses = [entry["val_loss"] for entry in history]
    best = int(np.argmin(losses))
    assert len(history) == best + 3 < 40 and trainer.best_epoch == best + 1
    assert_same_weights(trainer.weights, seen[best])
    assert trainer.evaluate(HELD_OUT)["loss"] == pytest.approx(losses[best], abs=1e-6)


def test_keep_best_also_undoes_weights_that_a_callback_chose(tmp_path):
    trainer, seen = Trainer(mlp(), "mse", SGD(lambda done: 0.1 if done < 2 else 30), train="w2"), []

    def next_stage(entry):
        seen.append(saved_weights(trainer, tmp_path))
        trainer.set_trainable(train=["w1", "b2", "b1", "w2"][int(entry["epoch"]) - 1])

    trainer.fit(BATCHES[0], 4, validation=BATCHES[0], keep_best=True, on_epoch=next_stage)
    assert trainer.best_epoch < 4
    assert_same_weights(saved_weights(trainer, tmp_path), seen[trainer.best_epoch - 1])


class Crash(Exception):
    pass


def program(folder, crash_at=None, killed=False):
    """Two stages that each may stop early, and a third choice from a callback."""
    folder.mkdir(exist_ok=True)
    optimizer = AdamW(0.05, groups=[{"weights": "w1", "lr": 0.01}])
    trainer, checkpoint = (
        Trainer(noisy_mlp(), optimizer=optimizer, train="w2"),
        folder / "checkpoint",
    )
    kept = {}

    def on_step(entry):
        if entry["step"] == crash_at:
            kept["file"] = checkpoint.read_bytes()
            raise Crash

    def on_epoch(entry):
        if "w1" in trainer.weight_shapes and "w2" in trainer.weight_shapes:
            trainer.set_trainable(freeze="w2")

    options = {
        "keep_best": True,
        "checkpoint": checkpoint,
        "log": folder / "log",
        "on_step": on_step,
    }
    try:
        trainer.fit(TRAINING, 8, 8, HELD_OUT, patience=1, **options)
        trainer.set_trainable()
        trainer.fit(TRAINING, 14, 8, HELD_OUT, patience=3, on_epoch=on_epoch, **options)
    except Crash:
        if killed:  # with no time for a last checkpoint
            checkpoint.write_bytes(kept["file"])
        return None
    return saved_weights(trainer, folder), trainer.history, (folder / "log").read_text()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return program(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("share", [0.25, 0.45, 0.6, 0.8, 1])
def test_a_program_that_is_run_again_ends_as_an_unbroken_one(unbroken, tmp_path, share, killed):
    weights, history, log = unbroken
    assert 5 < len(history) < 14
    assert program(tmp_path, round(len(history) * 3 * share), killed) is None
    for _ in range(2):  # the second finds all done
        again = program(tmp_path)
        assert_same_weights(again[0], weights)
        assert again[1:] == (history, log)


def test_the_log_has_a_line_for_each_step_and_epoch_and_is_added_to(tmp_path):
    trainer, steps, log = Trainer(mlp(), "mse", SGD(0.1)), [], tmp_path / "log.jsonl"
    history = trainer.fit(BATCHES[:2], 2, validation=BATCHES[2:3], log=log, on_step=steps.append)
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert lines == [*steps[:2], history[0], *steps[2:], history[1]]
    assert [(each["step"], each["epoch"]) for each in steps] == [(1, 1), (2, 1), (3, 2), (4, 2)]
    y = run(mlp(), x=BATCHES[0]["x"])["y"]
    assert steps[0]["loss"] == pytest.approx(((y - BATCHES[0]["target"]) ** 2).mean())
    Trainer(mlp(), "mse").fit(BATCHES[:1], 1, log=log)
    assert len(log.read_text().splitlines()) == 8


def test_resuming_keeps_another_runs_lines(tmp_path):
    options = {"log": tmp_path / "log", "checkpoint": tmp_path / "checkpoint"}
    Trainer(mlp(), "mse").fit(BATCHES[:2], 1, **options)
    Trainer(mlp(), "mse").fit(BATCHES[:3], 2, log=options["log"])
    before = options["log"].read_text()
    Trainer(mlp(), "mse").fit(BATCHES[:2], 2, **options)
    assert options["log"].read_text().startswith(before)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"patience": 2}, "validation"),
        ({"keep_best": True}, "validation"),
        ({"patience": -1, "validation_split": 0.5}, "number of epochs"),
        ({"validation": BATCHES[0], "validation_split": 0.5}, "either"),
        ({"on_step": 3}, "functions"),
        ({"log": "notes.txt"}, "not a log"),
        ({"log": "same", "checkpoint": "same"}, "different files"),
    ],
)
def test_bad_options_are_refused(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine\n")
    with pytest.raises(UsageError, match=message):
        Trainer(mlp(), "mse").fit(BATCHES[0], **options)
    assert (tmp_path / "notes.txt").read_text() == "mine\n"


def test_a_run_that_stopped_early_stays_stopped_until_it_gets_more_patience(tmp_path):
    def fit(epochs, patience):
        trainer = Trainer(mlp(), "mse", SGD(0))
        return trainer.fit(
            BATCHES[0], epochs, validation=BATCHES[1], patience=patience, checkpoint=tmp_path / "c"
        )

    assert len(fit(9, 2)) == 3
    with pytest.warns(Notice, match="more patience"):
        assert len(fit(20, 2)) == 3
    assert len(fit(20, 4)) == 5


def test_the_start_of_a_second_stage_may_stay_the_best():
    trainer = Trainer(mlp(), "mse", SGD(lambda done: 0.1 if done < 2 else 3))
    trainer.fit(BATCHES[0], 2, validation=BATCHES[0], keep_best=True)
    best = trainer.weights
    history = trainer.fit(BATCHES[0], 9, validation=BATCHES[0], patience=2, keep_best="or_start")
    assert len(history) == 2 and trainer.best_epoch == 2
    assert_same_weights(trainer.weights, best)


def test_ctrl_c_in_a_step_still_lets_its_callback_unfreeze(tmp_path, ctrl_c):
    def fit(interrupt):
        def rate(done):
            if interrupt and done == 1:
                ctrl_c()
            return 0.1

        trainer = Trainer(mlp(), "mse", SGD(rate), train="b2")
        trainer.fit(
            BATCHES,
            1,
            checkpoint=tmp_path / "c",
            on_step=lambda entry: entry["step"] == 2 and trainer.set_trainable(),
        )
        return trainer

    with pytest.raises(KeyboardInterrupt):
        fit(interrupt=True)
    assert len(fit(interrupt=False).weights) == 4


def test_a_checkpoint_that_stopped_early_does_not_swallow_other_data(tmp_path):
    def fit(batch):
        return Trainer(mlp(), "mse", SGD(0)).fit(
            batch, 9, validation=BATCHES[0], patience=1, checkpoint=tmp_path / "c"
        )

    assert len(fit(BATCHES[1])) == 2
    with pytest.raises(DataError, match="a run with other data"):
        fit(BATCHES[2])


def test_a_change_between_two_fits_is_made_once_however_often_the_program_runs(tmp_path):
    def program(checkpoint, crash_at=None):
        def on_step(entry):
            if entry["step"] == crash_at:
                raise Crash

        trainer = Trainer(mlp(), "mse", SGD(0.1))
        trainer.fit(BATCHES, 1, checkpoint=checkpoint)
        trainer.set_weights({"b2": trainer.weights["b2"] + 100})
        trainer.fit(BATCHES, 2 if checkpoint else 1, checkpoint=checkpoint, on_step=on_step)
        return trainer.weights

    with pytest.raises(Crash):
        program(tmp_path / "c", crash_at=8)
    for _ in range(2):
        assert_same_weights(program(tmp_path / "c"), program(None))


def test_a_run_that_is_killed_at_once_logs_its_steps_once(tmp_path):
    options, kept = {"log": tmp_path / "log", "checkpoint": tmp_path / "c"}, []
    Trainer(mlp(), "mse").fit(
        BATCHES, 1, on_step=lambda _: kept.append(options["checkpoint"].read_bytes()), **options
    )
    whole = options["log"].read_text()
    options["checkpoint"].write_bytes(kept[0])
    Trainer(mlp(), "mse").fit(BATCHES, 1, **options)
    assert options["log"].read_text() == whole


def test_a_run_that_is_killed_as_a_stage_begins_logs_its_steps_once(tmp_path):
    options, kept = {"log": tmp_path / "log", "checkpoint": tmp_path / "c"}, []
    for _ in range(2):
        trainer = Trainer(mlp(), "mse", train="b2")
        trainer.fit(BATCHES, 1, **options)
        between = options["checkpoint"].read_bytes()
        trainer.set_trainable()
        trainer.fit(BATCHES, 2, **options)
        kept.append(options["log"].read_text())
        options["checkpoint"].write_bytes(between)
    assert kept[0] == kept[1]


LONG_NAME = "c" * 250


@pytest.fixture
def killed(tmp_path, monkeypatch):
    """The folders that a kill leaves just before, and just after, each epoch's checkpoint."""
    save = Stages.save

    def copying(stages, path):
        shutil.copytree(path.parent, tmp_path / f"before {stages.progress.epoch}")
        save(stages, path)
        shutil.copytree(path.parent, tmp_path / f"after {stages.progress.epoch}")

    (whole := tmp_path / "whole").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(Stages, "save", copying)
        Trainer(mlp(), "mse").fit(BATCHES, 3, checkpoint=whole / LONG_NAME, on_epoch=len)
    assert os.listdir(whole) == [LONG_NAME]
    return tmp_path


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("epoch", [1, 2, 3])
def test_an_on_epoch_that_was_killed_is_repeated(killed, moment, epoch):
    folder, called = killed / f"{moment} {epoch}", []
    (link := killed / "link").symlink_to(folder / LONG_NAME)
    Trainer(mlp(), "mse").fit(BATCHES, 3, checkpoint=link, on_epoch=called.append)
    assert [entry["epoch"] for entry in called] == list(range(epoch, 4))
    assert os.listdir(folder) == [LONG_NAME]


def test_a_resumed_split_holds_out_the_checkpoints_rows(tmp_path):
    options = {"validation_split": 0.25, "batch_size": 6}
    Trainer(mlp(), random_seed=5).fit(TRAINING, 1, checkpoint=tmp_path / "c", **options)
    resumed = Trainer(mlp()).fit(TRAINING, 2, checkpoint=tmp_path / "c", **options)
    assert resumed == Trainer(mlp(), random_seed=5).fit(TRAINING, 2, **options)


def test_an_adapter_file_cannot_hold_a_weight_that_trained_earlier(tmp_path):
    trainer = Trainer(mlp(), "mse", lora=LoRA("w1", 2), train="b2")
    trainer.step(BATCHES[0])
    trainer.set_trainable()
    with pytest.raises(UsageError, match="cannot hold 'b2'"):
        trainer.save_adapter(tmp_path / "a.onnx_adapter")


def test_the_flags_do_what_the_calls_do(cli, tmp_path):
    onnx.save(mlp(), tmp_path / "m.onnx"), np.savez(tmp_path / "d.npz", **TRAINING)
    flags = "--loss cross_entropy --head 3 --epochs 4 --unfreeze-after 2 --validation-split 0.25"
    flags += f" --keep-best --patience 5 --log {tmp_path / 'log'}"
    outcome = cli(
        "train",
        tmp_path / "m.onnx",
        "--data",
        tmp_path / "d.npz",
        "-o",
        tmp_path / "o.onnx",
        *flags.split(),
    )
    assert outcome.status == 0 and "keeping the weights of epoch" in outcome.out
    trainer = Trainer(mlp(), head=Head(3), train=[])
    trainer.fit(TRAINING, 2, validation_split=0.25, keep_best=True)
    trainer.set_trainable()
    trainer.fit(TRAINING, 2, validation_split=0.25, keep_best="or_start")
    assert_same_weights(initializers(tmp_path / "o.onnx"), saved_weights(trainer, tmp_path))
    assert len((tmp_path / "log").read_text().splitlines()) == 8
