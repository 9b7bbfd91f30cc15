"""Writing what the builder holds as a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx

from ..errors import ModelError
from ..files.model import Model, make_stub
from ..graph.builder import Builder
from ..graph.names import CONSTANT_PREFIX, Names
from ..graph.schemas import node_proto
from ..graph.stored import Stored
from ..graph.types import DType, Symbol, code_of, type_from_proto, type_to_proto
from ..graph.values import BASE_OPSET, OWN_DOMAIN, Body, Node, Tensor, ancestors, with_nested
from ..runtime.versions import runtime_loads
from .detours import DETOURS, dequantize_by_hand, take_detours

# On an Identity node: the value whose derivative it takes, or nothing if it stops the gradient.
STAND_IN_KEY = "onnxgrad.derivative_of"
_BASE_IR_VERSION = 10
_OPSET_OF_NEWER_TYPES = {"FLOAT4E2M1": 23, "FLOAT8E8M0": 24, "INT2": 25, "UINT2": 25}
_METADATA = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


@dataclass
class Interface:
    """The inputs and outputs of a graph, in order."""

    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    # Types from the source file, which lend their names to dynamic axes.
    declared: dict[str, onnx.ValueInfoProto] = field(default_factory=dict)
    defaults: set[str] = field(default_factory=set)  # inputs that also keep their initializer

    def declare_like(self, name: str, other: str) -> None:
        if other in self.declared and not self.declared[other].type.HasField("optional_type"):
            self.declared[name] = onnx.ValueInfoProto(name=name, type=self.declared[other].type)


def interface_of(op: Builder, model: Model) -> Interface:
    """Placeholders for the model's inputs.

    Two axes with one name are not taken to be equal: no runtime checks that they are.
    """
    graph = model.proto.graph
    inputs = {x.name: op.placeholder(type_from_proto(x.type), x.name) for x in model.inputs}
    return Interface(inputs, declared={x.name: x for x in (*graph.output, *graph.input)})


def export(op: Builder, interface: Interface, source: Model | None = None) -> Model:
    """A model of everything that the outputs need, with the metadata of `source`."""
    op.drop_stand_ins(only_once=True)
    nodes = ancestors(interface.outputs.values(), op.scope, set(interface.inputs.values()))
    if dequantize_by_hand(op, nodes) | take_detours(op, nodes, DETOURS):
        nodes = ancestors(interface.outputs.values(), op.scope, set(interface.inputs.values()))
    writer = _Writer(interface, nodes)
    proto = onnx.ModelProto(producer_name="onnxgrad")
    graph = proto.graph
    graph.name = (source and source.proto.graph.name) or "main"
    writer.write_nodes(graph, nodes)
    for name, y in interface.outputs.items():
        if writer.name_of(y) != name:
            graph.node.add(op_type="Identity", input=[writer.name_of(y)], output=[name])
        graph.output.append(writer.describe(name, y))
    graph.input.extend(writer.describe(name, x) for name, x in interface.inputs.items())
    graph.initializer.extend(writer.initializers)

    opsets = _opsets(nodes)
    proto.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in opsets.items())
    least = onnx.helper.find_min_ir_version_for(proto.opset_import[:1])
    proto.ir_version = max(_BASE_IR_VERSION, least)
    if source is None:
        return Model(proto, writer.data)
    proto.ClearField("producer_name")
    for name in filter(source.proto.HasField, _METADATA):
        setattr(proto, name, getattr(source.proto, name))
    proto.metadata_props.extend(source.proto.metadata_props)
    graph.metadata_props.extend(source.proto.graph.metadata_props)
    if source.proto.graph.doc_string:
        graph.doc_string = source.proto.graph.doc_string
    return Model(proto, writer.data, source.files, source.external)


def _opsets(nodes: Sequence[Node]) -> dict[str, int]:
    opsets = {"": BASE_OPSET}
    dtypes: set[DType] = set()
    for node in with_nested(nodes):
        if not node.domain and not runtime_loads(node.opset):
            raise ModelError(
                f"{node.op_type} node '{node.name}' needs opset {node.opset}, which the installed"
                " onnxruntime does not load: upgrade it, or export the model at an older opset"
            )
        if node.domain != OWN_DOMAIN:
            opsets[node.domain] = max(opsets.get(node.domain, 1), node.opset)
        dtypes.update(x.dtype for x in node.operands)
    kinds = (onnx.TensorProto.DataType.Name(code_of(dtype)) for dtype in dtypes)
    opsets[""] = max([opsets[""], *(_OPSET_OF_NEWER_TYPES.get(kind, 0) for kind in kinds)])
    return opsets


class _Writer:
    def __init__(self, interface: Interface, nodes: Sequence[Node]) -> None:
        self.data: list[Stored] = []
        self.initializers: list[onnx.TensorProto] = []
        self._declared = interface.declared
        self._names = Names([*interface.inputs, *interface.outputs])
        self._node_names = Names()
        self._assigned = {x: name for name, x in interface.inputs.items()}
        self._labels = _axis_labels(interface.inputs, interface.declared)
        self._read = {x for node in with_nested(nodes) for x in node.sources}
        for name in interface.inputs:
            if name in interface.defaults:
                self._store(name, interface.inputs[name])
        # An output takes over a value's name, unless the source file gave it one.
        for name, y in interface.outputs.items():
            if y not in self._assigned and y.name in (None, name) and y.const is None:
                self._assigned[y] = name
                if y.stored is not None:
                    self._store(name, y)

    def _store(self, name: str, x: Tensor) -> None:
        assert x.stored is not None
        self.initializers.append(make_stub(name, x.stored, self.data))

    def name_of(self, x: Tensor) -> str:
        if x not in self._assigned:
            fallback = CONSTANT_PREFIX if x.stored else f"{x.node.name}_out" if x.node else "state"
            self._assigned[x] = self._names.claim(x.name or fallback)
            if x.stored is not None:
                self._store(self._assigned[x], x)
        return self._assigned[x]

    def write_nodes(self, graph: onnx.GraphProto, nodes: Sequence[Node]) -> None:
        for node in nodes:
            inputs = ["" if x is None else self.name_of(x) for x in node.inputs]
            outputs = [self._output_name(node, y) for y in node.outputs]
            if node.domain == OWN_DOMAIN:
                proto = onnx.NodeProto(op_type="Identity", input=inputs[:1], output=outputs)
                proto.metadata_props.add(key=STAND_IN_KEY, value=inputs[1])
            else:
                proto = node_proto(node, inputs, outputs, self._write_body)
            proto.name = self._node_names.claim(node.name)
            graph.node.append(proto)
            if node.op_type == "GroupQueryAttention":
                self._state_ranks(graph, node.inputs[1:3])

    def _state_ranks(self, graph: onnx.GraphProto, values: Sequence[Tensor | None]) -> None:
        """onnxruntime 1.24 takes keys whose shape it cannot infer to be packed into the queries."""
        for x in values:
            if x is not None and x.node and x.shape is not None:
                graph.value_info.add(name=self.name_of(x), type=type_to_proto(x.type))

    def _output_name(self, node: Node, y: Tensor) -> str:
        if y.node is not node:  # this output was replaced, and another is still needed
            return self._names.claim(f"{node.name}_unused")
        return "" if y.name == "" and y not in self._read and not node.bodies else self.name_of(y)

    def _write_body(self, body: Body) -> onnx.GraphProto:
        graph = onnx.GraphProto(name=self._node_names.claim("body"))
        for x in body.inputs:
            graph.input.add(name=self.name_of(x), type=type_to_proto(x.type))
        self._read.update(body.outputs)
        self.write_nodes(graph, body.nodes)
        used = set()
        for y in body.outputs:
            name = self.name_of(y)
            if y.node is None or y.scope is not body.scope or y in used:
                source, name = name, self._names.claim(f"{name}_copy")
                graph.node.add(op_type="Identity", input=[source], output=[name])
            used.add(y)
            graph.output.add(name=name, type=type_to_proto(y.type))
        return graph

    def describe(self, name: str, x: Tensor) -> onnx.ValueInfoProto:
        inferred = type_to_proto(x.type, self._labels.get)
        if name not in self._declared:
            return onnx.ValueInfoProto(name=name, type=inferred)
        entry = onnx.ValueInfoProto()
        entry.CopyFrom(self._declared[name])
        if entry.type.HasField("tensor_type") and inferred.HasField("tensor_type"):
            _correct(entry.type.tensor_type, inferred.tensor_type)
        elif not entry.type.WhichOneof("value"):
            entry.type.CopyFrom(inferred)
        return entry


def _axis_labels(
    inputs: Mapping[str, Tensor], declared: Mapping[str, onnx.ValueInfoProto]
) -> dict[Symbol, str]:
    return {
        dim: entry.dim_param
        for name, x in inputs.items()
        if name in declared
        for dim, entry in zip(
            x.shape or (), declared[name].type.tensor_type.shape.dim, strict=False
        )
        if isinstance(dim, Symbol) and entry.dim_param
    }


def _correct(declared: onnx.TypeProto.Tensor, inferred: onnx.TypeProto.Tensor) -> None:
    """Keep the names of axes, but no size that inference does not confirm: some are false."""
    declared.elem_type = inferred.elem_type
    if not inferred.HasField("shape"):
        for dim in declared.shape.dim:
            dim.ClearField("dim_value")
    elif not declared.HasField("shape") or len(declared.shape.dim) != len(inferred.shape.dim):
        declared.shape.CopyFrom(inferred.shape)
    else:
        for own, found in zip(declared.shape.dim, inferred.shape.dim, strict=True):
            if not own.dim_param and own.dim_value != found.dim_value:
                own.CopyFrom(found)
