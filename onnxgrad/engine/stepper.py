"""Taking a step: choosing how the step graph runs, and putting parts and batches together."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ..errors import DataError, Error, NonFiniteError
from ..graph.garbage import collector_paused
from ..graph.names import quoted
from ..graph.types import Array
from ..objectives.objective import LOSS
from ..rows.batches import Batch, BatchSpec
from ..rows.parts import Part
from .accumulator import Accumulator, Holder
from .cutter import Cutter
from .gradient_program import CountingProgram, GradientProgram
from .interrupts import interrupts_deferred
from .ranks import Group
from .shape_choice import gains_from_exact_shapes, pattern_of
from .single_run import SingleRunProgram
from .state import Signature, State
from .step import Shapes, Step
from .tally import COUNTS, SUMMED, Tally
from .updater import Updater
from .watch import WeightWatch

# The first shapes seen may get a session of their own, and later ones share a general one. The
# list is never reordered and is checkpointed, since the two kinds round differently.
MOST_SPECIALIZED = 2
MOST_SINGLE_RUN_VALUES = 1 << 19
# Stands for a count of 0, so that a penalty beside that mean is not lost if no batch has a label.
_LEAST_COUNT = 1e-12

Program = TypeVar("Program", GradientProgram, SingleRunProgram)


class Stepper:
    def __init__(
        self,
        step: Step,
        cutter: Cutter,
        state: State,
        group: Group,
        accumulate: int,
        threads: int | None,
    ) -> None:
        self.step, self.cutter, self.state, self.group = step, cutter, state, group
        self.spec: BatchSpec = cutter.spec
        self.accumulate, self.threads = accumulate, threads
        self.update_seconds: float | None = None
        self._metrics: dict[str, float] = {}
        self._updater, self._tally = (
            Updater(state, step.cohorts, threads),
            Tally(step.objective.figures),
        )
        self.watch = WeightWatch(state, threads)
        self._gradient_programs: dict[Signature | None, GradientProgram] = {}
        self._single_runs: dict[Signature | None, SingleRunProgram] = {}
        self._latest: SingleRunProgram | None = None
        small = state.weights.size <= MOST_SINGLE_RUN_VALUES and step.target.updates_in_one_run
        self._most_specialized = MOST_SPECIALIZED if gains_from_exact_shapes(step, self.spec) else 0
        self._trusts_shapes, self._failed_half_way = True, False
        self._takes_single_runs = (
            small
            and step.objective.checks_labels
            and accumulate == group.size == len(step.cohorts) == 1
        )

    def take(self, given: Any) -> float:
        """One step. Returns the loss before it."""
        # Checking a batch takes a fifth of a small model's step, so a like one skips that.
        loss = self._latest.run_alike(given) if self._latest and type(given) is dict else None
        if loss is None:
            loss = self._take_checked(given)
        self.watch.check_if_due()
        return loss

    def _take_checked(self, given: Any) -> float:
        loss = None
        batch = self.spec.conformed(given)
        self.cutter.check_axes(batch)
        is_whole = self.spec.fits_whole(batch) and not self.cutter.most_rows(batch)
        if self._takes_single_runs and is_whole and not self.state.pending:
            self._latest = self._program(self._single_runs, SingleRunProgram, batch)
            loss = self._latest.run(batch, given if type(given) is dict else batch)
        if loss is None:
            self._latest = None
            self._metrics = self._take_in_stages(batch)
            loss = self._metrics.pop(LOSS)
        return loss

    @property
    def metrics(self) -> dict[str, float]:
        """Those of the latest step."""
        return self._latest.metrics if self._latest else self._metrics

    def _take_in_stages(self, batch: Batch) -> dict[str, float]:
        state = self.state
        self.spec.check_labels(batch)
        accumulating = self.accumulate > 1 or bool(state.pending)
        parts = self.cutter.parts(batch, training=True, among_others=accumulating)
        shares = self._shares(parts, batch)
        # Terms with different counts are accumulated apart, as their totals are not known yet.
        groups = (
            self._groups
            if accumulating and state.counts is not None
            else [np.ones(len(self._groups[0]), bool)]
        )
        if state.counts and len(groups) == len(state.counts) + 1 and self._has_penalty_apart:
            state.counts = [*state.counts, 0.0]  # a checkpoint may have it in the first sum
        if state.counts and len(state.counts) != len(groups):
            raise DataError(
                "the checkpoint is in the middle of accumulating gradients of another loss"
            )
        for index, group in enumerate(groups):
            if index:
                self._holders[index - 1].put_aside()
            found = self._gradients(parts, [each * group for each in shares], batch)
            started = time.perf_counter()
            figures, norm = self._tally.means(found), self._updater.gradient_norm()
            if not (math.isfinite(figures[LOSS]) and math.isfinite(norm)):
                self.watch.check()
                raise self._non_finite(figures[LOSS], batch)
        with interrupts_deferred():
            if accumulating:
                self._accumulate(found)
            else:
                self._updater.update(norm)
            state.keep_statistics()
            state.batches += 1
            if state.pending >= self.accumulate:
                self.flush()
        self.update_seconds = time.perf_counter() - started
        return figures

    def leave_gradients(self, given: Any) -> float:
        """Fill the state's gradients and next statistics, and update nothing. Returns the loss."""
        batch = self.spec.conformed(given)
        self.spec.check_labels(batch)
        parts = self.cutter.parts(batch, training=True)
        return self._tally.means(self._gradients(parts, self._shares(parts, batch), batch))[LOSS]

    @cached_property
    def _groups(self) -> list[Array]:
        """Masks of the loss's terms that share a count.

        A penalty on the weights counts once in any weighted mean, so it joins the first plain one.
        """
        terms = self.step.objective.figures[LOSS]
        penalty = np.array([term.total not in self.step.objective.from_batch for term in terms])
        groups = list(np.eye(len(terms), dtype=bool)[~penalty])
        if self._has_penalty_apart:
            return [*groups, penalty]
        host = next((k for k, g in enumerate(groups) if terms[g.argmax()].is_plain_mean), None)
        return [group | penalty if k == host else group for k, group in enumerate(groups)]

    @cached_property
    def _has_penalty_apart(self) -> bool:
        objective = self.step.objective
        terms = objective.figures[LOSS]
        has_penalty = any(term.total not in objective.from_batch for term in terms)
        return has_penalty and not any(term.is_plain_mean for term in terms)

    def _divisors(self, counts: Sequence[float]) -> list[float]:
        """Of each group, if it has this count."""
        places = [int(group.argmax()) for group in self._groups]
        each = np.zeros(len(self._groups[0]))
        each[places] = counts
        return [float(x) or _LEAST_COUNT for x in self._tally.divisors(each)[places]]

    @cached_property
    def _accumulators(self) -> list[Accumulator]:
        return [
            Accumulator(self.state, total, self.threads)
            for total in self.state.sums(len(self._groups))
        ]

    @cached_property
    def _holders(self) -> list[Holder]:
        return [Holder(self.state) for _ in self._groups[1:]]

    def _accumulate(self, found: Array) -> None:
        """The gradient buffer holds the last group's gradient, and the holders the others'."""
        state = self.state
        if state.counts is None:
            self._accumulators[0].add()
        else:
            places = [group.argmax() for group in self._groups]
            earlier, is_sum = (
                np.array(state.counts or [0.0] * len(places)),
                found[SUMMED, places] != 0,
            )
            # A plain sum is divided by what each of its batches was multiplied by.
            counts = np.where(is_sum, np.where(earlier, earlier, 1), found[COUNTS, places])
            factors = self._divisors(counts.tolist())
            self._accumulators[-1].add(factors[-1])
            for accumulator, factor, holder in zip(
                self._accumulators, factors, self._holders, strict=False
            ):
                holder.bring_back()
                accumulator.add(factor)
            counts = np.where(counts, counts, _LEAST_COUNT)
            state.counts = np.where(is_sum, counts, earlier + counts).tolist()
        state.pending += 1

    def flush(self) -> None:
        """Update from the batches accumulated so far, however few."""
        state = self.state
        if not state.pending:
            return
        with interrupts_deferred():
            first, *others = self._accumulators
            is_whole = len(state.counts or ()) == len(self._groups)
            counts = (
                self._divisors(state.counts or ()) if is_whole else state.counts or [state.pending]
            )
            for accumulator, count in zip(others, counts[1:], strict=False):
                accumulator.take(1 / count)
                first.add(counts[0])
            first.take(1 / counts[0])
            self._updater.update(self._updater.gradient_norm())
            state.pending, state.counts = 0, []

    def _shares(self, parts: list[Part], batch: Batch) -> list[Array]:
        """How much each part weighs in each term of the whole batch's loss."""
        if self.group.size == 1 and len(parts) == 1 and parts[0].copies == 1:
            return [np.ones(len(self._groups[0]))]
        with self.group.failing_together():
            weights = [self._counting.run(part) for part in parts]
        own = sum(weights, np.zeros(len(self._groups[0])))
        totals, marks = zip(
            *self.group.gather((own, (self.state.batches, self.spec.rows(batch)))), strict=True
        )
        if len(set(marks)) > 1:
            raise DataError("the ranks are out of step: give all the same data and checkpoint")
        total = self._tally.divisors(np.sum(totals, axis=0))
        shares = [
            self._tally.divisors(each * part.copies) / part.copies / np.where(total != 0, total, 1)
            for part, each in zip(parts, weights, strict=True)
        ]
        for part, share in zip(parts, shares, strict=True):
            share[np.flatnonzero(part.summed[: len(share)])] = 1 / part.copies
        return shares

    @cached_property
    def _counting(self) -> CountingProgram:
        return CountingProgram(self.step, self.state, self.threads)

    @cached_property
    def _over_parts(self) -> Accumulator:
        return Accumulator(self.state, self.state.layout.buffer(), self.threads)

    def _gradients(self, parts: list[Part], shares: list[Array], batch: Batch) -> Array:
        """Leave the batch's gradients and statistics in the state. Returns its sums and counts."""
        state, group, rows = self.state, self.group, self.spec.rows(batch)
        found, statistics = self._tally.zeros(), np.zeros(state.statistics.size)
        is_whole = len(parts) == group.size == 1
        if self._failed_half_way:
            self._over_parts.total.write(0)
        self._failed_half_way = len(parts) != 1
        with group.failing_together():
            for part, share in zip(parts, shares, strict=True):
                program = self._program(self._gradient_programs, GradientProgram, part.arrays)
                found += self._tally.of(part, program.run(part, share))
                if not is_whole:
                    statistics += state.next_statistics.read() * (part.rows / rows)
                if len(parts) != 1:
                    self._over_parts.add()
        if len(parts) != 1:
            self._over_parts.take()
        self._failed_half_way = False
        if is_whole:
            return found
        found, statistics = group.total(found), group.total(statistics)
        group.sum(state.gradients)
        state.next_statistics.write(statistics)
        return found

    def _program(
        self, built: dict[Signature | None, Program], kind: type[Program], batch: Batch
    ) -> Program:
        state, signature = self.state, tuple(array.shape for array in batch.values())
        # An older checkpoint lists no targets, so what it lists is the start of a signature.
        key = next((each for each in state.specialized if signature[: len(each)] == each), None)
        is_new = key is None and len(state.specialized) < self._most_specialized
        is_general = key is None and not is_new
        if is_new:
            key = signature
        elif is_general and self._trusts_shapes:
            key = pattern_of(
                signature, {name: self.spec.types[name] for name in batch}, state.pattern
            )
        if key not in built:
            if is_general:  # the session of a narrower pattern is not needed again
                for old in [each for each in built if each not in state.specialized]:
                    del built[old]
            shapes: Shapes | None = None if key is None else dict(zip(batch, key, strict=False))
            try:
                with collector_paused():
                    built[key] = kind(self.step, state, shapes, self.threads)
            except Error:
                if key is None or key in state.specialized:
                    raise
                if not self._has_branches:
                    # A graph for any shapes fails only as it runs, and then names the wrong input.
                    general = GradientProgram(self.step, state, None, self.threads)
                    general.run(Part(batch, 0, 1), np.ones(len(self._groups[0])))
                    raise
                # These shapes may be wrong only for a branch that this batch does not take.
                self._most_specialized, self._trusts_shapes = 0, False
                return self._program(built, kind, batch)
        if is_new:
            state.specialized.append(signature)
        elif is_general:
            state.pattern = key
        return built[key]

    @cached_property
    def _has_branches(self) -> bool:
        models = (network.model for network in self.step.networks.values())
        return any(len(model.graphs) > 1 for model in models)

    def _non_finite(self, loss: float, batch: Batch) -> NonFiniteError:
        gradients = self.state.layout.read(self.state.gradients)
        spoilt = [name for name, g in gradients.items() if not np.isfinite(g).all()]
        inputs = [n for n, x in batch.items() if x.dtype.kind == "f" and not np.isfinite(x).all()]
        if not math.isfinite(loss):
            what = f"the loss is {loss}"
        else:
            what = (
                f"the gradient of {quoted(spoilt, 3)} is not finite"
                if spoilt
                else "the gradient overflows"
            )
        hint = f"{quoted(inputs)} holds NaN or infinity" if inputs else "try a lower learning rate"
        return NonFiniteError(
            f"non-finite value at step {self.state.step + 1}: {what}; {hint}."
            " The weights are as they were before this step"
        )
