"""What the trainer needs of data: examples by number, and a way to make a batch of some."""

from __future__ import annotations

import abc
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..errors import DataError
from ..graph.types import Array
from ..rows.batches import Batch, BatchSpec, RowFinder, RowOrder

Seed: TypeAlias = Sequence[int] | None  # of one epoch. None: no shuffling, or no random changes

_MOST_MARKED_BYTES = 64 << 20  # of a larger array, evenly spaced rows are read


class Source(abc.ABC):
    """The trainer shuffles, splits and resumes any source in the same way."""

    metadata: Mapping[str, str] = {}  # what a model that is trained on it should say of it
    labels: Array | None = None  # each example's class, so that a split takes its share of each

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def batch(self, indices: Array, noise: Seed = None) -> Batch:
        """These examples as one batch. `noise` seeds any random changes, such as flips."""

    @abc.abstractmethod
    def fingerprint(self, chosen: Array | None) -> list[int]:
        """What tells these examples, or the `chosen` ones, from others. Checkpoints hold it."""

    def groups(self, rows: Array, size: int, shuffle: Seed) -> list[Array]:
        """Which of these examples make each batch of an epoch."""
        if shuffle is not None:
            # The legacy generator is the one whose streams NumPy promises never to change.
            rows = rows[np.random.RandomState(shuffle).permutation(len(rows))]
        return in_groups(rows, size)

    def batches(self, groups: Iterable[Array], noise: Seed) -> Iterator[Batch]:
        return (self.batch(indices, noise) for indices in groups)

    def sample(self, rows: int) -> Batch:
        """A batch of which only the keys, types and shapes count."""
        return self.batch(np.arange(rows))

    def check(self, spec: BatchSpec, find_rows: RowFinder, batch_size: int) -> RowOrder:
        """Fail now rather than an hour in. Returns what the graph says of the rows."""
        first = spec.as_arrays(self.sample(min(len(self), batch_size, 2)))
        spec.check_ranks(first)
        together = find_rows(first).must_stay
        if together or any(rows.axis for rows in spec.with_rows.values()):
            reason = together or "the model's rows are not on its first axis"
            raise DataError(f"these examples cannot be put into batches, since {reason}")
        spec.conformed(first)
        return RowOrder()


def in_groups(indices: Array, size: int) -> list[Array]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def mark_of_rows(chosen: Array | None) -> list[int]:
    return [] if chosen is None else [zlib.crc32(chosen.astype("<i8").tobytes())]


def mark_of_array(array: Array) -> int:
    sample = np.atleast_1d(array)[:: math.ceil(array.nbytes / _MOST_MARKED_BYTES) or 1]
    return zlib.crc32(sample.astype(str if sample.dtype == object else sample.dtype).tobytes())


class Arrays(Source):
    """Whole arrays, whose rows are the examples."""

    def __init__(self, given: Any, spec: BatchSpec) -> None:
        self.arrays, self._spec = spec.as_arrays(given), spec

    def __len__(self) -> int:
        return self._spec.rows(self.arrays)

    def batch(self, indices: Array, noise: Seed = None) -> Batch:
        return self._spec.take(self.arrays, indices)

    def fingerprint(self, chosen: Array | None) -> list[int]:
        return [*mark_of_rows(chosen), *map(mark_of_array, self.arrays.values())]

    def check(self, spec: BatchSpec, find_rows: RowFinder, batch_size: int) -> RowOrder:
        arrays = self.arrays
        for name in spec.with_rows:
            if not (arrays[name].ndim and len(arrays[name])):
                raise DataError(f"'{name}' has no rows")
        spec.check_ranks(arrays)
        together, may_matter = find_rows(arrays)
        if together and len(self) > batch_size:
            raise DataError(
                f"these arrays cannot be cut into batches or shuffled, since {together}."
                " Pass a list of ready batches: [data] trains on all of it at once"
            )
        if together:
            spec.conformed(arrays)
        else:
            spec.check_rows(arrays)
            last = (len(self) - 1) // batch_size * batch_size
            for start in {0, last}:  # the last batch may be shorter
                spec.conformed(self.batch(np.arange(start, min(start + batch_size, len(self)))))
        spec.check_labels(arrays)
        return RowOrder(together, may_matter or spec.has_axis_as_long_as_rows(arrays))
