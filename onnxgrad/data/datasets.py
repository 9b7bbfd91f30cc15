"""The batches of an epoch, from a source of examples or ready made."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import DataError, UsageError
from ..graph.types import Array
from ..rows.batches import BatchSpec, RowFinder
from .examples import Examples, ExampleSource
from .recognition import is_arrays
from .sources import Arrays, Seed, Source
from .splits import split_rows

USUAL_BATCH_SIZE = 32


@dataclass(frozen=True)
class Dataset:
    """The order of an epoch's batches depends only on the seed and the epoch."""

    source: Source | None
    batch_size: int
    ready: Iterable[Any] = ()  # without a source: batches that are made already
    chosen: Array | None = None  # after a split, its examples of the source
    keeps_order: bool = False
    joins_lone_row: bool = False  # whether a last batch of one row goes into the one before

    @staticmethod
    def of(data: Any, spec: BatchSpec, batch_size: int, find_rows: RowFinder) -> Dataset:
        if batch_size < 1:
            raise UsageError(f"batch_size must be at least 1, not {batch_size}")
        if isinstance(data, Examples):
            data = ExampleSource(data, spec)
        elif isinstance(data, Mapping) or is_arrays(data):
            data = Arrays(data, spec)
        if not isinstance(data, Source):
            if not isinstance(data, Iterable):
                raise DataError("data is a path, a dict of arrays, examples, Images or batches")
            return Dataset(None, batch_size, data)
        together, may_matter = data.check(spec, find_rows, batch_size)
        if together and isinstance(data, Arrays):
            return Dataset(None, batch_size, [data.arrays])
        # Shuffling one batch gains nothing, and could part rows from what refers to them.
        return Dataset(data, batch_size, keeps_order=may_matter and len(data) <= batch_size)

    def split(self, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
        """The rows to train on, and the share of them that is held out. No data is copied."""
        if self.source is None or self.keeps_order:
            raise UsageError(
                "a validation split needs rows that can be taken apart, and these are ready"
                " batches or have to stay together: pass the held-out data as `validation`"
            )
        own, labels = self._own_rows(), self.source.labels
        parts = split_rows(
            np.zeros(len(own), int) if labels is None else labels[own], fraction, seed
        )
        return replace(self, chosen=own[parts[0]]), replace(self, chosen=own[parts[1]])

    def _own_rows(self) -> Array:
        return np.arange(self.rows or 0) if self.chosen is None else self.chosen

    @property
    def metadata(self) -> dict[str, str]:
        return {} if self.source is None else dict(self.source.metadata)

    @property
    def rows(self) -> int | None:
        if self.source is None:
            return None
        return len(self.source if self.chosen is None else self.chosen)

    @property
    def length(self) -> int | None:
        """The batches in an epoch, if that is known."""
        if self.rows is not None:
            return math.ceil((self.rows - self.joins_lone_row) / self.batch_size)
        return len(self.ready) if isinstance(self.ready, Sized) else None

    @property
    def fingerprint(self) -> list[int] | None:
        """Of ready batches, only their number is known."""
        if self.source is not None:
            return self.source.fingerprint(self.chosen)
        return None if self.length is None else [self.length]

    @property
    def repeatable(self) -> bool:
        return not isinstance(self.ready, Iterator)

    def batches(self, shuffle: Seed = None, skip: int = 0, noise: Seed = None) -> Iterator[Any]:
        if self.source is None:
            remaining = iter(self.ready)
            if sum(1 for _ in itertools.islice(remaining, skip)) < skip:
                raise DataError(
                    f"the unfinished epoch cannot resume: the data has fewer than its {skip} batches"
                )
            yield from remaining
            return
        order = None if self.keeps_order else shuffle
        groups = self.source.groups(self._own_rows(), self.batch_size, order)
        if self.joins_lone_row:
            lone = groups.pop(next(k for k, group in enumerate(groups) if len(group) == 1))
            groups[-1] = np.concatenate([groups[-1], lone])
        yield from self.source.batches(groups[skip:], noise)
