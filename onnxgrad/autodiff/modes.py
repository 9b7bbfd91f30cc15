"""Training and evaluation mode, which some operators' rules ask about."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..errors import RefusedByGraphError, UnsupportedError
from ..graph.builder import Size, builder_of
from ..graph.values import Tensor
from .noise import Noise

_ONE_VALUE = (
    "BatchNormalization in training mode has one value for each channel here, and would give every"
    " row the same output: use batches of several rows, or training_mode=False (--eval-mode)"
)


@dataclass
class Mode:
    """What a rule declared with `RuleSet.mode` is told."""

    training: bool | None  # True or False forces a mode, and None keeps the node's own
    noise: Noise | None  # None in evaluation
    tracked: Mapping[Tensor, str] = field(default_factory=dict)  # running statistics, by name
    as_shipped: bool = False  # whether to round as the file does where it trades accuracy for speed
    updated: dict[str, Tensor] = field(default_factory=dict)
    uses_batch_statistics: bool = False

    def latest(self, statistic: Tensor) -> Tensor:
        """A running statistic as the calls so far have left it."""
        return self.updated.get(self.tracked.get(statistic, ""), statistic)

    def saw_batch(self, values: Size) -> Size:
        """Record that batch statistics were taken, over `values` elements for each channel.

        Returns that number, with a check that it is not 1.
        """
        self.uses_batch_statistics = True
        if isinstance(values, int) and values == 1:
            raise RefusedByGraphError(_ONE_VALUE)
        if isinstance(values, int):
            return values
        op = builder_of(values)
        return op.checked(values, ~op.Equal(values, 1), _ONE_VALUE)

    def update(self, statistic: Tensor, value: Tensor) -> None:
        if statistic not in self.tracked:
            return
        if value.scope is not statistic.scope:
            raise UnsupportedError(
                "running statistics cannot be updated inside a branch or a loop:"
                " train with training_mode=False"
            )
        self.updated[self.tracked[statistic]] = value
