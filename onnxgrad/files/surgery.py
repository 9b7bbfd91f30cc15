"""Adding a few nodes to the user's own graph, at the user's own opset."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx

from ..graph.stored import Stored
from ..graph.types import Array
from .graph_edits import set_nodes
from .model import Model, graphs_within, make_stub, opsets_of
from .structure import in_running_order

_AXES_BECAME_INPUT = {
    "Unsqueeze": 13,
    "Squeeze": 13,
    "ReduceSum": 13,
    "ReduceMean": 18,
    "ReduceMax": 18,
}


class Surgery:
    def __init__(self, model: Model) -> None:
        self._model, self._data = model, list(model.data)
        self.proto, self.names = model.copy_of_proto(), model.taken_names()
        if "" not in opsets_of(self.proto):
            self.proto.opset_import.add(domain="", version=13)
        self._opset = opsets_of(self.proto)[""]
        self._graphs = [self.proto.graph, *graphs_within(self.proto.graph.node)]
        self.nodes = [node for graph in self._graphs for node in graph.node]  # as in `Model.nodes`
        self._added: list[onnx.NodeProto] = []
        self._after: dict[int, list[onnx.NodeProto]] = {}

    def store(self, wanted: str, array: Array) -> str:
        name, graph = self.names.claim(wanted), self.proto.graph
        graph.initializer.append(make_stub(name, Stored.of(array), self._data))
        if self.proto.ir_version < 4:  # such files list every initializer as an input
            kind = graph.initializer[-1].data_type
            graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
        return name

    def node(
        self, prefix: str, op_type: str, *inputs: str, output: str | None = None, **attributes: Any
    ) -> str:
        name = self.names.claim(f"{prefix}/{op_type}")
        self._added.append(
            onnx.helper.make_node(op_type, inputs, [output or name], name, **attributes)
        )
        return output or name

    def along(
        self, prefix: str, op_type: str, x: str, axes: Sequence[int], **attributes: Any
    ) -> str:
        if self._opset < _AXES_BECAME_INPUT[op_type]:
            return self.node(prefix, op_type, x, axes=list(axes), **attributes)
        return self.node(
            prefix, op_type, x, self.node(prefix, "Constant", value_ints=list(axes)), **attributes
        )

    def place_after(self, index: int) -> None:
        """Put the nodes added since the last call after this one of `nodes`, in its graph."""
        self._after.setdefault(index, []).extend(self._added)
        self._added = []

    def finish(self) -> Model:
        """The nodes that were not placed go to the end of the main graph."""
        end = len(self.nodes)
        for graph in reversed(self._graphs):  # a graph is copied with its node, so it goes first
            start = end - len(graph.node)
            merged = [
                n for i in range(start, end) for n in (self.nodes[i], *self._after.get(i, ()))
            ]
            merged += self._added if graph is self._graphs[0] else []
            if len(merged) > len(graph.node):
                set_nodes(graph, in_running_order(merged))
            end = start
        return replace(self._model, proto=self.proto, data=self._data)
