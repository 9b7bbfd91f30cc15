"""onnxgrad train on a folder of images."""

import json
import re

import numpy as np
import pytest
import typer

from onnxgrad.cli.image_flags import CommandWithNumbers
from onnxgrad.cli.train import train

from ..support import normal, parse
from ..tasks.images.image_support import recorded
from ..tasks.images.test_images import ALL, folder  # noqa: F401

MEAN, W = [0.4, 0.5, 0.6], normal(3, 2)


@pytest.fixture
def arguments(folder, tmp_path):  # noqa: F811
    text = "g (float[N, 3, H, L] x) => (float[N, 2] y) { p = GlobalMaxPool(x) f = Flatten(p) y = MatMul(f, W) }"
    (tmp_path / "m.onnx").write_bytes(parse(text, W=W).SerializeToString())
    paths = tmp_path / "m.onnx", "-o", tmp_path / "out.onnx", "--data", folder
    return [
        *map(str, paths),
        "--validation",
        str(folder),
        "--loss",
        "cross_entropy",
        "--epochs",
        "1",
        "--lr",
        "1e-12",
    ]


def check_validation_loss(printed):
    z = (ALL.max((1, 2)) / 255 - MEAN) / 0.25 @ W
    expected = np.mean(np.logaddexp(*z.T) - z[range(10), np.arange(10) // 5])
    assert float(re.search(r"val_loss (\S+)", printed)[1]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "flags", ["--mean 0.4,0.5,0.6 --image-size 6x8", "--mean .4 --mean .5 --mean .6 --decay linear"]
)
def test_validation_gets_the_preprocessing_without_the_noise(cli, arguments, flags):
    outcome = cli("train", *arguments, *flags.split(), "--std", 0.25, "--flip", "--crop")
    assert outcome.status == 0, outcome
    check_validation_loss(outcome.out)


def test_a_flag_overrides_only_its_own_step_of_the_record(cli, arguments, tmp_path):
    config = {"image_mean": MEAN, "image_std": 0.5}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    check_validation_loss(cli("train", *arguments, "--std", 0.25, "--flip").out)
    flags = "--crop-pct 0.75 --resample box --channel-order BGR --white-level 9 --classes dog,cat"
    assert cli("train", *arguments, *flags.split(), "--preprocessor", "none").status == 0
    expected = {"resize_to": [8, 10], "resize": "box", "channel_order": "BGR", "std": [1, 1, 1]}
    assert recorded(tmp_path / "out.onnx").items() >= expected.items()
    assert recorded(tmp_path / "out.onnx", "classes") == ["dog", "cat"]


def test_several_numbers_after_one_flag(arguments, capsys):
    app = typer.Typer()
    app.command(cls=CommandWithNumbers)(train)
    flags = "--image-size 6 8 --std 0.25 --mean 0.4 0.5 0.6".split()
    app([*flags, *arguments], standalone_mode=False)
    check_validation_loss(capsys.readouterr().out)


def test_flags_that_make_no_sense_are_refused(cli, arguments, tmp_path):
    cli("train", *arguments, "--mean", "imagenet").assert_refused("--mean takes numbers")
    np.savez(tmp_path / "arrays.npz", x=ALL)
    arguments[4] = tmp_path / "arrays.npz"
    cli("train", *arguments, "--flip").assert_refused("--flip is for a folder of images")
