"""examples/web in headless Chromium. Needs `make web` first."""

import json
import runpy
import subprocess

import numpy as np

import onnxgrad

from ..models import DIGITS
from ..support import run
from .js_client import CHECKOUT, CHROMIUM, SCRIPTS, Site, needs_chromium, needs_package


@needs_package
@needs_chromium
def test_the_page_learns_drawn_digits_and_keeps_them(tmp_path):
    runpy.run_path(str(CHECKOUT / "examples/web/prepare.py"))["prepare"](tmp_path / "site")
    with Site() as site:
        url = site.url_of(tmp_path / "site") + "/"
        command = ["node", SCRIPTS / "visit_page.mjs", CHROMIUM, url, tmp_path]
        visit = subprocess.run(command, capture_output=True, text=True)
    assert visit.returncode == 0, visit.stderr

    drawings = json.loads(visit.stdout)
    onnxgrad.apply_state(DIGITS, tmp_path / "trained.safetensors", tmp_path / "trained.onnx")
    x = np.array(list(drawings.values()), np.float32).reshape(-1, 1, 8, 8)
    assert list(run(tmp_path / "trained.onnx", x=x)["logits"].argmax(1)) == [0, 1, 4, 7]
