"""Runs whose files do not fit."""

import errno
import re
import sys

import numpy as np
import onnx
import pytest

from onnxgrad.files import staged_files

from ..models import assert_same_weights, initializers, mlp, regression

TRAIN = "train model.onnx --data data.npz --loss mse --epochs 2".split()


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(hidden=2000), "model.onnx")
    np.savez("data.npz", **regression())
    (tmp_path / "disk").mkdir()


@pytest.mark.skipif(sys.platform == "win32", reason="a limit on file sizes stands for the disk")
@pytest.mark.parametrize(("share", "culprit"), [(0.5, "out.onnx"), (2, "run.checkpoint")])
def test_a_lack_of_room_is_found_before_training(tmp_path, cli, share, culprit):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    most = int((tmp_path / "model.onnx").stat().st_size * share)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, limits[1]))
    try:
        outcome = cli(*TRAIN, "-o", "disk/out.onnx", "--checkpoint", "disk/run.checkpoint")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    outcome.assert_refused(f"no room for disk/{culprit}")
    assert "epoch" not in outcome.out and not any((tmp_path / "disk").iterdir())


@pytest.mark.parametrize("more", [[], ["--checkpoint", "disk/run.checkpoint"]])
def test_a_run_outlives_a_disk_that_fills_later(monkeypatch, cli, more):
    make_durable = staged_files.Stage._make_durable

    def failing(stage, name):
        if stage.folder.name == "disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        make_durable(stage, name)

    with monkeypatch.context() as patch:
        patch.setattr(staged_files.Stage, "_make_durable", failing)
        outcome = cli(*TRAIN, "-o", "disk/out.onnx", *more)
    outcome.assert_refused("No space left")
    kept = re.search(r"--checkpoint (.+)", outcome.err)[1]
    resumed = cli(*TRAIN, "-o", "disk/out.onnx", "--checkpoint", kept)
    assert resumed.status == 0 and "epoch 1/2" not in resumed.out
    cli(*TRAIN, "-o", "straight.onnx")
    assert_same_weights(initializers("disk/out.onnx"), initializers("straight.onnx"))
