import numpy as np
import onnx
import pytest

from onnxgrad import SGD, AdamW, Notice, Schedule, Trainer, UsageError

from ..loop.by_numpy import Reference
from ..models import assert_same_weights, initializers, mlp, regression
from ..support import run_folder

BATCHES = [regression(seed=seed) for seed in range(4)]
GROUPS = [
    {"weights": ["*1"], "lr": 0.01, "betas": (0.5, 0.9)},
    {"weights": "b*", "weight_decay": 0},
    {"weights": ["b1"], "lr": 0.03},
]
OPTIONS = {
    "w1": {"lr": 0.01, "betas": (0.5, 0.9), "weight_decay": 0.3},
    "b1": {"lr": 0.03, "betas": (0.5, 0.9), "weight_decay": 0},
    "w2": {"lr": 0.1, "weight_decay": 0.3},
    "b2": {"lr": 0.1, "weight_decay": 0},
}


def grouped(**more):
    optimizer = AdamW(Schedule(0.1, warmup_steps=3), weight_decay=0.3, groups=GROUPS)
    return Trainer(mlp(), "mse", optimizer, **more)


def expected():
    reference = Reference()
    for done, batch in enumerate(BATCHES):
        for name, g in reference.gradients(batch).items():
            own = OPTIONS[name]
            reference.adamw(name, g, **own | {"lr": own["lr"] * min((done + 1) / 3, 1)})
    return reference.weights


def test_later_groups_override_option_by_option_and_a_schedule_scales_all(provider, native):
    trainer = grouped(provider=provider)
    for batch in BATCHES:
        trainer.step(batch)
    assert_same_weights(trainer.weights, expected(), 1e-5)


def test_groups_go_on_from_a_checkpoint_and_in_an_export(tmp_path):
    first, second = grouped(), grouped()
    first.step(BATCHES[0])
    first.save_checkpoint(tmp_path / "checkpoint")
    second.load_checkpoint(tmp_path / "checkpoint")
    second.export(tmp_path / "folder")
    for batch in BATCHES[1:]:
        first.step(batch), second.step(batch)
    assert_same_weights(second.weights, first.weights)
    state = run_folder(tmp_path / "folder", BATCHES[1:])[1]
    assert_same_weights({name: state[name] for name in OPTIONS}, expected(), 1e-5)


def test_a_group_may_have_a_momentum_or_a_function_that_the_others_lack():
    groups = [{"weights": "w*", "momentum": 0.9, "lr": lambda done: 0.1 / (1 + done)}]
    trainer, reference = Trainer(mlp(), "mse", SGD(0.2, groups=groups)), Reference()
    for done, batch in enumerate(BATCHES):
        trainer.step(batch)
        for name, g in reference.gradients(batch).items():
            reference.sgd(name, g, *((0.1 / (1 + done), 0.9) if name[0] == "w" else (0.2,)))
    assert_same_weights(trainer.weights, reference.weights, 1e-5)


def test_an_export_of_a_base_rate_of_zero_still_trains_its_groups(tmp_path):
    Trainer(mlp(), "mse", SGD(0, groups=[{"weights": "w2", "lr": 0.5}])).export(tmp_path)
    state, reference = run_folder(tmp_path, BATCHES[:1])[1], Reference()
    assert state["learning_rate"] == 0.5
    reference.sgd("w2", reference.gradients(BATCHES[0])["w2"], 0.5)
    assert_same_weights({name: state[name] for name in OPTIONS}, reference.weights, 1e-6)


def test_other_betas_in_a_group_keep_the_averages_of_a_checkpoint(tmp_path):
    first, reference = Trainer(mlp(), "mse", AdamW(0.1)), Reference()
    second = Trainer(mlp(), "mse", AdamW(0.1, groups=[{"weights": "w1", "betas": (0.5, 0.9)}]))
    first.step(BATCHES[0])
    first.save_checkpoint(tmp_path / "checkpoint")
    second.load_checkpoint(tmp_path / "checkpoint")
    second.step(BATCHES[1])
    for done in (0, 1):
        for name, g in reference.gradients(BATCHES[done]).items():
            reference.adamw(
                name, g, 0.1, **({"betas": (0.5, 0.9)} if done and name == "w1" else {})
            )
    assert_same_weights(second.weights, reference.weights, 1e-5)


@pytest.mark.parametrize(
    "groups, message",
    [
        ([{"weights": "w1", "rate": 1}], "no option 'rate'"),
        ([{"weights": "w1", "momentum": 0.9}], "no option 'momentum'"),
        ([{"params": "w1"}], "no option 'params'"),
        ([{"lr": 1}], "needs 'weights'"),
        ([{"weights": [], "lr": 1}], "needs 'weights'"),
        ([{"weights": ["w1", "w3"], "lr": 1}], "'w3' matches no weight"),
        ([{"weights": "w1", "lr": -1}], "not negative"),
        ([{"weights": "w1", "lr": "0.1"}], "lr cannot be"),
        ([{"weights": "w1", "betas": 0.9}], "betas cannot be"),
        ({"weights": "w1", "lr": 1}, "list of dicts"),
    ],
)
def test_a_bad_group_is_refused(groups, message):
    with pytest.raises(UsageError, match=message):
        Trainer(mlp(), "mse", AdamW(groups=groups))


def test_a_function_gives_no_factor_for_a_groups_rate():
    with pytest.raises(UsageError, match="gives no factor"):
        Trainer(mlp(), "mse", AdamW(lambda done: 0.1, groups=[{"weights": "w1", "lr": 1}]))


def test_a_group_of_frozen_weights_is_pointed_out():
    with pytest.warns(Notice, match="no effect until"):
        Trainer(mlp(), "mse", AdamW(groups=[{"weights": "w1", "lr": 1}]), freeze="w1")


def test_the_flag(cli, tmp_path):
    onnx.save(mlp(), tmp_path / "m.onnx"), np.savez(tmp_path / "d.npz", **BATCHES[0])
    line = ["train", tmp_path / "m.onnx", "--data", tmp_path / "d.npz", "-o", tmp_path / "o.onnx"]
    line += "--loss mse --optimizer sgd --lr 0.1 --epochs 1 --group".split()
    assert cli(*line, "w*:lr=0.5,weight-decay=0").status == 0
    reference = Reference()
    for name, g in reference.gradients(BATCHES[0]).items():
        reference.sgd(name, g, 0.5 if name[0] == "w" else 0.1)
    assert_same_weights(initializers(tmp_path / "o.onnx"), reference.weights, 1e-6)
    cli(*line, "w*").assert_refused("--group takes")
