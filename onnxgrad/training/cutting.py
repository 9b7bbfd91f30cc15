"""Making batches of arrays, and parts of a batch, only in ways that the graph allows."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from ..data.batches import Batch, BatchSpec, RowAxis
from ..data.datasets import RowOrder
from ..data.parts import Part, parts_of
from ..errors import DataError, Error, notify
from ..graph.types import Array
from ..step.graph import Shapes, Step
from ..step.row_axes import choose_axes, order_of
from ..step.row_proofs import Cut, Layout, rows_in_step
from ..step.row_tracking import Meeting, Trouble
from ..step.sources import ALONE
from .group import Group

# Memory grows with the tokens in a run, and on a CPU speed stops growing at about this many.
MOST_TOKENS_AT_ONCE = 1024


class Cutter:
    """Each proof is made once, and only when something is about to be cut."""

    def __init__(self, step: Step, spec: BatchSpec, group: Group) -> None:
        self._step, self.spec, self._group = step, spec, group
        self._order: RowOrder | None = None
        self._cuts: dict[bool, Cut] = {}
        self._told = False

    def find_rows(self, arrays: Mapping[str, Array]) -> RowOrder:
        """Tell the spec where the rows are. For the user's own objective they are always first."""
        if (
            self._order is None
            and self.spec.with_rows
            and not self._step.objective.rows_are_sequences
        ):
            shapes = {name: arrays[name].shape for name in self.spec.types}
            if self._step.objective.place is None:
                trouble = self._move_rows(shapes)
            else:
                trouble = self._proof(shapes, training=False, with_counts=False).trouble
            self._order = order_of(trouble)
        return self._order or RowOrder()

    def _move_rows(self, shapes: Shapes) -> Trouble | None:
        objective = self._step.objective
        layout, found = choose_axes(
            self._step.networks[ALONE], self.spec, shapes, objective.predictions
        )
        axes = dict(layout.axes)
        for name, (on, class_axis) in objective.targets.items():
            axes[name] = _of_target(found.axes.get(on) or RowAxis(0), class_axis, len(shapes[name]))
        self.spec.move_rows(
            {n: rows for n, rows in axes.items() if rows.axis < len(shapes[n])}, layout.fixed
        )
        return found.trouble

    def _proof(self, shapes: Shapes, training: bool, with_counts: bool = True) -> Cut:
        spec = self.spec
        first_sizes = ((spec.types[name].shape or (None,))[0] for name in spec.with_rows)
        if (
            self._step.objective.place
            and not spec.fixed_rows
            and any(isinstance(size, int) for size in first_sizes)
        ):
            return Cut(Trouble(Meeting.UNKNOWN, "a model whose batch size is fixed"), [])
        try:
            return rows_in_step(
                self._step, Layout(shapes, spec.with_rows, spec.fixed_rows), training, with_counts
            )
        except Error:  # the step does not hold for another number of rows
            return Cut(Trouble(Meeting.UNKNOWN, "this step"), [])

    def most_rows(self, batch: Batch) -> int | None:
        """How many rows of a long batch of tokens to run at once. None if it may run whole."""
        if not self._rows_are_apart or self._step.device != "cpu" or self.spec.fixed_rows:
            return None
        length = max(array.shape[1] for array in batch.values() if array.ndim == 2)
        most = max(MOST_TOKENS_AT_ONCE // max(length, 1), 1)
        return most if most < self.spec.rows(batch) else None

    @cached_property
    def _rows_are_apart(self) -> bool:
        """A language model's sequences never meet, unless in batch statistics."""
        networks = self._step.networks.values()
        return self._step.objective.rows_are_sequences and not any(
            network.statistics for network in networks
        )

    def parts(self, batch: Batch, training: bool) -> list[Part]:
        """What this process runs of a batch."""
        spec, group = self.spec, self._group
        most_rows = self.most_rows(batch)
        if group.size == 1 and spec.fits_whole(batch) and not most_rows:
            return list(parts_of(spec, batch))
        trouble, summed = self.cut_of(batch, training)
        if trouble and training:
            self._tell(trouble, batch)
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
        return list(parts_of(spec, batch)) if group.rank == 0 else []

    def cut_of(self, batch: Batch, training: bool = True) -> Cut:
        self.find_rows(batch)
        spec, shapes = self.spec, {name: array.shape for name, array in batch.items()}
        own = (
            shapes[name][axis]
            for name, (axis, _) in spec.with_rows.items()
            if name not in spec.targets
        )
        if self._rows_are_apart:
            cut = Cut(None, [])
        elif len(set(own)) != 1:
            cut = Cut(Trouble(Meeting.UNKNOWN, "arrays of different lengths"), [])
        else:
            cut = self._cuts[training] = self._cuts.get(training) or self._proof(shapes, training)
        return cut

    def _tell(self, trouble: Trouble, batch: Batch) -> None:
        if self._group.rank == 0 and not self._told:
            self._told = True
            if self._group.size > 1 and self.spec.fits_whole(batch):
                notify(
                    f"{trouble}, so one process takes each whole batch, and the others add no speed"
                )
            elif trouble.kind is Meeting.UNKNOWN:
                notify(f"{trouble}. If they do, use batches of exactly {self.spec.fixed_rows} rows")


def _of_target(prediction: RowAxis, class_axis: int | None, rank: int) -> RowAxis:
    """Class indices lack the prediction's axis of classes."""
    dropped = class_axis is not None and class_axis % (rank + 1) < prediction.axis
    return prediction._replace(axis=prediction.axis - dropped)
