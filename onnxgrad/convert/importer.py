"""Tracing a file's graph into the builder: functions inlined, one opset, shapes inferred anew."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import onnx

from ..errors import ModelError, RefusedByGraphError, UnsupportedError
from ..files.model import Model, attribute_weights, opsets_of, standard, stub_index
from ..files.structure import function_key, function_table, in_running_order, names_in_gradient_node
from ..graph.builder import Builder
from ..graph.control import Trip
from ..graph.inference import FAILURES, infer
from ..graph.schemas import read_attribute
from ..graph.stored import Stored
from ..graph.tracer import MOST_CONSTANT_ELEMENTS
from ..graph.types import (
    FLOAT32,
    HALVES,
    UNKNOWN,
    DType,
    Type,
    code_of,
    type_from_proto,
    unknown_shape,
)
from ..graph.values import BASE_OPSET, Node, Tensor
from ..runtime.versions import runtime_loads
from .definitions import attribute_protos, function_body
from .exporter import STAND_IN_KEY
from .old_kernels import refuse_if_miscomputed, with_lengths_checked
from .opsets import restate
from .quirks import disambiguate
from .ranks import with_implied_ranks
from .scan import lower_batched_scan, lower_scan
from .stops import Stops, stopped, without_padding

Values: TypeAlias = ChainMap[str, Tensor]
# Sees each node, with its number of outputs, before it is added. It may supply the outputs.
Rewrite: TypeAlias = Callable[[Node, int], Sequence[Tensor] | None]

_ASSUMED_OPSETS = {"com.microsoft": 1}  # onnxruntime's optimizers do not always declare it
_MOST_SPARSE_ELEMENTS = 1 << 28
_HALF_CODES = [code_of(half) for half in HALVES]


@dataclass(frozen=True)
class _Frame:
    """What the nodes of one graph or function call can see."""

    values: Values
    opsets: Mapping[str, int]
    arguments: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    prefix: str = ""


@dataclass
class Importer:
    op: Builder
    model: Model
    variables: Collection[str] = ()  # stored tensors whose values may change
    pinned: Collection[str] = ()  # inner values that need a gradient of their own
    rewrites: Sequence[Rewrite] = ()
    verbatim: bool = True  # keep every float node, even one that repeats another
    widen: bool = False  # compute half precision as float32
    stored: dict[str, Tensor] = field(default_factory=dict)  # may be shared between calls
    substitutes: Mapping[str, Tensor] = field(default_factory=dict)  # used for these stored tensors
    stops: Stops = field(default_factory=Stops)

    def __post_init__(self) -> None:
        self._functions = function_table(self.model.proto)
        self._names = {index: name for name, index in self.model.indices.items()}
        entries = (e for graph in self.model.graphs for e in (*graph.value_info, *graph.output))
        self._declared = {entry.name: entry.type for entry in entries}
        sources = {*self.model.indices, *(entry.name for entry in self.model.proto.graph.input)}
        self._stopped_sources = sources.intersection(self.stops.values)

    def run(self, inputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Trace the main graph, and return its values by name."""
        others = self.model.other_inputs(self.op, inputs) if self.model.other_inputs else {}
        given = {name: self._widened(x) for name, x in {**inputs, **others}.items()}
        frame = _Frame(ChainMap(given), _ASSUMED_OPSETS | opsets_of(self.model.proto))
        self._graph(self.model.proto.graph, frame)
        return frame.values

    def tensor(self, name: str) -> Tensor:
        """The value of a stored tensor."""
        if name in self.substitutes:
            return self.substitutes[name]
        if name not in self.stored:
            self.stored[name] = self._from_data(self.model.stored[name], name)
        return self._widened(self.stored[name])

    def _from_data(self, data: Stored, name: str | None) -> Tensor:
        if name in self.variables or data.size > MOST_CONSTANT_ELEMENTS:
            return self.op.variable(data, name)
        return self.op.constant(np.array(data.numpy()))

    def _widened(self, x: Tensor) -> Tensor:
        return self.op.widened(x) if self.widen and not (x.type.sequence or x.type.optional) else x

    def _data(self, proto: onnx.TensorProto) -> Stored:
        index = stub_index(proto)
        return Stored.from_proto(proto) if index is None else self.model.data[index]

    def _stored_tensor(self, proto: onnx.TensorProto) -> Tensor:
        index = stub_index(proto)
        if index in self._names:
            return self.tensor(self._names[index])
        return self._widened(self._from_data(self._data(proto), None))

    def _graph(self, graph: onnx.GraphProto, frame: _Frame) -> list[Tensor]:
        local = frame.values.maps[0]
        for initializer in graph.initializer:
            if initializer.name not in local:
                local[initializer.name] = self._stored_tensor(initializer)
        for sparse in graph.sparse_initializer:
            local[sparse.values.name] = self._dense(sparse)
        return self._nodes(graph.node, [y.name for y in graph.output], frame)

    def _nodes(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], frame: _Frame
    ) -> list[Tensor]:
        for proto in in_running_order(nodes):
            label = frame.prefix + (proto.name or next(filter(None, proto.output), proto.op_type))
            try:
                with self.op.named(label):
                    results = self._node(proto, label, frame)
            except RefusedByGraphError:  # the batch is at fault, not the node
                raise
            except (
                *FAILURES,
                KeyError,
                ArithmeticError,
                AttributeError,
                UnsupportedError,
            ) as error:
                reason = f"{error} is missing" if isinstance(error, KeyError) else error
                raise ModelError(f"{proto.op_type} node '{label}' is invalid: {reason}") from error
            for name, y in zip(proto.output, results, strict=False):
                if name in self.stops.values and not frame.prefix:
                    y = stopped(self.op, y)
                if name in self.stops.padding and not frame.prefix:
                    indices = _look_up(frame, proto.input[1])
                    y = without_padding(self.op, y, indices, self.stops.padding[name])
                if name in self.pinned and len(frame.values.maps) == 1 and not frame.prefix:
                    y = self.op.distinct(y)
                    self.op.pinned.add(y)
                if y.node is not None and y.name is None:
                    y.name = name and frame.prefix + name
                frame.values[name] = y
        return [self._read(frame, name) for name in outputs]

    def _read(self, frame: _Frame, name: str, place: tuple[str, int] | None = None) -> Tensor:
        """An input or a weight is stopped where it is read, since no node makes it."""
        x = _look_up(frame, name)
        stops = name in self._stopped_sources or place in self.stops.reads
        return stopped(self.op, x) if stops and not frame.prefix else x

    def _node(self, proto: onnx.NodeProto, label: str, frame: _Frame) -> Sequence[Tensor]:
        inputs = [
            self._read(frame, name, (next(iter(proto.output), ""), position)) if name else None
            for position, name in enumerate(proto.input)
        ]
        given = {a.name: a for a in proto.attribute if not a.ref_attr_name}
        given |= {
            a.name: frame.arguments[a.ref_attr_name]
            for a in proto.attribute
            if a.ref_attr_name and a.ref_attr_name in frame.arguments
        }
        if (function := self._functions.get(function_key(proto))) is not None:
            return self.call(function, inputs, given, label, frame.opsets)
        domain = standard(proto.domain)
        if domain not in frame.opsets:
            raise ModelError(f"the model imports no opset for the domain of node '{label}'")
        if not domain and proto.op_type == "Constant":
            return [self._constant(*next(iter(given.items()), ("value", None)))]
        for note in proto.metadata_props if proto.op_type == "Identity" else ():
            if note.key == STAND_IN_KEY:
                stand_in = _look_up(frame, note.value) if note.value else None
                return [self.op.straight_through(_look_up(frame, proto.input[0]), stand_in)]
        attributes = {name: self._attribute(name, value) for name, value in given.items()}
        if not domain and proto.op_type in ("If", "Loop", "Scan"):
            results = self._control_flow(proto.op_type, inputs, attributes, frame)
            for y in results:
                if y.node and y.node.bodies and y.node.name == f"{label}/{y.node.op_type}":
                    y.node.name = label
            return results
        if any(isinstance(value, onnx.GraphProto) for value in attributes.values()):
            return self._with_subgraph(proto, inputs, attributes, label, frame)

        while inputs and inputs[-1] is None:
            inputs.pop()
        count = max((i + 1 for i, name in enumerate(proto.output) if name), default=1)
        node = Node(proto.op_type, tuple(inputs), attributes, domain, frame.opsets[domain], label)
        node.inputs = with_implied_ranks(self.op, node)
        if not domain and (restated := restate(self.op, node, node.opset, count)) is not None:
            return restated
        if node.operator == "BatchNormalization":  # it had five outputs before opset 14
            count = min(count, 3)
        disambiguate(self.op, node)
        refuse_if_miscomputed(node)
        node.inputs = with_lengths_checked(self.op, node)
        offered = self._with_tensor_attributes(node, proto, frame)
        for rewrite in self.rewrites:
            if (rewritten := rewrite(offered, count)) is not None:
                return rewritten
        if not domain and not runtime_loads(node.opset):
            function = function_body(node, count)
            if function is not None:
                return self.call(function, inputs, attribute_protos(node), label, {"": node.opset})
        types = self._types(node, count, proto.output)
        return self.op.add(node, types, self.verbatim and any(t.dtype.kind == "f" for t in types))

    def _with_tensor_attributes(self, node: Node, proto: onnx.NodeProto, frame: _Frame) -> Node:
        """The node as rewrites see it: attributes that hold or name values are tensors."""
        held = attribute_weights(proto)
        extra: dict[str, Any] = {a.name: self.tensor(name) for name, a in held.items()}
        for name in held.keys() & set(self.stops.values):
            extra[held[name].name] = stopped(self.op, self.tensor(name))
        if named := names_in_gradient_node(proto):
            extra["values"] = {name: _look_up(frame, name) for name in named}
        return replace(node, attributes=node.attributes | extra) if extra else node

    def call(
        self,
        function: onnx.FunctionProto,
        inputs: Sequence[Tensor | None],
        arguments: Mapping[str, onnx.AttributeProto],
        label: str,
        opsets: Mapping[str, int],
    ) -> list[Tensor]:
        values: dict[str, Any] = dict.fromkeys(function.input)
        values.update(zip(function.input, inputs, strict=False))
        defaults = {default.name: default for default in function.attribute_proto}
        opsets = {**opsets, **opsets_of(function)}
        frame = _Frame(ChainMap(values), opsets, {**defaults, **arguments}, f"{label}/")
        return self._nodes(function.node, function.output, frame)

    def _attribute(self, name: str, proto: onnx.AttributeProto) -> Any:
        value = read_attribute(proto)
        if isinstance(value, onnx.TensorProto):
            value = np.array(self._data(value).numpy())
            return value.astype(FLOAT32) if self.widen and value.dtype in HALVES else value
        if self.widen and name in ("to", "dtype", "output_dtype") and value in _HALF_CODES:
            return code_of(FLOAT32)
        return value

    def _constant(self, kind: str, proto: onnx.AttributeProto | None) -> Tensor:
        if proto is None:
            raise ValueError("it has no value")
        if proto.HasField("t"):
            return self._stored_tensor(proto.t)
        if proto.HasField("sparse_tensor"):
            return self._dense(proto.sparse_tensor)
        dtype: Any = object if "string" in kind else FLOAT32 if "float" in kind else np.int64
        return self.op.constant(np.array(read_attribute(proto), dtype))

    def _dense(self, sparse: onnx.SparseTensorProto) -> Tensor:
        if not 0 <= math.prod(sparse.dims) <= _MOST_SPARSE_ELEMENTS:
            raise ModelError(
                f"a sparse tensor is past the limit of {_MOST_SPARSE_ELEMENTS:,} values"
            )
        values, indices = (self._data(part).numpy() for part in (sparse.values, sparse.indices))
        dense = np.zeros(sparse.dims, values.dtype)
        dense.flat[
            indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
        ] = values
        return self._widened(self.op.constant(dense))

    def _types(self, node: Node, count: int, names: Sequence[str]) -> list[Type]:
        try:
            types = infer(node, count)
        except FAILURES:
            # It may sit in a branch that these shapes never take, so only types must be right.
            types = infer(node, count, with_shapes=False)
        if all(of.dtype != UNKNOWN or of.opaque for of in types):
            return types
        for index, name in enumerate(names[:count]):
            if types[index].dtype == UNKNOWN:
                # Take an unknown operator's type and rank from the file, but not its sizes, which
                # may be stale.
                told = type_from_proto(self._declared.get(name, onnx.TypeProto()))
                told = told.with_shape(told.shape and unknown_shape(len(told.shape)))
                guess = Type(_likely_dtype(node))
                types[index] = guess if told == Type() else told
        return types

    def _subgraph(
        self, graph: onnx.GraphProto, arguments: Sequence[Tensor], frame: _Frame
    ) -> list[Tensor]:
        given = dict(zip((entry.name for entry in graph.input), arguments, strict=False))
        return self._graph(graph, replace(frame, values=frame.values.new_child(given)))

    def _control_flow(
        self, op_type: str, inputs: list[Tensor | None], attributes: dict[str, Any], frame: _Frame
    ) -> list[Tensor]:
        op, present = self.op, [x for x in inputs if x is not None]
        if op_type == "If":
            return op.cond(
                present[0],
                lambda: self._subgraph(attributes["then_branch"], [], frame),
                lambda: self._subgraph(attributes["else_branch"], [], frame),
            )
        body = attributes["body"]
        if op_type == "Scan":

            def run(arguments: list[Tensor]) -> list[Tensor]:
                return self._subgraph(body, arguments, frame)

            if frame.opsets[""] >= 9:
                return lower_scan(op, present, attributes, run)
            rows = [x for x in inputs[1:] if x is not None]
            return lower_batched_scan(op, inputs[0], rows, attributes, run)
        padded: list[Tensor | None] = [*inputs, None, None]
        trips, start = padded[:2]
        state = [x for x in padded[2:] if x is not None]

        def step(iteration: Tensor, current: list[Tensor]) -> Trip:
            counters = [
                op.Unsqueeze(x, [0]) if entry.type.tensor_type.shape.dim else x
                for x, entry in zip((iteration, op.constant(True)), body.input, strict=False)
            ]
            proceed, *results = self._subgraph(body, counters + current, frame)
            return Trip(results[: len(state)], results[len(state) :], proceed)

        return op.loop(trips, state, step, start)

    def _with_subgraph(
        self,
        proto: onnx.NodeProto,
        inputs: list[Tensor | None],
        attributes: dict[str, Any],
        label: str,
        frame: _Frame,
    ) -> list[Tensor]:
        op, domain = self.op, standard(proto.domain)
        present = [x for x in inputs if x is not None]
        if (domain, proto.op_type) == ("", "SequenceMap"):

            def append(position: Tensor, state: list[Tensor]) -> Trip:
                each = [op.SequenceAt(x, position) if x.type.sequence else x for x in present]
                results = self._subgraph(attributes["body"], each, frame)
                return Trip(list(map(op.SequenceInsert, state, results)))

            dtypes = [type_from_proto(y.type).dtype for y in attributes["body"].output]
            empties = [op.SequenceEmpty(dtype=dtype) for dtype in dtypes]
            return op.loop(op.SequenceLength(present[0]), empties, append)
        for name, graph in attributes.items():
            if isinstance(graph, onnx.GraphProto):
                types = [type_from_proto(entry.type) for entry in graph.input]
                attributes[name] = op.body(types, lambda *xs, g=graph: self._subgraph(g, xs, frame))
        node = Node(proto.op_type, tuple(inputs), attributes, domain, frame.opsets[domain], label)
        return op.add(node, self._types(node, len(proto.output), proto.output))


def _likely_dtype(node: Node) -> DType:
    """Guess an unknown operator's output type: its first float input's, or its zero point's."""
    requantizes = node.op_type == "QGemm" and len(node.inputs) > 7
    if requantizes or node.op_type.startswith(("QLinear", "QuantizeLinear")):
        narrow = [x.dtype for x in node.operands if not x.is_float and x.dtype.itemsize <= 2]
        return narrow[-1] if narrow else np.dtype(np.uint8)
    return next((x.dtype for x in node.operands if x.is_float), UNKNOWN)


def _look_up(frame: _Frame, name: str) -> Tensor:
    if name not in frame.values:
        raise ModelError(f"the graph reads '{name}', which no input, weight or node provides")
    return frame.values[name]


def expand_function(op: Builder, node: Node) -> list[Tensor] | None:
    """Trace the specification's definition of `node`."""
    function = function_body(node, len(node.outputs))
    if function is None:
        return None
    importer = Importer(op, Model(onnx.ModelProto(), []), verbatim=False)
    opsets = {"": node.opset if not node.domain else BASE_OPSET}
    return importer.call(function, node.inputs, attribute_protos(node), node.name, opsets)
