"""A language model as it is shipped: the graph that trains, and the way back to its files."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from ...errors import ModelError
from ...files.model import Model
from ...files.reader import ModelLike, load
from ...files.tensor_files import fingerprint
from ...graph.names import quoted
from ...graph.stored import Stored
from ...graph.types import Array
from ..adapters.lora import Adapter, LoRA, plan_adapters, with_adapters
from ..weights.linear_layers import find_products
from .inputs import ENCODED
from .joined_graph import joined, with_each_parameter, without_caches
from .layouts import Config, FolderLayout
from .output_layer import logit_buffers
from .shared_weights import equal_tables, shared_weights
from .twins import Twins, matrices_without_twin, twins_of_encoder

_LONE_FILE = "model.onnx"
_LEAST_LET_GO = 1 << 12  # bytes


@dataclass(frozen=True)
class Folder:
    """Each weight is held once, by the joined graph. The files hold only its place."""

    path: Path | None  # None for a decoder's file that was given alone
    layout: FolderLayout
    config: Config
    files: dict[str, Model]
    twins: dict[str, dict[str, list[str]]]  # by file and tensor: its name in the joined graph
    fingerprint: str
    doubts: dict[
        str, tuple[str, str]
    ]  # a decoder's tensor, and the file and tensor that may copy it

    def check_changeable(self, names: Collection[str]) -> None:
        for twin in self.doubts.keys() & set(names):
            file, name = self.doubts[twin]
            raise ModelError(
                f"nothing tells whether '{name}' in {file} is a copy of '{twin}', and has to follow"
                " its training: freeze that, or move the file out of the folder"
            )
        for file, twins in self.twins.items():
            for name, several in twins.items():
                if len(several) > 1 and any(twin in names for twin in several):
                    raise ModelError(
                        f"'{name}' in {file} could stand for any of {quoted(several, 3)}, so it cannot"
                        " follow their training: freeze those, or move that file out of the folder"
                    )

    def trained_files(
        self, joined: Model, adapters: Sequence[Adapter], values: Mapping[str, Array]
    ) -> dict[str, Model]:
        """Every file with the joined graph's tensors, and with these adapters as nodes."""
        files = {file: self.file_with_values(file, joined) for file in self.files}
        for file, model in files.items():
            if own := self.adapters_in(file, adapters):
                files[file] = with_adapters(model, own, values)
        return files

    def file_with_values(self, file: str, joined: Model) -> Model:
        twins = self.twins[file].items()
        return self.files[file].with_values({n: joined.stored[twin] for n, (twin, *_) in twins})

    def adapters_in(self, file: str, adapters: Sequence[Adapter]) -> list[Adapter]:
        """The same adapters, at the places where this file multiplies by their weights."""
        if not adapters:
            return []
        model, twins = self.files[file], self.twins[file]
        by_weight = {adapter.weight: adapter for adapter in adapters}
        tables = {product.weight for product in find_products(model)}
        own = [
            name
            for name, (twin, *_) in twins.items()
            if twin in by_weight and (name in tables or by_weight[twin].products[0].kernel_shape)
        ]
        planned = plan_adapters(model, LoRA(own), in_subgraphs=True) if own else []
        return [replace(by_weight[twins[a.weight][0]], products=a.products) for a in planned]


def is_folder(given: object) -> bool:
    return isinstance(given, str | Path) and Path(given).is_dir()


def open_language_model(given: ModelLike, by_values: bool = False) -> tuple[Model, Folder]:
    """A folder or a decoder's file.

    Some checkpoints hold the weights `by_values`: all equal tables as one, and the logits' buffer.
    """
    sources: Mapping[str, ModelLike]
    if isinstance(given, onnx.ModelProto) or not Path(given).is_dir():
        path, layout, sources = (
            None,
            FolderLayout("a lone decoder", [_LONE_FILE]),
            {_LONE_FILE: given},
        )
        config = Config() if isinstance(given, onnx.ModelProto) else Config.beside(Path(given))
    else:
        path, layout = Path(given).absolute(), FolderLayout.of(Path(given))
        sources = {name: Path(given, name) for name in layout.files}
        config = Config.beside(path / layout.decoders[0])
    files, digest = {}, hashlib.sha256()
    for name, source in sources.items():
        loaded = load(source)
        if name in (layout.encoder, layout.decoders[0]):
            digest.update(fingerprint(loaded).encode())
        files[name] = with_each_parameter(loaded)
    model = without_caches(files[layout.decoders[0]], config)
    finder, buffers = Twins(model), frozenset() if by_values else logit_buffers(model)
    twins = {name: finder.of(files[name]) for name in layout.decoders}
    if layout.encoder:
        encoder, shared = files[layout.encoder], {}
        if any(x.name == ENCODED for x in model.inputs):
            equal = equal_tables(encoder, model)
            shared = equal if by_values else shared_weights(encoder, model, config)
            model = joined(encoder, model, shared, equal)
        twins[layout.encoder] = twins_of_encoder(encoder, model, shared)
    for name in layout.decoders:
        if strangers := matrices_without_twin(files[name], twins[name]):
            raise ModelError(
                f"{sources[name] if path else 'one branch of the decoder'} holds weights that"
                f" {layout.decoders[0] if path else 'the other'} does not, such as '{strangers[0]}':"
                " export all files together"
            )
    doubts = {
        twin: (file, name)
        for file in layout.decoders[1:]
        for twin, name in finder.lookalikes(files[file], twins[file]).items()
    }
    every_file = frozenset(each for file in files.values() for each in file.files)
    external = any(file.external for file in files.values())
    model = replace(model, files=every_file, external=external, buffers=buffers)
    places = {name: _without_data(file, twins[name]) for name, file in files.items()}
    return _with_own_data_only(model), Folder(
        path, layout, config, places, twins, digest.hexdigest(), doubts
    )


def _without_data(file: Model, names: Collection[str]) -> Model:
    large = {name: x for name in names if (x := file.stored[name]).nbytes >= _LEAST_LET_GO}
    return file.with_values({name: _placeholder(x) for name, x in large.items()})


def _with_own_data_only(model: Model) -> Model:
    used = set(model.indices.values())
    data = [
        x if index in used or x.nbytes < _LEAST_LET_GO else _placeholder(x)
        for index, x in enumerate(model.data)
    ]
    return replace(model, data=data) if not model.proto.functions else model


def _placeholder(like: Stored) -> Stored:
    return Stored.of(np.broadcast_to(np.zeros((), like.dtype), like.shape))
