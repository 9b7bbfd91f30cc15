"""Building If and Loop nodes from Python functions, and building a body again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from ..errors import DataError
from .inference import FAILURES, infer
from .tracer import LINEAR, NO_SHAPE, STRAIGHT_THROUGH, Tracer
from .types import BOOL, INT64, Dim, Symbol, Type, join
from .values import OWN_DOMAIN, Body, Node, Scope, Tensor


class Trip(NamedTuple):
    """What one trip of a loop gives."""

    state: Sequence[Tensor]
    stacked: Sequence[Tensor] = ()  # values to collect along a new first axis
    proceed: Tensor | None = None  # None: go on until the trip count is reached


Branch: TypeAlias = Callable[[], Sequence[Tensor]]
Step: TypeAlias = Callable[[Tensor, list[Tensor]], Trip]
Intercept: TypeAlias = Callable[[Node, list[Tensor | None]], Sequence[Tensor] | None]


class ControlTracer(Tracer):
    """Adds control flow to the tracer."""

    def body(self, types: Sequence[Type], build: Callable[..., Sequence[Tensor]]) -> Body:
        """Internal. Trace `build`, which gets one placeholder for each type, as a subgraph."""
        outer = self.scope
        scope = self.scope = Scope(outer)
        try:
            inputs = [self.placeholder(of) for of in types]
            return Body(scope, inputs, list(build(*inputs)))
        finally:
            self.scope = outer

    def cond(self, condition: Tensor, then: Branch, otherwise: Branch) -> list[Tensor]:
        """An If node, or just the branch that is taken where that is known."""
        if condition.const is not None:
            return list(then() if condition.const.item() else otherwise())
        first, second = self.body([], then), self.body([], otherwise)
        if not first.outputs:
            return []
        types = [join(a.type, b.type) for a, b in zip(first.outputs, second.outputs, strict=True)]
        return self.add(
            Node("If", (condition,), {"then_branch": first, "else_branch": second}), types
        )

    def loop(
        self,
        trips: Tensor | int | None,
        state: Sequence[Tensor],
        step: Step,
        start: Tensor | None = None,
    ) -> list[Tensor]:
        """A Loop node. Returns the last state, then the stacked values.

        `step` is called again whenever the state turns out to change its shape, until the
        types that it was given hold for every trip.
        """

        def build(iteration: Tensor, _: Tensor, *current: Tensor) -> list[Tensor]:
            self.scope.iteration = iteration
            for value in current:
                value.unbounded = True
            trip = step(iteration, list(current))
            proceed = self.constant(True) if trip.proceed is None else self._scalar(trip.proceed)
            return [proceed, *trip.state, *trip.stacked]

        types = [x.type for x in state]
        loose: list[set[Dim]] = [set() for _ in state]
        while True:
            body = self.body([Type(INT64, ()), Type(BOOL, ()), *types], build)
            after = body.outputs[1 : 1 + len(state)]
            wider = [_widen(*each) for each in zip(types, after, loose, strict=True)]
            if wider == types:
                break
            types = wider

        limit = self.constant(trips, INT64) if isinstance(trips, int) else trips
        limit = None if limit is None else self._scalar(limit)
        begin = self.constant(True) if start is None else self._scalar(start)
        node = Node("Loop", (limit, begin, *state), {"body": body})
        final = [
            of.with_shape(of.shape and [Symbol.fresh() if d in free else d for d in of.shape])
            for of, free in zip(types, loose, strict=True)
        ]
        length = _length(limit) if runs_to_its_limit(node) else Symbol.fresh()
        # With no trips the runtime reports every dynamic size as 0, so no symbol carries over.
        slices = [y.type.with_fresh_symbols() for y in body.outputs[1 + len(state) :]]
        stacked = [s if s.shape is None else s.with_shape((length, *s.shape)) for s in slices]
        return self.add(node, final + stacked) if final or stacked else []

    def computed_inside(self, y: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor | None:
        """Internal. Apply an elementwise function to an If's or a Loop's result, inside its body.

        The node gains one more output, which is returned. A Loop's carried state gives None.
        """
        node, outer = y.node, self.scope
        assert node is not None
        place = next(index for index, own in enumerate(node.outputs) if own is y)
        is_loop = node.op_type == "Loop"
        if is_loop and place < len(node.inputs) - 2:
            return None
        try:
            for body in node.bodies:
                self.scope = body.scope
                body.outputs.append(function(body.outputs[place + is_loop]))
        finally:
            self.scope = outer
            self.revision += 1
        of = replace(y.type, dtype=node.bodies[0].outputs[-1].dtype)
        node.outputs += (Tensor(self, of, y.scope, node),)
        return node.outputs[-1]

    def _scalar(self, x: Tensor) -> Tensor:
        return x if x.shape == () else self.emit("Reshape", x, [])[0]

    def replay(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Tensor],
        given: Mapping[Tensor, Tensor],
        intercept: Intercept | None = None,
    ) -> list[Tensor]:
        """Internal. Build `nodes` again in the current scope, with `given` values put in."""
        copies = dict(given)
        for node in nodes:
            inputs = [None if x is None else copies.get(x, x) for x in node.inputs]
            results = intercept(node, inputs) if intercept else None
            if results is None:
                results = self.repeat(node, inputs, copies)
            for old, new in zip(node.outputs, results, strict=True):
                copies.setdefault(old, new)
        return [copies.get(y, y) for y in outputs]

    def repeat(
        self,
        node: Node,
        inputs: Sequence[Tensor | None],
        captured: Mapping[Tensor, Tensor] | None = None,
    ) -> list[Tensor]:
        """Internal. The same operator on other inputs."""
        present = [x for x in inputs if x is not None]
        outer = {x: captured.get(x, x) for x in node.captures} if captured else {}

        def run(body: Body, *arguments: Tensor) -> list[Tensor]:
            given = outer | dict(zip(body.inputs, arguments, strict=True))
            return self.replay(body.nodes, body.outputs, given)

        if node.operator == "If":
            then, otherwise = node.attributes["then_branch"], node.attributes["else_branch"]
            return self.cond(present[0], lambda: run(then), lambda: run(otherwise))
        if node.operator == "Loop":
            state = [x for x in inputs[2:] if x is not None]

            def step(iteration: Tensor, current: list[Tensor]) -> Trip:
                proceed, *rest = run(node.bodies[0], iteration, self.constant(True), *current)
                return Trip(rest[: len(state)], rest[len(state) :], proceed)

            return self.loop(inputs[0], state, step, inputs[1])
        if (node.domain, node.op_type) == (OWN_DOMAIN, STRAIGHT_THROUGH):
            return [self.straight_through(present[0], inputs[1], **node.attributes)]
        if node.complaint and _is_refused(present[1]) and node.op_type == "Reshape":
            raise DataError(node.complaint)
        copy = replace(node, inputs=tuple(inputs), outputs=())
        try:
            types = infer(copy, len(node.outputs))
        except FAILURES:
            types = [Type()] * len(node.outputs)
        known = [
            y.type.with_fresh_symbols() if new.shape is None else new
            for y, new in zip(node.outputs, types, strict=True)
        ]
        results = self.add(copy, known)
        if (meaning := node.outputs[0].meaning) and meaning.op_type == LINEAR:
            self.linear(results[0], **meaning.attributes)
        return results


def runs_to_its_limit(loop: Node) -> bool:
    """Whether the trip count alone decides when a Loop ends."""
    conditions = loop.inputs[1], loop.bodies[0].outputs[0]
    always = all(x is not None and x.const is not None and x.const.all() for x in conditions)
    return always and loop.inputs[0] is not None


def _length(limit: Tensor | None) -> Dim:
    if limit is not None and limit.const is not None:
        return max(int(limit.const), 0)
    entry = None if limit is None or limit.entries is None else limit.entries.item()
    return entry if isinstance(entry, Symbol) else Symbol.fresh()


def _widen(before: Type, after: Tensor, loose: set[Dim]) -> Type:
    """A type that holds for a loop's state both before and after a trip.

    `loose` collects the sizes that vary.
    """
    joined = join(before, after.type)
    if before.vacant or before.shape is None or joined.shape is None:
        return joined.with_fresh_symbols() if before.vacant else joined
    dims = [
        old if old in loose else new for old, new in zip(before.shape, joined.shape, strict=True)
    ]
    loose.update(new for old, new in zip(before.shape, dims, strict=True) if new != old)
    return joined.with_shape(dims)


def _is_refused(sizes: Tensor) -> bool:
    """Whether a node made by `checked` is certain to stop the run."""
    return sizes.const is not None and NO_SHAPE[0] in sizes.const
