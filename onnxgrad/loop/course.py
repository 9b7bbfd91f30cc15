"""Whether a call of `fit` is the same run as an earlier one, and so goes on where that stopped."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from ..data.datasets import Dataset
from ..errors import DataError, notify
from ..files.tensor_files import as_json
from .checkpoints import Checkpoint
from .history import Position


class Course(NamedTuple):
    order: list[Any]  # what the order of an epoch's batches depends on
    run: dict[str, Any]  # the loss and the data

    @staticmethod
    def of(goal: object, dataset: Dataset, batch_size: int, shuffle: bool) -> Course:
        own = [dataset.rows, batch_size, shuffle], {"losses": goal, "data": dataset.mark}
        return Course(*json.loads(as_json(own)))  # as it reads back from a checkpoint

    def _differences(self, position: Position) -> str:
        earlier = position.run or {}
        return " and ".join(key for key, value in earlier.items() if self.run.get(key) != value)

    def check_resumable(self, checkpoint: Checkpoint, epochs: int) -> None:
        """Refuse a checkpoint that would swallow this run, or part of its first epoch."""
        position, path = checkpoint.position, checkpoint.path
        other = self._differences(position)
        if position.batch and position.order != self.order:
            raise DataError(
                "the unfinished epoch cannot resume: its rows, batch size and shuffling were"
                f" {position.order}, and are now {self.order}"
            )
        if other and (position.batch or position.epoch >= epochs):
            raise DataError(
                f"{path} belongs to a run with other {other}, so this one cannot resume from it:"
                " name another file, and use load_checkpoint to start from its weights"
            )
        if other:
            notify(f"the first {position.epoch} epochs in {path} were trained with other {other}")
        elif position.epoch >= epochs > 0:
            notify(f"{path} has already trained {position.epoch} epochs, so nothing is left to do")

    def take_up(self, position: Position, dataset: Dataset) -> None:
        """An unfinished epoch goes on only with the same batches. A used iterator has lost some."""
        same_source = position.source is None or (
            position.source is dataset.source and dataset.repeatable
        )
        if (
            position.order != self.order
            or self._differences(position)
            or not (dataset.rows or same_source)
        ):
            position.start_epoch()
        position.order, position.run, position.source = self.order, self.run, dataset.source
