"""From gradients to the next weights: clipping, and then the optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ...graph.builder import Builder
from ...graph.types import FLOAT64, DType
from ...graph.values import Tensor
from .optimizers import Optimizer

WEIGHT, GRADIENT = "w", "g"


class Scalars(NamedTuple):
    """What an update reads beside the vectors."""

    step: Tensor  # the updates made so far
    rate: Tensor
    norm: Tensor | None  # of all gradients together; only clipping needs it


@dataclass(frozen=True)
class Update:
    optimizer: Optimizer
    clip_norm: float | None
    start: int = 0  # the updates that were made before these weights began to train
    scalar_type: DType = FLOAT64

    def __call__(self, op: Builder, old: Mapping[str, Tensor], given: Scalars) -> dict[str, Tensor]:
        """The successors of the weight and of each slot in `old`, which also holds the gradient.

        It is elementwise, so `old` may be one tensor's, all tensors' as one vector, or a piece.
        """
        g = old[GRADIENT]
        done, rate = (op.cast(x, self.scalar_type) for x in (given.step, given.rate))
        if self.clip_norm is not None:
            assert given.norm is not None
            factor = op.Min(self.clip_norm / (op.cast(given.norm, self.scalar_type) + 1e-6), 1)
            g = g * op.cast(factor, g.dtype)
        clock = self.optimizer.clock(op, rate, done, self.start)
        w, slots = self.optimizer.update(op, old[WEIGHT], g, old, clock)
        return {WEIGHT: w, **slots}
