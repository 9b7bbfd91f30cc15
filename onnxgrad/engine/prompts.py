"""Checking what `generate` is given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import DataError
from ..graph.types import INT64, Array
from ..model.language.inputs import MASK
from ..runtime.feeds import as_array, converted


def rows_of_tokens(name: str, given: Any, mask: Any = None) -> list[Array]:
    """Each row without its padding. Rows may also come as lists of different lengths."""
    is_ragged = isinstance(given, list | tuple) and any(np.ndim(row) for row in given)
    rows = [
        as_array(name, row)
        for row in (given if is_ragged else np.atleast_2d(as_array(name, given)))
    ]
    if mask is not None:
        masks = rows_of_tokens(MASK, mask)
        if [row.shape for row in rows] != [row.shape for row in masks]:
            raise DataError(f"'{MASK}' does not have the shape of '{name}'")
        rows = [row[kept != 0] for row, kept in zip(rows, masks, strict=True)]
    if not rows or any(row.ndim != 1 or not row.size for row in rows):
        raise DataError(f"'{name}' must hold rows of token ids, with a token in each")
    rows = [converted(name, row, INT64) for row in rows]
    if min(row.min() for row in rows) < 0:
        raise DataError(f"'{name}' cannot be negative")
    return rows


def by_length(rows: list[Array]) -> Mapping[int, list[int]]:
    """Rows of one length need no padding, which each exporter's decoder treats in its own way."""
    groups: dict[int, list[int]] = {}
    for index, row in enumerate(rows):
        groups.setdefault(len(row), []).append(index)
    return groups
