"""Adapters as inputs of a model, which is how onnxruntime switches between them in one session."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from ...files.model import Model
from ...files.surgery import Surgery
from ...graph.types import Array, code_of
from .lora import Adapter, with_adapters

_LEAST_IR_VERSION = 4  # from which an input can have an initializer as its default


def adapter_parameters(
    adapters: Sequence[Adapter], values: Mapping[str, Array]
) -> dict[str, Array]:
    """The scale goes into B, so that adapters of any rank and alpha suit one base."""
    parameters = {}
    for adapter in adapters:
        dtype = adapter.products[0].dtype
        parameters[adapter.down] = np.ascontiguousarray(values[adapter.down], dtype)
        parameters[adapter.up] = np.ascontiguousarray(values[adapter.up] * adapter.scale, dtype)
    return parameters


def with_adapter_inputs(model: Model, own: Sequence[Adapter], every: Sequence[Adapter]) -> Model:
    """It takes `every` adapter, and uses its `own`. Their defaults have rank 0, and add nothing."""
    empty, shapes = {}, dict[str, list[int | str]]()
    for adapter in every:
        product, rank = adapter.products[0], f"{adapter.down}.rank"
        empty[adapter.down] = np.zeros((product.rows, 0), product.dtype)
        empty[adapter.up] = np.zeros((0, product.columns), product.dtype)
        shapes |= {adapter.down: [product.rows, rank], adapter.up: [rank, product.columns]}
    surgery = Surgery(with_adapters(model, [replace(each, scale=1.0) for each in own], empty))
    graph, used = surgery.proto.graph, {name for each in own for name in (each.down, each.up)}
    for name, array in empty.items():
        if name not in used:
            surgery.store(name, array)
    others = onnx.GraphProto(input=[x for x in graph.input if x.name not in empty])
    del graph.input[:]
    graph.MergeFrom(others)
    for name, shape in shapes.items():
        graph.input.append(
            onnx.helper.make_tensor_value_info(name, code_of(empty[name].dtype), shape)
        )
    surgery.proto.ir_version = max(surgery.proto.ir_version, _LEAST_IR_VERSION)
    return surgery.finish()
