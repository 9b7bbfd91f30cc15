"""Where the time of a training step goes."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np

from ..objectives.objective import LOSS
from ..rows.batches import Batch
from ..rows.parts import parts_of
from .gradient_program import GradientProgram
from .profiles import MEASURED_RUNS, WARM_UP_RUNS, Timing, typical_timings
from .stepper import Stepper


def profile_step(stepper: Stepper, batch: Batch) -> list[Timing]:
    """Times the gradient graph without changing any weight, slowest first."""
    parts, shares = (
        list(parts_of(stepper.spec, batch)),
        np.ones(len(stepper.step.objective.figures[LOSS])),
    )
    shapes = {name: array.shape for name, array in parts[0].arrays.items()}
    with tempfile.TemporaryDirectory() as folder:
        program = GradientProgram(
            stepper.step, stepper.state, shapes, stepper.threads, Path(folder) / "profile"
        )
        for _ in range(WARM_UP_RUNS + MEASURED_RUNS):
            program.run(parts[0], shares)
        # onnxruntime does not escape the names that it writes.
        lines = program.session.end_profiling().read_text("utf-8", "replace").splitlines()
    timings = typical_timings(lines, len(parts))
    if stepper.update_seconds is not None:
        timings.append(Timing("(optimizer)", 1, stepper.update_seconds * 1e3))
    return sorted(timings, key=lambda timing: -timing.milliseconds)
