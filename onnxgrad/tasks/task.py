"""A kind of training: how its data is read, its loss, its metrics and its defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from ..loop.history import History
from ..loop.metrics import Metric
from ..loop.trainer import Trainer
from ..model.opened import ModelsLike


class Task:
    """It uses only what any user of the trainer could, so the trainer knows no task."""

    trainer_defaults: ClassVar[Mapping[str, Any]] = {}  # with its `loss` or its `objective`
    fit_defaults: ClassVar[Mapping[str, Any]] = {}
    metrics: ClassVar[Mapping[str, Metric]] = {}

    def read(self, data: Any) -> Any:
        """The user's data, as anything that the trainer takes."""
        return data

    def trainer(self, model: ModelsLike, **options: Any) -> Trainer:
        return Trainer(model, **{"metrics": self.metrics, **self.trainer_defaults, **options})

    def fit(self, trainer: Trainer, data: Any, validation: Any = None, **options: Any) -> History:
        held_out = None if validation is None else self.read(validation)
        return trainer.fit(self.read(data), validation=held_out, **{**self.fit_defaults, **options})

    def evaluate(self, trainer: Trainer, data: Any, **options: Any) -> dict[str, float]:
        return trainer.evaluate(self.read(data), **options)
