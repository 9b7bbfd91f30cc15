"""The first stages of a step that runs in stages: counting, and the gradients of one part."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..compile.target import Purpose
from ..graph.types import FLOAT64, Array, Type
from ..objectives.objective import LOSS
from ..rows.parts import Part
from .bound_graph import BoundGraph
from .state import State
from .step import Shapes, Step, StepGraph


class GradientProgram:
    """Writes a part's gradients into the state's buffer."""

    def __init__(
        self,
        step: Step,
        state: State,
        shapes: Shapes | None,
        threads: int | None,
        profile_to: Path | None = None,
    ) -> None:
        bound = self._bound = BoundGraph(step, state, shapes)
        graph = bound.graph
        shares = graph.op.placeholder(Type(FLOAT64, (len(graph.figures[LOSS]),)))
        self._shares = bound.fed(shares)
        bound.write(graph.gradients(shares)[1], state.layout.views(state.gradients))
        self._figures = bound.result(graph.sums_and_counts())
        bound.start(threads, profile_to)
        self.session = bound.session

    def run(self, part: Part, shares: Array) -> Array:
        """`shares` is the part's weight in each term of the loss. Returns the sums and counts."""
        self._bound.binding.run_on(
            part.arrays | self._bound.counts(part.first_row) | {self._shares: shares}
        )
        return self._figures.read().reshape(2, -1).copy()


class CountingProgram:
    """Tells how much each part weighs in each term of the loss, before any gradient is taken."""

    def __init__(self, step: Step, state: State, threads: int | None) -> None:
        # A count of elements grows with the rows. One of labels has to be worked out.
        self._counted = np.array(
            [
                term.count_of in step.objective.from_values or bool(term.least or term.extra)
                for term in step.objective.figures[LOSS]
            ]
        )
        if self._counted.any():
            graph = StepGraph(step, training=False)
            own = (
                term.count_of
                for term, counted in zip(graph.figures[LOSS], self._counted, strict=True)
                if counted and term.count_of is not None
            )
            self._output = graph.names.claim("counts")
            graph.interface.outputs = {self._output: graph.as_vector(own)}
            session = state.session(graph.op, graph.interface, Purpose.EVALUATION, threads)
            self._binding = session.bind(state.inputs(), {})

    def run(self, part: Part) -> Array:
        weights = np.full(len(self._counted), float(part.rows))
        if self._counted.any():
            weights[self._counted] = (
                self._binding.run_on(part.arrays, [self._output])[self._output] / part.copies
            )
        return weights
