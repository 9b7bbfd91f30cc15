"""A file's weights, statistics and outputs, for a framework that holds the numbers itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ...autodiff.rewrites import warn_of_unknown_opset
from ...errors import UsageError
from ...files.model import Model
from ...graph.names import Patterns, as_list, select, spellings
from ...graph.stored import FileSlice, Stored
from ...graph.types import Array
from ...model.adapters.adapted import adapt, prepared
from ...model.networks import Network
from ...model.selection import Candidates, choose_weights
from ...model.weights.defaults import aliases_of, find_weights
from ...model.weights.detaches import StopGradient, find_stops, named_stops, stop_names
from ...model.weights.doubts import settle_doubts
from ...model.weights.ties import find_tied_copies, with_tied_copies
from ...runtime.feeds import converted


def network_of(
    source: Model, train: Patterns | None, tie_embeddings: bool, stop_gradient: StopGradient
) -> Network:
    """What a trainer would train, tie and stop. Its statistics are those of every mode."""
    warn_of_unknown_opset(source)
    own = adapt(prepared(source, None)[0], None, None, 0, None)
    model = own.working
    weights = find_weights(model)
    aliases, tied = aliases_of(weights), find_tied_copies(weights) if tie_embeddings else {}
    chosen = choose_weights({"": Candidates(own, weights, tied, {}, aliases)}, train, None)
    statistics = [
        name
        for name, weight in weights.items()
        if name not in chosen and any(use.position in use.traits.statistics for use in weight.uses)
    ]
    trained = {name: weight for name, weight in weights.items() if name in chosen}
    known = spellings(weights, aliases)
    settle_doubts(model, trained, {known[text] for text in as_list(train or ()) if text in known})
    named = named_stops(stop_gradient, stop_names(model, aliases))
    return Network(
        model,
        original=None,
        weights=list(trained),
        statistics=statistics,
        tied={copy: table for copy, table in tied.items() if table in chosen},
        stops=find_stops(model, named, recorded=stop_gradient is not False),
    )


def chosen_outputs(model: Model, outputs: Patterns | None) -> list[str]:
    if outputs is None:
        return model.scores
    known = spellings([*model.outputs, *model.inner_values])
    if not (found := select(outputs, known, "output or inner value")):
        raise UsageError("`outputs` names nothing")
    return found


def with_trained(network: Network, values: Mapping[str, Array]) -> Model:
    """The model with these values, in the types of its file."""
    model = network.model
    arrays = with_tied_copies(values, network.tied).items()
    return model.with_values(
        {name: Stored.of(converted(name, x, model.stored[name].dtype)) for name, x in arrays}
    )


def without_values(network: Network) -> Network:
    """The network without the data of its weights and statistics, which the framework holds."""
    model = network.model
    names = [name for name in (*network.changing, *network.tied) if name in model.indices]
    emptied = {name: replace(model.stored[name], data=b"") for name in names}
    return replace(network, model=model.with_values(emptied))


def in_memory(network: Network) -> Network:
    """With no open data file, so that it can be pickled."""
    data = [
        replace(stored, data=b"".join(stored.chunks()))
        if isinstance(stored.data, FileSlice)
        else stored
        for stored in network.model.data
    ]
    return replace(network, model=replace(network.model, data=data))
