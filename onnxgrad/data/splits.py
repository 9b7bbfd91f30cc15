"""Choosing the rows to hold out for validation."""

from __future__ import annotations

import numpy as np

from ..errors import DataError, UsageError
from ..graph.types import Array


def held_out_count(count: int, fraction: float) -> int:
    """Fewer are held out only if some class would be left with none to train on."""
    if not 0 < fraction < 1:
        raise UsageError(f"a validation split is a share above 0 and below 1, not {fraction}")
    return round(count * fraction)


def split_rows(labels: Array, fraction: float, seed: int) -> tuple[Array, Array]:
    """The rows to train on and those to hold out, each in order.

    Each class gives its share, and keeps at least one row to train on.
    """
    count, sizes = len(labels), np.bincount(labels)
    wanted = held_out_count(count, fraction)
    held = min(wanted, count - np.count_nonzero(sizes))
    if not held or wanted == count:
        side = "train on" if wanted else "validate on"
        raise DataError(f"a validation split of {fraction} leaves none of {count} rows to {side}")
    # The legacy generator is the one whose streams NumPy promises never to change.
    rows = np.random.RandomState([seed, 0, 0]).permutation(count)
    by_class = np.argsort(labels[rows], kind="stable")
    place = np.empty(count)
    place[by_class] = np.arange(count) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    size = sizes[labels[rows]]
    rows = rows[np.argsort(np.where(place + 1 < size, (place + 0.5) / size, 1), kind="stable")]
    return np.sort(rows[held:]), np.sort(rows[:held])
