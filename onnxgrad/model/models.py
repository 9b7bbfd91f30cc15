"""The models of one training run: one file, or a dict of files whose names get prefixes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..autodiff.rewrites import warn_of_unknown_opset
from ..errors import ModelError, UsageError, notify
from ..files.model import Model
from ..graph.names import Patterns, as_list, quoted, spellings
from ..graph.types import Array
from .adapters.adapted import COPIES_UNDONE, IN_SUBGRAPHS, Adapted, adapt
from .adapters.head import Head
from .adapters.lora import LoRA, layer_names, select_layers
from .language.folders import Folder
from .networks import Network, repeated_for_each_row
from .opened import (
    ALONE,
    CONFIGURED,
    LANGUAGE,
    ModelsLike,
    Opened,
    Trained,
    by_key,
    own_values,
    prefix_of,
)
from .selection import Candidates, choose_weights, running_statistics
from .weights.copies import with_copies_undone
from .weights.defaults import aliases_of, as_first_judged, find_weights, with_formulas_trained
from .weights.detaches import StopGradient, find_stops, named_stops, stop_names
from .weights.doubts import settle_doubts
from .weights.grids import as_stored, find_grids, with_float_copies
from .weights.linear_layers import has_quantized_layers
from .weights.own_parameters import with_own_parameters
from .weights.ties import find_tied_copies, find_tied_embeddings, with_tied_copies

# The rules for what trains, what is tied and where gradients stop. A run keeps those it began with.
FIRST_RULES, SECOND_RULES, RULES = 1, 2, 3
_NO_VALUES: Mapping[str, Array] = {}


@dataclass(frozen=True)
class Request:
    """What the user asked for. It is kept, so that the models can be made again from the files."""

    given: ModelsLike
    head: Head | None
    lora: LoRA | None
    train: Patterns | None
    freeze: Patterns | None
    tie_embeddings: bool
    training_mode: bool | None
    seed: int
    stop_gradient: StopGradient
    as_language_model: bool
    rules: int = RULES
    quantized: bool = True  # whether `train` may pick quantized weights, which it once passed over
    exactly: Collection[str] | None = None  # the weights that train, in place of `train`
    by_values: bool = False  # see `open_language_model`


@dataclass(frozen=True)
class Models:
    """Each model twice: as the graph calls it, and with its way back to a file."""

    networks: dict[str, Network]
    adapted: dict[str, Adapted]
    fingerprints: dict[str, str]
    folders: dict[str, Folder]  # of those that were opened as language models
    request: Request
    spelled: dict[str, str]  # each way to write the name of a tensor that could train
    all_tied: dict[str, str]  # like `tied`, with the pairs that are frozen
    differs_by: Collection[int]  # the earlier rules that might make another run

    @staticmethod
    def of(request: Request, values: Mapping[str, Array] = _NO_VALUES) -> Models:
        """`values` take the place of the files' own, once the weights have been judged."""
        head, lora, train, seed = request.head, request.lora, request.train, request.seed
        opened = {
            key: Opened.of(each, request.as_language_model, request.by_values)
            for key, each in by_key(request.given).items()
        }
        sources, current = (
            {key: each.model for key, each in opened.items()},
            request.rules > FIRST_RULES,
        )
        folders = {key: each.folder for key, each in opened.items() if each.folder}
        restored = {
            key: with_own_parameters(model) if current and key not in folders else model
            for key, model in sources.items()
        }
        is_latest = request.rules == RULES
        changed = {key for key in sources if restored[key] is not sources[key]}
        undone = {
            k: with_copies_undone(m) for k, m in restored.items() if is_latest and k not in folders
        }
        undone = {key: model for key, model in undone.items() if model is not restored[key]}
        restored |= undone
        heads, loras = _heads(sources, head), _loras(restored, lora, current)
        if heads.keys() & folders.keys():
            raise UsageError(
                "a language model's runtime has no use for a head: to add one, give the decoder's"
                " file and a loss other than next_token"
            )
        differs, differs_by_second = bool(changed), bool(undone)

        def with_additions(key: str, lora: LoRA | None) -> Adapted:
            own = adapt(restored[key], heads.get(key), lora, seed, in_subgraphs=current)
            marks = {
                "restored": key in changed,
                COPIES_UNDONE: key in undone,
                LANGUAGE: key in folders,
            }
            marks[CONFIGURED] = key in folders and folders[key].is_configured
            return replace(own, recipe=own.recipe | {mark: True for mark in marks if marks[mark]})

        adapted, candidates = {}, {}
        for key, source in sources.items():
            warn_of_unknown_opset(source)
            own = adapted[key] = with_additions(key, loras.get(key))
            weights = find_weights(own.working)
            differs_by_second |= any(weight.by_formula for weight in weights.values())
            weights = weights if is_latest else with_formulas_trained(weights)
            weights = weights if current else as_first_judged(weights)
            tied = first_tied = find_tied_embeddings(weights) if request.tie_embeddings else {}
            if request.tie_embeddings and current:
                tied = find_tied_copies(weights)
            differs |= tied != first_tied or IN_SUBGRAPHS in own.recipe
            differs |= any(bool(w.frozen) != bool(w.frozen_at_first) for w in weights.values())
            grids = find_grids(own.working) if request.quantized and key not in folders else {}
            aliases = aliases_of(weights) | _aliases_of_quantized(own.base, grids)
            candidates[prefix_of(key)] = Candidates(own, weights, tied, grids, aliases)
        chosen, networks = choose_weights(candidates, train, request.freeze, request.exactly), {}
        known = {
            prefix + text: prefix + name
            for prefix, each in candidates.items()
            for text, name in stop_names(each.adapted.working, aliases_of(each.weights)).items()
        }
        named = dict.fromkeys(named_stops(request.stop_gradient, known))
        for key, source in sources.items():
            prefix = prefix_of(key)
            (own, weights, tied, grids, aliases), trained = candidates[prefix], chosen[prefix]
            # A model that only teaches must not drop out or move its running statistics.
            mode = request.training_mode if trained else False
            statistics = running_statistics(own.working, weights, mode)
            given = own_values(key, values)
            if not trained and own.adapters and given.keys().isdisjoint(own.new_weights):
                own = with_additions(key, None)
            own = adapted[key] = own.with_values(as_stored(own.working, given))
            grids = {name: grids[name] for name in trained if name in grids}
            if key in folders:
                copies = [copy for copy, table in tied.items() if table in trained]
                folders[key].check_changeable(
                    {*trained, *copies, *(a.weight for a in own.adapters)}
                )
                if lora is None and train is None and has_quantized_layers(source):
                    notify("quantized layers train only through LoRA, and will stay as they are")
            recorded = current and request.stop_gradient is not False
            stops = find_stops(own.working, own_values(key, named), recorded, is_latest)
            differs_by_second |= stops.inferred
            differs |= bool(stops.reads or stops.padding)
            if current:
                texts = own_values(
                    key, dict.fromkeys([*as_list(train or ()), *(request.exactly or ())])
                )
                exact = {
                    name for text, name in spellings(weights, aliases).items() if text in texts
                }
                settle_doubts(own.working, {n: weights[n] for n in trained if n in weights}, exact)
            networks[key] = Network(
                with_float_copies(own.working, grids),
                source,
                prefix,
                [name for name in trained if name not in set(statistics)],
                statistics,
                {copy: table for copy, table in tied.items() if table in trained},
                aliases,
                mode,
                stops,
                repeated_for_each_row(own.working, trained),
                grids,
            )
        fingerprints = {key: each.fingerprint for key, each in opened.items()}
        spelled = {
            prefix + text: prefix + tied.get(name, name)
            for prefix, (_, weights, tied, grids, aliases) in candidates.items()
            for text, name in spellings([*weights, *grids], aliases).items()
        }
        all_tied = {p + a: p + b for p, each in candidates.items() for a, b in each.tied.items()}
        request = replace(request, given=_findable(request.given))
        earlier = {
            FIRST_RULES: current and (differs or differs_by_second) and not folders,
            SECOND_RULES: is_latest and differs_by_second,
        }
        by = [rules for rules, makes_another in earlier.items() if makes_another]
        return Models(networks, adapted, fingerprints, folders, request, spelled, all_tied, by)

    def again(self, values: Mapping[str, Array], **changes: Any) -> Models:
        """Read from the files once more, so that their weights need not be held twice."""
        models = Models.of(replace(self.request, **changes), values)
        if models.fingerprints != self.fingerprints:
            raise ModelError(
                "the model has changed since the trainer read it: put the old one back"
            )
        return models

    @property
    def files(self) -> frozenset[Path]:
        return frozenset(file for each in self.adapted.values() for file in each.base.files)

    @property
    def tied(self) -> dict[str, str]:
        return {
            n.prefix + a: n.prefix + b for n in self.networks.values() for a, b in n.tied.items()
        }

    @property
    def origin(self) -> dict[str, Any]:
        """What a checkpoint or an export says of the models. See docs/formats.md."""
        recipes = {key: each.recipe for key, each in self.adapted.items()}
        return {
            "model": self.fingerprints.get(ALONE, self.fingerprints),
            "adaptation": recipes.get(ALONE, recipes),
            "tied": self.tied,
            "rules": self.request.rules,
        }

    def stored(self, which: str) -> dict[str, Array]:
        """The files' values of the `weights` or of the `statistics`."""
        return {
            network.prefix + name: network.model.stored[name].numpy()
            for network in self.networks.values()
            for name in getattr(network, which)
        }

    def narrowed(
        self, weights: Collection[str], values: Mapping[str, Array], keep_original: Collection[str]
    ) -> Models:
        """Only these weights train, and the others keep `values`.

        The trainer holds its weights itself, so the files' copies of them are let go.
        """
        networks, adapted = {}, {}
        for key, network in self.networks.items():
            kept = [name for name in network.weights if network.prefix + name in weights]
            tied = {
                copy: table
                for copy, table in network.tied.items()
                if network.prefix + table in weights
            }
            left = {
                n: np.array(values[network.prefix + n])
                for n in network.weights
                if network.prefix + n not in weights
            }
            adapted[key] = (
                self.adapted[key]
                .with_values(
                    as_stored(self.adapted[key].working, with_tied_copies(left, network.tied))
                )
                .without_data([*kept, *tied])
            )
            grids = {name: grid for name, grid in network.grids.items() if name in kept}
            original = network.original if key in keep_original else None
            networks[key] = replace(
                network,
                model=with_float_copies(adapted[key].working, grids, unread=True),
                original=original,
                weights=kept,
                training_mode=network.training_mode if kept else False,
                tied=tied,
                grids=grids,
            )
        return replace(self, networks=networks, adapted=adapted)

    def with_trained(self, values: Mapping[str, Array]) -> dict[str, Trained]:
        values = with_tied_copies(values, self.tied)
        return {
            key: Trained.of(each, self.folders.get(key), own_values(key, values))
            for key, each in self.adapted.items()
        }


