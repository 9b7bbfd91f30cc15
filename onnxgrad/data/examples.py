"""Examples that are read one at a time, and padded into batches."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import DataError, UsageError
from ..graph.names import quoted
from ..graph.types import Array
from ..rows.batches import Batch, BatchSpec, flattened
from ..runtime.feeds import as_array
from .sources import Seed, Source, mark_of_array, mark_of_rows

_MOST_MARKED_EXAMPLES = 16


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
        return {key: as_array(key, x)[None] for key, x in flattened(example).items()}
    if isinstance(example, tuple):
        return tuple(as_array("an example", x)[None] for x in example)
    return as_array("an example", example)[None]


def is_ragged(data: Any) -> bool:
    """Whether it is a dict in which some list holds arrays of different shapes."""
    lists = flattened(data).values() if isinstance(data, Mapping) else ()
    return any(isinstance(x, list) and len(set(map(_shape_of, x))) > 1 for x in lists)


def _shape_of(row: Any) -> tuple[int, ...]:
    return (len(row),) if isinstance(row, list) else getattr(row, "shape", ())


class Columns:
    """A dict of columns as a sequence of examples."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = flattened(columns)
        lengths = {key: len(x) if hasattr(x, "__len__") else 0 for key, x in self._columns.items()}
        if len(set(lengths.values())) > 1:
            raise DataError(f"each key needs one entry for each example, and they have {lengths}")

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {key: column[index] for key, column in self._columns.items()}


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
        self._padding = {each.name: each.ignore_index for each in spec.labels} | {
            **examples.padding
        }

    def __len__(self) -> int:
        return len(self._items)

    def _example(self, index: int) -> Batch:
        """A default, such as a mask of ones, is made before there is padding to leave out."""
        return self._spec.as_arrays(_as_batch(self._items[index]))

    def batch(self, indices: Array, noise: Seed = None) -> Batch:
        examples, batch = [self._example(int(index)) for index in indices], {}
        for name in self._spec.types:
            rows = [example[name] for example in examples]
            if name not in self._spec.with_rows:  # such as a sampling rate
                if not all(np.array_equal(row, rows[0]) for row in rows):
                    raise DataError(f"'{name}' has no axis of rows, so all examples need the same")
                batch[name] = rows[0][0]
                continue
            is_uneven = len({row.shape for row in rows}) > 1
            if is_uneven and name in self._spec.targets and name not in self._padding:
                raise DataError(
                    f"the examples' '{name}' differ in shape, and the loss would count the padding:"
                    " write an objective that masks it, or say what to pad with, as in"
                    f" Examples(data, padding={{'{name}': 0}})"
                )
            sizes = (self._spec.types[name].shape or ())[1:]
            if (
                is_uneven
                and name not in self._padding
                and sizes
                and all(isinstance(n, int) for n in sizes)
            ):
                raise DataError(
                    f"the examples' '{name}' differ in shape, and the model takes exactly {list(sizes)}"
                )
            batch[name] = padded(name, rows, self._padding.get(name, 0))
        return batch

    def fingerprint(self, chosen: Array | None) -> list[int]:
        """Of a few examples. Those that come out differently each time tell nothing."""
        some = np.unique(np.linspace(0, len(self) - 1, _MOST_MARKED_EXAMPLES).astype(int)).tolist()
        first, again = (
            [[mark_of_array(x) for x in self._example(index).values()] for index in some]
            for _ in range(2)
        )
        steady = [
            a
            for a, b in zip(zip(*first, strict=True), zip(*again, strict=True), strict=True)
            if a == b
        ]
        return [*mark_of_rows(chosen), len(self), zlib.crc32(repr(steady).encode())]
