"""The loss and the gradients that each row of a batch would give alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ..compile.target import Purpose
from ..errors import DataError, UnsupportedError, UsageError, notify
from ..graph.garbage import collector_paused
from ..graph.types import INT64, Array
from ..graph.values import Tensor
from ..objectives.objective import LOSS
from ..objectives.row_weights import SAMPLE_WEIGHT
from ..rows.batches import Batch, BatchSpec
from ..rows.tracker import Meeting
from .cutter import Cutter
from .evaluator import Evaluator
from .per_row import PerRowGraph
from .row_proofs import RowLayout
from .step import StepGraph
from .stepper import Stepper

MOST_BYTES = 16 << 30
_MOST_SESSIONS = 4

# From the arrays of some rows and the number of the first: the losses, and then each gradient.
Program: TypeAlias = Callable[[Batch, int], list[Array]]


def _fixed_rows_of_objective(spec: BatchSpec) -> int | None:
    """Those of a model that the objective passes an array to."""
    sizes = ((spec.types[name].shape or (None,))[0] for name in spec.with_rows)
    return next((size for size in sizes if isinstance(size, int)), None) if spec.closed else None


class PerSample:
    def __init__(self, stepper: Stepper) -> None:
        objective = stepper.step.objective
        only_loss = replace(objective, figures={LOSS: objective.figures[LOSS]}, evaluated_only={})
        self._step = replace(stepper.step, objective=only_loss)  # rows may meet in a metric
        self._state, self._spec, self._threads = stepper.state, stepper.spec, stepper.threads
        if size := _fixed_rows_of_objective(self._spec):
            self._spec = self._spec.fixed_at(size)
        figures = Evaluator(self._step, self._state, self._threads).sums_and_counts
        runs = replace(stepper.cutter.runs, figures=figures)
        self._cutter = Cutter(self._step, self._spec, stepper.group, runs)
        self._programs: dict[object, tuple[int, Program]] = {}  # by the shapes of one row
        self._one_at_a_time = False
        self._is_tried = objective.built_in

    def run(self, given: Any) -> tuple[Array, dict[str, Array]]:
        spec, layout = self._spec, self._state.layout
        if SAMPLE_WEIGHT in spec.defaults and isinstance(given, Mapping) and SAMPLE_WEIGHT in given:
            raise UsageError(
                f"'{SAMPLE_WEIGHT}' cancels in the mean of one row: leave it out, and weigh the"
                " per-sample gradients yourself"
            )
        if spec.with_rows and not spec.rows(spec.as_arrays(given)):  # as Poisson sampling may draw
            none = {name: np.zeros((0, *x), layout.dtype) for name, x in layout.shapes.items()}
            return np.zeros(0, layout.dtype), none
        batch = spec.conformed(given)
        spec.check_labels(batch)
        self._check_rows(batch)
        rows = spec.rows(batch)
        if rows * layout.size * layout.dtype.itemsize > MOST_BYTES:
            raise DataError(
                f"the gradients of {rows} rows are past the limit of {MOST_BYTES >> 30} GiB:"
                " use smaller batches, or train fewer weights"
            )
        found = self._in_runs(batch, rows)
        if not (self._is_tried or self._one_at_a_time or rows == 1):
            self._is_tried = True
            if not self._matches_a_row_alone(found, batch):
                self._slow_down("the one pass for all rows does not give what a row gives alone")
                self._programs.clear()
                found = self._in_runs(batch, rows)
        losses, *gradients = found
        return losses, dict(zip(self._step.weights, gradients, strict=True))

    def _matches_a_row_alone(self, found: list[Array], batch: Batch) -> bool:
        """A user's objective may join rows in a way that the proof overlooks."""
        size = self._spec.fixed_rows or 1
        copies = self._spec.take(batch, np.zeros(size, int))
        graph, results = self._for_copies_of_a_row(copies, batch)
        if graph.is_random:
            return True
        alone = self._program(graph, results)(copies, 0)
        largest = max(np.abs(y).max(initial=0) for y in alone[1:])
        return all(
            np.allclose(x[0], y[0], 0, 0.02 * np.abs(y).max(initial=0) + 1e-4 * largest, True)
            for x, y in zip(found, alone, strict=True)
        )

    def _for_copies_of_a_row(self, copies: Batch, batch: Batch) -> tuple[StepGraph, list[Tensor]]:
        graph = StepGraph(self._step, {name: x.shape for name, x in copies.items()})
        # A plain sum over copies of one row is that many times the row's.
        shares = np.ones(len(graph.figures[LOSS]))
        shares[np.flatnonzero(self._cutter.cut_of(batch).summed)] = 1 / self._spec.rows(copies)
        loss, gradients = graph.gradients(graph.op.constant(shares))
        return graph, [graph.op.Unsqueeze(y, [0]) for y in (loss, *gradients.values())]

    def _check_rows(self, batch: Batch) -> None:
        trouble = self._cutter.cut_of(batch).trouble
        if trouble and trouble.kind is not Meeting.UNKNOWN:
            raise UsageError(f"a row has no gradient of its own, since {trouble}")
        self._spec.check_rows(batch)
        if trouble:
            self._slow_down(str(trouble))

    def _slow_down(self, reason: str) -> None:
        if not self._one_at_a_time:
            notify(f"per-sample gradients are computed one row at a time: {reason}")
        self._one_at_a_time = True

    def _in_runs(self, batch: Batch, rows: int) -> list[Array]:
        """A session serves any number of rows: the last run is filled up with copies of a row."""
        size, program = self._program_for(batch, rows)
        if size == rows and not self._one_at_a_time:
            return program(batch, 0)
        results: list[Array] = []
        gain = 1 if self._one_at_a_time else size
        for first in range(0, rows, gain):
            own = min(gain, rows - first)
            found = program(
                self._spec.take(batch, first + np.minimum(np.arange(size), own - 1)), first
            )
            results = results or [np.empty((rows, *x.shape[1:]), x.dtype) for x in found]
            for whole, x in zip(results, found, strict=True):
                whole[first : first + own] = x[:own]
        return results

    def _program_for(self, batch: Batch, rows: int) -> tuple[int, Program]:
        spec = self._spec
        key = tuple(x.shape for x in spec.take(batch, np.zeros(1, int)).values())
        size, program = self._programs.pop(key, (0, None))
        is_free = not (self._one_at_a_time or spec.fixed_rows)
        if program is None or (is_free and not size / 4 <= rows <= size * 4):
            with collector_paused():
                size, program = self._built(batch, rows)
        self._programs[key] = size, program
        if len(self._programs) > _MOST_SESSIONS:
            del self._programs[next(iter(self._programs))]
        return size, program

    def _built(self, batch: Batch, rows: int) -> tuple[int, Program]:
        spec = self._spec
        size = spec.fixed_rows or (1 if self._one_at_a_time else rows)
        copies = spec.take(batch, np.zeros(size, int))
        if size == 1 or self._one_at_a_time:
            return size, self._program(*self._for_copies_of_a_row(copies, batch))
        shapes = {name: x.shape for name, x in copies.items()}
        try:
            found = PerRowGraph(
                self._step, RowLayout(shapes, spec.with_rows, spec.fixed_rows), size
            )
        except UnsupportedError as error:
            self._slow_down(str(error))
            self._programs.clear()
            return self._built(batch, rows)
        return size, self._program(found.graph, [found.losses, *found.gradients.values()])

    def _program(self, graph: StepGraph, results: list[Tensor]) -> Program:
        state, interface = self._state, graph.interface
        counters = [graph.names.claim("counter") for _ in graph.op.counters if graph.is_random]
        interface.inputs |= dict(zip(counters, graph.op.counters, strict=False))
        interface.outputs = {graph.names.claim("result"): y for y in results}
        session = state.session(graph.op, interface, Purpose.TRAINING, self._threads)
        binding, names = session.bind(state.inputs(), {}), list(interface.outputs)

        def run(arrays: Batch, first_row: int) -> list[Array]:
            counts = zip(counters, (state.batches, first_row), strict=False)
            feeds = arrays | {name: np.array(count, INT64) for name, count in counts}
            return list(binding.run_on(feeds, names).values())

        return run
