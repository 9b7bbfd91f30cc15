"""Deciding which stored tensors train."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..errors import UsageError
from ..files.model import Model
from ..graph.names import Patterns, as_list, matches, quoted, select, spellings
from ..graph.stored import Stored
from .adapters.adapted import Adapted
from .weights.defaults import Weight
from .weights.grids import Grid


class Candidates(NamedTuple):
    """One model's stored float tensors, and the quantized ones that could train."""

    adapted: Adapted
    weights: dict[str, Weight]
    tied: dict[str, str]
    grids: dict[str, Grid]
    aliases: dict[str, str]  # of both kinds


def choose_weights(
    models: Mapping[str, Candidates],
    train: Patterns | None,
    freeze: Patterns | None,
) -> set[str]:
    """The weights to train. A tied pair goes by the name of its table."""
    known: dict[str, str] = {}
    stored: dict[str, Stored] = {}
    weights: dict[str, Weight] = {}
    tables: dict[str, str] = {}
    quantized: set[str] = set()
    for prefix, (adapted, own, tied, grids, aliases) in models.items():
        quantized.update(prefix + name for name in grids)
        spelled = spellings(adapted.working.stored, aliases)
        known |= {prefix + text: prefix + name for text, name in spelled.items()}
        stored |= {prefix + name: data for name, data in adapted.working.stored.items()}
        weights |= {prefix + name: weight for name, weight in own.items()}
        tables |= {prefix + copy: prefix + table for copy, table in tied.items()}
    if train is not None:
        chosen = {
            n for p in as_list(train) for n in _trainable(p, known, weights, quantized, stored)
        }
    elif any(each.adapted.adapters for each in models.values()):
        chosen = set()
    else:
        chosen = {name for name, weight in weights.items() if not weight.frozen}
    chosen |= {
        prefix + name for prefix, each in models.items() for name in each.adapted.new_weights
    }
    frozen = set(select(freeze or (), known, "weight"))
    chosen, frozen = ({tables.get(name, name) for name in names} for names in (chosen, frozen))
    chosen -= frozen
    return chosen


def check_choice(chosen: Collection[str], models: Mapping[str, Candidates]) -> None:
    if not chosen:
        raise UsageError(
            "there is nothing to train: name weights with `train` or add LoRA or a head;"
            " `onnxgrad inspect` shows why each is left frozen"
        )
    for prefix, each in models.items():
        for name, grid in each.grids.items():
            if prefix + name in chosen and (scale := prefix + grid.scale_name) in chosen:
                raise UsageError(
                    f"'{prefix}{name}' and its scale '{scale}' cannot both train: choose one"
                )


def with_nothing_frozen(models: Mapping[str, Candidates]) -> dict[str, Candidates]:
    return {
        prefix: each._replace(weights={n: replace(w, frozen=None) for n, w in each.weights.items()})
        for prefix, each in models.items()
    }


def _trainable(
    pattern: str,
    known: Mapping[str, str],
    weights: Mapping[str, Weight],
    quantized: Collection[str],
    stored: Mapping[str, Stored],
) -> list[str]:
    """A glob picks among the real weights. A constant trains only if it is named exactly."""
    found = matches(pattern, known, "weight")
    floats = [name for name in found if name in weights]
    integers = [name for name in found if name in quantized]
    if not (floats or integers):
        raise UsageError(
            f"cannot train {quoted(found)}: it is {stored[found[0]].dtype}, and only float"
            " tensors train, and integers that nothing reads but DequantizeLinear, outside"
            " language models. Use LoRA on any other quantized model"
        )
    real = floats if pattern in known else [name for name in floats if not weights[name].frozen]
    if not (real or integers):
        raise UsageError(
            f"'{pattern}' matches only constants, such as '{floats[0]}'"
            f" ({weights[floats[0]].frozen}): give exact names to train those"
        )
    return real + integers


def running_statistics(model: Model, weights: Mapping[str, Weight], mode: bool | None) -> list[str]:
    """The means and variances that training updates."""
    names = []
    for name, weight in weights.items():
        norms = [use for use in weight.uses if use.position in use.traits.statistics]
        exported_on = any(use.node.attributes.get("training_mode") for use in norms)
        if norms and (exported_on if mode is None else mode):
            names.append(name)
    in_subgraphs = {
        name for graph in model.graphs[1:] for node in graph.node for name in node.input
    }
    copied = {node.input[0] for node in model.proto.graph.node if node.op_type == "Identity"}
    for name in names:
        if name in in_subgraphs or (name in copied and len(weights[name].uses) > 1):
            raise UsageError(
                f"the running statistic '{name}' cannot be updated: it is in a subgraph, or the"
                " exporter merged it with tensors of equal value. Train with training_mode=False"
            )
    return names
