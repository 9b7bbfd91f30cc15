"""The trainer's sessions: gradients for a batch shape, and evaluation."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..graph.builder import Builder
from ..graph.exporting import export
from ..graph.types import FLOAT64, INT64, Array, Type
from ..graph.values import Tensor
from ..objectives.objective import Term
from ..runtime.buffers import Buffer
from ..runtime.session import Session
from .batches import Batch, BatchSpec, Part
from .plan import Pass, Plan, Shapes
from .state import State


def _shared_loss(forward: Pass, dtype: np.dtype[np.generic]) -> tuple[str, Tensor]:
    """The loss, with each term scaled by an input: this part's share of the batch."""
    op, name = forward.engine.op, forward.names.claim("shares")
    shares = forward.interface.inputs[name] = op.placeholder(Type(FLOAT64, (len(forward.terms),)))
    scaled = (
        op.cast(term.value, dtype) * op.cast(op.Gather(shares, index), dtype)
        for index, term in enumerate(forward.terms)
    )
    return name, op.Sum(*scaled)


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
        provider = state.layout.provider
        forward = plan.trace(True, provider.device, shapes)
        op, interface, names = forward.engine.op, forward.interface, forward.names
        self._spec = spec
        self._targets = {
            n: x.type for n, x in interface.inputs.items() if n not in spec.model_inputs
        }
        self._shares, loss = _shared_loss(forward, plan.dtype)
        self._counters = [names.claim("counter") for _ in forward.counters] * forward.is_random
        interface.inputs |= forward.state | dict(
            zip(self._counters, forward.counters, strict=False)
        )

        self._loss = Buffer(1, plan.dtype, provider)
        results = [(loss, self._loss.view(0, ()))]
        places = state.layout.views(state.gradients)
        for name, g in plan.gradients(forward, loss).items():
            results.append((op.zeros_like(forward.state[name]) if g is None else g, places[name]))
        places = state.statistics_layout.views(state.next_statistics)
        results += [(value, places[name]) for name, value in forward.next_statistics.items()]
        outputs = {names.claim("result"): pair for pair in results}
        interface.outputs = {name: value for name, (value, _) in outputs.items()}
        self.session = Session(export(op, interface), provider, threads, profile_to)
        self._binding = self.session.bind(
            state.inputs(), {n: view for n, (_, view) in outputs.items()}
        )

    def run(self, part: Part, shares: Array, batches_seen: int) -> float:
        feeds = {**part.arrays, self._shares: shares}
        for name, of in self._targets.items():  # only now are all of a target's sizes known
            feeds[name] = self._spec.fitted_target(name, feeds[name], of)
        for name, count in zip(self._counters, (batches_seen, part.first_row), strict=False):
            feeds[name] = np.array(count, INT64)
        self._binding.run_on(feeds)
        return float(self._loss.read()[0])


class EvaluationProgram:
    """Each term's loss, then the right and the counted predictions."""

    def __init__(self, plan: Plan, state: State, threads: int | None) -> None:
        forward = plan.trace(False, state.layout.provider.device)
        op, interface = forward.engine.op, forward.interface
        counts = next(filter(None, (_hits(op, term) for term in forward.terms)), [op.scalar(0)] * 2)
        figures = [
            op.Unsqueeze(op.cast(x, FLOAT64), [0])
            for x in (*(t.value for t in forward.terms), *counts)
        ]
        self._output = forward.names.claim("figures")
        interface.inputs |= forward.state
        interface.outputs = {self._output: op.Concat(*figures, axis=0)}
        session = Session(export(op, interface), state.layout.provider, threads)
        self._binding = session.bind(state.inputs(), {})

    def run(self, arrays: Batch) -> Array:
        figures: Array = self._binding.run_on(arrays, [self._output])[self._output]
        return figures


def _hits(op: Builder, term: Term) -> list[Tensor] | None:
    loss, scores, target = term.loss, term.prediction, term.target
    if target is None:
        return None
    if loss.kind == "bce_with_logits":
        right = op.Equal(scores > 0, target > 0.5)
        return [op.sum(op.cast(right, INT64)), op.Size(target)]
    if not loss.takes_labels and loss.kind != "cross_entropy":
        return None
    labels = target if loss.takes_labels else op.ArgMax(target, axis=-1, keepdims=0)
    counted = ~op.Equal(labels, loss.ignore_index)
    right = counted & op.Equal(op.ArgMax(scores, axis=-1, keepdims=0), labels)
    return [op.sum(op.cast(mask, INT64)) for mask in (right, counted)]


def model_outputs(plan: Plan, forward: Pass) -> dict[str, Tensor]:
    """The model's outputs in the types that its file declares."""
    op, outputs = forward.engine.op, {}
    for entry in plan.model.proto.graph.output:
        y, declared = forward.values[entry.name], entry.type.tensor_type.elem_type
        outputs[entry.name] = op.Cast(y, to=declared) if y.is_float and declared else y
    return outputs


class PredictionProgram:
    def __init__(self, plan: Plan, state: State, threads: int | None) -> None:
        forward = plan.trace(False, state.layout.provider.device)
        interface = forward.interface
        interface.inputs = {
            x.name: interface.inputs[x.name] for x in plan.model.inputs
        } | forward.state
        interface.outputs = model_outputs(plan, forward)
        self._state = state
        self._session = Session(
            export(forward.engine.op, interface), state.layout.provider, threads
        )
        # A binding takes only tensors of numbers, and a classifier may give text or maps.
        values = [*interface.inputs.values(), *interface.outputs.values()]
        plain = all(y.dtype.kind in "biuf" and not y.type.sequence for y in values)
        self._binding = self._session.bind(state.inputs(), {}) if plain else None

    def run(self, arrays: Batch) -> dict[str, Array]:
        if self._binding is None:
            return self._session.run(arrays | self._state.values())
        results = self._binding.run_on(arrays, self._session.outputs)
        return {name: np.array(y) for name, y in results.items()}
