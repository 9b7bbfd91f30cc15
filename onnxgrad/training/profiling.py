"""Where the time of a training step goes."""

from __future__ import annotations

import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import NamedTuple

from .batches import Batch
from .programs import GradientProgram
from .stepping import Stepper

_WARM_UP_RUNS, _MEASURED_RUNS = 2, 3
_OPERATOR = re.compile(r'"op_name" ?: ?"(\w+)"')
_DURATION = re.compile(r'"dur" ?: ?(\d+)')


class Timing(NamedTuple):
    """One kind of operator's part of a step."""

    operator: str
    nodes: int
    milliseconds: float


def profile_step(stepper: Stepper, batch: Batch) -> list[Timing]:
    """Times the gradient graph without changing any weight, slowest first."""
    spec, parts = stepper.spec, list(stepper.spec.parts(batch))
    shapes = {name: parts[0].arrays[name].shape for name in spec.model_inputs}
    with tempfile.TemporaryDirectory() as folder:
        program = GradientProgram(
            stepper.plan, stepper.state, spec, shapes, stepper.threads, Path(folder) / "profile"
        )
        for _ in range(_WARM_UP_RUNS + _MEASURED_RUNS):
            program.run(parts[0], spec.shares(parts[0], batch))
        # onnxruntime does not escape the names that it writes.
        lines = program.session.end_profiling().read_text("utf-8", "replace").splitlines()
    timings = _typical_timings(lines, len(parts))
    if stepper.update_seconds is not None:
        timings.append(Timing("(optimizer)", 1, stepper.update_seconds * 1e3))
    return sorted(timings, key=lambda timing: -timing.milliseconds)


def _typical_timings(lines: Iterable[str], parts: int) -> list[Timing]:
    """Medians over the runs, since one interruption can outlast a small model's whole step."""
    microseconds: defaultdict[str, Counter[int]] = defaultdict(Counter)  # by operator and run
    counts: Counter[str] = Counter()
    run = -_WARM_UP_RUNS
    for line in lines:
        run += '"name" :"model_run"' in line
        operator, duration = _OPERATOR.search(line), _DURATION.search(line)
        # The time of a loop or branch is that of its nodes, which are listed too.
        if run >= 0 and operator and duration and operator[1] not in ("Loop", "If"):
            microseconds[operator[1]][run] += int(duration[1])
            counts[operator[1]] += 1
    return [
        Timing(name, round(parts * counts[name] / _MEASURED_RUNS), parts * median(t.values()) / 1e3)
        for name, t in microseconds.items()
    ]
