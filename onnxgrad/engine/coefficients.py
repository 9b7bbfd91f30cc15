"""The scalars of an update, such as bias corrections, computed apart from it."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from ..convert.exporter import Interface, export
from ..graph.builder import Builder
from ..graph.types import FLOAT64, Type
from ..graph.values import Node, Tensor, ancestors
from ..runtime.buffers import HostBuffer
from ..runtime.session import Session
from .state import ALIGNMENT, BufferLayout

_STEPS_AHEAD = 128


class Coefficients:
    """Cuts out of `results` what depends only on the step count and other given scalars.

    One run computes them for many steps, which serve for as long as the other scalars stay.
    The update then takes `values` as inputs, from `views`. They have the layout's dtype.
    """

    def __init__(
        self,
        op: Builder,
        results: Collection[Tensor],
        step: Tensor,
        others: Sequence[Tensor],
        layout: BufferLayout,
    ) -> None:
        known, early = {step, *others}, []
        read: dict[Tensor, None] = {}
        for node in ancestors(results, op.scope):
            varying = [x for x in node.operands if x.const is None]
            if _fits_a_place(node.outputs[0]) and varying and known.issuperset(varying):
                known.add(node.outputs[0])
                early.append(node)
            else:
                read |= dict.fromkeys(x for x in varying if x in known)
        self.values = {f"coefficient{index}": x for index, x in enumerate(read)}
        self._buffer = HostBuffer(len(read) * ALIGNMENT, layout.dtype)
        self.views = {
            name: self._buffer.view(index * ALIGNMENT, x.static_shape or ())
            for index, (name, x) in enumerate(self.values.items())
        }

        steps = op.placeholder(Type(FLOAT64, (_STEPS_AHEAD, 1)))
        columns = op.replay(early, list(read), {step: steps}, _without_expanding)
        table = op.Concat(*(op.Expand(x, [_STEPS_AHEAD, ALIGNMENT]) for x in columns), axis=1)
        inputs = {f"input{index}": x for index, x in enumerate([steps, *others])}
        self._session = Session(export(op, Interface(inputs, {"table": table})), threads=1)
        self._table_for: tuple[float, ...] = ()

    def set(self, step: int, *others: float) -> None:
        row = step % _STEPS_AHEAD
        if (key := (step - row, *others)) != self._table_for:
            given = [np.arange(_STEPS_AHEAD)[:, None] + key[0], *others]
            feeds = zip(self._session.inputs, (np.array(x, FLOAT64) for x in given), strict=True)
            self._table, self._table_for = self._session.run(dict(feeds))["table"], key
        self._buffer.write(self._table[row])


def _fits_a_place(x: Tensor) -> bool:
    """A place holds many copies of its scalar, so it also serves for a small Expand of that."""
    return x.static_shape is not None and math.prod(x.static_shape) <= ALIGNMENT


def _without_expanding(node: Node, inputs: list[Tensor | None]) -> list[Tensor] | None:
    return [x for x in inputs[:1] if x is not None] if node.op_type == "Expand" else None
