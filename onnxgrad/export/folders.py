"""Writing the exported folder. See docs/formats.md."""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from ..engine.optim.optimizers import Optimizer
from ..engine.step import Step
from ..errors import DataError, UsageError, notify
from ..files.model import Model
from ..files.outputs import check_writable, fill_folder, real
from ..files.staged_files import sole_writer
from ..files.tensor_files import FORMAT, read_tensors, write_tensors
from ..files.writer import save_together
from ..graph.types import Array
from .graphs import exported
from .manifests import (
    DIGEST,
    EARLIER,
    EVAL,
    MANIFEST,
    PREDICT,
    SHARED,
    STATE,
    TRAIN,
    WEIGHTS,
    client_states,
    digest_of,
    read_manifest,
    state_is_as_exported,
)
from .shared_weights import with_shared_data


def write_folder(
    folder: Path,
    step: Step,
    values: Mapping[str, Array],
    slots: Mapping[str, Mapping[str, Array]],
    steps_made: int,
    optimizer: Optimizer,
    origin: Mapping[str, Any],
    shared_weights: bool,
) -> None:
    """Write the whole export or nothing, and leave the folder's other files alone."""
    if any(callable(each.lr) for each in (optimizer, *(c.update.optimizer for c in step.cohorts))):
        raise UsageError("a Python function cannot be exported as the rate: use onnxgrad.Schedule")
    # Each group's rate is a multiple of this one, which therefore is 0 only if all are.
    rate = optimizer.rate_after(0) or max(c.update.optimizer.rate_after(0) for c in step.cohorts)
    # Adam's sums mean something else with other betas, so a client refuses such a state.
    scales = {name: c.update.optimizer.slot_scales for c in step.cohorts for name in c.weights}
    origin = {**origin, "betas_crc32": zlib.crc32(json.dumps(scales, sort_keys=True).encode())}
    inputs = {file for network in step.networks.values() for file in network.model.files}

    def write(place: Path) -> None:
        replaced = _replaced_manifest(place, inputs, shared_weights)
        earlier = _earlier_states(place, replaced)
        graphs, arrays, manifest = exported(step, values, slots, steps_made, rate)
        files: dict[str, Model | Callable[[Path], object] | None] = dict(graphs)
        if shared_weights:
            pointing, write_data = with_shared_data(list(graphs.values()), WEIGHTS)
            if write_data:
                files = {WEIGHTS: write_data, **dict(zip(graphs, pointing, strict=True))}
                manifest[SHARED] = WEIGHTS
            else:
                notify("shared_weights has nothing to share: the weights are all in the state")
        manifest = {"format": FORMAT, **manifest, **origin, DIGEST: digest_of(arrays)}
        text = json.dumps(manifest | ({EARLIER: earlier} if earlier else {}), indent=2) + "\n"
        about = {"kind": "state", **origin, "weights": manifest["weights"]}
        files[STATE] = lambda path: write_tensors(path, arrays, about)
        files[MANIFEST] = lambda path: path.write_text(text, encoding="utf-8")
        if SHARED in replaced and real(place / WEIGHTS) not in map(real, inputs):
            files.setdefault(WEIGHTS, None)
        save_together(place, {place / name: content for name, content in files.items()})

    fill_folder(folder, write)


def _replaced_manifest(folder: Path, inputs: Collection[Path], shares: bool) -> dict[str, Any]:
    """The manifest of an earlier export, whose files are the only ones that may be replaced."""
    names = (MANIFEST, TRAIN, EVAL, STATE, PREDICT, *[WEIGHTS] * shares)
    for name in names:
        check_writable(folder / name, inputs)
    with sole_writer(folder):  # or another export could be seen half in place
        try:
            manifest = read_manifest(folder)
        except DataError:
            manifest = {}
        needs = {PREDICT: "predict", WEIGHTS: SHARED}  # not every export has written these
        for name in names:
            if os.path.exists(folder / name) and needs.get(name, "format") not in manifest:
                raise UsageError(
                    f"exporting would replace {folder / name}, which is not part of an earlier"
                    " export: move it, or export to another folder"
                )
        if os.path.exists(folder / STATE) and not state_is_as_exported(folder, manifest):
            raise UsageError(
                f"{folder / STATE} has changed since it was exported, and may hold a client's"
                " training: rename or delete it, or export to another folder"
            )
    return manifest


def _earlier_states(folder: Path, manifest: Mapping[str, Any]) -> dict[str, Any]:
    """What each client's state came from, which only the manifest being replaced knows."""
    keys = ("model", "adaptation", "tied", "rules", "metadata", "weights")
    origin = {key: manifest[key] for key in keys if key in manifest}
    known, found = manifest.get(EARLIER, {}), {}
    for path in folder.glob("*.safetensors") if known else client_states(folder, manifest):
        with contextlib.suppress(DataError):
            tensors = read_tensors(path)[0]
            if (digest := digest_of(tensors)) in known:
                found[digest] = known[digest]
            elif path.name != STATE and tensors.keys() & manifest.get("weights", ()):
                found[digest] = origin
    return found
