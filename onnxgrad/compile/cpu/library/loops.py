"""A Loop over the rows of a batch as one Recurrence node. c/recurrence.c has the settings."""

from __future__ import annotations

import enum
import itertools

from ....graph.builder import Builder
from ....graph.control import runs_to_its_limit
from ....graph.schemas import attribute
from ....graph.types import INT64
from ....graph.values import Node, Tensor
from ....runtime.library import DOMAIN
from .products import keeps_rows, second_factor
from .programs import codes_in
from .regions import Region, is_float32, put_in_place_of

_MOST_VALUES = 128
_Kind = enum.IntEnum("_Kind", "SHARED ROWS STATE SLICES MADE", start=0)
_Step = enum.IntEnum("_Step", "COPY MULTIPLY RUN_CHAIN", start=0)


class _UnsuitableError(Exception):
    """The Loop stays as it is."""


def replace_loops(op: Builder, region: Region, sums_columns: int, threads: int) -> None:
    """`sums_columns` is the code of the one instruction of a Chain that mixes rows."""
    for loop in region.nodes:
        if loop.operator == "Loop" and loop.inputs[0] is not None and runs_to_its_limit(loop):
            try:
                recurrence = _Recurrence(op, region, loop, sums_columns)
            except _UnsuitableError:
                continue
            inputs, outputs = recurrence.inputs, list(recurrence.results)
            put_in_place_of(
                loop, "Recurrence", inputs, outputs, settings=recurrence.settings(threads)
            )


def _require(condition: object) -> None:
    if not condition:
        raise _UnsuitableError


