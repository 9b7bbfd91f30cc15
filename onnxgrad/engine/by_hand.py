"""A step in two halves, with the gradients in the user's hands between them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import NonFiniteError
from ..graph.names import quoted
from ..graph.types import Array
from .interrupts import interrupts_deferred
from .optim.groups import Cohort
from .state import State
from .stepper import Stepper
from .updater import Updater
from .watch import WeightWatch


class ByHand:
    """It needs no stepper to update, so a server that never sees a batch can use it."""

    def __init__(self, state: State, cohorts: Sequence[Cohort], threads: int | None) -> None:
        self._state, self._updater = state, Updater(state, cohorts, threads)
        self.watch = WeightWatch(state, threads)

    def gradients(self, stepper: Stepper, batch: Any) -> tuple[float, dict[str, Array]]:
        state, loss = self._state, stepper.leave_gradients(batch)
        state.waiting_statistics = state.batches, state.next_statistics.read().copy()
        found = state.layout.read(state.gradients)
        return loss, {name: np.array(g, order="C") for name, g in found.items()}

    def apply(self, gradients: Mapping[str, Array]) -> None:
        state = self._state
        state.layout.write(state.gradients, gradients)
        norm = self._updater.gradient_norm()
        if not math.isfinite(norm):
            spoilt = [name for name, g in gradients.items() if not np.isfinite(g).all()]
            what = f"of {quoted(spoilt, 3)} is not finite" if spoilt else "overflows"
            raise NonFiniteError(f"the gradient {what}. The weights are as they were")
        with interrupts_deferred():
            self._updater.update(norm)
            if state.waiting_statistics and state.waiting_statistics[0] == state.batches:
                state.statistics.write(state.waiting_statistics[1])
            state.batches += 1
        self.watch.check_if_due()
