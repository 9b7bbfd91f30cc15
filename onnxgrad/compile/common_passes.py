"""Passes that several targets use."""

from __future__ import annotations

from dataclasses import replace

from ..graph.values import Node, ancestors, with_nested
from .cpu.pools import GRADIENT
from .expansions import expand_when_needed
from .target import Graph


def nodes_of(graph: Graph) -> list[Node]:
    """Those in branches and loop bodies too."""
    return list(with_nested(ancestors(graph.outputs, graph.op.scope)))


def drop_stand_ins(graph: Graph) -> None:
    graph.op.drop_stand_ins()


def expand_weights_late(graph: Graph) -> None:
    expand_when_needed(graph.op, graph.outputs)


def avoid_pool_indices(graph: Graph) -> None:
    """WebGPU loads a MaxPool that has the output Indices, and then fails to run it."""
    op, outputs = graph.op, graph.outputs
    for node in nodes_of(graph):
        y, meaning = node.outputs[0], node.outputs[0].meaning
        if meaning and meaning.operator == GRADIENT and _is_scattered(node):
            with op.beside(node):
                g, x, _ = meaning.operands
                op.replace(y, meaning.attributes["without_indices"](g, x))
    nodes = nodes_of(graph)
    read = {*outputs, *(x for node in nodes for x in node.operands)}
    read.update(y for node in nodes for body in node.bodies for y in body.outputs)
    for node in nodes:
        if node.operator == "MaxPool" and len(node.outputs) > 1 and node.outputs[1] not in read:
            op.remake(node.outputs[0], replace(node))
    op.revision += 1


def _is_scattered(node: Node) -> bool:
    """Whether the gradient is still made as its rule made it, and in no faster way."""
    flat = node.operands[0]
    narrowed = flat.made_by("Cast")
    return (narrowed.operands[0] if narrowed else flat).made_by("ScatterElements") is not None
