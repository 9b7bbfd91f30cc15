"""One training step: the parts of a batch, the ranks, accumulation and the update."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import DataError, NonFiniteError
from ..graph.names import quoted
from .batches import Batch, BatchSpec, Part
from .group import Group
from .plan import Plan, Shapes
from .programs import GradientProgram
from .state import State
from .updating import Accumulator, Updater
from .whole_step import WholeStepProgram

# The first shapes seen get a session of their own, and later ones share a general one. The
# list is never reordered and is checkpointed, since the two kinds round differently.
MOST_SPECIALIZED = 2
MOST_WHOLE_STEP_VALUES = 1 << 19

Signature = tuple[tuple[int, ...], ...]


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends, so that it never splits an update."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if caught:
            signal.raise_signal(signal.SIGINT)


class Stepper:
    def __init__(
        self,
        plan: Plan,
        spec: BatchSpec,
        state: State,
        updater: Updater,
        group: Group,
        accumulate: int,
        threads: int | None,
    ) -> None:
        self.plan, self.spec, self.state, self.group = plan, spec, state, group
        self.accumulate, self.threads, self._updater = accumulate, threads, updater
        self.specialized: list[Signature] = []
        self.update_seconds: float | None = None
        self._programs: dict[Signature | None, GradientProgram] = {}
        self._whole_steps: dict[Signature | None, WholeStepProgram] = {}
        self._latest: WholeStepProgram | None = None
        small = state.weights.size <= MOST_WHOLE_STEP_VALUES
        on_cpu = state.layout.provider.memory == "cpu"
        # A built-in loss stops the run on a bad label, and the ordinary path then explains it.
        guarded = all(isinstance(loss.kind, str) or not loss.takes_labels for loss in plan.losses)
        self._takes_whole_steps = small and on_cpu and guarded and accumulate == group.size == 1

    @cached_property
    def accumulated(self) -> Accumulator:
        """The sum over the batches since the last update."""
        return Accumulator(self.state, self.threads)

    @cached_property
    def _over_parts(self) -> Accumulator:
        return Accumulator(self.state, self.threads)

    def restart(self, plan: Plan, specialized: list[Signature]) -> None:
        if plan.seed != self.plan.seed or specialized[: len(self.specialized)] != self.specialized:
            self._programs.clear()
            self._whole_steps.clear()
        self.plan, self.specialized, self._latest = plan, specialized, None

    def step(self, given: Any) -> float:
        # Checking a batch takes a fifth of a small model's step, so a like one skips that.
        loss = self._latest.run_alike(given) if self._latest and type(given) is dict else None
        if loss is not None:
            return loss
        batch, spec = self.spec.conformed(given), self.spec
        fits = spec.fixed_rows in (None, spec.rows(batch))
        if self._takes_whole_steps and fits and not self.state.pending:
            self._latest = self._whole_step_program(self._key(batch))
            loss = self._latest.run(batch)
        return self._step_in_stages(batch) if loss is None else loss

    def _step_in_stages(self, batch: Batch) -> float:
        state, spec = self.state, self.spec
        spec.check_labels(batch)
        parts = list(spec.parts(batch, self.group.rank, self.group.size))
        loss = self._gradients(parts, batch)
        started = time.perf_counter()
        norm = self._updater.gradient_norm()
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise self._non_finite(loss, batch)
        with interrupts_deferred():
            state.keep_statistics()
            state.batches += 1
            if self.accumulate == 1 and not state.pending:
                self._updater.update(norm, 1)
            else:
                self.accumulated.add()
                state.pending += 1
                if state.pending >= self.accumulate:
                    self.flush()
        self.update_seconds = time.perf_counter() - started
        return loss

    def flush(self) -> None:
        """Update from the batches accumulated so far, however few."""
        if self.state.pending:
            with interrupts_deferred():
                self.accumulated.take()
                self._updater.update(self._updater.gradient_norm(), self.state.pending)
                self.state.pending = 0

    def _gradients(self, parts: list[Part], batch: Batch) -> float:
        """Leave the whole batch's gradients and statistics in the state, and return its loss."""
        state, group, rows = self.state, self.group, self.spec.rows(batch)
        if group.size == 1 and len(parts) == 1:
            return self._run(parts[0], batch)
        loss, statistics = 0.0, np.zeros(state.statistics.size)
        if len(parts) != 1:
            self._over_parts.total.write(0)  # an earlier step may have failed half-way
        for part in parts:
            loss += self._run(part, batch)
            statistics += state.next_statistics.read() * (part.rows / rows)
            if len(parts) != 1:
                self._over_parts.add()
        if len(parts) != 1:
            self._over_parts.take()
        losses, sums, marks = zip(
            *group.gather((loss, statistics, (state.batches, rows))), strict=True
        )
        if len(set(marks)) > 1:
            raise DataError("the ranks are out of step: give all the same data and checkpoint")
        group.sum(state.gradients)
        state.next_statistics.write(sum(sums))
        return float(sum(losses))

    def _run(self, part: Part, batch: Batch) -> float:
        return self._gradient_program(self._key(part.arrays)).run(
            part, self.spec.shares(part, batch)
        )

    def _key(self, batch: Batch) -> Signature | None:
        signature = tuple(batch[name].shape for name in self.spec.model_inputs)
        if signature not in self.specialized and len(self.specialized) < MOST_SPECIALIZED:
            self.specialized.append(signature)
        return signature if signature in self.specialized else None

    def _setting(
        self, key: Signature | None
    ) -> tuple[Plan, State, BatchSpec, Shapes | None, int | None]:
        shapes = None if key is None else dict(zip(self.spec.model_inputs, key, strict=True))
        return self.plan, self.state, self.spec, shapes, self.threads

    def _gradient_program(self, key: Signature | None) -> GradientProgram:
        if key not in self._programs:
            self._programs[key] = GradientProgram(*self._setting(key))
        return self._programs[key]

    def _whole_step_program(self, key: Signature | None) -> WholeStepProgram:
        if key not in self._whole_steps:
            self._whole_steps[key] = WholeStepProgram(*self._setting(key), self._updater)
        return self._whole_steps[key]

    def _non_finite(self, loss: float, batch: Batch) -> NonFiniteError:
        gradients = self.state.layout.read(self.state.gradients)
        spoilt = [name for name, g in gradients.items() if not np.isfinite(g).all()]
        inputs = [n for n, x in batch.items() if x.dtype.kind == "f" and not np.isfinite(x).all()]
        what = (
            f"the loss is {loss}"
            if not math.isfinite(loss)
            else (
                f"the gradient of {quoted(spoilt, 3)} is not finite"
                if spoilt
                else "the gradient overflows"
            )
        )
        hint = f"{quoted(inputs)} holds NaN or infinity" if inputs else "try a lower learning rate"
        return NonFiniteError(
            f"non-finite value at step {self.state.step + 1}: {what}; {hint}."
            " The weights are as they were before this step"
        )
