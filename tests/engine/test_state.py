"""No ordinary mistake damages a run, mixes two runs, or loses one."""

import copy
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import onnxgrad
from onnxgrad import SGD, Adam, Head, LoRA, Loss, Trainer

from ..models import (
    assert_same_weights,
    classification,
    initializers,
    language_model,
    mlp,
    mlp_loss_and_gradients,
    regression,
    tokens,
)
from ..support import normal, run

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-5] + b"\1" + b[-4:], lambda b: b.replace(b'step\\": 1', b'step\\": 7')]
)
def test_a_damaged_checkpoint_is_refused(tmp_path, damage):
    trainer, path = Trainer(mlp(), "mse"), tmp_path / "checkpoint"
    trainer.step(regression())
    trainer.save_checkpoint(path)
    path.write_bytes(damage(path.read_bytes()))
    for use in (
        trainer.load_checkpoint,
        lambda path: onnxgrad.apply_state(mlp(), path, tmp_path / "out.onnx"),
    ):
        with pytest.raises(onnxgrad.DataError, match="checksum"):
            use(path)


@pytest.mark.parametrize(
    ("loss", "seed", "what"),
    [("l1", 0, "losses"), (Loss("mse", weight=2), 0, "losses"), ("mse", 1, "data")],
)
def test_the_checkpoint_of_another_run_does_not_swallow_this_one(tmp_path, loss, seed, what):
    path = tmp_path / "checkpoint"
    Trainer(mlp(), "mse").fit(regression(), 2, checkpoint=path)
    with pytest.warns(onnxgrad.Notice, match="nothing is left to do"):
        Trainer(mlp(), "mse").fit(regression(), 2, checkpoint=path)
    other = Trainer(mlp(), loss)
    with pytest.raises(onnxgrad.DataError, match=f"a run with other {what}"):
        other.fit(regression(seed=seed), 2, checkpoint=path)
    assert_same_weights(other.weights, initializers(mlp()))
    with pytest.raises(onnxgrad.DataError, match=f"a run with other {what}.*load_checkpoint"):
        other.fit(regression(seed=seed), 3, checkpoint=path)
    other.load_checkpoint(path)
    assert len(other.fit(regression(seed=seed), 3, checkpoint=path)) == 3


def test_other_betas_go_on_from_the_same_averages(tmp_path):
    first, second = (
        Trainer(mlp(), "mse", Adam(lr, betas)) for lr, betas in ((0, (0.9, 0.99)), (1, (0.5, 0.6)))
    )
    first.step(regression())
    first.save_checkpoint(tmp_path / "checkpoint")
    second.load_checkpoint(tmp_path / "checkpoint")
    second.step(regression())
    start = initializers(mlp())
    mean, square = (0.5 * 0.1 + 0.5) / (1 - 0.5**2), (0.6 * 0.01 + 0.4) / (1 - 0.6**2)
    gradients = mlp_loss_and_gradients(start, **regression())[1]
    expected = {
        name: start[name] - np.sign(g) * mean / square**0.5 for name, g in gradients.items()
    }
    assert_same_weights(second.weights, expected, 1e-4)


def failing_after(batches, error):
    yield from batches
    raise error


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_after_an_interruption_no_batch_is_skipped_or_lost(tmp_path, error):
    batches, path = [regression(seed=seed) for seed in range(6)], tmp_path / "checkpoint"
    whole, trainer, resumed = (Trainer(mlp(), "mse") for _ in range(3))
    whole.fit(batches, 1)
    with pytest.raises(error):
        trainer.fit(failing_after(batches[:4], error), 1, checkpoint=path)
    trainer.fit(iter(batches[4:]), 1)
    with pytest.raises(onnxgrad.DataError, match="fewer than its 4 batches"):
        resumed.fit(iter(batches[4:]), 1, checkpoint=path)
    resumed.fit(iter(batches), 1, checkpoint=path)
    for each in (trainer, resumed):
        assert_same_weights(each.weights, whole.weights)


@posix_only
def test_a_terminated_run_leaves_its_checkpoint(tmp_path):
    onnx.save(mlp(), tmp_path / "model.onnx")
    script = """if True:
        import os, signal, numpy, onnxgrad
        def batches():
            yield from [(numpy.ones((2, 4)), [0, 1])] * 3
            os.kill(os.getpid(), signal.SIGTERM)
        onnxgrad.Trainer("model.onnx").fit(batches(), 1, checkpoint="checkpoint")"""
    assert (
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGTERM
    )
    expected, trainer = Trainer(mlp()), Trainer(mlp())
    expected.fit([(np.ones((2, 4)), [0, 1])] * 3, 1)
    trainer.load_checkpoint(tmp_path / "checkpoint")
    assert_same_weights(trainer.weights, expected.weights)


def test_threads_take_turns():
    trainer, inputs = (
        Trainer(mlp(), "mse", SGD(0), threads=1),
        [normal(1 + k % 9, 4) for k in range(400)],
    )

    def work(x):
        y = trainer.predict(x)["y"]
        return y, trainer.step({"x": x, "target": y})

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(work, inputs))
    assert max(loss for _, loss in results) < 1e-10
    for x, (y, _) in zip(inputs[:9], results, strict=False):
        np.testing.assert_allclose(y, run(mlp(), x=x)["y"], atol=1e-6)


def test_pickling_and_forking_are_refused_by_name(monkeypatch):
    trainer = Trainer(mlp(), "mse")
    for duplicate in (pickle.dumps, copy.copy, copy.deepcopy):
        with pytest.raises(onnxgrad.UsageError, match="cannot be pickled or copied"):
            duplicate(trainer)
    monkeypatch.setattr(os, "getpid", lambda: 0)
    with pytest.raises(onnxgrad.UsageError, match="forked process"):
        trainer.step(regression())


def test_numpy_numbers_are_options_too(tmp_path):
    options = {
        "head": Head(np.int64(3)),
        "lora": LoRA(rank=np.int32(2), alpha=np.float32(2)),
        "accumulate": np.int64(2),
    }
    options |= {
        "optimizer": Adam(np.float32(0.01), np.float32([0.9, 0.99])),
        "random_seed": np.uint8(1),
        "threads": np.int64(1),
    }
    loss = Loss("cross_entropy", class_weights=np.ones(3), ignore_index=np.int64(-1))
    for epochs in np.arange(1, 3):
        history = Trainer(mlp(), loss, **options).fit(
            classification(), epochs, np.int64(3), shuffle=np.True_, checkpoint=tmp_path / "c"
        )
    assert [entry["epoch"] for entry in history] == [1, 2]


def test_set_weights():
    trainer, table = Trainer(language_model()), normal(7, 4, seed=5)
    trainer.step(tokens())
    trainer.set_weights(trainer.weights)
    trainer.set_weights(
        {"lm_head.weight": table.T, "layer.query.weight": np.eye(4), "layer.query.bias": [0] * 4}
    )
    expected = np.tanh(table[tokens()["ids"]]) @ table.T
    np.testing.assert_allclose(trainer.predict(tokens())["scores"], expected, atol=1e-5)
    before = trainer.weights
    for values, message in (
        ({"tabel": table}, "nearest: 'table'"),
        ({"table": table[0]}, "has shape"),
        ({"table": table * np.nan}, "NaN"),
        ({"table": table + 1, "val_2": table.T}, "different values"),
    ):
        with pytest.raises(onnxgrad.Error, match=message):
            trainer.set_weights({"val_1": np.ones((4, 4))} | values)
    assert_same_weights(trainer.weights, before)
