"""Checkpoints, and the files that earlier releases wrote."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import onnxgrad
from onnxgrad import AdamW, Head, LoRA, Trainer

from ..models import (
    assert_same_weights,
    dropping_mlp,
    initializers,
    mlp,
    noisy_mlp,
    regression,
)
from ..support import run_folder

RELEASED = sorted(
    path for path in (Path(__file__).parent.parent / "formats").glob("*") if path.is_dir()
)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_resuming_is_exact_even_mid_accumulation(tmp_path, accumulate):
    model = noisy_mlp() if accumulate == 1 else dropping_mlp()
    first, second = (
        Trainer(model, "mse", accumulate=accumulate, random_seed=seed) for seed in (4, 9)
    )
    for rows in (8, 5, 3, 8):
        first.step(regression(rows))
    first.save_checkpoint(tmp_path / "checkpoint")
    second.step(regression(2))
    second.load_checkpoint(tmp_path / "checkpoint")
    for rows in (3, 8, 5, 2):
        assert first.step(regression(rows)) == second.step(regression(rows))
    assert_same_weights(second.weights, first.weights)
    assert first.evaluate(regression()) == second.evaluate(regression())


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("ending", [signal.SIGINT, 9], ids=["ctrl-c", "kill"])
def test_a_killed_run_resumes_bit_for_bit(tmp_path, cli, ending):
    onnx.save(dropping_mlp(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **regression(1003))
    common = ["train", tmp_path / "model.onnx", "--data", tmp_path / "data.npz", "--loss", "mse"]
    common += [
        "--epochs",
        4,
        "--batch-size",
        4,
        "--accumulate",
        2,
        "--warmup",
        9,
        "--decay",
        "cosine",
    ]
    resumable = [*common, "-o", tmp_path / "resumed.onnx", "--checkpoint", tmp_path / "checkpoint"]
    command = [sys.executable, "-m", "onnxgrad", *map(str, resumable), "--checkpoint-every", "3"]
    with subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not (tmp_path / "checkpoint").exists() and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(ending)
    assert process.returncode == (130 if ending == signal.SIGINT else -ending)
    cli(*resumable, "--batch-size", 5).assert_refused("cannot resume")
    assert "resuming" in cli(*resumable).out
    cli(*common, "-o", tmp_path / "alone.onnx")
    assert (tmp_path / "resumed.onnx").read_bytes() == (tmp_path / "alone.onnx").read_bytes()


def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path):
    path, retrained = tmp_path / "checkpoint", mlp()
    retrained.graph.initializer[3].raw_data = bytes(12)
    Trainer(mlp(), "mse").save_checkpoint(path)
    for trainer, message in (
        (Trainer(mlp(hidden=6), "mse"), "different model"),
        (Trainer(retrained, "mse"), "different model"),
        (Trainer(mlp(), "mse", "sgd"), "another optimizer"),
        (Trainer(mlp(), "mse", freeze="b1"), "other trained weights"),
    ):
        with pytest.raises(onnxgrad.DataError, match=message):
            trainer.load_checkpoint(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(onnxgrad.DataError, match="cannot read"):
        Trainer(mlp(), "mse").load_checkpoint(path)
    save_file({"w": np.zeros(1)}, path, {"onnxgrad": '{"format": 2}'})
    with pytest.raises(onnxgrad.DataError, match="upgrade onnxgrad"):
        Trainer(mlp(), "mse").load_checkpoint(path)


@pytest.mark.parametrize("version", RELEASED, ids=lambda path: path.name)
def test_files_of_every_released_format_still_open(tmp_path, version):
    """Each folder holds one state three ways: as a checkpoint, an export and a saved model."""
    options = {
        "head": Head(2, "h"),
        "lora": LoRA("val_1", 2),
        "train": "table",
        "optimizer": AdamW(0.1),
    }
    for source in (version / "checkpoint.safetensors", version / "export"):
        onnxgrad.apply_state(version / "model.onnx", source, tmp_path / "applied.onnx")
        assert_same_weights(
            initializers(tmp_path / "applied.onnx"), initializers(version / "saved.onnx"), 1e-6
        )
    trainer = Trainer(version / "model.onnx", **options)
    trainer.load_checkpoint(version / "checkpoint.safetensors")
    batch = dict(np.load(version / "batch.npz"))
    expected, _ = run_folder(version / "export", [batch] * 4)
    np.testing.assert_allclose([trainer.step(batch) for _ in range(4)], expected, rtol=1e-3)
    assert [entry["epoch"] for entry in trainer.history] == [1, 2]


def test_a_released_checkpoint_from_the_middle_of_an_accumulation_goes_on_as_it_did(tmp_path):
    """Format 1's first writer gave these losses. It weighed the batches of an update the same."""
    folder, path = RELEASED[0] / "accumulating", tmp_path / "checkpoint"
    path.write_bytes((folder / "checkpoint.safetensors").read_bytes())
    data = dict(np.load(folder / "next.npz"))
    for rows, expected in zip((8, 5, 8, 8), data.pop("losses"), strict=True):
        trainer = Trainer(folder / "model.onnx", "mse", AdamW(0.1), accumulate=3)
        trainer.load_checkpoint(path)
        assert trainer.step({n: x[:rows] for n, x in data.items()}) == pytest.approx(
            expected, rel=1e-5
        )
        trainer.save_checkpoint(path)


