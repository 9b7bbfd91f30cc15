"""How far the loop has come. A checkpoint holds this record beside the engine's state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ..objectives.objective import LOSS
from .history import Epochs


@dataclass
class Progress:
    """Only loop/ writes it."""

    epochs: Epochs = field(default_factory=Epochs)  # the figures of each finished one
    metadata: dict[str, str] = field(default_factory=dict)  # of the data, for the saved model
    choices: list[int] = field(default_factory=list)  # a mark of each call of `set_trainable`
    log_size: int | None = None  # the bytes in the log so far

    # The epoch under way.
    batch: int = 0  # how many of its batches are done
    rows: int = 0
    mass: float = 0.0  # the sum of those rows' sample weights
    loss_sum: float = 0.0
    metric_sums: dict[str, float] = field(default_factory=dict)
    order: list[Any] | None = None  # what the order of its batches depends on

    # The calls of `fit`, each known by a mark of its arguments.
    run: dict[str, Any] | None = None  # the loss and the data of the latest
    call: int | None = None  # the latest
    finished: list[int] = field(default_factory=list)  # those that came to their end
    graphs: dict[str, list[int]] = field(default_factory=dict)  # the objective that each traced
    metadata_by_epochs: dict[str, dict[str, str]] = field(default_factory=dict)

    # The search for the best epoch.
    stage: int = 0  # how many `choices` there were when it began
    watched: list[Any] | None = None  # what its validation losses are measured on
    first_epoch: int = 0
    best_epoch: int = 0
    best_loss: float | None = None

    @property
    def epoch(self) -> int:
        """How many are finished."""
        return len(self.epochs)

    def as_json(self) -> dict[str, Any]:
        """All but `epochs`, which grows with the run and so is stored as tensors."""
        return {each.name: getattr(self, each.name) for each in fields(self)[1:]}

    def start_epoch(self) -> None:
        self.batch, self.rows, self.mass, self.loss_sum, self.metric_sums = 0, 0, 0.0, 0.0, {}

    def add_batch(self, figures: Mapping[str, float], rows: int, mass: float) -> None:
        self.batch, self.rows, self.mass = self.batch + 1, self.rows + rows, self.mass + mass
        for name, value in figures.items():
            if name == LOSS:
                self.loss_sum += value * mass
            else:
                self.metric_sums[name] = self.metric_sums.get(name, 0) + value * rows

    @property
    def means(self) -> dict[str, float]:
        """Of the loss and the metrics, in this epoch so far."""
        metrics = {name: total / self.rows for name, total in self.metric_sums.items()}
        return {LOSS: self.loss_sum / self.mass if self.mass else 0.0, **metrics}

    def forget_best(self) -> None:
        self.first_epoch, self.best_epoch, self.best_loss = self.epoch, self.epoch, None
