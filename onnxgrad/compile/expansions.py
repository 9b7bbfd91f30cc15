"""Expanding a packed or half-precision weight each time that it is needed, and only for so long."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from ..graph.builder import Builder
from ..graph.delays import delayed, zero_after
from ..graph.stored import bits_of
from ..graph.traits import is_random
from ..graph.values import Node, Tensor, ancestors, with_nested

LEAST_TOTAL_BYTES = 32 << 20  # less is best expanded once, by the runtime
_LEAST_BYTES = 1 << 16


def expand_when_needed(op: Builder, outputs: Collection[Tensor]) -> None:
    """Give each reader of an expanded weight its own copy, which waits for its other input."""
    nodes = list(with_nested(ancestors(outputs, op.scope)))
    sources = _stored_sources(nodes)
    reads = [
        (node, x)
        for node in nodes
        if node.outputs[0] not in sources
        for x in dict.fromkeys(node.operands)
        if x in sources and _bytes_of(x) >= _LEAST_BYTES
    ]
    if sum(map(_bytes_of, {x for _, x in reads})) < LEAST_TOTAL_BYTES:
        return
    main = op.scope
    for node, x in reads:
        op.scope = node.outputs[0].scope or main
        changing = [
            a for a in node.operands if a.is_float and a.stored is None and a not in sources
        ]
        # Values of fewer than 8 bits cannot be reshaped, so it is their scales that wait.
        whole = [each for each in sources[x] if bits_of(each.dtype) >= 8]
        given = {}
        if changing and whole and _bytes_of(x) > 1.5 * sum(map(_bytes_of, sources[x])):
            largest = max(whole, key=_bytes_of)
            given[largest] = delayed(op, largest, zero_after(op, changing[:1]))
        if given or op.scope is not x.scope:  # a Transpose is free only beside its product
            (again,) = op.replay(_makers(x), [x], given)
            node.inputs = tuple(again if each is x else each for each in node.inputs)
    op.scope = main
    op.revision += 1


def _stored_sources(nodes: Iterable[Node]) -> dict[Tensor, list[Tensor]]:
    """The values that are computed from stored tensors alone, and those tensors."""
    sources: dict[Tensor, list[Tensor]] = {}
    for node in nodes:
        fixed = all(x.stored is not None or x in sources for x in node.operands)
        if fixed and node.operands and not node.bodies and not is_random(node):
            own = dict.fromkeys(each for x in node.operands for each in sources.get(x, [x]))
            sources |= {y: list(own) for y in node.outputs}
    return sources


def _makers(x: Tensor) -> list[Node]:
    """Every node on the way to `x`, in its own scope and in those around it."""
    scope, nodes, wanted = x.scope, list[Node](), [x]
    while scope is not None:
        nodes[:0] = ancestors(wanted, scope)
        wanted, scope = [each for node in nodes for each in node.operands], scope.parent
    return nodes


def _bytes_of(x: Tensor) -> int:
    return 0 if x.static_shape is None else math.prod(x.static_shape) * bits_of(x.dtype) // 8
