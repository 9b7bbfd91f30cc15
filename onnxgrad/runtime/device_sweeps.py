"""A sweep over buffers on a device: one run of a graph that repeats the work for each tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import onnx
from onnx import helper

from ..files.model import Model
from ..graph.types import code_of
from .buffers import DeviceBuffer, HostBuffer, HostView, View
from .failures import runtime_errors
from .providers import Provider
from .session import Session
from .sweeps import SUM, Spans

_ONE = "one"


class DeviceSweep:
    """Only the scalars go to the device, and only the sum comes back."""

    def __init__(
        self,
        graph: Model,
        vectors: Mapping[str, DeviceBuffer],
        scalars: Mapping[str, HostView],
        provider: Provider,
        spans: Spans,
    ) -> None:
        first = next(iter(vectors.values()))
        spots = [
            (offset, shape)
            for offset, shape in first.views
            if math.prod(shape) and any(start <= offset < end for start, end in spans)
        ]
        self._sum, one = HostBuffer(1, first.dtype), HostBuffer(1, first.dtype)
        one.write(1)
        views: dict[str, View] = {**scalars, _ONE: one.view(0, ()), SUM: self._sum.view(0, ())}
        for index, spot in enumerate(spots):
            views |= {f"{name}/{index}": buffer.view(*spot) for name, buffer in vectors.items()}

        proto = graph.copy_of_proto()
        _keep_reads_and_writes_apart(proto.graph, vectors)
        inputs, outputs = _repeat(proto.graph, len(spots), {*scalars, _ONE})
        for entries, names in ((proto.graph.input, inputs), (proto.graph.output, outputs)):
            del entries[:]
            entries.extend(
                helper.make_tensor_value_info(name, code_of(first.dtype), views[name].shape)
                for name in names
            )
        session = Session(replace(graph, proto=proto), provider, threads=1)
        self._binding = session.bind({n: views[n] for n in inputs}, {n: views[n] for n in outputs})

    def run(self) -> float:
        with runtime_errors("update the weights"):
            self._binding.run()
        return float(self._sum.read()[0])


def _keep_reads_and_writes_apart(
    graph: onnx.GraphProto, vectors: Mapping[str, DeviceBuffer]
) -> None:
    """WebGPU forbids one node to read and write a buffer, so such a node gets another after it.

    That multiplies by an input, since onnxruntime would remove an Identity or a constant 1.
    """
    nodes = []
    for node in graph.node:
        nodes.append(node)
        written = vectors.get(name := node.output[0])
        if written is not None and any(vectors.get(x) is written for x in node.input):
            node.output[0] = f"{name}.aside"
            nodes.append(helper.make_node("Mul", [node.output[0], _ONE], [name]))
    if len(nodes) > len(graph.node):
        graph.input.add(name=_ONE)
    _set_nodes(graph, nodes)


def _repeat(graph: onnx.GraphProto, count: int, scalars: set[str]) -> tuple[list[str], list[str]]:
    """Make `count` copies of the nodes, which share the scalars. Returns the inputs and outputs."""
    shared = scalars | {tensor.name for tensor in graph.initializer} | {""}
    inputs, outputs = ([entry.name for entry in side] for side in (graph.input, graph.output))

    def own(names: Iterable[str], index: int) -> list[str]:
        return [name if name in shared else f"{name}/{index}" for name in names]

    nodes = []
    for index in range(count):
        for node in graph.node:
            copy = helper.make_node(node.op_type, own(node.input, index), own(node.output, index))
            copy.attribute.extend(node.attribute)
            nodes.append(copy)
    inputs = list(dict.fromkeys(name for index in range(count) for name in own(inputs, index)))
    vectors = [name for name in outputs if name != SUM]
    written = [name for index in range(count) for name in own(vectors, index)]
    if SUM in outputs:
        total = f"{SUM}/0"
        for index in range(1, count):
            nodes.append(
                helper.make_node("Add", [total, f"{SUM}/{index}"], [f"{SUM}.so_far/{index}"])
            )
            total = f"{SUM}.so_far/{index}"
        nodes.append(helper.make_node("Identity", [total], [SUM]))
        written.append(SUM)
    _set_nodes(graph, nodes)
    return inputs, written


def _set_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    made = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(made.node)
