"""How a task gives the trainer data of its own kind, without the trainer knowing the task."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..files.model import Model
from ..objectives.objective import Objective
from ..rows.batches import Batch, BatchSpec
from .sources import Source


class ModelRecords(NamedTuple):
    """Where a reader finds what a model says of the data that it takes."""

    metadata: Mapping[str, str]
    path: Path | None


@dataclass(frozen=True)
class Reading:
    """What data is being read for."""

    spec: BatchSpec
    models: Mapping[str, ModelRecords]
    trained_on: Mapping[str, str]  # the `metadata` of the sources that this run has trained on
    has_new_head: bool
    is_scored: bool  # whether a trained model will be judged by it, as in `evaluate`
    objective: Objective | None = None  # the user's own, where that reads the batches


class Reader(Protocol):
    def reads(self, data: Any) -> bool:
        """Whether the data is of this reader's kind."""

    def example(self, data: Any, models: Iterable[Model]) -> Batch:
        """A batch to trace an objective on. Only its keys, types and ranks count."""

    def source(self, data: Any, reading: Reading) -> Source: ...


_readers: list[Reader] = []


def register(reader: Reader) -> None:
    """From now on, `fit`, `evaluate` and `predict` take the data that it reads."""
    _readers.append(reader)


def reader_of(data: Any) -> Reader | None:
    return next((reader for reader in reversed(_readers) if reader.reads(data)), None)