def _aliases_of_quantized(model: Model, names: Collection[str]) -> dict[str, str]:
    """Those that LoRA and `inspect` know them by."""
    layers = layer_names(model, in_subgraphs=True) if names else None
    spelled = layers.matrices | layers.kernels if layers else {}
    return {name: text for text, name in spelled.items() if name in names and text != name}


def _findable(given: Any) -> Any:
    """Paths that still hold when the working directory has changed."""
    if isinstance(given, Mapping):
        return {key: _findable(model) for key, model in given.items()}
    return Path(given).absolute() if isinstance(given, str | Path) else given


def _heads(sources: Mapping[str, Model], head: Head | None) -> dict[str, Head]:
    if head is None or ALONE in sources:
        return {ALONE: head} if head else {}
    key, _, value = (head.on or "").partition("/")
    if key not in sources:
        raise UsageError(
            f"say which model gets the head, as in on='{next(iter(sources))}' or on='<key>/<value>':"
            f" the keys are {quoted(sources)}"
        )
    return {key: replace(head, on=value or None)}


def _loras(sources: Mapping[str, Model], lora: LoRA | None, in_subgraphs: bool) -> dict[str, LoRA]:
    if lora is None or ALONE in sources:
        return {ALONE: lora} if lora else {}
    each = {prefix_of(key): layer_names(model, in_subgraphs) for key, model in sources.items()}
    found = dict.fromkeys(select_layers(lora.targets, each))
    return {
        key: replace(lora, targets=list(own)) for key in sources if (own := own_values(key, found))
    }
