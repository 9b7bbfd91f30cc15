"""The options of one call of `fit`."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from ..errors import UsageError, notify
from ..files.loading import PathLike
from ..files.outputs import real
from .history import Position
from .stages import Stages

Callback: TypeAlias = Callable[[dict[str, float]], object]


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
    keep_best: bool
    log: PathLike | None

    def check(self, validates: bool) -> None:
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

    def is_out_of_patience(self, position: Position) -> bool:
        waited = position.epoch - position.best_epoch
        return self.patience is not None and waited >= max(self.patience, 1)

    def mark(self, stages: Stages) -> list[int]:
        """What tells this call from the program's others, when that is run again."""
        return [
            len(stages.asked),
            int(self.epochs),
            -1 if self.patience is None else int(self.patience),
        ]
