"""Making a value depend on others, so that the runtime cannot compute it earlier or fold it."""

from __future__ import annotations

from collections.abc import Iterable

from .builder import Builder
from .types import INT64, DType
from .values import Tensor


def zero_after(op: Builder, values: Iterable[Tensor], dtype: DType = INT64) -> Tensor:
    """A zero that the runtime cannot know before it has these values."""
    zero = op.constant(0, dtype)
    for x in values:
        if not x.type.sequence:
            first = op.sum(op.slice(op.Reshape(x, [-1]), 0, 0, 1))
            zero += op.cast(first < first, dtype)
    return zero


def delayed(op: Builder, x: Tensor, zero: Tensor) -> Tensor:
    """`x` itself, but only once `zero` is known."""
    if x.type.sequence or x.type.optional or x.shape == ():
        return x
    return op.assume(op.reshape(x, op.Shape(x) + zero), x)