class _Recurrence:
    def __init__(self, op: Builder, around: Region, loop: Node, sums_columns: int) -> None:
        (body,), limit, initial = loop.bodies, loop.operands[0], loop.inputs[2:]
        self._op, self._sums_columns, self._trip = op, sums_columns, body.inputs[0]
        following = dict(zip(body.inputs[2:], body.outputs[1:], strict=False))
        used = [y in around.outputs or bool(around.readers[y]) for y in loop.outputs]
        # The record of a loop counts its trips, which nothing reads when they are known.
        kept = [k for k, y in enumerate(body.outputs[1:]) if used[k] or y.dtype != INT64]
        region = self._region = Region([body.outputs[1 + k] for k in kept], body.scope, ())
        states = {k: body.inputs[2 + k] for k in kept if k < len(initial)}
        _require(states and limit.shape == ())
        self._rows = (next(iter(states.values())).shape or (None,))[0]

        self.inputs = [limit]
        self._described: list[list[int]] = [[_Kind.SHARED, 0, 0, 0]]
        self._places: dict[Tensor, int] = {}
        self._steps: list[list[int]] = []
        for k, state in states.items():
            first = initial[k]
            assert first is not None
            self._places[state] = self._input(first, _Kind.STATE, self._width(state))
        work = [node for node in region.nodes if not self._is_read_from_outside(node)]
        for x in itertools.chain(*(node.operands for node in work)):
            if x.scope is not body.scope and x not in self._places:
                self._places[x] = self._captured(x, work)
        for node in work:
            self._add(node)
        for state in states.values():
            made = self._described[self._places[state]][2] = self._place(following[state])
            _require(self._described[made][0] == _Kind.MADE)
            _require(self._described[made][1] == self._width(state))

        self.results: dict[Tensor, tuple[int, int]] = {}
        for k in filter(used.__getitem__, kept):
            y, place = loop.outputs[k], self._place(states.get(k, body.outputs[1 + k]))
            _require(self._described[place][0] != _Kind.SHARED)
            flip = None if k in states else around.only_reader(y)
            if flip and _flips_first_axis(flip):
                self.results[flip.outputs[0]] = place, -1
            else:
                self.results[y] = place, int(k not in states)
        _require(max(map(len, (self._described, self._steps, self.results))) <= _MOST_VALUES)

    def settings(self, threads: int) -> list[int]:
        header = [threads, len(self._described), len(self.results), len(self._steps)]
        parts = itertools.chain(header, *self._described, *self.results.values(), *self._steps)
        return list(map(int, parts))

    def _width(self, x: Tensor) -> int:
        _require(is_float32(x) and x.rank == 2)
        rows, width = x.shape or ()
        if rows != self._rows or not isinstance(width, int):
            raise _UnsuitableError
        return width

    def _place(self, x: Tensor) -> int:
        x = self._region.original(x)
        _require(x in self._places)
        return self._places[x]

    def _input(self, x: Tensor, *description: int) -> int:
        self.inputs.append(x)
        self._described.append([*description, 0, 0, 0][:4])
        return len(self.inputs) - 1

    def _is_read_from_outside(self, node: Node) -> bool:
        """Take a slice that moves with the trip as an input. Its index then needs no step."""
        y = node.outputs[0]
        if node.operator != "Gather":
            return node.operator == "Identity" or y.dtype == INT64
        (stack, index), scope = node.operands, self._region.scope
        _require(stack.scope is not scope and attribute(node, "axis") == 0 and index.shape == ())
        first, direction = self._op.scalar(0), 1
        if countdown := self._region.maker(index, "Sub"):
            (first, index), direction = countdown.operands, -1
        _require(index is self._trip and first.scope is not scope)
        start = self._input(first, _Kind.SHARED)
        self._places[y] = self._input(stack, _Kind.SLICES, self._width(y), start, direction)
        return True

    def _captured(self, x: Tensor, work: list[Node]) -> int:
        """Add an outer value as an input, either shared by all rows or with rows of its own."""
        _require(x.shape is not None)
        reads = sum(each is x for node in work for each in node.operands)
        is_matrix = reads == sum(each is x for node in work for each in _matrix_of(node))
        is_one_row = x.rank < 2 or ((x.shape or ())[:-1] == (1,) and self._rows != 1)
        if is_matrix or is_one_row:
            return self._input(x, _Kind.SHARED)
        return self._input(x, _Kind.ROWS, self._width(x))

    def _add(self, node: Node) -> None:
        inputs = [self._place(x) for x in node.operands]
        kinds = [self._described[place][0] for place in inputs]
        for y in node.outputs:
            self._places[y] = len(self._described)
            self._described.append([_Kind.MADE, self._width(y), 0, 0])
        outputs = [self._places[y] for y in node.outputs]
        if node.operator in ("Split", "Concat"):
            _require(attribute(node, "axis") in (1, -1))
            self._add_copies(node, inputs, outputs)
            return
        if node.operator == f"{DOMAIN}.Chain":
            kind, settings = _Step.RUN_CHAIN, node.attributes["program"]
            _require(self._sums_columns not in codes_in(settings))
        else:
            _require(node.operator == f"{DOMAIN}.Product")
            kind, settings = _Step.MULTIPLY, node.attributes["settings"]
            _require(keeps_rows(node) and kinds[0] != _Kind.SHARED)
            _require(set(kinds[1 : 1 + len(_matrix_of(node))]) == {_Kind.SHARED})
        counts = [len(inputs), len(outputs), len(settings)]
        self._steps.append([kind, *counts, *inputs, *outputs, *settings])

    def _add_copies(self, node: Node, inputs: list[int], outputs: list[int]) -> None:
        splits, column = node.operator == "Split", 0
        for part in outputs if splits else inputs:
            width = self._described[part][1]
            copy = [inputs[0], part, column, 0] if splits else [part, outputs[0], 0, column]
            _require(self._described[copy[0]][0] != _Kind.SHARED)
            self._steps.append([_Step.COPY, 1, 1, 3, *copy, width])
            column += width


def _matrix_of(node: Node) -> list[Tensor]:
    return second_factor(node) if node.operator == f"{DOMAIN}.Product" else []


def _flips_first_axis(node: Node) -> bool:
    if node.operator != "Slice" or any(x.const is None for x in node.operands[1:]):
        return False
    given = [x.const.tolist() for x in node.operands[1:] if x.const is not None]
    return given[:1] + given[2:] == [[-1], [0], [-1]] and given[1][0] < -(2**31)  # to the very end
