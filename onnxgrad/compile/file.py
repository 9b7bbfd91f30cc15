"""A file as the target: standard operators only, in forms that any provider runs."""

from __future__ import annotations

from collections.abc import Sequence

from .common_passes import avoid_pool_indices, expand_weights_late
from .target import Graph, Pass, Purpose, Target


class FileTarget(Target):
    def __init__(self, built_for: Target | None = None, last: Sequence[Pass] = ()) -> None:
        """`built_for` chose the forms of a training step, and `last` runs after all other passes."""
        super().__init__()
        self._built_for, self._last = built_for or Target(), last

    def passes(self, graph: Graph) -> Sequence[Pass]:
        if graph.purpose is Purpose.DERIVATIVES:
            return [avoid_pool_indices]
        forms = self._built_for.for_files() if graph.purpose is Purpose.TRAINING else ()
        return [*forms, avoid_pool_indices, expand_weights_late, *self._last]
