"""The step graph with a loss and a gradient for each row of the batch.

Rows do not meet, so one backward pass from the sum of their losses leaves each row's cotangents
in its own part of every value. They are added up only where a layer reads a weight, and
row_layers.py does that step for each row apart.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..errors import UnsupportedError
from ..graph.control import Trip
from ..graph.schemas import attribute
from ..graph.values import OWN_DOMAIN, Node, Tensor, ancestors
from ..objectives.means import Term, divided
from ..objectives.objective import LOSS
from ..rows.layers import RowLayers, Shares, no_form_for, sizes_of
from ..rows.tracker import RowTracker
from .row_proofs import RowLayout
from .step import Step, StepGraph

_KEEP_ORDER = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
_ARITHMETIC = ("Add", "Sub", "Sum", "Neg", "Mul", "Div", "Cast")


class PerRowGraph:
    """For exactly these shapes. It raises UnsupportedError for a graph that it has no form for."""

    def __init__(self, step: Step, layout: RowLayout, count: int) -> None:
        graph = self.graph = StepGraph(step, layout.shapes, plain=True)
        self._op, self._engine, self._count = graph.op, graph.op.engine, count
        known = layout.of_inputs(graph.batch, count)
        self._tracker = RowTracker(self._engine, step.networks.values(), count, False, known)
        self._layers = RowLayers(self._engine, count, self._tracker.rows_of)
        self._weights = [graph.state[name] for name in step.weights]
        with self._engine.copied([], []):
            self.losses = self._losses(graph.figures[LOSS], step)
            while self._prepare(uses := self._uses()):  # it may find that a sum has rows
                self.losses = self._losses(graph.figures[LOSS], step)
            for own, term in zip(graph.figures[LOSS], step.objective.figures[LOSS], strict=True):
                if (
                    term.total in step.objective.from_batch
                    and not self._tracker.rows_of(own.total).pooled
                ):
                    raise UnsupportedError("a term of the loss depends only on the batch's size")
            found = self._to_weights(self._at_layers(uses))
        self.gradients = {
            name: found[w] if w in found else self._op.full([count, *sizes_of(w)], 0, w.dtype)
            for name, w in zip(step.weights, self._weights, strict=True)
        }

    def _losses(self, terms: Sequence[Term], step: Step) -> Tensor:
        op, values = self._op, []
        self._tracker.follow([x for term in terms for x in term.tensors])
        for term in terms:
            count = term.count_of
            if count is not None:
                count = (
                    op.scalar(count, step.dtype) / self._count
                    if count.const is not None
                    else self._unpooled(count)
                )
            own = replace(term, total=self._unpooled(term.total), count_of=count)
            values.append(op.cast(divided(own), step.dtype))
        losses = op.Sum(*values)
        if losses.shape != (self._count,):
            raise UnsupportedError("the loss does not depend on the rows")
        return losses

    def _unpooled(self, x: Tensor) -> Tensor:
        """For a number that sums or averages over the rows, the vector of what each would give."""
        op, rows, node = self._op, self._tracker.rows_of(x), x.node
        if rows.trouble or set(sizes_of(x)) - {1}:
            raise UnsupportedError(str(rows.trouble or "the loss is reduced in several steps"))
        if not rows.pooled or node is None:
            return op.reshape(x, [])
        first = node.operands[0]
        if self._tracker.rows_of(first).axis is not None:
            each = op.Flatten(self._layers.apart(first, self._tracker.rows_of(first)))
            if node.operator not in ("ReduceSum", "ReduceMean", "ReduceSumSquare", "ReduceL1"):
                raise no_form_for(node)
            return op.emit(node.op_type, each, [1], keepdims=0)[0]
        if node.operator in (*_KEEP_ORDER, "ReduceSum", "ReduceMean"):
            return self._unpooled(first)
        if node.operator not in _ARITHMETIC:
            raise no_form_for(node)
        return op.repeat(node, [self._unpooled(each) for each in node.operands])[0]

    def _uses(self) -> list[tuple[Node, int]]:
        """The places where a node with rows reads what comes from weights alone."""
        nodes, rows_of = ancestors([self.losses], self._op.scope), self._tracker.rows_of
        self._tracker.follow([self.losses])
        active, with_data = self._engine.active_values(nodes, self._weights), set[Tensor]()
        uses = []
        for node in nodes:
            own = (rows_of(x) for x in (*node.sources, *node.outputs))
            if any(
                r.axis is not None or r.pooled or r.trouble for r in own
            ) or not with_data.isdisjoint(node.sources):
                with_data.update(node.outputs)
                places = enumerate([*node.inputs, *node.captures])
                shared = [k for k, x in places if x in active and x not in with_data]
                uses += [(node, k) for k in shared if not active.isdisjoint(node.outputs)]
        return uses

    def _at_layers(self, uses: list[tuple[Node, int]]) -> Shares:
        outputs = list(dict.fromkeys(y for node, _ in uses for y in node.outputs))
        seed = self.losses, self._op.full_like(self.losses, 1)
        self._layers.cotangents = dict(
            zip(outputs, self._engine.pull_back([seed], outputs), strict=True)
        )
        return [
            share
            for node, position in uses
            if any(self._layers.cotangents[y] is not None for y in node.outputs)
            for share in self._layers.shares(node, position)
        ]

    def _prepare(self, uses: list[tuple[Node, int]]) -> bool:
        """Bring the uses nearer to ones that have a form. Returns whether anything changed."""
        hidden = {n.inputs[k]: rows for n, k in uses if (rows := self._layers.hidden_rows(n, k))}
        for x, rows in hidden.items():
            assert x is not None
            self._tracker.assume(x, rows)
        whole = dict.fromkeys(n for n, k in uses if not self._layers.has_form_for(n, k))
        for node in whole:
            self._decompose(node)
        return bool(hidden or whole)

    def _decompose(self, node: Node) -> None:
        rule = self._engine.table.derivatives.get(node.operator)
        if (
            node.domain == OWN_DOMAIN
            or node.bodies
            or (rule and (rule.kind != "decomposition" or rule.estimate))
        ):
            raise no_form_for(node)
        with self._op.named(node.name):
            parts = self._engine.decompose(rule, node, len(node.outputs))
        if parts[0] is None or parts[0] is node.outputs[0]:
            raise no_form_for(node)
        read = {x for each in ancestors([self.losses], self._op.scope) for x in each.sources}
        for y, part in zip(node.outputs, parts, strict=True):
            if part is not None:
                self._op.replace(y, self._op.assume(part, y))
            elif y in read:
                raise no_form_for(node)

    def _to_weights(self, shares: Shares) -> dict[Tensor, Tensor]:
        """Go on from values such as a transposed or normalized weight, to the weights themselves."""
        flow: dict[Tensor, Tensor] = {}
        self._engine.accumulate(flow, shares)
        for node in reversed(ancestors(list(flow), self._op.scope)):
            if (
                node.outputs[0] in flow
                and (g := self._moved(node, flow[node.outputs[0]])) is not None
            ):
                del flow[node.outputs[0]]
                self._engine.accumulate(flow, [(node.operands[0], g)])
        if others := {x: flow.pop(x) for x in list(flow) if x.node}:
            self._engine.accumulate(flow, self._row_by_row(others))
        return flow

    def _moved(self, node: Node, g: Tensor) -> Tensor | None:
        """Back through a node that only rearranges, for all rows at once."""
        op, x = self._op, node.operands[0]
        if node.operator in _KEEP_ORDER or (node.operator == "Cast" and x.is_float):
            return op.cast(op.reshape(g, [self._count, *sizes_of(x)]), x.dtype)
        if node.operator == "Transpose":
            order = attribute(node, "perm") or range(x.rank)[::-1]
            return op.Transpose(g, perm=[0, *(1 + order.index(axis) for axis in range(x.rank))])
        return None

    def _row_by_row(self, flow: Mapping[Tensor, Tensor]) -> Shares:
        """A loop over the rows, through nodes that read no data and so are cheap."""
        op, nodes = self._op, ancestors(flow, self._op.scope)
        read = {x for node in nodes for x in node.sources}
        weights = [w for w in self._weights if w in read]
        active = self._engine.active_values(nodes, weights)
        varying = [node for node in nodes if not active.isdisjoint(node.sources)]

        def trip(row: Tensor, _: list[Tensor]) -> Trip:
            own = {w: op.distinct(w) for w in weights}
            values = op.replay(varying, list(flow), own)
            seeds = zip(values, (op.Gather(g, row) for g in flow.values()), strict=True)
            found = zip(weights, self._engine.pull_back(seeds, list(own.values())), strict=True)
            return Trip([], [op.zeros_like(w) if g is None else g for w, g in found])

        stacks = op.loop(self._count, [], trip)
        return [
            (w, op.reshape(g, [self._count, *sizes_of(w)]))
            for w, g in zip(weights, stacks, strict=True)
        ]
