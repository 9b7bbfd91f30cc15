"""Reading onnxruntime's profile of several runs."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

WARM_UP_RUNS, MEASURED_RUNS = 2, 3
_OPERATOR = re.compile(r'"op_name" ?: ?"(\w+)"')
_DURATION = re.compile(r'"dur" ?: ?(\d+)')


class Timing(NamedTuple):
    """One kind of operator's part of a step."""

    operator: str
    nodes: int
    milliseconds: float


def typical_timings(lines: Iterable[str], parts: int) -> list[Timing]:
    """Medians over the runs, since one interruption can outlast a small model's whole step."""
    microseconds: defaultdict[str, Counter[int]] = defaultdict(Counter)  # by operator and run
    counts: Counter[str] = Counter()
    run = -WARM_UP_RUNS
    for line in lines:
        run += '"name" :"model_run"' in line
        operator, duration = _OPERATOR.search(line), _DURATION.search(line)
        # The time of a loop or branch is that of its nodes, which are listed too.
        if run >= 0 and operator and duration and operator[1] not in ("Loop", "If"):
            microseconds[operator[1]][run] += int(duration[1])
            counts[operator[1]] += 1
    return [
        Timing(name, round(parts * counts[name] / MEASURED_RUNS), parts * median(t.values()) / 1e3)
        for name, t in microseconds.items()
    ]
