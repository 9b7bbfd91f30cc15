"""The loss and the metrics of a data set, with the trainer's current weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from ..data.parts import Part
from ..errors import DataError
from ..graph.types import Array
from ..objectives.tracing import Objective
from ..step.graph import Step, StepGraph
from .cutting import Cutter
from .group import Group
from .sessions import step_session
from .state import State
from .tally import Tally

Found: TypeAlias = list[tuple[Part, Array]]  # the sums and counts of each part of a batch


class Evaluator:
    def __init__(self, step: Step, state: State, threads: int | None) -> None:
        graph = StepGraph(step, training=False)
        self._output = graph.names.claim("figures")
        graph.interface.outputs = {self._output: graph.sums_and_counts()}
        session = step_session(graph.op, graph.interface, state, threads, training=False)
        self._binding = session.bind(state.inputs(), {})

    def run(self, given: Any, cutter: Cutter) -> Found:
        batch = cutter.spec.conformed(given)
        cutter.spec.check_labels(batch)
        return [
            (part, self._binding.run_on(part.arrays, [self._output])[self._output])
            for part in cutter.parts(batch, training=False)
        ]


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
    nothing_counted = optional if optional and not found[1, -1] else {}
    return {name: mean for name, mean in tally.means(found).items() if name not in nothing_counted}
