"""Gradients, training and training graphs for any ONNX model."""

from __future__ import annotations

import importlib.util
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import losses as losses
    from ._public import *  # noqa: F403

__version__ = "0.1.0"

# People train on private data. It is set here, since onnxruntime reads it only as it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> object:
    # Importing onnx takes a while, and `onnxgrad --help` should not wait for it.
    if name == "losses":
        return importlib.import_module(".losses", __name__)
    wanted = name == "__all__" or not name.startswith("_")
    if wanted and not importlib.util.find_spec(f"{__name__}.{name}"):
        public = importlib.import_module("._public", __name__)
        if hasattr(public, name):
            return getattr(public, name)
    raise AttributeError(f"module 'onnxgrad' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*importlib.import_module("._public", __name__).__all__, "losses", "__version__"]
