"""Learning rates that change with the step count."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ...errors import UsageError, notify
from ...graph.builder import Builder
from ...graph.values import Tensor


@dataclass(frozen=True)
class Schedule:
    """A learning rate with a linear warm-up, and then an optional decay to 0.

    Give it as an optimizer's `lr`. Unlike a Python function of the step, it can be exported.

    Args:
        lr: The peak rate.
        warmup_steps: The number of updates over which the rate rises. The first uses `lr /
            warmup_steps`.
        decay: `"linear"`, `"cosine"`, or None to stay at the peak.
        total_steps: The number of updates, warm-up included, after which the decay reaches 0.
    """

    lr: float
    warmup_steps: int = 0
    decay: str | None = None
    total_steps: int | None = None

    def __post_init__(self) -> None:
        if self.decay not in (None, "linear", "cosine"):
            raise UsageError(f"decay must be 'linear' or 'cosine', not {self.decay!r}")
        if self.warmup_steps < 0:
            raise UsageError("warmup_steps cannot be negative")
        if self.decay and (self.total_steps or 0) <= self.warmup_steps:
            raise UsageError(f"a decay needs total_steps above the {self.warmup_steps} of warm-up")
        if self.total_steps is not None and not self.decay:
            notify("total_steps has no effect without a decay")

    def rescaled(self, lr: float) -> Schedule:
        """Internal. The same curve, with another peak."""
        return replace(self, lr=lr, total_steps=self.total_steps if self.decay else None)

    def factor(self, op: Builder, done: Tensor) -> Tensor:
        """Internal. The fraction of `lr` for the update that follows `done` others."""
        factor = op.Min((done + 1) / self.warmup_steps, 1) if self.warmup_steps else done * 0 + 1
        if not self.decay or self.total_steps is None:
            return factor
        part = op.Clip((done - self.warmup_steps) / (self.total_steps - self.warmup_steps), 0, 1)
        return factor * (1 - part if self.decay == "linear" else (1 + op.Cos(part * math.pi)) / 2)
