"""Changing a graph as a whole: renaming its values, taking one branch, and dropping what is idle."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx

from .model import graphs_within
from .structure import in_running_order, names_read_by


def rename_values(graph: onnx.GraphProto, new_name: Callable[[str], str]) -> None:
    for each in (graph, *graphs_within(graph.node)):
        for entries in (each.input, each.output, each.value_info, each.initializer):
            for entry in entries:
                entry.name = new_name(entry.name)
        for node in each.node:
            for names in (node.input, node.output):
                names[:] = [name and new_name(name) for name in names]


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    copies = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copies.node)


def take_else_branches(graph: onnx.GraphProto, switch: str) -> None:
    """Put in place of each If on `switch` what it does when that is false."""
    nodes = []
    for node in graph.node:
        if node.op_type != "If" or node.input[0] != switch:
            nodes.append(node)
            continue
        branch = next(a.g for a in node.attribute if a.name == "else_branch")
        graph.initializer.extend(branch.initializer)
        nodes += branch.node
        for inner, outer in zip(branch.output, node.output, strict=True):
            if inner.name != outer:
                nodes.append(onnx.helper.make_node("Identity", [inner.name], [outer]))
    set_nodes(graph, nodes)


def keep_only(graph: onnx.GraphProto, outputs: Iterable[onnx.ValueInfoProto]) -> None:
    """Leave these outputs, and the nodes, inputs and initializers that they need."""
    kept = onnx.GraphProto(output=outputs)
    needed, nodes = {y.name for y in kept.output}, []
    for node in reversed(in_running_order(graph.node)):
        if not needed.isdisjoint(node.output):
            nodes.append(node)
            needed.update(filter(None, names_read_by(node)))
    kept.node.extend(reversed(nodes))
    kept.input.extend(x for x in graph.input if x.name in needed)
    kept.initializer.extend(x for x in graph.initializer if x.name in needed)
    for field in ("input", "output", "initializer", "node"):
        graph.ClearField(field)
    graph.MergeFrom(kept)
