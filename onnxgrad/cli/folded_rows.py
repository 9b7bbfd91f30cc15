"""Folding the rows of a listing whose names differ only in numbers, as a model's blocks do."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

_NUMBER = re.compile(r"(0|[1-9][0-9]{0,17})")
_MOST_RUNS = 4


class Fold(NamedTuple):
    name: str  # such as layers.{0..11}.weight
    rows: list[int]


def folded(names: Sequence[str], others: Sequence[Hashable]) -> list[Fold]:
    """Rows are joined only if `others`, the rest of what they show, is equal.

    One number is folded at a time, so a name stands for every combination that it shows.
    """
    # A name is text and numbers in turn.
    groups = [(_NUMBER.split(name), [row]) for row, name in enumerate(names)]
    for place in range(1, max((len(parts) for parts, _ in groups), default=0), 2):
        alike: dict[Hashable, list[tuple[list[str], list[int]]]] = {}
        for parts, rows in groups:
            key = *parts[:place], None, *parts[place + 1 :], others[rows[0]]
            alike.setdefault(key, []).append((parts, rows))
        groups = []
        for members in alike.values():
            parts = list(members[0][0])
            if place < len(parts):
                parts[place] = _spelled(sorted({int(each[place]) for each, _ in members}))
            groups.append((parts, [row for _, rows in members for row in rows]))
    return [Fold("".join(parts), rows) for parts, rows in groups]


def _spelled(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    runs: list[str] = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        runs += run if len(run) < 3 else [f"{run[0]}..{run[-1]}"]
    if len(runs) > _MOST_RUNS:
        runs[2:-1] = ["..."]
    return f"{{{','.join(runs)}}}"
