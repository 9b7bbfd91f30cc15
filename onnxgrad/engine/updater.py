"""The last stage of a step: passes over all weights, each run in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

from ..compile.target import Graph, Purpose, compile
from ..convert.exporter import Interface
from ..graph.builder import Builder
from ..graph.types import FLOAT64, Symbol, Type
from ..runtime.sweeps import Sweep
from .coefficients import Coefficients
from .optim.groups import Cohort
from .optim.update import Scalars
from .state import State
from .sweeps import sum_of_squares, sweep_over


class Updater:
    """Applies the step's update to the gradient buffer."""

    def __init__(self, state: State, cohorts: Sequence[Cohort], threads: int | None) -> None:
        self._state, self._cohorts, self._threads = state, cohorts, threads

    def gradient_norm(self) -> float:
        """Not finite if any gradient is not."""
        return math.sqrt(self._measure.run())

    @cached_property
    def _measure(self) -> Sweep:
        return sum_of_squares(
            self._state.gradients, self._state.layout.target.provider, self._threads
        )

    def update(self, norm: float) -> None:
        step = self._state.step
        # A rate may be the user's function and may fail, so all are known before a weight changes.
        for cohort, (coefficients, _) in zip(self._cohorts, self._sweeps, strict=True):
            coefficients.set(step, cohort.update.optimizer.rate_after(step), norm)
        for _, sweep in self._sweeps:
            sweep.run()
        self._state.step += 1

    @cached_property
    def _sweeps(self) -> list[tuple[Coefficients, Sweep]]:
        return [self._sweep(cohort) for cohort in self._cohorts]

    def _sweep(self, cohort: Cohort) -> tuple[Coefficients, Sweep]:
        op, state = Builder(), self._state
        done, rate, norm = (op.placeholder(Type(FLOAT64, ())) for _ in Scalars._fields)
        vectors = state.vectors(cohort.update.optimizer.slots)
        piece = Type(state.layout.dtype, (Symbol.fresh(),))
        old = {name: op.placeholder(piece) for name in vectors}
        new = cohort.update(op, old, Scalars(done, rate, norm))
        target, dtype = state.layout.target, state.layout.dtype
        target.fuse_update(op, new.values(), old.values(), dtype)
        coefficients = Coefficients(op, new.values(), done, [rate, norm], state.layout)
        interface = Interface(old | coefficients.values, {f"new_{n}": y for n, y in new.items()})
        graph = Graph(op, interface, Purpose.UPDATE, threads=self._threads, dtype=dtype)
        in_place = vectors | {f"new_{name}": vectors[name] for name in new}
        where = (
            target.provider,
            self._threads,
            target.library(graph),
            state.layout.spans(cohort.weights),
        )
        return coefficients, sweep_over(
            compile(graph, target).model, in_place, coefficients.views, *where
        )
