"""The models of one training run: one file, or a dict of files whose names get prefixes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..autodiff.rewrites import warn_of_unknown_opset
from ..errors import ModelError, notify
from ..files.model import Model
from ..graph.names import as_list, spellings
from ..graph.types import Array
from .adapters.adapted import Adapted
from .adapters.lora import layer_names
from .language.folders import Folder
from .networks import Network, repeated_for_each_row
from .opened import (
    ALONE,
    Opened,
    Trained,
    by_key,
    own_values,
    prefix_of,
)
from .requests import Additions, Request
from .selection import (
    Candidates,
    check_choice,
    choose_weights,
    running_statistics,
    with_nothing_frozen,
)
from .stated import Opening
from .weights.defaults import aliases_of, find_weights
from .weights.detaches import find_stops, named_stops, stop_names
from .weights.doubts import settle_doubts
from .weights.grids import as_stored, find_grids, with_float_copies
from .weights.linear_layers import has_quantized_layers
from .weights.ties import find_tied_copies, with_tied_copies

_NO_VALUES: Mapping[str, Array] = {}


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

    @staticmethod
    def of(request: Request, values: Mapping[str, Array] = _NO_VALUES) -> Models:
        """`values` take the place of the files' own, once the weights have been judged."""
        by_values = request.opening.joins_by_values
        opened = {
            key: Opened.of(each, request.as_language_model, by_values)
            for key, each in by_key(request.given).items()
        }
        additions = Additions(request, opened)
        candidates = {
            prefix_of(k): _candidates(request, k, additions[k], opened[k]) for k in opened
        }
        chosen, networks, adapted = _chosen(request, candidates), {}, {}
        check_choice(chosen, candidates)
        known = {
            prefix + text: prefix + name
            for prefix, each in candidates.items()
            for text, name in stop_names(each.adapted.working, aliases_of(each.weights)).items()
        }
        stops = dict.fromkeys(named_stops(request.stop_gradient, known))
        for key, source in opened.items():
            own, given = candidates[prefix_of(key)], own_values(key, values)
            trained = [n for n in (*own.weights, *own.grids) if prefix_of(key) + n in chosen]
            each = own.adapted
            if not trained and each.adapters and given.keys().isdisjoint(each.new_weights):
                each = additions.without_adapters(key)
            each = adapted[key] = each.with_values(as_stored(each.working, given))
            parts = source, own._replace(adapted=each), trained, own_values(key, stops)
            networks[key] = _network(request, key, *parts)
        spelled = {
            prefix + text: prefix + tied.get(name, name)
            for prefix, (_, weights, tied, grids, aliases) in candidates.items()
            for text, name in spellings([*weights, *grids], aliases).items()
        }
        return Models(
            networks,
            adapted,
            {key: each.fingerprint for key, each in opened.items()},
            {key: each.folder for key, each in opened.items() if each.folder},
            replace(request, given=_findable(request.given)),
            spelled,
            {p + a: p + b for p, each in candidates.items() for a, b in each.tied.items()},
        )

    @property
    def opening(self) -> Opening:
        return self.request.opening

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
            "rules": asdict(self.opening),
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


def _candidates(request: Request, key: str, adapted: Adapted, source: Opened) -> Candidates:
    warn_of_unknown_opset(source.model)
    weights = find_weights(adapted.working)
    tied = find_tied_copies(weights) if request.tie_embeddings else {}
    if request.stated and request.tie_embeddings:
        tied = request.stated.ties(key, tied)
    grids = {} if source.folder else find_grids(adapted.working)
    aliases = aliases_of(weights) | _aliases_of_quantized(adapted.base, grids)
    return Candidates(adapted, weights, tied, grids, aliases)


def _chosen(request: Request, candidates: Mapping[str, Candidates]) -> Collection[str]:
    stated = None if request.stated is None or request.stated.is_superseded else request.stated
    if stated and stated.is_binding:
        return set(stated.weights)
    asked = choose_weights(candidates, request.train, request.freeze)
    if stated:
        widest = choose_weights(with_nothing_frozen(candidates), request.train, request.freeze)
        return set(stated.weights) if stated.are_asked_for(asked, widest, candidates) else asked
    return asked


def _network(
    request: Request,
    key: str,
    source: Opened,
    candidates: Candidates,
    trained: list[str],
    named_stops: Collection[str],
) -> Network:
    (own, weights, tied, grids, aliases), opening = candidates, request.opening
    # A model that only teaches must not drop out or move its running statistics.
    mode = request.training_mode if trained else False
    statistics = running_statistics(own.working, weights, mode)
    grids = {name: grids[name] for name in trained if name in grids}
    tied = {copy: table for copy, table in tied.items() if table in trained}
    if source.folder:
        source.folder.check_changeable({*trained, *tied, *(a.weight for a in own.adapters)})
        if request.lora is None and request.train is None and has_quantized_layers(source.model):
            notify("quantized layers train only through LoRA, and will stay as they are")
    recorded = opening.reads_records and request.stop_gradient is not False
    stops = find_stops(own.working, named_stops, recorded, opening.infers_stops)
    named = [*as_list(request.train or ()), *(request.stated.weights if request.stated else ())]
    texts = own_values(key, dict.fromkeys(named))
    exact = {name for text, name in spellings(weights, aliases).items() if text in texts}
    settle_doubts(own.working, {name: weights[name] for name in trained if name in weights}, exact)
    return Network(
        with_float_copies(own.working, grids),
        source.model,
        prefix_of(key),
        [name for name in trained if name not in set(statistics)],
        statistics,
        tied,
        aliases,
        mode,
        stops,
        repeated_for_each_row(own.working, trained),
        grids,
    )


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
