"""The examples run as written. Those in JavaScript need `make web` first."""

import contextlib
import functools
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import onnxgrad

from .models import DIGITS
from .support import run

EXAMPLES = Path(__file__).parent.parent / "examples"
WEB = EXAMPLES / "web"
needs_node = pytest.mark.skipif(
    not (shutil.which("node") and (WEB / "node_modules").is_dir()), reason="run `make web` first"
)


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    output_of(sys.executable, WEB / "prepare.py", root / "digits")
    np.savez(root / "train.npz", **load_file(root / "digits/train.safetensors"))
    return root


def check_client(site, *command):
    """A client's losses and final weights are the trainer's."""
    data = dict(np.load(site / "train.npz"))
    trainer = onnxgrad.Trainer(DIGITS, "cross_entropy", onnxgrad.AdamW(3e-3))
    starts = range(0, len(data["x"]), 32)
    expected = [
        trainer.step({n: a[start : start + 32] for n, a in data.items()}) for start in starts
    ]
    np.testing.assert_allclose(json.loads(output_of(*command)), expected, rtol=2e-3)
    onnxgrad.apply_state(DIGITS, site / "digits/trained.safetensors", site / "trained.onnx")
    logits = run(site / "trained.onnx", x=data["x"][:8])["logits"]
    np.testing.assert_allclose(logits, trainer.predict({"x": data["x"][:8]})["logits"], atol=2e-2)


def test_plain_python_client(site):
    check_client(
        site, sys.executable, EXAMPLES / "plain_client.py", site / "digits", site / "train.npz"
    )


@needs_node
def test_node_client(site):
    check_client(site, "node", WEB / "train.js", site / "digits", site / "digits/train.safetensors")


@contextlib.contextmanager
def serving(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@needs_node
@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium on PATH")
def test_page_trains_in_a_browser(site, tmp_path):
    for name in ("index.html", "client.js", "node_modules"):
        (site / name).symlink_to(WEB / name)
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
        " --disable-background-networking --disable-component-update --enable-logging=stderr"
    ).split()
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    with serving(site) as address:
        command = [
            "chromium",
            *flags,
            f"--user-data-dir={tmp_path}",
            "--remote-debugging-port=0",
            address,
        ]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as browser:
            watchdog = threading.Timer(120, browser.kill)
            watchdog.start()
            endings = (re.search(r'"(finished at|failed:) (.*?)"', line) for line in browser.stderr)
            ending = next(filter(None, endings), None)
            watchdog.cancel()
            browser.terminate()
    assert ending and ending[1] == "finished at", ending
    assert float(ending[2].rstrip("%")) >= 95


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


@pytest.mark.parametrize("example, least", [("federated_averaging.py", 80), ("private_sgd.py", 80)])
def test_training_from_scratch_learns_the_digits(example, least):
    before, *_, after = accuracies(example)
    assert before < 25 and after > least


def test_quantization_aware_training_wins_accuracy_back():
    in_floats, rounded, trained = accuracies("quantization_aware.py")
    assert in_floats - rounded > 5 and in_floats - trained < (in_floats - rounded) / 2
