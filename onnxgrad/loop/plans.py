"""The options of one call of `fit`."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from ..errors import UsageError, notify
from ..files.outputs import real
from ..files.reader import PathLike
from .progress import Progress

Callback: TypeAlias = Callable[[dict[str, float]], object]

OR_START = "or_start"


@dataclass(frozen=True)
class Plan:
    epochs: int
    batch_size: int
    shuffle: bool
    checkpoint: PathLike | None
    checkpoint_every: int | None
    progress: bool | None
    on_epoch: Callback | None
    on_step: Callback | None
    patience: int | None
    keep_best: bool | str
    log: PathLike | None
    validation_split: float | None

    def check(self, has_validation: bool) -> None:
        if has_validation and self.validation_split is not None:
            raise UsageError("give either validation or validation_split")
        if self.keep_best not in (False, True, OR_START):
            raise UsageError(f"keep_best is True, False or '{OR_START}', not {self.keep_best!r}")
        validates = has_validation or self.validation_split is not None
        every, patience = self.checkpoint_every, self.patience
        if self.epochs < 0 or (every is not None and every < 1):
            raise UsageError("epochs cannot be negative, and checkpoint_every must be at least 1")
        if patience is not None and not (isinstance(patience, numbers.Integral) and patience >= 0):
            raise UsageError(f"patience is a number of epochs, not {patience!r}")
        if (patience is not None or self.keep_best) and not validates:
            raise UsageError(
                "patience and keep_best go by the validation loss: give validation data or a split"
            )
        if not all(each is None or callable(each) for each in (self.on_epoch, self.on_step)):
            raise UsageError("on_epoch and on_step are functions that take a dict")
        if self.log and self.checkpoint and real(self.log) == real(self.checkpoint):
            raise UsageError("the log and the checkpoint must be different files")
        if self.checkpoint is None and every is not None:
            notify("checkpoint_every has no effect without a checkpoint to write")

    def is_out_of_patience(self, progress: Progress) -> bool:
        waited = progress.epoch - max(progress.best_epoch, progress.first_epoch)
        return self.patience is not None and waited >= max(self.patience, 1)
