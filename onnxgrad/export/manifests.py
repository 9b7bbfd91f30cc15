"""Telling an export's own files from the others in its folder. See docs/formats.md."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from ..errors import DataError
from ..files.tensor_files import read_tensors
from ..graph.types import Array

MANIFEST, STATE = "manifest.json", "state.safetensors"
TRAIN, EVAL, PREDICT, WEIGHTS = "train.onnx", "eval.onnx", "predict.onnx", "weights.data"
DIGEST, EARLIER, SHARED = "state_sha256", "earlier_states", "shared_weights"


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest of the export in this folder: empty if there is none."""
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise DataError(f"cannot read {path}: {error}") from None
    kinds = {"format": int, "state": dict, "weights": list}
    ours = isinstance(manifest, dict) and all(
        isinstance(manifest.get(key), kind) for key, kind in kinds.items()
    )
    return manifest if ours else {}


def digest_of(tensors: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(tensors[name]).data)
    return digest.hexdigest()


def state_is_as_exported(folder: Path, manifest: Mapping[str, Any]) -> bool:
    """A client may have saved its training over the first state."""
    try:
        tensors, about = read_tensors(folder / STATE)
    except DataError:
        return False
    return digest_of(tensors) == manifest[DIGEST] if DIGEST in manifest else bool(about)


def client_states(folder: Path, manifest: Mapping[str, Any]) -> list[Path]:
    """The other files that hold weights of the export, or that are too damaged to tell."""

    def holds_weights(path: Path) -> bool:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                return not set(file.keys()).isdisjoint(manifest.get("weights", ()))
        except (OSError, safetensors.SafetensorError):
            return True

    others = (p for p in folder.glob("[!.]*.safetensors") if p.name != STATE and p.is_file())
    return sorted(filter(holds_weights, others))
