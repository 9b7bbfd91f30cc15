"""The sessions that train on batches of one shape, or of any."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..graph.exporting import export
from ..graph.types import FLOAT64, INT64, Array, Type
from ..graph.values import Tensor
from ..runtime.blocking import block_depthwise_convolutions
from ..runtime.buffers import Buffer, View
from ..runtime.providers import CPU
from ..runtime.session import Session
from .batches import BatchSpec, Part
from .plan import Plan, Shapes
from .state import State
from .updating import Updater
from .whole_step import whole_step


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
        self, threads: int | None, profile_to: Path | None = None, alone: bool = False
    ) -> None:
        op, interface, provider = (
            self.forward.engine.op,
            self.forward.interface,
            self._state.layout.provider,
        )
        if provider.name == CPU:
            block_depthwise_convolutions(op, interface.outputs.values())
        self.session = Session(export(op, interface), provider, threads, profile_to, alone)
        self._binding = self.session.bind(self._inputs, self._outputs)
        del self.forward

    def run(self, part: Part, more: Mapping[str, Array]) -> None:
        feeds = {**part.arrays, **more}
        for name, of in self._targets.items():  # only now are all of a target's sizes known
            feeds[name] = self._spec.fitted_target(name, feeds[name], of)
        for name, count in zip(self._counters, (self._state.batches, part.first_row), strict=False):
            feeds[name] = np.array(count, INT64)
        self._binding.run_on(feeds)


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
        self._graph.run(part, {self._shares: shares})
        return float(self._loss.read()[0])


class WholeStepProgram:
    """Gradients and update in one run, for models so small that waking threads would dominate.

    The next state goes to spare buffers, and is copied back only if all is finite.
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
        step = whole_step(plan, graph.forward, updater.optimizer, updater.clip_norm)
        self._step, self._rate = graph.fed(step.step), graph.fed(step.rate)
        self._loss, self._norm = graph.scalar(step.loss), graph.scalar(step.norm)
        successors = [(state.weights, step.next_weights)]
        for slot, buffer in state.slots.items():
            graph.read(step.slots[slot], layout.views(buffer))
            successors.append((buffer, step.next_slots[slot]))
        self._spares = [(buffer, layout.buffer()) for buffer, _ in successors]
        for (_, values), (_, spare) in zip(successors, self._spares, strict=True):
            graph.write(values, layout.views(spare))
        graph.start(threads, alone=True)

    def run(self, part: Part) -> float | None:
        """The loss, or None if it or a gradient is not finite."""
        step, dtype = self._state.step, self._state.layout.dtype
        rate = np.array(self._optimizer.rate_after(step), dtype)
        self._graph.run(part, {self._step: np.array(step, INT64), self._rate: rate})
        loss = float(self._loss.read()[0])
        return loss if math.isfinite(loss) and math.isfinite(self._norm.read()[0]) else None

    def commit(self) -> None:
        for buffer, spare in self._spares:
            buffer.write(spare.read())
        self._state.step += 1
