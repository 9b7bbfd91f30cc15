"""What a value holds, and on which axes: logits, probabilities or their logarithms.

Exporters write a softmax or a sigmoid in many ways, so nothing here looks for one. The nodes after
the last layers are run on made-up results of those layers, and the numbers that come out tell.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..graph.traits import traits_of
from ..graph.types import Array, Dim
from ..graph.values import Node, Tensor, ancestors
from .tails import Filler, Limits, Tail, is_stored, tails_of

_SLACK = 1e-3  # by which a probability may be outside 0 to 1
_FIRST_VALUES = 64  # they show that most weights have both signs, without reading them all
_SUM_SLACK = 0.05  # probabilities that were rounded to 8 bits add up only roughly


class Kind(enum.Enum):
    LOGITS = "logits"  # any numbers
    PROBABILITIES = "probabilities"
    LOG_PROBABILITIES = "log-probabilities"
    MIXED = "probabilities beside other values"  # such as a detector's boxes and scores


@dataclass(frozen=True)
class Meaning:
    kind: Kind = Kind.LOGITS
    class_axis: int | None = None  # counted from the end. None: the graph does not show it
    adds_up: bool = False  # whether the probabilities along that axis add up to 1
    row_axis: int = 0

    def filler(self) -> Filler:
        """Makes values of this kind from any numbers."""

        def fill(z: Array) -> Array:
            if self.kind in (Kind.LOGITS, Kind.MIXED):
                return z
            if self.adds_up:
                log_p = z - np.logaddexp.reduce(z, self.class_axis or -1, keepdims=True)
            else:
                log_p = -np.logaddexp(0, -z)
            return np.asarray(log_p if self.kind is Kind.LOG_PROBABILITIES else np.exp(log_p))

        return fill


Known = Mapping[Tensor, Callable[[], Meaning]]  # values whose makers are out of sight


def meaning_of(y: Tensor, known: Known | None = None, trained: Collection[Tensor] = ()) -> Meaning:
    """It holds for any weights in the layers, and whichever way each If goes.

    Other `trained` weights may take a value out of its range, as a gain after a sigmoid does.
    """
    known = known or {}
    if y in known:
        return known[y]()

    def is_mixture(node: Node) -> bool:
        """A product of probabilities, as of a gate with its experts."""
        factors = node.operands if traits_of(node.operator).product else ()
        by_cost = sorted(factors, key=lambda x: not is_stored(x))
        return len(factors) == 2 and all(_are_shares(x, known) for x in by_cost)

    meaning = _within(y, known, Limits(known, is_mixture))
    if trained and meaning.kind is not Kind.LOGITS and not meaning.adds_up:
        freed = _within(y, known, Limits({*known, *trained}, is_mixture))
        return replace(meaning, kind=Kind.LOGITS) if freed.kind is Kind.LOGITS else meaning
    return meaning


def _are_shares(x: Tensor, known: Known) -> bool:
    """Probabilities, or stored numbers that average: a confusion matrix, or a blur's kernel."""
    if x.const is None and x.stored is None:
        return x.node is not None and meaning_of(x, known).kind is Kind.PROBABILITIES
    values = x.stored.numpy() if x.stored else np.asarray(x.const)
    if values.ndim < 2 or (values.flat[:_FIRST_VALUES] < 0).any() or (values < 0).any():
        return False
    rows = values.reshape(len(values), -1)
    return any(np.allclose(rows.sum(axis), 1, atol=_SLACK) for axis in (0, 1))


def _within(y: Tensor, known: Known, limits: Limits) -> Meaning:
    found = [_of_tail(tail, known) for tail in tails_of(y, limits)]
    kinds, axes = {each.kind for each in found}, {each.class_axis for each in found}
    if len(kinds) != 1:
        return Meaning(Kind.MIXED if kinds else Kind.LOGITS)
    axis = axes.pop() if len(axes) == 1 else None
    return Meaning(kinds.pop(), axis, axis is not None and all(each.adds_up for each in found))


def _of_tail(tail: Tail, known: Known) -> Meaning:
    hidden = {x: known[x]() for x in tail.sources if x in known}
    kind, axis = Kind.LOGITS, None
    if tail.may_bound or any(each.kind is not Kind.LOGITS for each in hidden.values()):
        samples = tail.samples({x: each.filler() for x, each in hidden.items()})
        kind, axis = _judged(samples)
    if axis is not None:
        return Meaning(kind, axis, adds_up=True)
    axis = tail.feature_axis({x: each.class_axis for x, each in hidden.items()})
    return Meaning(kind, None if axis == -2 and tail.rank == 3 and tail.is_contested() else axis)


def _judged(samples: Sequence[Array]) -> tuple[Kind, int | None]:
    """The kind, and the axis along which it adds up to 1."""
    samples = [
        np.where(np.isfinite(each), each, np.nan) for each in samples
    ]  # a formula overflowed
    low, high = np.fmin.reduce(samples), np.fmax.reduce(samples)
    varies, inside = high - low > 0.1, (low >= -_SLACK) & (high <= 1 + _SLACK)
    if inside.all():
        axis = _axis_that_adds_up(samples)
        # An embedding of length 1 after a Relu lies between 0 and 1 too.
        has_length_one = samples[0].max() < 0.95 and _axis_that_adds_up([samples[0] ** 2])
        return Kind.LOGITS if axis is None and has_length_one else Kind.PROBABILITIES, axis
    if (high <= _SLACK).all():
        axis = _axis_that_adds_up([np.exp(np.minimum(each, 0)) for each in samples])
        # Minus a distance is never positive either, but does not level off at 0.
        if axis is not None or (samples[0] > -_SLACK).any():
            return Kind.LOG_PROBABILITIES, axis
    is_mixed = any(
        np.moveaxis(inside & varies, axis, 0).reshape(size, -1).all(1).any()
        for axis, size in enumerate(inside.shape)
    )
    return Kind.MIXED if is_mixed else Kind.LOGITS, None


def _axis_that_adds_up(samples: Sequence[Array]) -> int | None:
    for axis in range(-1, -samples[0].ndim - 1, -1):
        sums = np.array([each.sum(axis) for each in samples])
        if samples[0].shape[axis] > 1 and not (np.abs(sums - 1) > _SUM_SLACK).any():
            return axis
    return None


def row_axis_of(y: Tensor, inputs: Sequence[Tensor]) -> int:
    """1 where the sizes show that `y` is [time, rows, ...], and otherwise 0."""
    if y.shape is None or y.rank < 3 or y.shape[0] == y.shape[1]:
        return 0
    rows: set[Dim] = {x.shape[0] for x in inputs if x.shape}
    for node in ancestors([y], y.tracer.scope):
        steps = node.operands[0].shape if node.operator in ("RNN", "GRU", "LSTM") else None
        if steps and not node.attributes.get("layout") and steps[0] != steps[1]:
            rows = (rows - {steps[0]}) | {steps[1]}
    return int(y.shape[1] in rows and y.shape[0] not in rows)
