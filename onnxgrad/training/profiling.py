"""Where the time of a training step goes."""

from __future__ import annotations

import re
import tempfile
from collections import Counter
from pathlib import Path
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
    microseconds: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    runs = 0
    for line in lines:
        runs += '"name" :"model_run"' in line
        operator, duration = _OPERATOR.search(line), _DURATION.search(line)
        # The time of a loop or branch is that of its nodes, which are listed too.
        if runs >= _WARM_UP_RUNS and operator and duration and operator[1] not in ("Loop", "If"):
            microseconds[operator[1]] += int(duration[1])
            counts[operator[1]] += 1
    scale = len(parts) / _MEASURED_RUNS
    timings = [
        Timing(name, round(counts[name] * scale), t * scale / 1e3)
        for name, t in microseconds.items()
    ]
    if stepper.update_seconds is not None:
        timings.append(Timing("(optimizer)", 1, stepper.update_seconds * 1e3))
    return sorted(timings, key=lambda timing: -timing.milliseconds)
