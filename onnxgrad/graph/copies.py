"""Copying nodes exactly, so that a transform can change the copies and leave its input alone."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from .tracer import Tracer
from .traits import is_random
from .values import Body, Node, Scope, Tensor, ancestors


def copy_downstream(
    op: Tracer, outputs: Iterable[Tensor], sources: Collection[Tensor], share_draws: bool
) -> dict[Tensor, Tensor]:
    """Copy the nodes on the way from `sources` to `outputs`. Returns each value's copy.

    With `share_draws`, the originals stay in use, so random nodes are not copied: both then
    see the same numbers.
    """
    copies: dict[Tensor, Tensor] = {}
    reached = set(sources)
    for node in ancestors(outputs, op.scope):
        if not reached.isdisjoint(node.sources) and not (share_draws and is_random(node)):
            _copy(op, node, op.scope, copies)
            reached.update(node.outputs)
    return copies


def _copy(op: Tracer, node: Node, scope: Scope, copies: dict[Tensor, Tensor]) -> None:
    """Unlike tracing the node again, this keeps its place in the order and all that is known."""
    attributes = {
        name: _copy_of_body(op, value, scope, copies) if isinstance(value, Body) else value
        for name, value in node.attributes.items()
    }
    copy = replace(node, inputs=_mapped(node.inputs, copies), attributes=attributes)
    copy.outputs = tuple(replace(y, node=copy, scope=scope) for y in node.outputs)
    copies.update(
        (y, new) for y, new in zip(node.outputs, copy.outputs, strict=True) if y.node is node
    )
    for y in copy.outputs:
        if y.meaning:
            y.meaning = replace(y.meaning, inputs=_mapped(y.meaning.inputs, copies), outputs=(y,))
    op.adopt(copy, scope)


def _mapped(
    inputs: Sequence[Tensor | None], copies: dict[Tensor, Tensor]
) -> tuple[Tensor | None, ...]:
    return tuple(None if x is None else copies.get(x, x) for x in inputs)


def _copy_of_body(op: Tracer, body: Body, parent: Scope, copies: dict[Tensor, Tensor]) -> Body:
    scope = Scope(parent)
    inputs = [replace(x, scope=scope) for x in body.inputs]
    copies.update(zip(body.inputs, inputs, strict=True))
    if body.scope.iteration is not None:
        scope.iteration = copies[body.scope.iteration]
    for node in body.nodes:
        _copy(op, node, scope, copies)
    return Body(scope, inputs, [copies.get(y, y) for y in body.outputs])
