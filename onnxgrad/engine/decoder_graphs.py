"""The graphs that `generate` runs: a folder's own files, caches and all, on the trainer's weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from ..autodiff.backward import Engine
from ..convert.exporter import Interface
from ..graph.builder import Builder
from ..graph.names import Names
from ..graph.types import FLOAT32, HALVES, INT64, DType, Type, type_from_proto, unknown_shape
from ..graph.values import Tensor
from ..model.adapters.lora import Adapter, with_adapters
from ..model.language.folders import Folder
from ..model.language.inputs import (
    DECODER_MASK,
    DECODER_TOKENS,
    ENCODED,
    MASK,
    SWITCH,
    TOKENS,
    Filling,
    cache_read_by,
    cache_written_by,
    is_filled_in,
)
from ..model.language.joined_graph import with_growing_caches
from ..model.networks import BoundNetwork, Network
from ..objectives.output_layers import OutputLayer

EARLIER, BEST = "tokens in the cache", "best token"


@dataclass(frozen=True)
class Decoding:
    folder: Folder
    network: Network
    adapters: Sequence[Adapter]
    dtype: DType
    device: str

    def encoder(self, file: str) -> tuple[Builder, Interface]:
        op, model = Builder(), self.folder.files[file]
        given = {x.name: _placeholder(op, x) for x in model.inputs}
        values, state = self._run(op, file, given)
        return op, Interface(given | state, {ENCODED: values[model.outputs[0]]})

    def decoder(self, file: str, with_cache: bool) -> tuple[Builder, Interface]:
        """From TOKENS and the caches to the BEST next token of each row, and the longer caches."""
        op, model = Builder(), self.folder.files[file]
        tokens = op.placeholder(Type(INT64, unknown_shape(2)), TOKENS)
        earlier = op.placeholder(Type(INT64, (1,)), EARLIER)
        fed, given, filling = (
            {TOKENS: tokens, EARLIER: earlier},
            {},
            Filling((), self.folder.config),
        )
        for x in model.inputs:
            if x.name in (TOKENS, DECODER_TOKENS):
                given[x.name] = op.cast(tokens, type_from_proto(x.type).dtype)
            elif x.name == SWITCH:
                given[x.name] = op.constant([with_cache])
            elif cache_read_by(x.name) or not (
                is_filled_in(x.name) or x.name in (MASK, DECODER_MASK)
            ):
                given[x.name] = fed[x.name] = _placeholder(op, x)
            else:
                given[x.name] = filling.value_of(op, x, tokens, None, earlier)
        values, state = self._run(op, file, given)
        logits = values["logits" if "logits" in model.outputs else model.outputs[0]]
        names, outputs = (
            Names(fed),
            {BEST: op.ArgMax(_of_last_token(op, logits), axis=-1, keepdims=0)},
        )
        outputs |= {
            names.claim(name): values[name] for name in model.outputs if cache_written_by(name)
        }
        return op, Interface(fed | state, outputs)

    def _run(
        self, op: Builder, file: str, inputs: Mapping[str, Tensor]
    ) -> tuple[Mapping[str, Tensor], dict[str, Tensor]]:
        """The file's values, and the inputs that stand for what trains."""
        network, folder = self.network, self.folder
        adapters = folder.adapters_in(file, self.adapters)
        own = [name for adapter in adapters for name in (adapter.down, adapter.up)]
        model = with_growing_caches(folder.file_with_values(file, network.model))
        model = with_adapters(model, adapters, {n: network.model.stored[n].numpy() for n in own})
        twins = {name: twin for name, (twin, *_) in folder.twins[file].items()} | {
            n: n for n in own
        }
        engine = Engine(op, device=self.device, quiet=True)
        bound = BoundNetwork(engine, network, self.dtype, None, as_shipped=True)
        return bound.call_twin(model, twins, inputs), bound.state


def _placeholder(op: Builder, entry: onnx.ValueInfoProto) -> Tensor:
    of = type_from_proto(entry.type)
    return op.placeholder(Type(FLOAT32, of.shape) if of.dtype in HALVES else of, entry.name)


def _of_last_token(op: Builder, logits: Tensor) -> Tensor:
    """A long prompt's other logits would take much memory and time."""
    if (layer := OutputLayer.of(logits)) is None:
        return op.Gather(logits, -1, axis=1)
    places = op.Reshape(op.Gather(layer.places(op, logits), -1, axis=1), [-1])
    return layer.on_rows(op, [op.Gather(op.Flatten(x, axis=-1), places) for x in layer.inputs])
