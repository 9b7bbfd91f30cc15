"""Operator schemas, and attributes as plain Python values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx.defs import OpSchema

from .types import code_of
from .values import BASE_OPSET, Body, Node


@functools.cache
def find_schema(op_type: str, opset: int = BASE_OPSET, domain: str = "") -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, min(opset, 2**31 - 1), domain)
    except onnx.defs.SchemaError:
        return None


def schema_of(node: Node) -> OpSchema | None:
    return find_schema(node.op_type, node.opset, node.domain)


@functools.cache
def first_opset(op_type: str) -> int | None:
    """The first opset, from the base one on, that has this standard operator."""
    opsets = range(BASE_OPSET, onnx.defs.onnx_opset_version() + 1)
    return next((opset for opset in opsets if find_schema(op_type, opset)), None)


@functools.cache
def defaults_of(schema: OpSchema | None) -> Mapping[str, Any]:
    attributes = schema.attributes.items() if schema else ()
    return {name: read_attribute(a.default_value) for name, a in attributes if a.default_value.type}


@functools.cache
def attribute_types(schema: OpSchema | None) -> Mapping[str, Any]:
    formal: Mapping[str, Any] = schema.attributes if schema else {}
    return {name: int(a.type) for name, a in formal.items()}


@functools.cache
def input_type_names(schema: OpSchema) -> tuple[str, ...]:
    return tuple(formal.type_str for formal in schema.inputs)


def attribute(node: Node, name: str) -> Any:
    """An attribute's value, its default, or None."""
    return node.attributes.get(name, defaults_of(schema_of(node)).get(name))


def hashable(value: Any) -> object:
    """Attributes as a dict key. Two keys are equal only if the attributes are."""
    if isinstance(value, dict):
        return tuple(sorted((name, hashable(item)) for name, item in value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(hashable, value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, np.dtype):
        return code_of(value)
    return value.SerializeToString() if isinstance(value, Message) else value


def read_attribute(proto: onnx.AttributeProto) -> Any:
    """Strings become str. An empty list stays a proto, since nothing else tells its type."""
    value = onnx.helper.get_attribute_value(proto)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if proto.type == onnx.AttributeProto.STRINGS:
        value = [text.decode(errors="surrogateescape") for text in value]
    return EmptyList(proto.type) if isinstance(value, list) and not value else value


class EmptyList(list[Any]):
    """An empty list attribute that remembers its type."""

    def __init__(self, attribute_type: Any) -> None:
        super().__init__()
        self.attribute_type = attribute_type


def _encoded(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    if isinstance(value, np.dtype):
        return code_of(value)
    if isinstance(value, np.ndarray):
        return onnx.numpy_helper.from_array(value)
    return [_encoded(item) for item in value] if isinstance(value, list | tuple) else value


def node_proto(
    node: Node,
    inputs: list[str],
    outputs: list[str],
    write_body: Callable[[Body], onnx.GraphProto] | None = None,
) -> onnx.NodeProto:
    proto = onnx.NodeProto(op_type=node.op_type, input=inputs, output=outputs)
    if node.domain:
        proto.domain = node.domain
    declared = attribute_types(schema_of(node))
    for name, value in node.attributes.items():
        kind = getattr(value, "attribute_type", declared.get(name))
        if isinstance(value, Body) and write_body:
            value = write_body(value)
        elif kind == onnx.AttributeProto.FLOAT:
            value = float(value)
        proto.attribute.append(onnx.helper.make_attribute(name, _encoded(value), attr_type=kind))
    return proto
