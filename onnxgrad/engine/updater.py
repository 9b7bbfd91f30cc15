"""The last stage of a step: passes over all weights, each run in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

from ..compile.cpu.library.passes import use_chains
from ..compile.cpu.scaled_sums import fuse_scaled_sums
from ..convert.exporter import Interface, export
from ..graph.builder import Builder
from ..graph.types import FLOAT32, FLOAT64, Symbol, Type
from ..runtime.library import library_for
from ..runtime.providers import CPU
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
        return sum_of_squares(self._state.gradients, self._state.layout.provider, self._threads)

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
        library = library_for(state.layout.provider) if state.layout.dtype == FLOAT32 else None
        if state.layout.provider.name == CPU and not library:
            fuse_scaled_sums(op, new.values(), set(old.values()))
        coefficients = Coefficients(op, new.values(), done, [rate, norm], state.layout)
        results = {f"new_{name}": y for name, y in new.items()}
        inputs = old | coefficients.values
        if library:
            use_chains(op, library, new.values(), inputs.values(), self._threads)
        graph = export(op, Interface(inputs, results))
        in_place = vectors | {f"new_{name}": vectors[name] for name in new}
        where = state.layout.provider, self._threads, library, state.layout.spans(cohort.weights)
        return coefficients, sweep_over(graph, in_place, coefficients.views, *where)
