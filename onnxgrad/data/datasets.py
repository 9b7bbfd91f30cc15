"""Data sets: files, folders of images, dicts of arrays and iterables of batches."""

from __future__ import annotations

import copy
import itertools
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..errors import DataError, UsageError
from ..files.model import Model
from ..graph.types import Array
from ..rows.batches import BatchSpec
from .arrays import read_arrays
from .images.folders import is_image_folder
from .images.options import Images
from .images.source import ImageSet, example_for_objective
from .sequences import Sequences
from .splits import split_rows

USUAL_BATCH_SIZE = 32
_MOST_MARKED_BYTES = 64 << 20  # of a larger array, evenly spaced rows are read


class RowOrder(NamedTuple):
    """What the graph says of the rows of some arrays."""

    must_stay: str | None = None  # why they have to stay together and in order
    may_matter: bool = False


# It also tells the spec on which axes the rows are.
RowFinder: TypeAlias = Callable[[Mapping[str, Array]], RowOrder]


def with_example(data: Any, models: Iterable[Model] = ()) -> tuple[Any, Any]:
    """Something with the keys, types and ranks of a batch, and the data to use in place of `data`."""
    data = Images(data) if is_image_folder(data) else data
    if isinstance(data, Images):
        return example_for_objective(models), data
    if isinstance(data, str | os.PathLike):
        data = read_arrays(data)
    if isinstance(data, Mapping) or _is_arrays(data) or not isinstance(data, Iterable):
        return data, data
    batches = iter(data)
    for first in batches:
        return first, itertools.chain([first], batches) if batches is data else data
    raise DataError("the data gave no batches")


