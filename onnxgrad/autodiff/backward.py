"""The reverse walk: from cotangents of outputs to cotangents of what they were made from."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ..convert.importer import expand_function
from ..errors import (
    Blocker,
    ModelError,
    NotDifferentiableError,
    UnknownRankError,
    UnsupportedError,
    UsageError,
    notify,
)
from ..graph.builder import Builder, gradient_dtype
from ..graph.copies import copy_downstream
from ..graph.tracer import LINEAR
from ..graph.types import HALVES, UNKNOWN
from ..graph.validity import blaming_if_invalid
from ..graph.values import OWN_DOMAIN, Node, Tensor, ancestors
from .registry import Table, current_table
from .rules import Rule, as_tensors

Flow = dict[Tensor, Tensor]  # the cotangent that has reached each value so far
Seeds = Iterable[tuple[Tensor, Tensor | None]]


def check_ties(ties: str) -> None:
    if ties not in ("all", "split"):
        raise UsageError(f"ties must be 'all' or 'split', not {ties!r}")


@dataclass
class Engine:
    """Differentiates values of one builder."""

    op: Builder
    ties: str = "split"
    device: str = "cpu"  # steers the choice between equivalent forms
    quiet: bool = False  # whether the user has been told of estimates already
    table: Table = field(default_factory=current_table)
    parts: dict[Node, list[Tensor | None]] = field(default_factory=dict)  # of foreign nodes
    _blockers: dict[Blocker, bool] = field(default_factory=dict)  # True: perhaps a consequence
    _estimated: Counter[str] = field(default_factory=Counter)
    _responsible: list[Node] = field(default_factory=list)  # the nodes being decomposed

    def __post_init__(self) -> None:
        check_ties(self.ties)

    @contextlib.contextmanager
    def copied(
        self, outputs: Iterable[Tensor], wrt: Sequence[Tensor], share_draws: bool = False
    ) -> Iterator[Callable[[Tensor], Tensor]]:
        """One whole pass, to be made on copies of the nodes between `wrt` and `outputs`.

        Rules change forward nodes, as when a Loop has to record its trips. With copies, the
        originals can be differentiated again. The block gets a function from a value to its
        copy. A graph that is to compute the forward pass once takes its outputs from that.
        """
        with self.op.one_derivative():
            copies = copy_downstream(self.op, outputs, wrt, share_draws)
            yield lambda x: copies.get(x, x)
        self._report()

    def gradient(self, y: Tensor, wrt: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of the sum of `y`, as values that can be used and differentiated further."""
        with self.copied([y], wrt, share_draws=True) as copy:
            found = self.pull_back([(copy(y), self.op.full_like(copy(y), 1))], [*map(copy, wrt)])
        return [self.op.zeros_like(x) if g is None else g for x, g in zip(wrt, found, strict=True)]

    def _report(self) -> None:
        causes = [blocker for blocker, doubtful in self._blockers.items() if not doubtful]
        if self._blockers:
            raise NotDifferentiableError(reversed(causes or list(self._blockers)))
        if self._estimated and not self.quiet:
            listed = ", ".join(f"{count} {name}" for name, count in sorted(self._estimated.items()))
            message = (
                f"these gradients are straight-through estimates: rounding in quantized nodes"
                f" ({listed}) is treated as if it changed nothing"
            )
            notify(message)
            self._estimated.clear()

    def pull_back(
        self, seeds: Seeds, wrt: Sequence[Tensor], stop: Collection[Tensor] = ()
    ) -> list[Tensor | None]:
        """Cotangents of `wrt`, through the current scope's nodes and not beyond `stop`."""
        flow: Flow = {}
        self.accumulate(flow, seeds)
        stop = set(stop)
        nodes = ancestors(flow, self.op.scope, stop)
        active = self.active_values(nodes, wrt)
        for node in reversed(nodes):
            cotangents = [flow.get(y) if y not in stop else None for y in node.outputs]
            if any(g is not None for g in cotangents) and not active.isdisjoint(node.sources):
                with self.op.named(f"{node.name}/grad"):
                    self.accumulate(flow, self._through(node, cotangents, active))
        return [flow.get(x) for x in wrt]

    def accumulate(self, flow: Flow, arriving: Seeds) -> None:
        for x, g in arriving:
            if g is not None:
                flow[x] = self.op.plus(flow[x], g) if x in flow else g

    def active_values(self, nodes: Sequence[Node], wrt: Iterable[Tensor]) -> set[Tensor]:
        """The values that may change when `wrt` do."""
        active = set(wrt)
        for node in nodes:
            sources = node.operands[1:] if node.domain == OWN_DOMAIN else node.sources
            varying = [x for x in sources if x in active]
            rule = self.table.derivatives.get(node.operator)
            if not varying or (rule and rule.kind == "zero"):
                continue
            # Integers vary only as quantized floats.
            quantized = (rule and rule.estimate) or any(not x.is_float for x in varying)
            for y in node.outputs:
                if y.is_float or y.dtype == UNKNOWN or (quantized and y.dtype.kind != "b"):
                    active.add(y)
        return active

    def _through(self, node: Node, cotangents: list[Tensor | None], active: set[Tensor]) -> Seeds:
        rule = self.table.derivatives.get(node.operator)
        meaning = node.outputs[0].meaning
        if meaning and meaning.op_type == LINEAR:
            x = node.operands[0]
            return [(x, self._checked(meaning.attributes["transpose"](cotangents[0]), x))]
        if node.domain == OWN_DOMAIN:
            return [(x, cotangents[0]) for x in node.operands[1:]]
        if rule and rule.kind == "zero":
            return []
        try:
            if rule and rule.kind == "unsupported":
                raise UnsupportedError(rule.note)
            if rule and rule.estimate and not self._responsible:
                self._estimated[node.op_type] += 1
            with blaming_if_invalid(node):
                if rule and rule.kind == "rule":
                    return self._by_rule(rule, node, cotangents, active)
                shortcut = rule and rule.shortcut
                found = self._by_rule(shortcut, node, cotangents, active) if shortcut else None
                return found or self._by_decomposition(rule, node, cotangents, active)
        except (UnsupportedError, ModelError) as error:
            culprit = self._responsible[0] if self._responsible else node
            blocker = Blocker(culprit.name, culprit.operator, str(error))
            self._blockers[blocker] = isinstance(error, UnknownRankError)
            # The walk goes on, so that one error names every blocker.
            return [(x, self._stand_in_cotangent(x)) for x in node.sources if x in active]

    def _stand_in_cotangent(self, x: Tensor) -> Tensor:
        return self.op.distinct(x) if x.is_float else self.op.full_like(x, 0, gradient_dtype(x))

    def _by_rule(
        self, rule: Rule, node: Node, cotangents: list[Tensor | None], active: set[Tensor]
    ) -> Seeds:
        if rule.all_outputs:
            leading = [self.op, cotangents, list(node.outputs)]
        elif any(g is not None for g in cotangents[1:]):
            raise UnsupportedError("only its first output can be differentiated")
        else:
            leading = [self.op, cotangents[0], node.outputs[0]]
        results = as_tensors(rule.call(node, leading, site=Site(self, node, active)))
        return [
            (x, self._checked(self.op.unbroadcast(g, x) if rule.broadcasts else g, x))
            for x, g in zip([*node.inputs, *node.captures], results, strict=False)
            if x is not None and g is not None and x in active
        ]

    def _checked(self, g: Tensor, x: Tensor) -> Tensor:
        fits = g.dtype == gradient_dtype(x) and g.type.sequence == x.type.sequence
        if g.shape is not None and x.shape is not None and not x.type.sequence:
            pairs = zip(g.shape, x.shape, strict=False)
            clash = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
            fits = fits and g.rank == x.rank and not clash
        if not fits:
            raise UnsupportedError(f"its rule gave the cotangent {g} for the input {x}")
        return self.op.assume(g, x)

    def _by_decomposition(
        self, rule: Rule | None, node: Node, cotangents: list[Tensor | None], active: set[Tensor]
    ) -> Seeds:
        op = self.op
        with op.named(node.name):
            # Simplification looks through a Transpose or an Expand, and would bypass an input.
            copies = {x: op.distinct(x) for x in dict.fromkeys(node.operands) if x in active}
            apart = tuple(None if x is None else copies.get(x, x) for x in node.inputs)
            parts = self.decompose(rule, replace(node, inputs=apart), len(node.outputs))
        if any(g is not None and part is None for g, part in zip(cotangents, parts, strict=True)):
            raise UnsupportedError("one of the outputs in use cannot be differentiated")
        triples = zip(parts, node.outputs, cotangents, strict=True)
        present = [(op.assume(p, y), y, g) for p, y, g in triples if p is not None and y.name != ""]
        inputs = list(dict.fromkeys(node.sources))
        wrt = [x for x in inputs if x in active]
        self._responsible.append(node)
        try:
            found = self.pull_back([(part, g) for part, _, g in present], wrt, stop=inputs)
        finally:
            self._responsible.pop()
        if not (rule and rule.estimate):
            for part, y, _ in present:
                op.replace(y, part)
        pairs = zip(wrt, found, strict=True)
        return [(x, self._checked(g, x)) for x, g in pairs if g is not None]

    def unfold(self, outputs: Collection[Tensor], wrt: Iterable[Tensor]) -> bool:
        """Replace each non-standard node that a gradient will pass by its decomposition.

        Returns whether any was replaced.
        """
        nodes = ancestors(outputs, self.op.scope)
        active = self.active_values(nodes, wrt)
        read = {*outputs, *(x for node in nodes for x in node.sources)}
        changed = False
        for node in nodes:
            if node in self.parts and not active.isdisjoint(node.outputs):
                pairs = zip(node.outputs, self.parts.pop(node), strict=True)
                parts = {y: part for y, part in pairs if part is not None}
                if read.isdisjoint(y for y in node.outputs if y not in parts):
                    changed = True
                    for y, part in parts.items():
                        self.op.replace(y, part)
        return changed

    def decompose(self, rule: Rule | None, node: Node, count: int) -> list[Tensor | None]:
        if rule is None:
            result = expand_function(self.op, node)
            if result is None:
                raise UnsupportedError("there is no gradient rule for this operator")
        else:
            result = rule.call(node, [self.op], outputs=count, site=Site(self, node, set()))
        return [*as_tensors(result), *[None] * count][:count]


