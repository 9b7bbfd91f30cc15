"""Noticing weights that an update has made NaN or infinite.

The loss need not show them: it may never read such a row, and Relu or Max can hide a NaN.
"""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from ..errors import NonFiniteError
from ..graph.names import quoted
from ..runtime.sweeps import Sweep
from .state import State
from .sweeps import sum_of_squares

_MOST_UNCHECKED_IF_INFINITE = 16


class WeightWatch:
    def __init__(self, state: State, threads: int | None) -> None:
        self._state, self._threads = state, threads
        self._checked_at, self._gap = state.step, 1

    def check_if_due(self) -> None:
        """At growing gaps, up to the target's longest, since most faults come early."""
        if self._state.step - self._checked_at >= self._gap:
            self._gap = 1
            self.check()
            most = self._state.layout.target.most_unchecked_updates
            # With infinite weights from the file, a check reads every weight back to the host.
            most = max(most, _MOST_UNCHECKED_IF_INFINITE) if self._state.infinite_at_first else most
            self._gap = min(self._state.step, most)

    def check(self) -> None:
        state = self._state
        if not math.isfinite(self._squares.run()):  # large weights alone can also cause this
            spoilt = [
                name
                for name, x in state.layout.read(state.weights).items()
                if np.isnan(x).any() or (name not in state.infinite_at_first and np.isinf(x).any())
            ]
            if spoilt:
                raise NonFiniteError(
                    f"non-finite value by step {state.step}: an update has left NaN or infinity in"
                    f" {quoted(spoilt, 3)}; go back to a checkpoint, and try a lower learning rate"
                    " or a larger eps"
                )
        self._checked_at = state.step

    @cached_property
    def _squares(self) -> Sweep:
        return sum_of_squares(
            self._state.weights, self._state.layout.target.provider, self._threads
        )
