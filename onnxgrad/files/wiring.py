"""Who makes and who reads each value of a file, in its branches and loop bodies too."""

from __future__ import annotations

from collections import ChainMap, defaultdict

import onnx

from .model import Model, constant_tensors, once_per_model, standard, stub_index, subgraphs


def operator_of(node: onnx.NodeProto) -> str:
    return f"{standard(node.domain)}.{node.op_type}".lstrip(".")


class Wiring:
    """Nodes go by their place in `model.nodes`.

    Two branches may use one name, so values go by keys. That of a stored tensor is its name in
    `model.stored`, and that of any other value of the main graph is its own name.
    """

    def __init__(self, model: Model) -> None:
        self.nodes, self.stored = model.nodes, model.stored
        self.inputs: list[list[str]] = []
        self.outputs: list[list[str]] = []
        self.makers: dict[str, int] = {}
        self.readers: dict[str, list[int]] = defaultdict(list)
        self.results: dict[str, list[int]] = defaultdict(list)  # the If or Loop that gives it out
        self._stored_names = {index: name for name, index in model.indices.items()}
        self._add(model.proto.graph, ChainMap(), None)

    def _add(self, graph: onnx.GraphProto, outer: ChainMap[str, str], owner: int | None) -> None:
        first = len(self.inputs)
        own = [*(x.name for x in graph.input), *(y for node in graph.node for y in node.output)]
        keys = outer.new_child({} if owner is None else {y: f"{y}\0{first}" for y in own if y})
        initializers = ((tensor.name, tensor) for tensor in graph.initializer)
        for name, tensor in (*initializers, *constant_tensors(graph.node)):
            if (place := stub_index(tensor)) in self._stored_names:
                keys[name] = self._stored_names[place]
        for index, node in enumerate(graph.node, first):
            self.inputs.append([keys.get(name, name) for name in node.input])
            self.outputs.append([keys.get(name, name) for name in node.output])
            self.makers |= dict.fromkeys(filter(None, self.outputs[index]), index)
            for key in self.inputs[index]:
                self.readers[key].append(index)
        if owner is not None:
            for y in graph.output:
                self.results[keys.get(y.name, y.name)].append(owner)
        for index, node in enumerate(graph.node, first):
            for inner in subgraphs(node):
                self._add(inner, keys, index)

    def maker(self, key: str, *op_types: str) -> int | None:
        index = self.makers.get(key)
        return index if index is not None and self.nodes[index].op_type in op_types else None

    def node_making(self, key: str) -> onnx.NodeProto | None:
        return self.nodes[self.makers[key]] if key in self.makers else None

    def only_reader(self, index: int | None, op_type: str) -> int | None:
        readers = [] if index is None else self.readers[self.outputs[index][0]]
        alone = len(readers) == 1 and self.nodes[readers[0]].op_type == op_type
        return readers[0] if alone else None

    def route_to(self, index: int, position: int, *through: str) -> list[tuple[str, int]]:
        """Each value on the way back from a node's input, and the node that reads it."""
        route = [(self.inputs[index][position], index)]
        while (step := self.maker(route[-1][0], *through)) is not None and len(route) < 8:
            route.append((self.inputs[step][0], step))
        return route


@once_per_model
def wiring_of(model: Model) -> Wiring:
    return Wiring(model)
