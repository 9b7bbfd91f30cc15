"""Gradients and update in one run, for models so small that each call's overhead counts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..graph.builder import Builder
from ..graph.types import FLOAT64, DType, Type
from ..graph.values import Tensor, ancestors, with_nested
from ..objectives.objective import total_of
from ..runtime.session import Rhythm
from .batches import Batch, BatchSpec
from .coefficients import Coefficients
from .plan import Plan, Shapes
from .programs import BoundGraph
from .state import State
from .updating import Updater

_MOST_SMALL_INPUT = 1 << 16  # elements
_LEAST_UPDATED_ALONE = 1 << 15  # elements: for fewer, more nodes cost more than a copy
_MOST_ON_ONE_THREAD = 1 << 12  # elements
_ROWS = 8  # GatedAdd gives whole rows to its threads
_NO_SHAPE = [-1, -1]
# Elu, Log and others round the last few elements of each thread's share in another way.
_ALIKE_IN_ANY_SHARES = frozenset(
    "Add Cast Clip Concat Div Flatten Gemm Greater Identity MatMul Max Mul Relu Reshape Sigmoid"
    " Sqrt Sub Tanh Transpose com.microsoft.GatedAdd".split()
)


class WholeStepProgram:
    """Updates in place, behind a gate that reads the loss and every gradient.

    So all reads of a weight come before it changes, and the gate stops the run if one of those
    values is not finite.
    """

    def __init__(
        self,
        plan: Plan,
        state: State,
        spec: BatchSpec,
        shapes: Shapes | None,
        threads: int | None,
        updater: Updater,
    ) -> None:
        self._state, self._updater, layout = state, updater, state.layout
        self._form: list[tuple[str, tuple[int, ...], DType]] = []
        graph = self._graph = BoundGraph(plan, state, spec, shapes)
        op, loss = graph.forward.engine.op, total_of(graph.forward.terms)
        self._loss_value = graph.scalar(loss).read()  # on the CPU, a view of the buffer
        gradients = plan.dense_gradients(graph.forward, loss)
        stretches = [
            layout.joined(op, {name: gradients[name] for name in names})
            for names in layout.stretches(_LEAST_UPDATED_ALONE)
        ]
        stretches = [(start, _apart_from_weights(op, g)) for start, g in stretches]
        squares = [op.ReduceSumSquare(g, keepdims=0) for _, g in stretches]
        watched = [loss, *squares, *map(op.sum, graph.forward.next_statistics.values())]
        total = op.Sum(*(op.cast(x, plan.dtype) for x in watched))
        spoilt = op.IsNaN(total - total)

        step, lr = (op.placeholder(Type(FLOAT64, ())) for _ in range(2))
        given = {"step": step, "lr": lr, "norm": op.Sqrt(op.cast(op.Sum(*squares), FLOAT64))}
        results = [y for start, g in stretches for y in self._update(op, start, g, spoilt, given)]
        self._coefficients = Coefficients(op, results, step, [lr], layout)
        graph.read(self._coefficients.values, self._coefficients.views)
        graph.start(threads, rhythm=_rhythm_for(op, results, shapes))

    def _update(
        self, op: Builder, start: int, g: Tensor, spoilt: Tensor, given: Mapping[str, Tensor]
    ) -> Iterable[Tensor]:
        """Add the update of one stretch of the buffers."""
        size, buffers = _size_of(g), {"w": self._state.weights, **self._state.slots}
        shape = (_ROWS, size // _ROWS) if size >= _LEAST_UPDATED_ALONE else (1, size)
        places = {name: buffer.view(start, shape) for name, buffer in buffers.items()}
        old = {name: op.placeholder(g.type.with_shape(shape)) for name in buffers}
        gated = op.reshape(g, op.Where(spoilt, _NO_SHAPE, op.constant(shape)))
        new = self._updater.next_state(op, old | {"g": op.assume(gated, old["w"])}, given)
        self._graph.read(old, places)
        self._graph.write(new, places)
        return new.values()

    def run(self, batch: Batch) -> float | None:
        """Like `run_alike`, on a checked batch of any form."""
        feeds = self._graph.fitted(batch)
        self._form = [(name, x.shape, x.dtype) for name, x in feeds.items()]
        return self.run_alike(feeds)

    def run_alike(self, given: Mapping[str, Any]) -> float | None:
        """The loss. None, with no change, if the run stopped or the batch is unlike the last."""
        state, graph = self._state, self._graph
        feeds: dict[str, Any] = graph.counts(0) if graph.counters else {}
        for name, shape, dtype in self._form:
            x = feeds[name] = given.get(name)
            if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype:
                return None
        self._coefficients.set(state.step, self._updater.optimizer.rate_after(state.step))
        # Counted first, because Ctrl-C during the run is raised as soon as the run is over.
        state.step, state.batches = state.step + 1, state.batches + 1
        try:
            graph.binding.run(feeds)
        except Exception:  # the step is then taken in stages, which names the cause
            state.step, state.batches = state.step - 1, state.batches - 1
            return None
        state.keep_statistics()
        return float(self._loss_value.item())


def _size_of(x: Tensor) -> int:
    return np.iinfo(np.int64).max if x.static_shape is None else math.prod(x.static_shape)


def _apart_from_weights(op: Builder, g: Tensor) -> Tensor:
    """A gradient can be another weight itself, whose memory the update overwrites."""
    origin = g
    while view := origin.made_by("Reshape", "Transpose"):
        origin = view.operands[0]
    return g if origin.made_by("Concat", "Conv", "Gemm") else op.Max(g, g)


def _rhythm_for(op: Builder, results: Iterable[Tensor], shapes: Shapes | None) -> Rhythm:
    if shapes is None or sum(map(math.prod, shapes.values())) > _MOST_SMALL_INPUT:
        return Rhythm.ORDINARY
    repeatable = all(
        node.operator in _ALIKE_IN_ANY_SHARES or _size_of(node.outputs[0]) <= _MOST_ON_ONE_THREAD
        for node in with_nested(ancestors(results, op.scope))
    )
    return Rhythm.RAPID_IN_EQUAL_SHARES if repeatable else Rhythm.RAPID