@pytest.mark.parametrize("on", [None, "features"])
def test_a_released_checkpoint_keeps_the_weights_and_the_head_that_it_had(tmp_path, on):
    """Its run trained a window, kept two equal weights as one, and put its head elsewhere."""
    folder, path, name = RELEASED[0] / "judged", tmp_path / "checkpoint", on or "logits"
    path.write_bytes((folder / f"{name}.safetensors").read_bytes())
    data = np.load(folder / "next.npz")
    for expected in data[name]:
        trainer = Trainer(folder / "model.onnx", head=Head(2, on), optimizer=AdamW(0.05))
        trainer.load_checkpoint(path)
        assert trainer.step((data["x"], data["target"])) == pytest.approx(expected, rel=1e-5)
        trainer.save_checkpoint(path)
    onnxgrad.apply_state(folder / "model.onnx", path, tmp_path / "applied.onnx")
    assert_same_weights(
        {name: initializers(tmp_path / "applied.onnx")[name] for name in trainer.weights},
        trainer.weights,
    )


@pytest.mark.parametrize("name", ["recorded", "merged", "pipeline", "transposed", "quantized"])
def test_a_checkpoint_of_the_first_release_goes_on_as_it_began(tmp_path, name):
    """That release read no records, tied only embeddings, and its globs passed over integers."""
    folder, path = RELEASED[0] / "first", tmp_path / "checkpoint"
    path.write_bytes((folder / f"{name}.safetensors").read_bytes())
    data, train = np.load(folder / "next.npz"), "*" if name == "quantized" else None
    for expected in data[name]:  # later ones from a checkpoint of the resumed run
        trainer = Trainer(folder / f"{name}.onnx", "mse", onnxgrad.Adam(0.1), train)
        today = trainer.weight_shapes
        trainer.load_checkpoint(path)
        assert trainer.weight_shapes != today
        assert trainer.step((data["x"], data["target"])) == pytest.approx(expected, rel=1e-5)
        trainer.save_checkpoint(path)


def test_a_released_checkpoint_keeps_its_adapters_on_adapters(tmp_path):
    folder, path = RELEASED[0] / "staged", tmp_path / "checkpoint"
    path.write_bytes((folder / "adapters.safetensors").read_bytes())
    data = np.load(folder / "next.npz")
    batch = data["x"], data["target"]
    for expected in data["adapters"]:
        onnxgrad.apply_state(folder / "model.onnx", path, tmp_path / "applied.onnx")
        loss, _ = Trainer(tmp_path / "applied.onnx", "mse").gradients(batch)
        trainer = Trainer(folder / "model.onnx", "mse", onnxgrad.Adam(0.1), lora=LoRA(rank=1))
        trainer.load_checkpoint(path)
        assert (loss, trainer.step(batch)) == pytest.approx((expected, expected), rel=1e-5)
        trainer.save_checkpoint(path)


@pytest.mark.filterwarnings("ignore:.*nothing is left to do")
def test_a_released_program_resumes_while_accumulating_after_unfreezing(tmp_path):
    folder, path = RELEASED[0] / "staged", tmp_path / "checkpoint"
    path.write_bytes((folder / "unfrozen.safetensors").read_bytes())
    data = dict(np.load(folder / "next.npz"))
    batch = {key: data[key] for key in ("x", "target")}
    trainer = Trainer(folder / "model.onnx", "mse", onnxgrad.Adam(0.1), "w", accumulate=2)
    trainer.fit(batch, 1, 3, checkpoint=path)
    trainer.set_trainable("*lora*")
    history = trainer.fit(batch, 3, 3, checkpoint=path)
    assert [entry["loss"] for entry in history] == pytest.approx(data["unfrozen"], rel=1e-5)
