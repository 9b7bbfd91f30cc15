"""Telling whether some data is arrays, examples or ready batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import DataError
from ..objectives.row_weights import SAMPLE_WEIGHT
from ..rows.batches import BatchSpec, flattened
from .examples import Columns, Examples, is_indexable
from .sources import Source


def recognized(data: Any, spec: BatchSpec | None) -> Any:
    """The data, as `Examples` if that is what it holds.

    A list may hold batches or examples. It holds examples if they lack the axis of rows.
    """
    if isinstance(data, Mapping):
        named = flattened(data)
        read = [key for key in named if spec is None or key in spec.types or key == SAMPLE_WEIGHT]
        is_ragged = any(_is_ragged(named[key]) for key in read)
        return Examples(Columns(named, read)) if is_ragged else data
    if is_arrays(data) or isinstance(data, Source | Iterator) or not is_indexable(data):
        return data
    is_examples = not isinstance(data, Iterable) or (
        spec is not None and _gives_examples(data, spec)
    )
    return Examples(data) if is_examples else data


def _is_ragged(column: Any) -> bool:
    if not (isinstance(column, list) or getattr(column, "dtype", None) == np.dtype(object)):
        return False
    rows = column if getattr(column, "ndim", 1) else ()
    return len({(len(x),) if isinstance(x, list) else getattr(x, "shape", ()) for x in rows}) > 1


def _gives_examples(data: Any, spec: BatchSpec) -> bool:
    """A loader may give examples by index and batches when it is iterated, or have no index."""
    try:
        return (
            bool(len(data)) and _lacks_rows(data[0], spec) and _lacks_rows(next(iter(data)), spec)
        )
    except (NotImplementedError, LookupError, TypeError):
        return False


def _lacks_rows(item: Any, spec: BatchSpec) -> bool:
    name, of = next(iter(spec.types.items()))
    if isinstance(item, Mapping):
        item = item.get(name)
    elif isinstance(item, tuple):
        item = item[0] if item else None
    elif not hasattr(item, "shape"):
        return False
    return item is not None and bool(of.shape) and _rank_of(item) == len(of.shape or ()) - 1


def _rank_of(item: Any) -> int:
    if isinstance(item, list | tuple):
        return 1 + (_rank_of(item[0]) if item else 0)
    return len(getattr(item, "shape", ()))


def with_example(data: Any) -> tuple[Any, Any]:
    """Something with the keys, types and ranks of a batch, and the data to use in place of `data`."""
    if isinstance(data, Examples):
        return data.first_as_batch(), data
    if isinstance(data, Source):
        return data.sample(1), data
    if isinstance(data, Mapping) or is_arrays(data) or not isinstance(data, Iterable):
        return data, data
    batches = iter(data)
    for first in batches:
        return first, itertools.chain([first], batches) if batches is data else data
    raise DataError("the data gave no batches")


def is_arrays(data: Any) -> bool:
    arrays = data if isinstance(data, tuple) else [data]
    return all(hasattr(each, "shape") for each in arrays) and (
        isinstance(data, tuple) or hasattr(data, "__array__")
    )
