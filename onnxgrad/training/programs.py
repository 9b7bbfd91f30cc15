"""The sessions that train on batches of one shape, or of any."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..graph.exporting import export
from ..graph.types import FLOAT64, INT64, Array, DType, Type
from ..graph.values import Tensor
from ..lowering.passes import lower
from ..objectives.objective import total_of
from ..runtime.buffers import Buffer, View
from ..runtime.providers import CPU
from ..runtime.session import Session
from .batches import Batch, BatchSpec, Part
from .coefficients import Coefficients
from .plan import Plan, Shapes
from .state import State
from .updating import Updater

_MOST_SMALL_INPUT = 1 << 16  # elements
_LEAST_UPDATED_ALONE = 1 << 15  # elements: for fewer, more nodes cost more than a copy
_NO_SHAPE = [-1, -1]
_ROWS = 8  # GatedAdd gives whole rows to its threads


class _BoundGraph:
    """A training pass whose state and results are tied to buffers."""

    def __init__(self, plan: Plan, state: State, spec: BatchSpec, shapes: Shapes | None) -> None:
        self._state, self._spec = state, spec
        self.forward = forward = plan.trace(True, state.layout.provider.device, shapes)
        inputs = forward.interface.inputs
        self._targets = {n: x.type for n, x in inputs.items() if n not in spec.model_inputs}
        self.counters = [self.fed(x) for x in forward.counters if forward.is_random]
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
            lower(op, interface.outputs.values())
        self.session = Session(export(op, interface), provider, threads, profile_to, small)
        self.binding = self.session.bind(self._inputs, self._outputs)
        del self.forward

    def fitted(self, arrays: Batch) -> Batch:
        """Only now are all of a target's sizes known."""
        targets = self._targets.items()
        return arrays | {n: self._spec.fitted_target(n, arrays[n], of) for n, of in targets}

    def counts(self, first_row: int) -> Batch:
        counts = zip(self.counters, (self._state.batches, first_row), strict=False)
        return {name: np.array(count, INT64) for name, count in counts}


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
        feeds = self._graph.fitted(part.arrays) | self._graph.counts(part.first_row)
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
        gradients = plan.dense_gradients(graph.forward, loss)
        stretches = [
            layout.joined(op, {name: gradients[name] for name in names})
            for names in layout.stretches(_LEAST_UPDATED_ALONE)
        ]
        squares = [op.ReduceSumSquare(g, keepdims=0) for _, g in stretches]
        watched = [loss, *squares, *map(op.sum, graph.forward.next_statistics.values())]
        total = op.Sum(*(op.cast(x, plan.dtype) for x in watched))
        spoilt = op.IsNaN(total - total)

        step, lr = (op.placeholder(Type(FLOAT64, ())) for _ in range(2))
        given = {"step": step, "lr": lr, "norm": op.Sqrt(op.cast(op.Sum(*squares), FLOAT64))}
        results: list[Tensor] = []
        for start, g in stretches:
            size = math.prod(g.static_shape or ())
            rows = _ROWS if size >= _LEAST_UPDATED_ALONE else 1
            shape = (rows, size // rows)
            buffers = {"w": state.weights, **state.slots}
            places = {name: buffer.view(start, shape) for name, buffer in buffers.items()}
            old = {name: op.placeholder(g.type.with_shape(shape)) for name in buffers}
            gated = op.assume(
                op.Reshape(g, op.Where(spoilt, _NO_SHAPE, op.constant(shape))), old["w"]
            )
            new = updater.next_state(op, old | {"g": gated}, given)
            graph.read(old, places)
            graph.write(new, places)
            results += new.values()
        self._coefficients = Coefficients(op, results, step, [lr], layout)
        graph.read(self._coefficients.values, self._coefficients.views)
        self._form: list[tuple[str, tuple[int, ...], DType]] = []
        graph.start(
            threads,
            small=shapes is not None and sum(map(math.prod, shapes.values())) <= _MOST_SMALL_INPUT,
        )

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
        self._coefficients.set(state.step, self._optimizer.rate_after(state.step))
        # Counted first, because Ctrl-C during the run is raised as soon as the run is over.
        state.step, state.batches = state.step + 1, state.batches + 1
        try:
            graph.binding.run(feeds)
        except Exception:  # the step is then taken in stages, which names the cause
            state.step, state.batches = state.step - 1, state.batches - 1
            return None
        state.keep_statistics()
        return float(self._loss_value.item())
