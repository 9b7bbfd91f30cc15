"""Bringing trained state back into the model that it came from."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..engine.optim.optimizers import SLOT_NAMES
from ..errors import DataError, UsageError, notify
from ..files.migrations import upgraded
from ..files.model import Model
from ..files.reader import ModelLike, PathLike
from ..files.tensor_files import check_format, read_tensors
from ..graph.names import quoted
from ..graph.types import FLOATS, Array
from ..model.adapters.adapted import adapt_again
from ..model.opened import (
    ALONE,
    LANGUAGE,
    ModelsLike,
    Opened,
    Trained,
    by_key,
    own_values,
    prefix_of,
    save_all,
)
from ..model.stated import Opening
from ..model.weights.defaults import find_weights
from ..model.weights.grids import find_grids
from ..model.weights.ties import find_tied_copies, with_tied_copies
from .manifests import (
    EARLIER,
    MANIFEST,
    STATE,
    client_states,
    digest_of,
    read_manifest,
    state_is_as_exported,
)


def apply_state(model: ModelsLike, state: PathLike, output: PathLike) -> None:
    """Write a model with the weights of an exported state or of a checkpoint.

    Args:
        model: The model that was trained. If a dict of models was, give any of them under their
            keys.
        state: A safetensors file, or an exported folder, which stands for the state that a client
            saved in it.
        output: The path to write to. For a dict of models it is a folder.
    """
    sources, path = by_key(model), Path(state)
    if path.is_dir():
        path = _state_in(path)
    elif path.name == STATE:
        _warn_of_trained_states(path)
    tensors, about = read_tensors(path)
    if os.path.exists(output) and path.samefile(output):
        raise UsageError(f"the output {output} is one of the input files: choose another path")
    about = about or upgraded(tensors, _manifest_for(path, tensors))[1]
    if about.get("kind") == "checkpoint":
        tensors = _values_in_checkpoint(tensors, about, path)
    trained = about.get("model")
    keys = list(trained) if isinstance(trained, dict) else [ALONE] if trained else list(sources)
    if not set(sources) <= set(keys):
        what = "one model, not a dict" if ALONE in keys else f"a dict of models, {quoted(keys)}"
        raise DataError(f"{path} was trained from {what}: give the same")
    if not any(own_values(key, tensors) for key in keys):
        raise DataError(f"{path} holds no weights of {quoted(keys)}")
    applied = {key: _applied(key, m, tensors, about, path) for key, m in sources.items()}
    if about.get("kind") != "checkpoint":
        _check_whole(tensors, about, path, sources)
    save_all(applied, output)


def _check_whole(
    tensors: Mapping[str, Array], about: Mapping[str, Any], path: Path, keys: Iterable[str]
) -> None:
    """A weight that the state lacks would keep its untrained value without a word."""
    if "weights" not in about:  # a client may have kept only a part of the metadata
        with contextlib.suppress(DataError):
            beside = _manifest_for(path, tensors)
            about = beside if beside.get("model") == about.get("model") else about
    parted = (name.rpartition(".") for name in tensors)
    with_slots = [weight for weight, _, slot in parted if weight and slot in SLOT_NAMES]
    trained = dict.fromkeys([*about.get("weights", ()), *with_slots])
    own = tuple(map(prefix_of, keys))
    if missing := [name for name in trained if name.startswith(own) and name not in tensors]:
        raise DataError(
            f"{path} lacks {quoted(missing)}, which trained: save the whole state, and apply that"
        )


def _values_in_checkpoint(
    tensors: Mapping[str, Array], about: Mapping[str, Any], path: Path
) -> dict[str, Array]:
    values: dict[str, Array] = {}
    for section in ("resting/", "weights/", "statistics/", "best/"):
        values |= {k.removeprefix(section): x for k, x in tensors.items() if k.startswith(section)}
    if any(key.startswith("best/") for key in tensors):
        notify(f"applying the best epoch that {path} has kept, {about['progress']['best_epoch']}")
    return values


def _applied(
    key: str, model: ModelLike, tensors: Mapping[str, Array], about: Mapping[str, Any], path: Path
) -> Trained:
    def own(entry: str) -> Any:
        return about[entry][key] if key and entry in about else about.get(entry)

    recipe = own("adaptation") or {}
    opening = Opening(**about.get("rules", {}))
    source = Opened.of(model, bool(recipe.get(LANGUAGE)), opening.joins_by_values)
    if own("model") not in (None, source.fingerprint):
        raise DataError(f"{path} was trained from a different model" + (key and f" than '{key}'"))
    adapted, given = adapt_again(source.model, recipe), own_values(key, tensors)
    values = _weights_among(given, adapted.working, path) if given else {}
    if missing := [name for name in adapted.new_weights if name not in values]:
        raise DataError(f"{path} lacks {quoted(missing)}")
    if "tied" in about:
        tied = {
            a: b.removeprefix(prefix_of(key)) for a, b in own_values(key, about["tied"]).items()
        }
    else:
        tied = find_tied_copies(find_weights(source.model))
    untouched = {copy: table for copy, table in tied.items() if copy not in values}
    trained = Trained.of(adapted, source.folder, with_tied_copies(values, untouched))
    return trained.described(about.get("metadata") or {})


def _state_in(folder: Path) -> Path:
    """The one state that a client has saved in an exported folder, or else the exported one."""
    manifest = read_manifest(folder)
    if not manifest:  # the exported state still tells which tensors are wanted
        manifest = {"weights": list(read_tensors(folder / STATE)[0])}
    trained = client_states(folder, manifest)
    if not trained:
        if state_is_as_exported(folder, manifest):
            notify(f"no client has saved a state in {folder}, so the weights are as exported")
        return folder / STATE
    changed = (folder / STATE).exists() and not state_is_as_exported(folder, manifest)
    earlier = manifest.get(EARLIER)
    if (
        len(trained) > 1
        or changed
        or (earlier and digest_of(read_tensors(trained[0])[0]) in earlier)
    ):
        names = quoted([STATE, *(path.name for path in trained)])
        raise UsageError(f"{folder} holds the states {names}: give the path of the one to apply")
    notify(f"applying {trained[0]}, which was saved in the exported folder")
    return trained[0]


def _warn_of_trained_states(state: Path) -> None:
    with contextlib.suppress(DataError):
        manifest = read_manifest(state.parent)
        trained = client_states(state.parent, manifest) if manifest else []
        if trained and state_is_as_exported(state.parent, manifest):
            notify(f"{state} is as it was exported: a client's training is in {trained[0]}")


def _manifest_for(state: Path, tensors: Mapping[str, Array]) -> dict[str, Any]:
    """A client that saves its state need not keep the metadata."""
    manifest = read_manifest(state.parent)
    if EARLIER in manifest and (origin := manifest[EARLIER].get(digest_of(tensors))):
        return dict(origin)
    if not tensors.keys() & manifest.get("state", ()):
        return {}
    check_format(manifest, state.with_name(MANIFEST))
    return manifest


def _weights_among(tensors: Mapping[str, Array], model: Model, path: Path) -> dict[str, Array]:
    stored = model.stored
    values = {name: array for name, array in tensors.items() if name in stored}
    bookkeeping = ("step", "learning_rate", *SLOT_NAMES)
    others = (name for name in tensors if name not in stored)
    strangers = [
        name for name in others if name.rpartition(".")[2].rstrip("0123456789") not in bookkeeping
    ]
    if strangers or not values:
        raise DataError(
            f"{path} does not fit this model, which has no {quoted(strangers or tensors)}. If it"
            f" was exported with a head or LoRA, keep the export's {MANIFEST} beside it"
        )
    grids = find_grids(model)
    for name, array in values.items():
        trains = stored[name].dtype in FLOATS or (name in grids and array.dtype in FLOATS)
        if array.shape != stored[name].shape or not trains:
            raise DataError(f"{path}: '{name}' has shape {array.shape}, not {stored[name].shape}")
        is_as_in_the_file = np.isinf(array) & (array == stored[name].numpy())  # as in a mask
        if not (np.isfinite(array) | is_as_in_the_file).all():
            raise DataError(f"{path}: '{name}' holds NaN or infinity, so training diverged")
    return values
