"""The loss and the metrics of a data set, with the trainer's current weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, TypeAlias

from ..compile.target import Purpose
from ..errors import DataError
from ..graph.types import Array
from ..objectives.objective import Objective
from ..rows.batches import Batch
from ..rows.parts import Part
from ..runtime.session import Binding
from .cutter import Cutter
from .ranks import Group
from .state import State
from .step import Step, StepGraph
from .tally import COUNTS, Tally

Found: TypeAlias = list[tuple[Part, Array]]  # the sums and counts of each part of a batch


class Evaluator:
    def __init__(self, step: Step, state: State, threads: int | None) -> None:
        self._step, self._state, self._threads = step, state, threads

    @cached_property
    def _program(self) -> tuple[Binding, str]:
        graph, state = StepGraph(self._step, training=False), self._state
        output = graph.names.claim("figures")
        graph.interface.outputs = {output: graph.sums_and_counts()}
        session = state.session(graph.op, graph.interface, Purpose.EVALUATION, self._threads)
        return session.bind(state.inputs(), {}), output

    def sums_and_counts(self, arrays: Batch) -> Array:
        binding, output = self._program
        found: Array = binding.run_on(arrays, [output])[output]
        return found

    def run(self, given: Any, cutter: Cutter) -> Found:
        batch = cutter.spec.conformed(given)
        cutter.spec.check_labels(batch)
        parts = cutter.parts(batch, training=False, among_others=True)
        return [(part, self.sums_and_counts(part.arrays)) for part in parts]


def means_over(
    batches: Iterable[Any], run: Callable[[Any], Found], objective: Objective, group: Group
) -> dict[str, float]:
    tally, optional = Tally(objective.figures | objective.evaluated_only), objective.evaluated_only
    found, seen = tally.zeros(), False
    with group.failing_together():
        for given in batches:
            found, seen = sum((tally.of(*each) for each in run(given)), found), True
    if not seen:
        raise DataError("the data gave no batches")
    found = group.total(found)
    nothing_counted = optional if optional and not found[COUNTS, -1] else {}
    return {name: mean for name, mean in tally.means(found).items() if name not in nothing_counted}
