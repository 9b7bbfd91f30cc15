"""Examples that are read one at a time, and padded into batches."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import DataError, UsageError
from ..graph.names import quoted
from ..graph.types import Array, Dim
from ..objectives.row_weights import SAMPLE_WEIGHT
from ..rows.batches import Batch, BatchSpec, flattened
from ..runtime.feeds import as_array
from .sources import Seed, Source, mark_of_array, mark_of_rows

_SAMPLED, _MOST_MARKED = 16, 1 << 14  # examples, where reading one may be slow, and in memory


@dataclass(frozen=True)
class Examples:
    """Data that gives one example for each index, without an axis of rows.

    Args:
        items: Any object with `__len__` and `__getitem__`, such as a list or a PyTorch data set.
            An example is a dict of arrays, or a tuple in the order of the model's inputs and
            the target.
        padding: By key, the value that fills up the shorter arrays of a batch. By default it is
            0, the empty text, or for class indices the loss's `ignore_index`.
    """

    items: Any
    padding: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not is_indexable(self.items):
            raise UsageError("Examples takes an object with __len__ and __getitem__")
        if not len(self.items):
            raise DataError("the data has no examples")

    def first_as_batch(self) -> Any:
        """Internal."""
        return _as_batch(self.items[0])


def is_indexable(data: Any) -> bool:
    return (
        hasattr(data, "__len__")
        and hasattr(data, "__getitem__")
        and not isinstance(data, Mapping | str)
    )


def _as_batch(example: Any) -> Any:
    if isinstance(example, Mapping):
        return {key: _as_rows(x) for key, x in flattened(example).items()}
    return tuple(map(_as_rows, example)) if isinstance(example, tuple) else _as_rows(example)


def _as_rows(value: Any) -> Any:
    """Of what is no array, such as a key that nothing reads, a list of one."""
    try:
        return as_array("an example", value)[None]
    except DataError:
        return [value]


class Columns:
    """A dict of columns as a sequence of examples. Each example has the other keys whole."""

    def __init__(self, named: Mapping[str, Any], read: Collection[str]) -> None:
        # A pandas column would be indexed by its labels.
        own = {key: x if isinstance(x := named[key], list) else np.asarray(x) for key in read}
        self._columns = {key: x for key, x in own.items() if isinstance(x, list) or x.ndim}
        self._others = {key: x for key, x in named.items() if key not in self._columns}
        self._others |= dict.fromkeys(self._others.keys() - set(read), 0)  # only the name counts
        lengths = {key: len(x) for key, x in self._columns.items()}
        if len(set(lengths.values())) > 1:
            raise DataError(f"each key needs one entry for each example, and they have {lengths}")

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {key: column[index] for key, column in self._columns.items()} | self._others


def padded(name: str, rows: Sequence[Array], value: Any) -> Array:
    """The rows of batches of one, filled up at the end of each axis and joined."""
    if len({row.ndim for row in rows}) > 1:
        raise DataError(f"the examples differ in how many axes their '{name}' has")
    filled = [row for row in rows if row.size] or rows  # an empty list has no type of its own
    dtype = object if filled[0].dtype.kind in "OU" else np.result_type(*{x.dtype for x in filled})
    if dtype is not object:  # such as -100 among labels of uint8
        dtype = np.result_type(dtype, np.min_scalar_type(value)) if value else dtype
    sizes = np.max([row.shape[1:] for row in rows], axis=0).astype(int)
    batch = np.full((len(rows), *sizes), (value or "") if dtype is object else value, dtype)
    for index, row in enumerate(rows):
        batch[(slice(index, index + 1), *map(slice, row.shape[1:]))] = row
    return batch


class ExampleSource(Source):
    def __init__(self, examples: Examples, spec: BatchSpec) -> None:
        self._items, self._spec = examples.items, spec
        if unknown := [key for key in examples.padding if key not in spec.types]:
            raise UsageError(
                f"padding names {quoted(unknown)}, and a batch holds {quoted(spec.types)}"
            )
        self._given = dict(examples.padding)
        self._padding = {each.name: each.ignore_index for each in spec.labels} | self._given

    def __len__(self) -> int:
        return len(self._items)

    def _example(self, index: int) -> Batch:
        """A default, such as a mask of ones, is made before there is padding to leave out."""
        given, spec = _as_batch(self._items[index]), self._spec
        is_weighted = isinstance(given, dict) and SAMPLE_WEIGHT in given
        if is_weighted and spec.targets and SAMPLE_WEIGHT not in spec.types:
            raise DataError(f"example {index} has '{SAMPLE_WEIGHT}', so the first needs it too")
        return spec.as_arrays(given)

    def _spread(self, most: int) -> list[int]:
        return list(dict.fromkeys(np.linspace(0, len(self) - 1, most).astype(int).tolist()))

    def batch(self, indices: Array, noise: Seed = None) -> Batch:
        return self._joined([self._example(int(index)) for index in indices])

    def _joined(self, examples: Sequence[Batch]) -> Batch:
        batch = {}
        for name in self._spec.types:
            rows = [example[name] for example in examples]
            if name not in self._spec.with_rows:  # such as a sampling rate
                if not all(np.array_equal(row, rows[0]) for row in rows):
                    raise DataError(f"'{name}' has no axis of rows, so all examples need the same")
                batch[name] = rows[0][0]
                continue
            if len({row.shape for row in rows}) > 1:
                self._check_padding(name, examples)
            batch[name] = padded(name, rows, self._padding.get(name, 0))
        return batch

    def _check_padding(self, name: str, examples: Sequence[Batch]) -> None:
        spec, sizes = self._spec, (self._spec.types[name].shape or ())[1:]
        if name in spec.targets and name not in self._padding:
            raise padding_refused([name])
        if name not in self._padding and sizes and all(isinstance(size, int) for size in sizes):
            raise DataError(
                f"the examples' '{name}' differ in shape, and the model takes exactly {list(sizes)}"
            )
        for example in examples if name in spec.targets else ():
            lengths: dict[Dim, tuple[str, int]] = {}
            for key in (*(key for key in spec.types if key not in spec.targets), name):
                for dim, size in zip(spec.types[key].shape or (), example[key].shape, strict=False):
                    other, wanted = lengths.setdefault(dim, (key, size))
                    if key == name and size != wanted and not isinstance(dim, int):
                        raise DataError(
                            f"an example has {size} entries in '{name}' for {wanted} in '{other}'"
                        )

    def unpadded_batches(self, size: int) -> Iterator[Batch]:
        """In order, with a new batch wherever a shape changes that has no padding of its own."""

        def shapes(example: Batch) -> object:
            return [x.shape for name, x in example.items() if name not in self._given]

        for _, alike in itertools.groupby(map(self._example, range(len(self))), shapes):
            while examples := list(itertools.islice(alike, size)):
                yield self._joined(examples)

    def padded_two_ways(self) -> tuple[Batch, Batch, list[str]] | None:
        """Two short examples with less and with more padding, and the keys that get it unasked."""
        sample = map(self._example, self._spread(_SAMPLED))
        *others, longest = sorted(sample, key=lambda each: sum(x.size for x in each.values()))
        if not others:
            return None
        short = others[: 1 + (len(others) > 2)]
        less, more = self._joined(short), self._joined([*short, longest])
        more = self._spec.take(more, np.arange(len(short)))
        keys = [n for n, x in less.items() if x.shape != more[n].shape and n not in self._given]
        return (less, more, keys) if keys else None

    def fingerprint(self, chosen: Array | None) -> list[int]:
        """Examples that are made on demand may be augmented at random, so only their labels count."""
        if isinstance(self._items, list | Columns):
            examples = map(self._example, self._spread(_MOST_MARKED))
            marks = [mark_of_array(x) for example in examples for x in example.values()]
        else:
            marks, again = self._labels(), self._labels()
            marks = marks if marks == again else []
        own = zlib.crc32(repr([marks, sorted(self._given.items())]).encode())
        return [*mark_of_rows(chosen), len(self), own]

    def _labels(self) -> list[int]:
        examples = map(self._example, self._spread(_SAMPLED))
        each = (example[name] for example in examples for name in self._spec.targets)
        return [mark_of_array(x) for x in each if x.size == 1]


def padding_refused(keys: Sequence[str]) -> DataError:
    values = ", ".join(f"'{key}': 0" for key in keys)
    return DataError(
        f"the examples' {quoted(keys)} differ in shape, and the loss would count the padding. Give"
        " the mask or the lengths that leave it out, or use batch_size=1. To pad all the same, say"
        f" with what, as in Examples(data, padding={{{values}}})"
    )
