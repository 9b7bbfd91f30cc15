"""Cutting a batch into the parts that one run, or one of several processes, takes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .batches import Batch, BatchSpec


class Part(NamedTuple):
    arrays: Batch
    first_row: int
    rows: int
    copies: int = 1  # how often the arrays hold each of those rows
    summed: Sequence[bool] = ()  # the terms that are plain sums over the rows


def parts_of(
    spec: BatchSpec, batch: Batch, rank: int = 0, ranks: int = 1, most_rows: int | None = None
) -> Iterator[Part]:
    """This process's share of the batch, in sizes that the model takes."""
    count = spec.rows(batch)
    if ranks == 1 and spec.fits_whole(batch) and not most_rows:
        yield Part(batch, 0, count)
        return
    start, end = count * rank // ranks, count * (rank + 1) // ranks
    if most_rows and end > start:
        for rows in np.array_split(np.arange(start, end), math.ceil((end - start) / most_rows)):
            yield Part(spec.take(batch, rows), int(rows[0]), len(rows))
        return
    size = spec.fixed_rows or max(end - start, 1)
    whole = end - (end - start) % size
    for first in range(start, whole, size):
        yield Part(spec.take(batch, np.arange(first, first + size)), first, size)
    for row in range(whole, end):  # a mean over copies of one row is that row's
        yield Part(spec.take(batch, np.full(size, row)), row, 1, size)
