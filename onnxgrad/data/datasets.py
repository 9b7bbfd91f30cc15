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
from .examples import Columns, Examples, ExampleSource, is_indexable, is_ragged
from .sources import Arrays, Seed, Source
from .splits import split_rows

USUAL_BATCH_SIZE = 32


def recognized(data: Any, spec: BatchSpec | None) -> Any:
    """The data, as `Examples` if that is what it holds.

    A list may hold batches or examples. It holds examples if they lack the axis of rows.
    """
    if is_ragged(data):
        return Examples(Columns(data))
    if _is_arrays(data) or isinstance(data, Source) or not is_indexable(data):
        return data
    lacks_rows = spec is not None and len(data) and _lacks_rows(data[0], spec)
    is_examples = lacks_rows or not isinstance(data, Iterable)
    return Examples(data) if is_examples else data


def _lacks_rows(item: Any, spec: BatchSpec) -> bool:
    name, of = next(iter(spec.types.items()))
    if isinstance(item, Mapping):
        item = item.get(name)
    elif isinstance(item, tuple):
        item = item[0] if item else None
    elif not hasattr(item, "shape"):
        return False
    return item is not None and bool(of.shape) and np.ndim(item) == len(of.shape or ()) - 1


def with_example(data: Any) -> tuple[Any, Any]:
    """Something with the keys, types and ranks of a batch, and the data to use in place of `data`."""
    if isinstance(data, Examples):
        return data.first_as_batch(), data
    if isinstance(data, Source):
        return data.sample(1), data
    if isinstance(data, Mapping) or _is_arrays(data) or not isinstance(data, Iterable):
        return data, data
    batches = iter(data)
    for first in batches:
        return first, itertools.chain([first], batches) if batches is data else data
    raise DataError("the data gave no batches")


def _is_arrays(data: Any) -> bool:
    arrays = data if isinstance(data, tuple) else [data]
    return all(hasattr(each, "shape") for each in arrays) and (
        isinstance(data, tuple) or hasattr(data, "__array__")
    )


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
        elif isinstance(data, Mapping) or _is_arrays(data):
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
