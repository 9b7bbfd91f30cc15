"""Writing the exported folder. See docs/formats.md."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..errors import DataError, UsageError
from ..files.outputs import check_writable, fill_folder
from ..files.saving import save_together
from ..files.staging import sole_writer
from ..files.tensor_files import FORMAT, read_tensors, write_tensors
from ..graph.types import Array
from ..optim.optimizers import Optimizer
from ..step.graph import Step
from .graphs import exported
from .manifests import (
    DIGEST,
    EARLIER,
    MANIFEST,
    STATE,
    client_states,
    digest_of,
    read_manifest,
    state_is_as_exported,
)

_TRAIN, _EVAL = "train.onnx", "eval.onnx"


def write_folder(
    folder: Path,
    step: Step,
    values: Mapping[str, Array],
    slots: Mapping[str, Mapping[str, Array]],
    steps_made: int,
    optimizer: Optimizer,
    origin: Mapping[str, Any],
) -> None:
    """Write the whole export or nothing, and leave the folder's other files alone."""
    if any(callable(each.lr) for each in (optimizer, *(c.update.optimizer for c in step.cohorts))):
        raise UsageError("a Python function cannot be exported as the rate: use onnxgrad.Schedule")
    inputs = {file for network in step.networks.values() for file in network.model.files}

    def write(place: Path) -> None:
        earlier = _earlier_states(place, _replaced_manifest(place, inputs))
        train, evaluation, arrays, manifest = exported(
            step, values, slots, steps_made, optimizer.rate_after(0)
        )
        manifest = {"format": FORMAT, **manifest, **origin, DIGEST: digest_of(arrays)}
        text = json.dumps(manifest | ({EARLIER: earlier} if earlier else {}), indent=2) + "\n"
        save_together(
            {
                place / _TRAIN: train,
                place / _EVAL: evaluation,
                place / STATE: lambda path: write_tensors(
                    path, arrays, {"kind": "state", **origin}
                ),
                place / MANIFEST: lambda path: path.write_text(text, encoding="utf-8"),
            }
        )

    fill_folder(folder, write)


def _replaced_manifest(folder: Path, inputs: Collection[Path]) -> dict[str, Any]:
    """The manifest of an earlier export, whose files are the only ones that may be replaced."""
    names = (MANIFEST, _TRAIN, _EVAL, STATE)
    for name in names:
        check_writable(folder / name, inputs)
    with sole_writer(folder):  # or another export could be seen half in place
        try:
            manifest = read_manifest(folder)
        except DataError:
            manifest = {}
        present = [name for name in names if os.path.exists(folder / name)]
        if present and not manifest:
            raise UsageError(
                f"exporting would replace {folder / present[0]}, which is not part of an earlier"
                " export: move it, or export to another folder"
            )
        if STATE in present and not state_is_as_exported(folder, manifest):
            raise UsageError(
                f"{folder / STATE} has changed since it was exported, and may hold a client's"
                " training: rename or delete it, or export to another folder"
            )
    return manifest


def _earlier_states(folder: Path, manifest: Mapping[str, Any]) -> dict[str, Any]:
    """What each client's state came from, which only the manifest being replaced knows."""
    origin = {
        key: manifest[key] for key in ("model", "adaptation", "tied", "metadata") if key in manifest
    }
    known, found = manifest.get(EARLIER, {}), {}
    for path in folder.glob("*.safetensors") if known else client_states(folder, manifest):
        with contextlib.suppress(DataError):
            tensors = read_tensors(path)[0]
            if (digest := digest_of(tensors)) in known:
                found[digest] = known[digest]
            elif path.name != STATE and tensors.keys() & manifest.get("weights", ()):
                found[digest] = origin
    return found
