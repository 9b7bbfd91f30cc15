"""The step graph as a session whose state and results are tied to the trainer's buffers."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..compile.target import Purpose
from ..graph.types import INT64
from ..graph.values import Tensor
from ..rows.batches import Batch
from ..runtime.buffers import HostBuffer, View
from ..runtime.session import Rhythm
from .state import State
from .step import Shapes, Step, StepGraph


class BoundGraph:
    def __init__(self, step: Step, state: State, shapes: Shapes | None) -> None:
        self._state, self.graph = state, StepGraph(step, shapes)
        self.counters = [self.fed(x) for x in self.graph.op.counters if self.graph.is_random]
        self._inputs = state.inputs()
        self._outputs: dict[str, View] = {}

    def fed(self, x: Tensor) -> str:
        name = self.graph.names.claim("input")
        self.graph.interface.inputs[name] = x
        return name

    def read(self, values: Mapping[str, Tensor], places: Mapping[str, View]) -> None:
        self._inputs |= {self.fed(x): places[key] for key, x in values.items()}

    def write(self, values: Mapping[str, Tensor], places: Mapping[str, View]) -> None:
        for key, y in values.items():
            name = self.graph.names.claim("result")
            y.name = None  # under the name that its file gave it, it would be copied to the output
            self.graph.interface.outputs[name], self._outputs[name] = y, places[key]

    def result(self, y: Tensor) -> HostBuffer:
        """A buffer that each run writes `y` to."""
        shape = y.static_shape or ()
        buffer = HostBuffer(int(np.prod(shape)), y.dtype)
        self.write({"": y}, {"": buffer.view(0, shape)})
        return buffer

    def start(
        self, threads: int | None, profile_to: Path | None = None, rhythm: Rhythm = Rhythm.ORDINARY
    ) -> None:
        state, graph = self._state, self.graph
        self.write(graph.next_statistics, state.statistics_layout.views(state.next_statistics))
        self.session = state.session(
            graph.op, graph.interface, Purpose.TRAINING, threads, profile_to, rhythm
        )
        self.binding = self.session.bind(self._inputs, self._outputs)
        del self.graph

    def counts(self, first_row: int) -> Batch:
        """What the noise depends on."""
        counts = zip(self.counters, (self._state.batches, first_row), strict=False)
        return {name: np.array(count, INT64) for name, count in counts}
