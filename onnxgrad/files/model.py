"""A model as a small ModelProto whose tensors are stubs, plus the data that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx

from ..graph.builder import Builder
from ..graph.names import Names
from ..graph.stored import Stored
from ..graph.types import code_of
from ..graph.values import Tensor

_STUB_KEY = "stored"
_LINEAR_MODELS = ("LinearClassifier", "LinearRegressor")


def standard(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {standard(entry.domain): entry.version for entry in owner.opset_import}


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g


def graphs_within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for node in nodes:
        for graph in subgraphs(node):
            yield graph
            yield from graphs_within(graph.node)


def constant_tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[tuple[str, onnx.TensorProto]]:
    for node in nodes:
        if node.op_type == "Constant" and node.output:
            yield from ((node.output[0], a.t) for a in node.attribute if a.HasField("t"))


def attribute_weights(node: onnx.NodeProto) -> dict[str, onnx.AttributeProto]:
    """Linear models from scikit-learn keep their weights in attributes."""
    if node.domain != "ai.onnx.ml" or node.op_type not in _LINEAR_MODELS or not node.output:
        return {}
    held = (a for a in node.attribute if a.name in ("coefficients", "intercepts"))
    return {f"{node.name or node.output[0]}.{a.name}": a for a in held}


def all_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every initializer and tensor attribute, however deep."""
    owners: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    owners += [graph for owner in owners for graph in graphs_within(owner.node)]
    for owner in owners:
        if isinstance(owner, onnx.GraphProto):
            yield from owner.initializer
        yield from (a.t for node in owner.node for a in node.attribute if a.HasField("t"))


def stub_index(tensor: onnx.TensorProto) -> int | None:
    entries = tensor.external_data
    return int(entries[0].value) if entries and entries[0].key == _STUB_KEY else None


def point_outside(tensor: onnx.TensorProto, **entries: object) -> None:
    del tensor.external_data[:]
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def make_stub(name: str, stored: Stored, data: list[Stored]) -> onnx.TensorProto:
    """A stub for `stored`, which is appended to `data`."""
    tensor = onnx.TensorProto(name=name, data_type=code_of(stored.dtype), dims=stored.shape)
    point_outside(tensor, **{_STUB_KEY: len(data)})
    data.append(stored)
    return tensor


def fill_stub(tensor: onnx.TensorProto, stored: Stored) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    if stored.dtype == object:
        tensor.string_data.extend(stored.to_proto().string_data)
    else:
        tensor.raw_data = b"".join(stored.chunks())


Finding = TypeVar("Finding")


@dataclass(frozen=True)
class Model:
    """Protobuf cannot pass 2 GB or free part of a message, so the weights stay out of it."""

    proto: onnx.ModelProto
    data: list[Stored]
    files: frozenset[Path] = field(default_factory=frozenset)  # never to be overwritten
    external: bool = False  # whether it came with data files
    data_suffix: str = ".data"  # what its data file gets after the model's own name
    buffers: frozenset[str] = frozenset()  # tensors that its folder shows to be no parameters
    # Makes the values that the graph reads beside its inputs, from those. See model/language/inputs.py.
    other_inputs: Callable[[Builder, Mapping[str, Tensor]], Mapping[str, Tensor]] | None = None

    @cached_property
    def _findings(self) -> dict[object, Any]:
        return {}

    @cached_property
    def graphs(self) -> list[onnx.GraphProto]:
        return [self.proto.graph, *graphs_within(self.proto.graph.node)]

    @cached_property
    def nodes(self) -> list[onnx.NodeProto]:
        """Those of the main graph, and then those of each branch and loop body."""
        return [node for graph in self.graphs for node in graph.node]

    @cached_property
    def indices(self) -> dict[str, int]:
        """Where each initializer and Constant is in `data`. Branches may repeat a name."""
        names, found = Names(), {}
        for graph in self.graphs:
            initializers = [(tensor.name, tensor) for tensor in graph.initializer]
            for name, tensor in [*initializers, *constant_tensors(graph.node)]:
                if (index := stub_index(tensor)) is not None:
                    found[names.claim(name)] = index
        return found

    @cached_property
    def stored(self) -> dict[str, Stored]:
        held = (item for node in self.proto.graph.node for item in attribute_weights(node).items())
        listed = {name: Stored.of(np.array(a.floats, np.float32)) for name, a in held}
        return listed | {name: self.data[index] for name, index in self.indices.items()}

    @cached_property
    def constant_nodes(self) -> set[str]:
        return {name for graph in self.graphs for name, _ in constant_tensors(graph.node)}

    @cached_property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        """The inputs that must be fed."""
        defaults = {tensor.name for tensor in self.proto.graph.initializer}
        defaults |= {sparse.values.name for sparse in self.proto.graph.sparse_initializer}
        return [entry for entry in self.proto.graph.input if entry.name not in defaults]

    @cached_property
    def outputs(self) -> list[str]:
        return [entry.name for entry in self.proto.graph.output]

    @cached_property
    def scores(self) -> list[str]:
        """The outputs, with the probabilities that a ZipMap labels in its place."""
        zipped = {n.output[0]: n.input[0] for n in self.proto.graph.node if n.op_type == "ZipMap"}
        return [zipped.get(name, name) for name in self.outputs]

    @cached_property
    def inner_values(self) -> list[str]:
        return [name for node in self.proto.graph.node for name in node.output if name]

    def taken_names(self) -> Names:
        names = set(self.stored)
        for graph in self.graphs:
            names.update(entry.name for entry in graph.input)
            names.update(name for node in graph.node for name in node.output)
        return Names(names)

    def with_values(self, values: Mapping[str, Stored]) -> Model:
        """The same graph with other data in some of its stored tensors."""
        data, proto = list(self.data), self.copy_of_proto()
        held = {name: a for node in proto.graph.node for name, a in attribute_weights(node).items()}
        for name, stored in values.items():
            if name in self.indices:
                data[self.indices[name]] = stored
            else:
                held[name].floats[:] = stored.numpy().tolist()
        return replace(self, proto=proto, data=data)

    def copy_of_proto(self) -> onnx.ModelProto:
        copy = onnx.ModelProto()
        copy.CopyFrom(self.proto)
        return copy

    def stubs_in(self, proto: onnx.ModelProto) -> list[tuple[onnx.TensorProto, Stored]]:
        indexed = ((tensor, stub_index(tensor)) for tensor in all_tensors(proto))
        return [(tensor, self.data[index]) for tensor, index in indexed if index is not None]

    def to_proto(self) -> onnx.ModelProto:
        """An ordinary ModelProto with all data inside it."""
        proto = self.copy_of_proto()
        for tensor, stored in self.stubs_in(proto):
            fill_stub(tensor, stored)
        return proto


def once_per_model(analyse: Callable[[Model], Finding]) -> Callable[[Model], Finding]:
    """A model never changes, so what is found out about it is kept with it, and is read-only."""

    @wraps(analyse)
    def cached(model: Model) -> Finding:
        if analyse not in model._findings:
            model._findings[analyse] = analyse(model)
        found: Finding = model._findings[analyse]
        return found

    return cached
