"""Following the rows of a batch through a graph whose shapes are fixed, to see if they meet."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..autodiff.backward import Engine
from ..autodiff.noise import NOISE
from ..errors import Error
from ..graph.row_rules import Effect, RowRule, elementwise
from ..graph.schemas import attribute
from ..graph.traits import traits_of
from ..graph.values import OWN_DOMAIN, Body, Node, Tensor, ancestors
from ..model.networks import Network


class Meeting(enum.IntEnum):
    """How the rows of a batch interact. Where several kinds apply, the last one here counts."""

    UNKNOWN = enum.auto()
    POOLED = enum.auto()  # as in a mean over the batch that is used further
    IN_PAIRS = enum.auto()  # as in attention, or a matrix of similarities
    IN_ORDER = enum.auto()  # as time steps do, or the nodes of a graph


class Trouble(NamedTuple):
    kind: Meeting
    where: str

    def __str__(self) -> str:
        if self.kind is Meeting.UNKNOWN:
            return f"onnxgrad cannot tell whether rows meet in {self.where}"
        return f"the rows of a batch meet in {self.where}"


@dataclass(frozen=True)
class Rows:
    """What is known of one value. With no axis and no pooling, it does not depend on the rows."""

    axis: int | None = None
    inner: int | None = 1  # how many neighbours on that axis belong to one row. None: any
    place: int = 0  # if not 0, the value is the row's number times this, and so an index
    pooled: Effect | None = None  # a sum or a mean of something that each row gives
    trouble: Trouble | None = None
    from_data: bool = False  # its values are those of an input, at most rearranged


def worst(troubles: Iterable[Trouble | None]) -> Trouble | None:
    return max(filter(None, troubles), key=lambda trouble: trouble.kind, default=None)


_NO_ROWS = Rows()
_LINEAR = frozenset("Add Sub Sum Neg Mul Div ReduceSum ReduceMean".split())


class RowTracker:
    def __init__(
        self,
        engine: Engine,
        networks: Iterable[Network],
        count: int,
        telltale: bool,
        known: Mapping[Tensor, Rows],
    ) -> None:
        """`count` is the number of rows. If it is `telltale`, no other size is a multiple of it."""
        self._engine, self._count, self._telltale = engine, count, telltale
        self._found, self._given = dict(known), set(known)
        self._varied_weights = {
            n.prefix + name for n in networks for name in {*n.weights}.difference(n.repeated)
        }

    def follow(self, outputs: Sequence[Tensor]) -> list[Rows]:
        self._walk(ancestors(outputs, self._engine.op.scope, self._given))
        return [self.rows_of(y) for y in outputs]

    def assume(self, x: Tensor, rows: Rows) -> None:
        self._found[x] = rows
        self._given.add(x)

    def rows_of(self, x: Tensor) -> Rows:
        return self._found.get(x, _NO_ROWS)

    def _walk(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            # The other inputs of a check or of a stand-in do not change the value.
            only_first = node.domain == OWN_DOMAIN or (node.complaint and node.op_type == "Reshape")
            sources = [self.rows_of(x) for x in (node.operands[:1] if only_first else node.sources)]
            try:
                results = self._through(node, sources)
            except Error:  # a rank is unknown, or a decomposition refused the node
                results = [_met(Meeting.UNKNOWN, node)] * len(node.outputs)
            earlier = [each.trouble for each in sources]
            moves = traits_of(node.operator).rearranges or node.operator == "Gather"
            from_data = moves and bool(sources) and sources[0].from_data
            for y, result in zip(node.outputs, results, strict=True):
                if y.meaning and y.meaning.op_type == NOISE:  # as good for one row as for another
                    self._found[y] = self._made_afresh(node, y, is_uniform=True)
                elif y not in self._given:
                    self._found[y] = replace(
                        result, trouble=worst([*earlier, result.trouble]), from_data=from_data
                    )

    def _through(self, node: Node, sources: list[Rows]) -> list[Rows]:
        count = len(node.outputs)
        if node.domain == OWN_DOMAIN:
            return sources
        if node.operator in ("If", "Loop"):
            return self._through_bodies(node)
        if not any(each.axis is not None for each in sources):
            if any(each.pooled for each in sources):
                return [_still_pooled(node, sources)] * count
            return [self._made_afresh(node, y) for y in node.outputs]
        if traits_of(node.operator).rows is None:
            return self._through_parts(node)
        results = self._by_rule(node, len(sources))
        if any(each.pooled for each in sources):
            return [replace(each, trouble=_trouble(Meeting.POOLED, node)) for each in results]
        return results

    def _made_afresh(self, node: Node, y: Tensor, is_uniform: bool = False) -> Rows:
        """A value that gets its rows from the batch's size alone, such as zeros or row numbers."""
        sizes = [
            (k, n)
            for k, n in enumerate(y.shape or ())
            if isinstance(n, int) and n and n % self._count == 0
        ]
        if not sizes or not self._telltale:
            return _NO_ROWS
        (axis, size), *others = sizes
        if node.operator == "Range" and size == self._count and not y.is_float:
            start, _, step = (x.const for x in node.operands)
            if start is not None and step is not None and start == 0:
                return Rows(axis, place=int(step))
        if others or not (is_uniform or node.operator in ("ConstantOfShape", "Expand", "Tile")):
            return _met(Meeting.UNKNOWN, node)
        return Rows(axis, 1 if size == self._count else None)

    def _by_rule(self, node: Node, inputs: int) -> list[Rows]:
        rule, count = traits_of(node.operator).rows, len(node.outputs)
        assert rule is not None
        moved: list[list[Rows]] = []
        for position, x in enumerate(
            node.inputs[: 1 if inputs == 1 and node.op_type == "Reshape" else None]
        ):
            if x is None or (own := self.rows_of(x)).axis is None:
                continue
            answer = rule(node, position, own.axis)
            if answer is Effect.INDEXED:
                return [self._indexed(node, own)] * count
            if answer is Effect.CONTRACTED:
                return [self._contracted(node, rule)] * count
            if answer is Effect.RESHAPED:
                moved.append([self._reshaped(node, x, own)])
            elif isinstance(answer, Effect) or answer is None:
                return [_effect_of(answer, node, own)] * count
            else:
                axes = answer if isinstance(answer, tuple) else (answer,) * count
                pairs = zip(axes, node.outputs, strict=False)
                moved.append([replace(own, axis=k) if k < y.rank else _NO_ROWS for k, y in pairs])
        if rule is elementwise and any(
            self._differs_by_place(x, node, moved[0][0]) for x in node.operands
        ):
            return [_met(Meeting.IN_ORDER, node)] * count
        return [self._with_place(node, _joined(node, each)) for each in zip(*moved, strict=True)]

    def _contracted(self, node: Node, rule: RowRule) -> Rows:
        """Classify a product that sums over the rows.

        If a factor lacks the row axis, as an adjacency matrix does, the result depends on their
        order.
        """
        for position, x in enumerate(node.operands[: None if node.operator == "Einsum" else 2]):
            own = self.rows_of(x)
            alike = own.axis is not None and rule(node, position, own.axis) is Effect.CONTRACTED
            if not (alike or own.trouble):
                return _met(Meeting.IN_ORDER, node)
        return _met(Meeting.POOLED, node)

    def _differs_by_place(self, x: Tensor, node: Node, result: Rows) -> bool:
        """Whether `x` is stored, with another value for each row, as a table of positions is."""
        if x.node or not x.is_float:  # integers of that kind are the rows' own numbers
            return False
        axis = (result.axis or 0) + x.rank - node.outputs[0].rank
        if axis < 0 or (x.shape or ())[axis] == 1 or self._count == 1 or result.inner != 1:
            return False
        if x.stored is None:
            return x.name in self._varied_weights
        values = x.stored.numpy()
        return bool((values != values.take([0], axis)).any())

    def _with_place(self, node: Node, result: Rows) -> Rows:
        """Row numbers stay known through the arithmetic that makes an index of them."""
        places = [self.rows_of(x).place for x in node.operands]
        if not any(places):
            return result
        other = node.operands[-1 if places[0] else 0]
        if not node.outputs[0].is_float and sum(map(bool, places)) == 1:
            if traits_of(node.operator).rearranges and places[0]:
                return replace(result, place=places[0])
            if node.operator == "Mul" and other.const is not None and other.const.size == 1:
                return replace(result, place=max(places) * int(other.const.item()))
            if node.operator == "Add" and max(places) > 1:  # a position within the row
                return replace(result, place=max(places))
        return replace(result, place=0, trouble=_trouble(Meeting.UNKNOWN, node))

    def _reshaped(self, node: Node, x: Tensor, own: Rows) -> Rows:
        old, new, axis = x.static_shape, node.outputs[0].static_shape, own.axis or 0
        if old is None or new is None:
            same = axis == 0 and (x.shape or ())[:1] == (node.outputs[0].shape or (None,))[:1]
            return own if same else _met(Meeting.UNKNOWN, node)
        stride = (own.inner or old[axis] // self._count) * math.prod(old[axis + 1 :])
        for axis, size in enumerate(new):
            after = math.prod(new[axis + 1 :])
            if stride and stride % after == 0 and size * after % (stride * self._count) == 0:
                return replace(own, axis=axis, inner=own.inner and stride // after)
        return _met(Meeting.UNKNOWN, node)

    def _indexed(self, node: Node, data: Rows) -> Rows:
        index = self.rows_of(node.operands[1])
        if (
            not self._telltale
            and index.axis in (0, None)
            and (place := _folded_place(node, self._count))
        ):
            index = replace(index, axis=0, place=place)
        if index.axis is not None and index.place == data.inner:  # each row picks from itself
            if node.op_type.startswith("Scatter"):
                return data
            if node.operator == "GatherElements":
                return Rows(index.axis, index.inner)
            return Rows(
                (attribute(node, "axis") or 0) % node.operands[0].rank + index.axis, index.inner
            )
        given = index.from_data and not index.place and not index.trouble
        return _met(Meeting.IN_ORDER if given else Meeting.UNKNOWN, node)

    def _through_parts(self, node: Node) -> list[Rows]:
        engine = self._engine
        rule = engine.table.derivatives.get(node.operator)
        if (
            node.bodies
            or node.outputs[0].scope is not engine.op.scope
            or (rule and rule.kind != "decomposition")
        ):
            return [_met(Meeting.UNKNOWN, node)] * len(node.outputs)
        with engine.op.named(node.name):
            parts = engine.decompose(rule, node, len(node.outputs))
        own = [part for part in parts if part is not None]
        self._walk(
            [
                each
                for each in ancestors(own, engine.op.scope, set(node.sources))
                if each is not node
            ]
        )
        whole = set(node.outputs)
        return [
            _met(Meeting.UNKNOWN, node) if y is None or y in whole else self.rows_of(y)
            for y in parts
        ]

    def _through_bodies(self, node: Node) -> list[Rows]:
        if any(
            self.rows_of(x).axis is not None or self.rows_of(x).pooled
            for x in node.inputs[:2]
            if x is not None
        ):
            return [_met(Meeting.POOLED, node)] * len(node.outputs)
        if node.operator == "If":
            return [
                _joined(node, each)
                for each in zip(*(self._run(body, []) for body in node.bodies), strict=True)
            ]
        state = [self.rows_of(x) for x in node.inputs[2:] if x is not None]
        for _ in range(len(state) + 1):  # each trip may carry rows into one more part of the state
            proceed, *results = self._run(node.bodies[0], [_NO_ROWS, _NO_ROWS, *state])
            state, before = (
                [_joined(node, pair) for pair in zip(state, results, strict=False)],
                state,
            )
            if state == before:
                break
        if proceed.axis is not None or proceed.pooled or proceed.trouble:
            return [_met(Meeting.POOLED, node)] * len(node.outputs)
        stacked = [
            y if y.axis is None else replace(y, axis=y.axis + 1) for y in results[len(state) :]
        ]
        return state + stacked

    def _run(self, body: Body, inputs: list[Rows]) -> list[Rows]:
        self._found.update(zip(body.inputs, inputs, strict=True))
        self._walk(body.nodes)
        return [self.rows_of(y) for y in body.outputs]


def _folded_place(indexing: Node, count: int) -> int:
    """With a fixed batch size, the row numbers in an index are a constant. Returns their factor."""
    index, summed = indexing.operands[1], False
    while node := index.node:
        if node.operator == "Add":  # the other side is a position within the row
            index, summed = next((x for x in node.operands if x.stored), node.operands[0]), True
        elif traits_of(node.operator).rearranges:
            index = node.operands[0]
        else:
            return 0
    if index.stored is None or index.stored.shape[:1] != (count,) or count == 1:
        return 0
    values = index.stored.numpy()
    tuples = indexing.op_type.endswith("ND") and index is indexing.operands[1]
    values = (values[..., 0] if tuples else values).reshape(count, -1)
    factor = int(values[1, 0] - values[0, 0])
    in_own_row = factor > summed and (values // factor == np.arange(count)[:, None]).all()
    return factor if in_own_row else 0


def _trouble(kind: Meeting, node: Node) -> Trouble:
    return Trouble(kind, f"the {node.op_type} node '{node.name}'")


def _met(kind: Meeting, node: Node) -> Rows:
    return Rows(trouble=_trouble(kind, node))


def _effect_of(effect: Effect | None, node: Node, own: Rows) -> Rows:
    if effect in (Effect.SUMMED, Effect.AVERAGED) and not own.place:
        return Rows(pooled=effect)
    if not node.operands[0].is_float:  # sorting or measuring lengths often changes no row's result
        return _met(Meeting.UNKNOWN, node)
    kinds = {Effect.ORDERED: Meeting.IN_ORDER, Effect.POOLED: Meeting.POOLED}
    return _met(kinds.get(effect, Meeting.UNKNOWN) if effect else Meeting.UNKNOWN, node)


def _joined(node: Node, ways: Sequence[Rows]) -> Rows:
    """A value that gets its rows from several inputs, branches or trips."""
    trouble, with_rows = (
        worst(way.trouble for way in ways),
        [way for way in ways if way.axis is not None],
    )
    inners = {way.inner for way in with_rows} - {None}
    if len({way.axis for way in with_rows}) > 1 or len(inners) > 1:
        return Rows(trouble=worst([trouble, _trouble(Meeting.IN_PAIRS, node)]))
    if any(way.pooled for way in ways):
        return Rows(trouble=worst([trouble, _trouble(Meeting.UNKNOWN, node)]))
    axis = with_rows[0].axis if with_rows else None
    return Rows(
        axis,
        next(iter(inners), None if with_rows else 1),
        trouble=trouble,
        from_data=any(w.from_data for w in ways),
    )


def _still_pooled(node: Node, sources: list[Rows]) -> Rows:
    """Whether a sum or mean over rows can still be added up from parts after this node.

    That holds only if the node is linear in it.
    """
    kinds = {each.pooled for each in sources} - {None}
    linear = (
        node.operator in _LINEAR
        or (traits_of(node.operator).rearranges and node.outputs[0].is_float)
        or node.operator in ("Reshape", "Squeeze")
    )
    if node.operator in ("Mul", "Div"):
        linear = not (sources[1].pooled and (sources[0].pooled or node.operator == "Div"))
    elif node.operator in ("Add", "Sub", "Sum", "Concat") and kinds == {Effect.SUMMED}:
        linear = all(each.pooled for each in sources)  # anything else would be added once a part
    return Rows(pooled=kinds.pop()) if linear and len(kinds) == 1 else _met(Meeting.POOLED, node)
