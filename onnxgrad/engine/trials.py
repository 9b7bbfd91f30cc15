"""Trying on real rows what the graph could not prove of them, or what a user's code might undo."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..graph.types import Array
from ..objectives.batch import RowAxis
from ..rows.batches import Batch, BatchSpec
from ..rows.parts import Part
from .tally import Tally

_TOLERANCE = 2e-3  # sums of float32 in another order differ by far less
_DRAWS, _DEVIATIONS = 14, 8
_MOST_ROWS = 128  # that a batch is repeated to, to stand for accumulated batches


def parts_against_whole(
    figures: Callable[[Batch], Array],
    tally: Tally,
    spec: BatchSpec,
    batch: Batch,
    summed: Sequence[bool],
    copies: int,
) -> tuple[list[bool], set[str]]:
    """Which terms are plain sums over the rows, and the figures that parts do not add up to.

    `figures` gives the sums and counts of one run, and `summed` is what the graph suggests.
    """
    rows, fixed = spec.rows(batch), spec.fixed_rows
    cases: list[tuple[Array, list[tuple[Array, int]]]]  # a whole, and its parts with their copies
    if fixed:
        whole = np.arange(fixed) % rows
        cases = [(whole, [(np.array([row]), fixed) for row in whole])]
    else:
        own = np.arange(rows)
        times = max(min(copies, _MOST_ROWS // rows), 2)
        half = own[: max(rows // 2, 1)] if rows > _MOST_ROWS // 2 or copies == 1 else own
        cases = [(np.tile(half, times), [(half, 1)] * times)]
        cases += [(own, [(own[:1], 1), (own[1:], 1)])] if rows > 1 else []
    runs: dict[bytes, Array] = {}

    def run(chosen: Array) -> Array:
        if chosen.tobytes() not in runs:
            runs[chosen.tobytes()] = figures(spec.take(batch, chosen))
        return runs[chosen.tobytes()]

    def agree(flags: Array) -> Array:
        def total(parts: list[tuple[Array, int]]) -> Array:
            added = (
                tally.of(Part({}, 0, len(own), n, list(flags)), run(np.repeat(own, n)))
                for own, n in parts
            )
            return tally.values(sum(added, tally.zeros()))

        each = [
            np.isclose(total([(whole, 1)]), total(parts), _TOLERANCE, 1e-5 + slack, True)
            for (whole, parts), slack in zip(cases, slacks, strict=True)
        ]
        return np.asarray(np.all(each, 0))

    def slack_for(chosen: Array) -> Array:
        """How far a term that draws random numbers may stray."""
        draws = [run(chosen), figures(spec.take(batch, chosen))]
        if not np.allclose(draws[0], draws[1], equal_nan=True):
            draws += [figures(spec.take(batch, chosen)) for _ in range(_DRAWS)]
        values = [tally.values(tally.of(Part({}, 0, len(chosen)), each)) for each in draws]
        with np.errstate(invalid="ignore"):
            return np.asarray(np.nan_to_num(_DEVIATIONS * np.std(values, 0)))

    slacks = [slack_for(whole) for whole, _ in cases]
    flags = np.zeros(len(tally.names), bool)
    flags[: len(summed)] = summed
    otherwise = flags ^ tally.has_no_count
    fine, fine_otherwise = agree(flags), agree(otherwise)
    wrong = np.flatnonzero(~(fine | fine_otherwise))
    return np.where(fine, flags, otherwise).tolist(), {tally.names[index] for index in wrong}


def rows_stay_apart(
    outputs: Callable[[Batch], Mapping[str, Any]],
    arrays: Mapping[str, Array],
    axes: Mapping[str, RowAxis],
    count: int,
) -> bool:
    """Whether the first and the last of `count` rows get the same results among copies of themselves."""

    def on(rows: Array) -> list[Array]:
        taken = {
            name: np.take(x, rows % x.shape[axes[name].axis], axes[name].axis)
            if name in axes
            else x
            for name, x in arrays.items()
        }
        found = (y for y in outputs(taken).values() if isinstance(y, np.ndarray))
        return [y for y in found if y.dtype.kind == "f" and count in y.shape]

    def same(row: int, a: Array, b: Array) -> bool:
        # Dynamic quantization rounds by the whole batch's range, which is no meeting.
        slack = 0.02 * np.abs(np.nan_to_num(a)).max(initial=0) + 1e-6
        return a.shape == b.shape and any(
            np.allclose(a.take(row, axis), b.take(row, axis), 0, slack, equal_nan=True)
            for axis, size in enumerate(a.shape)
            if size == count
        )

    together = on(np.arange(count))
    return all(
        same(row, a, b)
        for row in {0, count - 1}
        for a, b in zip(together, on(np.full(count, row)), strict=False)
    )
