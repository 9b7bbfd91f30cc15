"""One graph from tokens to logits, made of a folder's decoder and its encoder."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx

from ...errors import ModelError
from ...files.graph_edits import keep_only, rename_values, set_nodes, take_else_branches
from ...files.model import Model, all_tensors, make_stub, opsets_of, point_outside, stub_index
from ...graph.names import Names, quoted
from ...graph.stored import Stored
from ..weights.aliases import is_anonymous
from ..weights.own_parameters import is_uniform, with_own_parameters
from .inputs import (
    DECODER_MASK,
    DECODER_TOKENS,
    ENCODED,
    ENCODER_MASK,
    MASK,
    SWITCH,
    TOKENS,
    Filling,
    cache_written_by,
    is_filled_in,
)
from .layouts import Config

MERGED_SUFFIX = re.compile(r"_merged_\d+$")  # Optimum adds it to what both branches read
_PARAMETER = re.compile(r"\.(weight|bias)$")


def with_each_parameter(model: Model) -> Model:
    """PyTorch stores equal parameters once, and makes the others with Identity nodes.

    Equal random numbers are one tied weight. Norms that are all ones are as many weights.
    """
    model = with_own_parameters(model)
    copy, data = replace(model, proto=model.copy_of_proto()), list(model.data)
    made: dict[str, Stored] = {}
    for graph in reversed(copy.graphs):
        parted = {
            node.output[0]: model.stored[node.input[0]]
            for node in graph.node
            if node.op_type == "Identity"
            and node.input[0] in model.stored
            and _PARAMETER.search(node.output[0])
            and is_uniform(model.stored[node.input[0]])
        }
        if parted:
            set_nodes(graph, [node for node in graph.node if parted.keys().isdisjoint(node.output)])
            made |= parted
    copy.proto.graph.initializer.extend(make_stub(n, replace(x), data) for n, x in made.items())
    return replace(model, proto=copy.proto, data=data) if made else model


def with_growing_caches(model: Model) -> Model:
    """A cache of fixed size for a sliding window gives the same logits, but refuses padding."""
    copy = replace(model, proto=model.copy_of_proto())
    for node in copy.nodes:
        for option in [a for a in node.attribute if a.name == "sliding_window_cache"]:
            node.attribute.remove(option)
    return copy


def without_caches(decoder: Model, config: Config) -> Model:
    """It is never saved, so its inputs may be only those that a user knows of."""
    model = with_growing_caches(decoder)
    graph, taken = model.proto.graph, decoder.taken_names()
    names = [x.name for x in graph.input]
    if TOKENS not in names and DECODER_TOKENS not in names:
        raise ModelError(f"a decoder takes '{TOKENS}', and this one takes {quoted(names, 4)}")
    take_else_branches(graph, SWITCH)
    keep_only(graph, [y for y in graph.output if not cache_written_by(y.name)])
    renamed = {
        tensor.name: taken.claim(MERGED_SUFFIX.sub("", tensor.name))
        for tensor in graph.initializer
        if MERGED_SUFFIX.search(tensor.name)
    }
    has_encoder = ENCODED in names
    if has_encoder:
        renamed |= {TOKENS: DECODER_TOKENS, MASK: DECODER_MASK, ENCODER_MASK: MASK}
    rename_values(graph, lambda name: renamed.get(name, name))
    filled = [x for x in graph.input if is_filled_in(x.name) or x.name == DECODER_MASK]
    filling = Filling(
        list(onnx.GraphProto(input=filled).input),
        config,
        *((DECODER_TOKENS, DECODER_MASK) if has_encoder else (TOKENS, MASK)),
        any(node.op_type == "GroupQueryAttention" for node in graph.node),
    )
    for entry in filled:
        graph.input.remove(entry)
    return replace(model, other_inputs=filling)


def joined(
    encoder: Model, decoder: Model, shared: Mapping[str, str], lookalikes: Collection[str]
) -> Model:
    """`lookalikes` are the encoder's tables that equal one of the decoder's, shared or not."""
    first, proto = encoder.copy_of_proto(), decoder.copy_of_proto()
    ours, theirs = opsets_of(proto), opsets_of(first)
    if any(ours.get(domain, version) != version for domain, version in theirs.items()):
        raise ModelError(
            f"the encoder has the opsets {theirs} and the decoder {ours}: export them together"
        )
    keep_only(first.graph, first.graph.output[:1])
    for tensor in [tensor for tensor in first.graph.initializer if tensor.name in shared]:
        first.graph.initializer.remove(tensor)
    renamed = {**shared, **{x.name: x.name for x in encoder.inputs}, encoder.outputs[0]: ENCODED}
    taken = decoder.taken_names()
    rename_values(first.graph, lambda name: _in_encoder(name, renamed, taken))
    for node in first.graph.node:
        node.name = f"/encoder{node.name}" if node.name.startswith("/") else node.name
        del node.metadata_props[:]  # the exporter's record of it goes by the old names
    for tensor in all_tensors(first):
        if (index := stub_index(tensor)) is not None:
            point_outside(tensor, stored=index + len(decoder.data))

    graph = proto.graph
    own = {x.name for x in first.graph.input} | {ENCODED}
    inputs = onnx.GraphProto(
        input=[*first.graph.input, *(x for x in graph.input if x.name not in own)]
    )
    del graph.input[:]
    graph.MergeFrom(inputs)
    # An output layer is tied to the last table that it equals, which must be the decoder's.
    early = {renamed.get(name) for name in lookalikes if name not in shared}
    tensors = [*graph.initializer, *first.graph.initializer]
    ordered = onnx.GraphProto(initializer=sorted(tensors, key=lambda x: x.name not in early))
    del graph.initializer[:]
    graph.MergeFrom(ordered)
    set_nodes(graph, [*first.graph.node, *graph.node])
    proto.functions.extend(f for f in first.functions if f not in proto.functions)
    proto.opset_import.extend(e for e in first.opset_import if e.domain and e.domain not in ours)
    return replace(decoder, proto=proto, data=[*decoder.data, *encoder.data])


def _in_encoder(name: str, renamed: dict[str, str], taken: Names) -> str:
    """A parameter gets the name that transformers gives it, and what has no name stays so."""
    if name not in renamed:
        if name.startswith("/"):
            wanted = f"/encoder{name}"
        elif is_anonymous(name):
            wanted = f"onnx::encoder_{name.removeprefix('onnx::')}"
        else:
            wanted = name if "encoder." in name else f"encoder.{name}"
        renamed[name] = taken.claim(wanted)
    return renamed[name]
