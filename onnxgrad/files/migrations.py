"""What earlier releases wrote, in today's form. No other module knows of an earlier form.

Format 1 was written by two releases, the second with more fields. See docs/formats.md.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..graph.types import Array

_ADAPTER_ON_AN_ADAPTER = re.compile(r"(.*\.lora_[AB]\w*)\.lora_A")


def upgraded(
    tensors: dict[str, Array], about: dict[str, Any]
) -> tuple[dict[str, Array], dict[str, Any]]:
    """A checkpoint, an exported state or a manifest."""
    if "adaptation" not in about or isinstance(about.get("rules"), dict):
        return tensors, about
    about = copy.deepcopy(about) | {"rules": _opening_of(about)}
    held = [name.removeprefix("weights/") for name in tensors if name.startswith("weights/")]
    is_checkpoint = about.get("kind") == "checkpoint"
    _name_adapted_adapters(about, held if is_checkpoint else list(tensors))
    return _checkpoint(tensors, about) if is_checkpoint else (tensors, about)


def _recipes(about: Mapping[str, Any]) -> Mapping[str, Any]:
    """By each model's prefix."""
    recipes = about["adaptation"] or {}
    is_dict = isinstance(about.get("model"), dict)
    return {f"{key}/": own for key, own in recipes.items()} if is_dict else {"": recipes}


def _opening_of(about: Mapping[str, Any]) -> dict[str, bool]:
    """The first release read no exporter's records, and neither inferred a stop.

    Both joined the equal tables of a language model's files, whatever its configuration said.
    """
    return {
        "is_earlier": True,
        "reads_records": about.get("rules", 1) > 1,
        "infers_stops": False,
        "joins_by_values": any(recipe.get("language") for recipe in _recipes(about).values()),
    }


def _name_adapted_adapters(about: Mapping[str, Any], names: Collection[str]) -> None:
    """A glob of LoRA's also took the adapters of an earlier run, which now need exact names."""
    for prefix, recipe in _recipes(about).items():
        own = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
        found = [match[1] for name in own if (match := _ADAPTER_ON_AN_ADAPTER.fullmatch(name))]
        if found and recipe.get("lora"):
            recipe["also_adapted"] = found


def _checkpoint(
    tensors: dict[str, Array], about: dict[str, Any]
) -> tuple[dict[str, Array], dict[str, Any]]:
    position, history = dict(about.pop("position")), about.pop("history")
    position.pop("epoch")
    if position.get("mass") is None:
        position["mass"] = position["rows"]
    progress = position | {
        "metadata": about.get("metadata", {}),
        "choices": about.get("choices", []),
    }
    names = list(dict.fromkeys(key for entry in history for key in entry if key != "epoch"))
    values = np.array([[entry.get(name, 0) for name in names] for entry in history], float)
    present = np.array([[name in entry for name in names] for entry in history], bool)
    tensors = {re.sub("^accumulated/", "sum0/", name): array for name, array in tensors.items()}
    for name, table in (("values", values), ("present", present)):
        tensors[f"history/{name}"] = table.reshape(len(history), len(names))
    absent: dict[str, Any] = {"started": {}, "unreached": [], "weighed": None, "pattern": None}
    absent |= {"slot_scales": {}, "other_slot_scales": {}}
    # The first release kept one sum, in which the batches of an update weighed the same.
    absent |= {"counts": None if about["pending"] else []}
    return tensors, absent | about | {"progress": progress, "figures": names}
