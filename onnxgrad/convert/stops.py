"""Where gradients are stopped, as by a detach(), though the file's operators would pass them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ..errors import ModelError
from ..graph.builder import Builder
from ..graph.values import Tensor


@dataclass(frozen=True)
class Stops:
    """The stopped values, node inputs and padding rows. A node is named by its first output."""

    values: Collection[str] = ()
    reads: Collection[tuple[str, int]] = ()  # a node, and which of its inputs
    padding: Mapping[str, int] = field(default_factory=dict)  # a Gather, and its row that stays
    inferred: bool = False  # whether some of the values were neither named nor recorded

    def __bool__(self) -> bool:
        return bool(self.values or self.reads or self.padding)


def stopped(op: Builder, x: Tensor) -> Tensor:
    """Narrow integers are stopped too, since quantized values carry estimated gradients."""
    quantized = x.dtype.kind in "iu" and x.dtype.itemsize <= 2 and x.const is None
    return op.straight_through(x, None) if quantized else op.stop_gradient(x)


def without_padding(op: Builder, rows: Tensor, indices: Tensor, padding: int) -> Tensor:
    """The rows that a Gather gave. Those from the padding row pass no gradient back."""
    if None not in (rows.shape, indices.shape) and rows.rank != indices.rank + 1:
        raise ModelError("a Gather is recorded as an embedding, but its table is not a matrix")
    counts = op.cast(op.Not(op.Equal(indices, padding)), rows.dtype)
    return op.straight_through(rows, op.assume(rows * op.Unsqueeze(counts, [-1]), rows))
