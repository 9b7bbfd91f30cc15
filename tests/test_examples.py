"""The examples run as written."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onnxgrad

from .models import DIGITS
from .support import run

EXAMPLES = Path(__file__).parent.parent / "examples"


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_plain_python_client(tmp_path):
    """Its losses and final weights are the trainer's."""
    digits = np.load(DIGITS.with_suffix(".npz"))
    data = {"x": digits["x"].astype(np.float32), "target": digits["target"].astype(np.int64)}
    data = {name: array[:1400] for name, array in data.items()}
    np.savez(tmp_path / "train.npz", **data)
    trainer = onnxgrad.Trainer(DIGITS, "cross_entropy", onnxgrad.AdamW(3e-3))
    trainer.export(tmp_path / "digits")
    starts = range(0, len(data["x"]), 32)
    expected = [
        trainer.step({n: a[start : start + 32] for n, a in data.items()}) for start in starts
    ]
    printed = output_of(
        sys.executable, EXAMPLES / "plain_client.py", tmp_path / "digits", tmp_path / "train.npz"
    )
    np.testing.assert_allclose(json.loads(printed), expected, rtol=2e-3)
    onnxgrad.apply_state(DIGITS, tmp_path / "digits/trained.safetensors", tmp_path / "trained.onnx")
    logits = run(tmp_path / "trained.onnx", x=data["x"][:8])["logits"]
    np.testing.assert_allclose(logits, trainer.predict({"x": data["x"][:8]})["logits"], atol=2e-2)


def test_saliency_draws_a_picture(tmp_path):
    output_of(sys.executable, EXAMPLES / "saliency.py", tmp_path / "saliency.png")
    assert (tmp_path / "saliency.png").read_bytes().startswith(b"\x89PNG")


def test_physics_informed_fit_finds_the_solution():
    assert float(output_of(sys.executable, EXAMPLES / "physics_informed.py").split()[-1]) < 1e-2


def accuracies(example):
    return [
        float(each)
        for each in re.findall(r"([\d.]+)%", output_of(sys.executable, EXAMPLES / example))
    ]


@pytest.mark.slow
@pytest.mark.parametrize("example, least", [("federated_averaging.py", 80), ("private_sgd.py", 80)])
def test_training_from_scratch_learns_the_digits(example, least):
    before, *_, after = accuracies(example)
    assert before < 25 and after > least


@pytest.mark.slow
def test_quantization_aware_training_wins_accuracy_back():
    in_floats, rounded, trained = accuracies("quantization_aware.py")
    assert in_floats - rounded > 5 and in_floats - trained < (in_floats - rounded) / 2
