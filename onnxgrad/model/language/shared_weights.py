"""Which tensors of an encoder are the decoder's own. Equal ones may only have started alike."""

from __future__ import annotations

import numpy as np

from ...files.model import Model
from ...files.wiring import Wiring, operator_of, wiring_of
from ...graph.stored import Stored
from ...graph.traits import traits_of
from ...graph.types import FLOATS
from ..weights.own_parameters import is_uniform
from .inputs import DECODER_TOKENS, TOKENS
from .layouts import Config


def shared_weights(encoder: Model, decoder: Model, config: Config) -> dict[str, str]:
    """Maps the encoder's name of each to the decoder's."""
    shared = _equal_layers(encoder, decoder) if config.ties_layers else {}
    if config.ties_embeddings:
        ours = _token_tables(encoder, TOKENS, config.vocabulary)
        theirs = _token_tables(decoder, DECODER_TOKENS, config.vocabulary)
        shared |= _equal_pairs(ours, theirs)
    return shared


def equal_tables(encoder: Model, decoder: Model) -> dict[str, str]:
    """The same for all tables of equal value, whether they hold tokens or positions."""

    def tables(model: Model) -> dict[str, Stored]:
        read = (node.input[0] for node in model.nodes if node.op_type.startswith("Gather"))
        return _random_floats(model, list(read))

    return _equal_pairs(tables(encoder), tables(decoder))


def _token_tables(model: Model, tokens: str, vocabulary: int | None) -> dict[str, Stored]:
    """Those in which the tokens themselves are looked up, or which have a row for each."""
    wiring, tables = wiring_of(model), []
    for index, node in enumerate(wiring.nodes):
        if node.op_type.startswith("Gather") and (name := wiring.inputs[index][0]) in model.stored:
            has_a_row_for_each = model.stored[name].shape[:1] == (vocabulary,)
            tables += [name] * (has_a_row_for_each or _source(wiring, index) == tokens)
    return _random_floats(model, tables)


def _source(wiring: Wiring, lookup: int) -> str:
    """Where the indices come from, through nodes that keep their values."""
    name = wiring.inputs[lookup][1]
    while (maker := wiring.makers.get(name)) is not None:
        node = wiring.nodes[maker]
        if not (node.op_type in ("Cast", "Slice") or traits_of(operator_of(node)).rearranges):
            break
        name = wiring.inputs[maker][0]
    return name


def _equal_layers(encoder: Model, decoder: Model) -> dict[str, str]:
    """Among several of equal value, such as new norms, a tensor's twin ends in the same name."""
    shared = {}
    for tensor in encoder.proto.graph.initializer:
        name, stored = tensor.name, encoder.stored[tensor.name]
        if stored.dtype not in FLOATS:
            continue
        equal = [other for other, twin in decoder.stored.items() if _are_equal(stored, twin)]
        namesakes = [other for other in equal if f".{other}".endswith(f".{name}")]
        if len(twins := namesakes or ([] if is_uniform(stored) else equal)) == 1:
            shared[name] = twins[0]
    return shared


def _random_floats(model: Model, names: list[str]) -> dict[str, Stored]:
    own = {name: model.stored[name] for name in names if name in model.stored}
    return {n: x for n, x in own.items() if x.dtype in FLOATS and not is_uniform(x)}


def _equal_pairs(ours: dict[str, Stored], theirs: dict[str, Stored]) -> dict[str, str]:
    return {a: b for a, x in ours.items() for b, y in theirs.items() if _are_equal(x, y)}


def _are_equal(a: Stored, b: Stored) -> bool:
    return a.shape == b.shape and np.array_equal(a.numpy(), b.numpy())
