"""The sessions that train on batches of one shape, or of any."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..errors import RunError
from ..graph.exporting import export
from ..graph.types import FLOAT64, INT64, Array, Type
from ..graph.values import Tensor
from ..objectives.objective import total_of
from ..runtime.blocking import block_convolutions
from ..runtime.buffers import Buffer, View
from ..runtime.providers import CPU
from ..runtime.session import Session
from .batches import Batch, BatchSpec, Part
from .plan import Plan, Shapes
from .state import State
from .updating import Updater

_MOST_SMALL_INPUT = 1 << 16  # elements


class _BoundGraph:
    """A training pass whose state and results are tied to buffers."""

    def __init__(self, plan: Plan, state: State, spec: BatchSpec, shapes: Shapes | None) -> None:
        self._state, self._spec = state, spec
        self.forward = forward = plan.trace(True, state.layout.provider.device, shapes)
        inputs = forward.interface.inputs
        self._targets = {n: x.type for n, x in inputs.items() if n not in spec.model_inputs}
        self._counters = [self.fed(x) for x in forward.counters if forward.is_random]
        inputs |= forward.state
        self._inputs = state.inputs()
        self._outputs: dict[str, View] = {}
        self.write(forward.next_statistics, state.statistics_layout.views(state.next_statistics))

    def fed(self, x: Tensor) -> str:
        name = self.forward.names.claim("input")
        self.forward.interface.inputs[name] = x
        return name

    def read(self, values: Mapping[str, Tensor], places: Mapping[str, View]) -> None:
        self._inputs |= {self.fed(x): places[key] for key, x in values.items()}

    def write(self, values: Mapping[str, Tensor], places: Mapping[str, View]) -> None:
        for key, y in values.items():
            name = self.forward.names.claim("result")
            self.forward.interface.outputs[name], self._outputs[name] = y, places[key]

    def scalar(self, y: Tensor) -> Buffer:
        layout = self._state.layout
        buffer = Buffer(1, layout.dtype, layout.provider)
        self.write({"": self.forward.engine.op.cast(y, layout.dtype)}, {"": buffer.view(0, ())})
        return buffer

    def start(
        self, threads: int | None, profile_to: Path | None = None, small: bool = False
    ) -> None:
        op, interface = self.forward.engine.op, self.forward.interface
        provider = self._state.layout.provider
        if provider.name == CPU:
            block_convolutions(op, interface.outputs.values())
        self.session = Session(export(op, interface), provider, threads, profile_to, small)
        self.binding = self.session.bind(self._inputs, self._outputs)
        del self.forward

    def feeds(self, arrays: Batch, first_row: int) -> Batch:
        feeds = dict(arrays)
        for name, of in self._targets.items():  # only now are all of a target's sizes known
            if feeds[name].shape != of.shape:
                feeds[name] = self._spec.fitted_target(name, feeds[name], of)
        for name, count in zip(self._counters, (self._state.batches, first_row), strict=False):
            feeds[name] = np.array(count, INT64)
        return feeds


class GradientProgram:
    """Writes a part's gradients into the state's buffer, and returns its loss."""

    def __init__(
        self,
        plan: Plan,
        state: State,
        spec: BatchSpec,
        shapes: Shapes | None,
        threads: int | None,
        profile_to: Path | None = None,
    ) -> None:
        graph = self._graph = _BoundGraph(plan, state, spec, shapes)
        op, terms = graph.forward.engine.op, graph.forward.terms
        shares = op.placeholder(Type(FLOAT64, (len(terms),)))  # the part's weight in each term
        self._shares = graph.fed(shares)
        scaled = [
            op.cast(term.value, plan.dtype) * op.cast(op.Gather(shares, index), plan.dtype)
            for index, term in enumerate(terms)
        ]
        loss = op.Sum(*scaled)
        self._loss = graph.scalar(loss)
        graph.write(plan.dense_gradients(graph.forward, loss), state.layout.views(state.gradients))
        graph.start(threads, profile_to)
        self.session = graph.session

    def run(self, part: Part, shares: Array) -> float:
        feeds = self._graph.feeds(part.arrays, part.first_row)
        self._graph.binding.run_on(feeds | {self._shares: shares})
        return float(self._loss.read()[0])


class WholeStepProgram:
    """Gradients and update in one run, for models so small that each call's overhead counts.

    The update is in place. That is safe because it waits for a gate that reads the loss and
    every gradient, and the gate stops the run if one of those is not finite.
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
        self._state, self._optimizer, layout = state, updater.optimizer, state.layout
        graph = self._graph = _BoundGraph(plan, state, spec, shapes)
        op, loss = graph.forward.engine.op, total_of(graph.forward.terms)
        self._loss_value = graph.scalar(loss).read()  # on the CPU, a view of the buffer
        g = layout.joined(op, plan.dense_gradients(graph.forward, loss))
        square = op.ReduceSumSquare(g, keepdims=0)
        watched = [loss, square, *map(op.sum, graph.forward.next_statistics.values())]
        total = op.Sum(*(op.cast(x, plan.dtype) for x in watched))
        size = op.Gather(op.constant([[layout.size]]), op.cast(op.IsNaN(total - total), INT64))

        ticks = Buffer(2, FLOAT64, layout.provider)
        self._clock_values = ticks.read()
        clock = {name: op.placeholder(Type(FLOAT64, ())) for name in ("lr", "step")}
        graph.read(clock, {name: ticks.view(i, ()) for i, name in enumerate(clock)})
        buffers = {"w": state.weights, **state.slots}
        whole = {name: buffer.view(0, (layout.size,)) for name, buffer in buffers.items()}
        old = {name: op.placeholder(g.type) for name in buffers}
        graph.read(old, whole)
        norm = op.Sqrt(op.cast(square, FLOAT64))
        graph.write(
            updater.next_state(op, old | {"g": op.reshape(g, size)}, clock | {"norm": norm}), whole
        )
        graph.start(
            threads,
            small=shapes is not None and sum(map(math.prod, shapes.values())) <= _MOST_SMALL_INPUT,
        )

    def run(self, batch: Batch) -> float | None:
        """The loss, or None if the run stopped before it changed anything."""
        state = self._state
        self._clock_values[:] = self._optimizer.rate_after(state.step), state.step
        feeds = self._graph.feeds(batch, 0)
        # Counted first, because Ctrl-C during the run is raised as soon as the run is over.
        state.step, state.batches = state.step + 1, state.batches + 1
        try:
            self._graph.binding.run_on(feeds)
        except RunError:
            state.step, state.batches = state.step - 1, state.batches - 1
            return None
        state.keep_statistics()
        return float(self._loss_value[0])
