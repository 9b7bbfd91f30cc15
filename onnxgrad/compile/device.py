"""What every provider but the CPU needs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..graph.builder import Builder
from ..graph.values import Node, Tensor, ancestors, with_nested
from .common_passes import avoid_pool_indices, drop_stand_ins, expand_weights_late
from .index_guards import guard_indices
from .target import Graph, Pass, Purpose, Target


class DeviceTarget(Target):
    def passes(self, graph: Graph) -> Sequence[Pass]:
        if graph.purpose is Purpose.UPDATE:
            return ()
        is_step = graph.purpose in (Purpose.TRAINING, Purpose.EVALUATION)
        first = [drop_stand_ins, expand_weights_late] if is_step else []
        return [*first, _check_indices, avoid_pool_indices, *self.own_passes(), _copy_captures]

    def own_passes(self) -> Sequence[Pass]:
        """For the kernels that this device lacks or gets wrong."""
        return ()


def _check_indices(graph: Graph) -> None:
    graph.guard = guard_indices(graph.op, graph.interface, graph.held)


def _copy_captures(graph: Graph) -> None:
    _read_captures_once(graph.op, ancestors(graph.outputs, graph.op.scope))


def _read_captures_once(op: Builder, nodes: Iterable[Node]) -> None:
    """An outer value is not copied between devices for a body that reads it on both.

    One that the body makes is. So the body reads a copy, which onnxruntime does not remove.
    """
    for body in (body for node in nodes for body in node.bodies):
        inner = body.nodes
        _read_captures_once(op, inner)
        if not inner:
            continue
        with op.beside(inner[0]):
            plain = (x for x in body.captures if not (x.type.sequence or x.type.optional))
            copies = {x: _copy_of(op, x) for x in plain}
            for node in with_nested(inner):
                node.inputs = tuple(None if x is None else copies.get(x, x) for x in node.inputs)


def _copy_of(op: Builder, x: Tensor) -> Tensor:
    first = op.constant([0])
    raised = op.Unsqueeze(op.distinct(x), first)
    return op.add(Node("Squeeze", (raised, first), {}), [x.type], verbatim=True)[0]