@dataclass(frozen=True)
class Site:
    """The node that a rule is applied to, and what the engine knows about it."""

    _engine: Engine
    node: Node
    _active: set[Tensor]

    @property
    def ties(self) -> str:
        """`all` or `split`."""
        return self._engine.ties

    @property
    def device(self) -> str:
        """`cpu`, or `gpu` where the graph is built for an accelerator."""
        return self._engine.device

    def needs(self, x: Tensor | None) -> bool:
        """Whether a cotangent for this input would be used."""
        return x in self._active

    def comparable(self) -> tuple[Tensor, list[Tensor]]:
        """The first output and the inputs, in a form in which testing them for equality is safe.

        On the CPU, onnxruntime rounds a half-precision value for some of its readers and not for
        others, so the node is computed again in float32.
        """
        op, node = self._engine.op, self.node
        if node.outputs[0].dtype not in HALVES:
            return node.outputs[0], node.operands
        wide = [None if x is None else op.widened(x) for x in node.inputs]
        return op.repeat(node, wide)[0], [x for x in wide if x is not None]

    def active_values(self, nodes: Sequence[Node], wrt: Iterable[Tensor]) -> set[Tensor]:
        """The outputs of `nodes` that may change when `wrt` do, and `wrt` themselves."""
        return self._engine.active_values(nodes, wrt)

    def pull_back(
        self, seeds: Seeds, wrt: Sequence[Tensor], stop: Iterable[Tensor] = ()
    ) -> list[Tensor | None]:
        """Differentiate values that the rule has built, going back as far as `stop`."""
        return self._engine.pull_back(seeds, wrt, set(stop))
