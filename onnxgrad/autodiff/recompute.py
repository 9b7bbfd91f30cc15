"""A backward pass that keeps few activations and computes the others again."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..graph.delays import delayed, zero_after
from ..graph.traits import is_random, traits_of
from ..graph.values import Node, Tensor, ancestors, with_nested
from .backward import Engine, Flow


def gradients_by_recomputing(
    engine: Engine, loss: Tensor, wrt: Sequence[Tensor]
) -> list[Tensor | None]:
    """Cut the graph into segments, and run each forwards again just before its backward pass."""
    op, weights = engine.op, set(wrt)
    nodes = ancestors([loss], op.scope)
    active = engine.active_values(nodes, wrt)
    flow: Flow = {loss: op.full_like(loss, 1)}
    for segment in reversed(_segments([n for n in nodes if not active.isdisjoint(n.outputs)])):
        made = {y for node in segment for y in node.outputs}
        exits = [y for node in segment for y in node.outputs if y in flow]
        entries = list(dict.fromkeys(x for node in segment for x in node.sources if x not in made))
        if not exits:
            continue
        varying = [x for x in entries if x in active]
        copies = {x: x for x in entries}
        again = exits
        if loss not in made and not any(map(is_random, with_nested(segment))):
            gate = zero_after(op, [flow[y] for y in exits])  # or the runtime merges the two passes
            copies |= {x: op.distinct(delayed(op, x, gate)) for x in varying if x not in weights}
            again = op.replay(segment, exits, copies)
        seeds = zip(again, (flow.pop(y) for y in exits), strict=True)
        found = engine.pull_back(seeds, [copies[x] for x in varying], set(copies.values()))
        engine.accumulate(flow, zip(varying, found, strict=True))
    return [flow.get(x) for x in wrt]


def _segments(nodes: list[Node]) -> list[list[Node]]:
    """About the square root of the number of layers, cut where few values cross."""
    layers = sum(traits_of(node.operator).product for node in nodes)
    length = math.ceil(len(nodes) / max(2, math.isqrt(layers) + 1))
    last_read = {x: index for index, node in enumerate(nodes) for x in node.sources}
    crossing, alive = [], 0
    made: set[Tensor] = set()
    for index, node in enumerate(nodes):
        made.update(node.outputs)
        alive += sum(y in last_read for y in node.outputs)
        alive -= sum(x in made and last_read[x] == index for x in set(node.sources))
        crossing.append(alive)
    cuts = [0]
    while cuts[-1] + length < len(nodes):
        near = range(cuts[-1] + length * 3 // 4, min(cuts[-1] + length * 5 // 4 + 1, len(nodes)))
        cuts.append(min(near, key=crossing.__getitem__) + 1)
    return [nodes[start:end] for start, end in zip(cuts, [*cuts[1:], len(nodes)], strict=True)]
