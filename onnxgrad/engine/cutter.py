"""Making batches of arrays, and parts of a batch, only in ways that the graph allows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..errors import DataError, Error, UsageError, notify
from ..graph.types import Array
from ..model.opened import ALONE
from ..objectives.attacher import Target
from ..objectives.batch import RowAxis
from ..objectives.objective import LOSS
from ..rows.batches import Batch, BatchSpec, RowOrder
from ..rows.parts import Part, parts_of
from ..rows.tracker import Meeting, Trouble
from .ranks import Group
from .row_axes import choose_axes, order_of
from .row_proofs import Cut, RowLayout, rows_in_step
from .step import Shapes, Step, StepGraph
from .tally import Tally
from .trials import parts_against_whole, rows_stay_apart

# Rows that meet are evaluated in one run, up to these sizes. A token counts as a vector.
_MOST_VALUES_AT_ONCE, _VALUES_OF_A_TOKEN, _MOST_ROWS_IN_PAIRS = 1 << 25, 512, 8192
_SEEN_IN_A_TRIAL = Trouble(Meeting.POOLED, "the objective, whose parts did not add up to the whole")


@dataclass(frozen=True)
class Runs:
    """Ways to run some rows in evaluation mode, for a trial."""

    figures: Callable[[Batch], Array]
    outputs: Callable[[Batch], Mapping[str, Any]]  # of the one model of a named loss


class Cutter:
    """Each proof is made once, and only when something is about to be cut or added up."""

    def __init__(
        self,
        step: Step,
        spec: BatchSpec,
        group: Group,
        runs: Runs,
        accumulate: int = 1,
        joins_any_batches: bool = False,
    ) -> None:
        """A run from an earlier release's checkpoint `joins_any_batches`, as it did there."""
        self._step, self.spec, self._group, self.runs = step, spec, group, runs
        self._accumulate, self._joins_any_batches = accumulate, joins_any_batches
        self._order: RowOrder | None = None
        self._trouble: Trouble | None = None  # on the way to the predictions or the figures
        self._cuts: dict[bool, Cut] = {}
        self._told = False

    def find_rows(self, arrays: Mapping[str, Array]) -> RowOrder:
        """Tell the spec where the rows are. For the user's own objective they are always first."""
        if (
            self._order is None
            and self.spec.with_rows
            and not self._step.objective.rows_are_sequences
        ):
            if self._step.objective.place is None:
                self._trouble = self._move_rows(arrays)
            else:
                shapes = {name: arrays[name].shape for name in self.spec.types}
                self._trouble = self._proof(shapes, training=False, with_counts=False).trouble
            self._order = order_of(self._trouble)
        return self._order or RowOrder()

    def check_axes(self, batch: Batch) -> None:
        """A loss that tells rows from time went by sizes, which may have misled it."""
        if any(target.row_axis is not None for target in self._step.objective.targets.values()):
            self.find_rows(batch)

    def _move_rows(self, arrays: Mapping[str, Array]) -> Trouble | None:
        objective, network = self._step.objective, self._step.networks[ALONE]
        shapes = {name: arrays[name].shape for name in self.spec.types}
        inputs = {entry.name: arrays[entry.name] for entry in network.model.inputs}
        layout, found = choose_axes(
            network,
            self.spec,
            shapes,
            objective.predictions,
            lambda axes, count: rows_stay_apart(self.runs.outputs, inputs, axes, count),
        )
        axes = dict(layout.axes)
        for name, target in objective.targets.items():
            proved = found.axes.get(target.on)
            if proved and not found.trouble and target.row_axis not in (None, proved.axis):
                raise UsageError(
                    f"'{target.on}' has its rows on axis {proved.axis}, which its sizes do not show:"
                    f" for ctc, pass time_axis={1 - proved.axis} (--time-axis); for another loss,"
                    " write an objective that puts the rows first"
                )
            axes[name] = _of_target(proved or RowAxis(0), target, len(shapes[name]))
        self.spec.move_rows(
            {n: rows for n, rows in axes.items() if rows.axis < len(shapes[n])}, layout.fixed
        )
        return found.trouble

    def _proof(self, shapes: Shapes, training: bool, with_counts: bool = True) -> Cut:
        spec = self.spec
        if self._step.objective.place and not spec.fixed_rows and self._has_fixed_size:
            return Cut.of(Trouble(Meeting.UNKNOWN, "a model whose batch size is fixed"))
        try:
            return rows_in_step(
                self._step,
                RowLayout(shapes, spec.with_rows, spec.fixed_rows),
                training,
                with_counts,
            )
        except Error:  # the step does not hold for another number of rows
            return Cut.of(Trouble(Meeting.UNKNOWN, "this step"))

    @property
    def _has_fixed_size(self) -> bool:
        sizes = ((self.spec.types[name].shape or (None,))[0] for name in self.spec.with_rows)
        return any(isinstance(size, int) for size in sizes)

    def _tried(self, cut: Cut, batch: Batch) -> Cut:
        """What a run on these rows makes of a proof, or of the lack of one."""
        objective, spec = self._step.objective, self.spec
        is_open = cut.trouble is not None and cut.trouble.kind is Meeting.UNKNOWN
        if objective.built_in and not is_open:
            return cut
        if objective.place and not spec.fixed_rows and self._has_fixed_size:
            spec = spec.fixed_at(spec.rows(batch))
        tally = Tally(objective.figures | objective.evaluated_only)
        try:
            spec.check_rows(batch)
            summed, wrong = parts_against_whole(
                self.runs.figures, tally, spec, batch, cut.summed, self._accumulate
            )
        except Error:  # the rows cannot be taken apart, as where some refer to others
            return cut
        wrong &= objective.figures.keys()

        def settled(trouble: Trouble | None, is_wrong: bool) -> Trouble | None:
            if trouble and trouble.kind is not Meeting.UNKNOWN:
                return trouble
            if is_wrong:
                return trouble._replace(kind=Meeting.POOLED) if trouble else _SEEN_IN_A_TRIAL
            return trouble

        troubles = settled(cut.trouble, bool(wrong)), settled(cut.in_loss, LOSS in wrong)
        return Cut(*troubles, summed)

    def most_rows(self, batch: Batch) -> int | None:
        """How many rows of a long batch of tokens to run at once. None if it may run whole."""
        tokens = self._step.target.most_tokens
        if not (self._rows_are_apart and tokens) or self.spec.fixed_rows:
            return None
        length = max(array.shape[1] for array in batch.values() if array.ndim == 2)
        most = max(tokens // max(length, 1), 1)
        return most if most < self.spec.rows(batch) else None

    @cached_property
    def _rows_are_apart(self) -> bool:
        """A language model's sequences never meet, unless in batch statistics."""
        networks = self._step.networks.values()
        return self._step.objective.rows_are_sequences and not any(
            network.statistics for network in networks
        )

    @cached_property
    def _may_hold_sums(self) -> bool:
        objective = self._step.objective
        terms = (term for each in objective.figures.values() for term in each)
        return any(t.count_of is None and t.total in objective.from_batch for t in terms)

    def parts(self, batch: Batch, training: bool, among_others: bool = False) -> list[Part]:
        """What this process runs of a batch, which may be added up with others."""
        spec, group = self.spec, self._group
        self.check_axes(batch)
        most_rows = self.most_rows(batch)
        if among_others and training and not self._joins_any_batches:
            self._check_accumulating(batch)
        if group.size == 1 and spec.fits_whole(batch) and not most_rows:
            needs_sums = among_others and self._may_hold_sums
            summed = self.cut_of(batch, training).summed if needs_sums else []
            return [Part(batch, 0, spec.rows(batch), summed=summed)]
        trouble, _, summed = self.cut_of(batch, training)
        if trouble is None or (trouble.kind is Meeting.UNKNOWN and not spec.fits_whole(batch)):
            spec.check_rows(batch)
            return [
                part._replace(summed=summed)
                for part in parts_of(spec, batch, group.rank, group.size, most_rows)
            ]
        if not spec.fits_whole(batch):
            raise DataError(
                f"the model takes exactly {spec.fixed_rows} rows, and a batch of {spec.rows(batch)} cannot be"
                f" cut or filled to that, since {trouble}. Use batches of {spec.fixed_rows}, or export"
                " the model with a dynamic batch axis"
            )
        if training and group.rank == 0 and not self._told:
            self._told = True
            notify(f"{trouble}, so one process takes each whole batch, and the others add no speed")
        return [Part(batch, 0, spec.rows(batch), summed=summed)] if group.rank == 0 else []

    def _check_accumulating(self, batch: Batch) -> None:
        """Rows that meet in order, as the nodes of a graph do, make one example of their batch."""
        trouble = self.cut_of(batch).in_loss
        if trouble and trouble.kind in (Meeting.POOLED, Meeting.IN_PAIRS):
            raise UsageError(
                f"accumulated batches would not equal one batch of all their rows, since {trouble}:"
                " use accumulate=1 (--accumulate 1) with a larger batch, and recompute=True if"
                " memory is short. To average them all the same, use gradients and apply_gradients"
            )

    def takes_lone_row(self, given: Any) -> bool:
        """Batch statistics may need more than one row."""
        if self.spec.fixed_rows:
            return True
        shapes = {name: x.shape for name, x in self.spec.conformed(given).items()}
        try:
            StepGraph(self._step, shapes, plain=True)
        except DataError:
            return False
        return True

    def needs_all_rows(self, first_batch: Callable[[], Any], rows: int) -> bool:
        """Whether the figures of so many rows would depend on how they are cut into batches."""
        spec = self.spec
        is_proved = self._step.objective.built_in and not self._trouble and not self._may_hold_sums
        if spec.fixed_rows or is_proved:
            return False
        batch = spec.conformed(first_batch())
        trouble = self.cut_of(batch, training=False).trouble
        if trouble is None or trouble.kind is Meeting.UNKNOWN or self._has_fixed_size:
            return False
        values = sum(
            x.size * (1 if x.dtype.kind == "f" or x.ndim < 2 else _VALUES_OF_A_TOKEN)
            for x in batch.values()
        )
        in_pairs = trouble.kind is Meeting.IN_PAIRS and rows > _MOST_ROWS_IN_PAIRS
        if in_pairs or values / spec.rows(batch) * rows > _MOST_VALUES_AT_ONCE:
            raise DataError(
                f"the figures of these {rows} rows would depend on the batch size, since {trouble},"
                " and they are too many for one run: pass a list of ready batches, or fewer rows"
            )
        return True

    def cut_of(self, batch: Batch, training: bool = True) -> Cut:
        self.find_rows(batch)
        spec, shapes = self.spec, {name: array.shape for name, array in batch.items()}
        own = (
            shapes[name][axis]
            for name, (axis, _) in spec.with_rows.items()
            if name not in spec.targets
        )
        if self._rows_are_apart:
            return Cut.of(None)
        if len(set(own)) != 1:
            return Cut.of(Trouble(Meeting.UNKNOWN, "arrays of different lengths"))
        if training in self._cuts:
            return self._cuts[training]
        cut = self._tried(self._proof(shapes, training), batch)
        if spec.rows(batch) > 1 or not cut.trouble:  # copies of one row show little
            self._cuts[training] = cut
        return cut


def _of_target(prediction: RowAxis, target: Target, rank: int) -> RowAxis:
    """Class indices lack the prediction's axis of classes."""
    if target.has_rows_first:
        return RowAxis(0)
    dropped = target.class_axis is not None and target.class_axis % (rank + 1) < prediction.axis
    return prediction._replace(axis=prediction.axis - dropped)