class Dataset:
    """Gives the batches of an epoch. Their order depends only on the seed and the epoch."""

    def __init__(self, data: Any, spec: BatchSpec, batch_size: int, find_rows: RowFinder) -> None:
        if batch_size < 1:
            raise UsageError(f"batch_size must be at least 1, not {batch_size}")
        self._spec, self._batch_size = spec, batch_size
        self._arrays: dict[str, Array] | None = None
        self._images: ImageSet | None = None
        self._chosen: Array | None = None  # after a split, its rows of the arrays or images
        self._sequences = data if isinstance(data, Sequences) else None
        self.source: Iterable[Any] = ()  # of batches that are made already
        self._keeps_order = self._joins_lone_row = False
        if isinstance(data, str | os.PathLike):
            data = Images(data) if is_image_folder(data) else read_arrays(data, spec.check_keys)
        if isinstance(data, Images):
            self._use_images(ImageSet(data, spec), find_rows)
        elif isinstance(data, Mapping) or _is_arrays(data):
            self._use_arrays(spec.as_arrays(data), find_rows)
        elif isinstance(data, Sequences):
            for example in data.examples:
                spec.check_labels(example)
            spec.conformed(next(self.batches()))
        elif isinstance(data, Iterable):
            self.source = data
        else:
            raise DataError("data is a path, a dict of arrays, Images or an iterable of batches")

    def _use_arrays(self, arrays: dict[str, Array], find_rows: RowFinder) -> None:
        """Fail now rather than an hour in."""
        spec = self._spec
        for name in spec.with_rows:
            if not (arrays[name].ndim and len(arrays[name])):
                raise DataError(f"'{name}' has no rows")
        spec.check_ranks(arrays)
        together, may_matter = find_rows(arrays)
        if together and spec.rows(arrays) > self._batch_size:
            raise DataError(
                f"these arrays cannot be cut into batches or shuffled, since {together}."
                " Pass a list of ready batches: [data] trains on all of it at once"
            )
        if together:
            self.source = [arrays]
        else:
            spec.check_rows(arrays)
            self._arrays = arrays
            # Shuffling one batch gains nothing, and could part rows from what refers to them.
            doubtful = may_matter or spec.has_axis_as_long_as_rows(arrays)
            self._keeps_order = doubtful and spec.rows(arrays) <= self._batch_size
        for skipped in {0, (self.length or 1) - 1}:  # the last batch may be shorter
            spec.conformed(next(self.batches(skip=skipped)))
        spec.check_labels(arrays)

    def _use_images(self, images: ImageSet, find_rows: RowFinder) -> None:
        spec = self._spec
        blank = spec.as_arrays(images.blank_batch(np.zeros(self._batch_size, int)))
        together = find_rows(blank).must_stay
        if together or any(rows.axis for rows in spec.with_rows.values()):
            reason = together or "the model's rows are not on its first axis"
            raise DataError(f"images cannot be put into batches, since {reason}")
        spec.conformed(blank)
        self._images = images

    def split(self, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
        """The rows to train on, and the share of them that is held out. No data is copied."""
        if self.rows is None or self._keeps_order:
            raise UsageError(
                "a validation split needs rows that can be taken apart, and these are ready"
                " batches or have to stay together: pass the held-out data as `validation`"
            )
        own = self._own_rows()
        labels = self._images.labels[own] if self._images else np.zeros(len(own), int)
        training, held_out = split_rows(labels, fraction, seed)
        return self._only(own[training]), self._only(own[held_out])

    def in_batches_of(self, size: int) -> Dataset:
        other = copy.copy(self)
        other._batch_size = size
        return other

    @property
    def ends_in_lone_row(self) -> bool:
        return (self.rows or 0) > self._batch_size > 1 and (self.rows or 0) % self._batch_size == 1

    def without_lone_row(self) -> Dataset:
        """A last batch of one row joins the batch before it."""
        other = copy.copy(self)
        other._joins_lone_row = True
        return other

    def _only(self, rows: Array) -> Dataset:
        part = copy.copy(self)
        if self._sequences:
            part._sequences = self._sequences.only(rows)
        else:
            part._chosen = rows
        return part

    def _own_rows(self) -> Array:
        return np.arange(self.rows or 0) if self._chosen is None else self._chosen

    @property
    def classes(self) -> list[str] | None:
        """The name of each class, if the data has names for them."""
        return list(self._images.classes) if self._images else None

    @property
    def metadata(self) -> dict[str, str]:
        """What a model that is trained on this data should say of it."""
        return self._images.metadata if self._images else {}

    @property
    def rows(self) -> int | None:
        if self._chosen is not None:
            return len(self._chosen)
        if self._images:
            return len(self._images.labels)
        if self._sequences:
            return len(self._sequences.examples)
        return None if self._arrays is None else self._spec.rows(self._arrays)

    @property
    def length(self) -> int | None:
        """The batches in an epoch, if that is known."""
        if self.rows is not None:
            return math.ceil((self.rows - self._joins_lone_row) / self._batch_size)
        return len(self.source) if isinstance(self.source, Sized) else None

    @property
    def mark(self) -> list[int] | None:
        """What tells this data from other data. Of ready batches, only their number is known."""
        if self._sequences:
            return [self._sequences.mark]
        marks = [] if self._chosen is None else [zlib.crc32(self._chosen.astype("<i8").tobytes())]
        if self._images:
            return [*marks, self._images.mark]
        if self._arrays is None:
            return None if self.length is None else [self.length]
        for array in self._arrays.values():
            sample = np.atleast_1d(array)[:: math.ceil(array.nbytes / _MOST_MARKED_BYTES) or 1]
            marks.append(
                zlib.crc32(sample.astype(str if sample.dtype == object else sample.dtype).tobytes())
            )
        return marks

    @property
    def repeatable(self) -> bool:
        return not isinstance(self.source, Iterator)

    def batches(
        self,
        shuffle: Sequence[int] | None = None,
        skip: int = 0,
        noise: Sequence[int] | None = None,
    ) -> Iterator[Any]:
        """`shuffle` seeds the order, and `noise` the flips and crops. Without one, there are none."""
        if self._sequences:
            groups = self._sequences.groups(self._batch_size, shuffle)
            yield from map(self._sequences.batch, groups[skip:])
            return
        if self.rows is None:
            remaining = iter(self.source)
            if sum(1 for _ in itertools.islice(remaining, skip)) < skip:
                raise DataError(
                    f"the unfinished epoch cannot resume: the data has fewer than its {skip} batches"
                )
            yield from remaining
            return
        order, size = self._own_rows(), self._batch_size
        if shuffle is not None and not self._keeps_order:
            # The legacy generator is the one whose streams NumPy promises never to change.
            order = order[np.random.RandomState(shuffle).permutation(len(order))]
        starts = [*range(0, len(order) - self._joins_lone_row, size), len(order)]
        rows = (order[start:end] for start, end in itertools.pairwise(starts[skip:]))
        if self._images:
            yield from self._images.batches(rows, noise)
        elif self._arrays is not None:
            yield from (self._spec.take(self._arrays, each) for each in rows)


def _is_arrays(data: Any) -> bool:
    arrays = data if isinstance(data, tuple) else [data]
    return all(hasattr(each, "shape") for each in arrays)
