"""Connectionist temporal classification: the forward algorithm as a Loop, differentiated as any."""

from __future__ import annotations

from typing import Any

from ..errors import UsageError
from ..graph.builder import Builder, builder_of
from ..graph.control import Trip
from ..graph.values import Tensor
from . import predictions
from .arguments import as_labels, reduced

_IMPOSSIBLE = -1e30  # as a log-probability. Minus infinity would give NaN gradients.


def ctc(
    log_probabilities: Tensor,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    *,
    zero_infinity: bool = False,
    reduction: str = "mean",
    from_logits: bool | None = None,
) -> Tensor:
    """Connectionist temporal classification: PyTorch's `ctc_loss`, with the batch axis first.

    The mean is over rows, of each row's loss divided by its target's length.

    Args:
        log_probabilities: The prediction, of shape [batch, time, classes]. It may also hold logits
            or probabilities.
        targets: Class indices as [batch, longest], padded with anything, or all targets joined in
            one vector.
        input_lengths: The number of time steps in each row, or one number for all.
        target_lengths: The number of labels in each row, or one number for all.
        blank: The index of the blank class.
        zero_infinity: Gives 0, and not infinity, for a row whose input is too short for its target.
        reduction: `"mean"`, `"sum"`, or `"none"` for the unreduced losses.
        from_logits: True reads the prediction as logits, and False as log-probabilities unless the
            graph shows probabilities. By default the graph shows which it holds.
    """
    op = builder_of(log_probabilities)
    log_p = predictions.log_probabilities(log_probabilities, from_logits, -1)
    if log_p.shape is None:
        log_p = op.reshape(log_p, op.Reshape(op.Shape(log_p), [3]))
    if log_p.rank != 3:
        raise UsageError(
            f"ctc takes [batch, time, classes], and the prediction has {log_p.rank} axes"
        )
    rows, steps, classes = op.dims(log_p)
    frames, lengths = (_one_for_each_row(op, x, log_p) for x in (input_lengths, target_lengths))
    frames = op.checked(
        frames,
        (frames >= 0) & (frames <= steps),
        "an input length of ctc is negative or past the last time step",
    )
    blank_class = op.checked(
        op.constant([blank]),
        (op.vector([classes]) > blank) & (blank >= 0),
        f"the blank {blank} is not a class of the prediction",
    )
    labels = _padded(op, as_labels(op, targets), lengths, blank)
    known = (labels >= 0) & (labels < classes)
    labels = op.checked(labels, known, "a target of ctc is not a class of the prediction")

    # The states of a row are its labels with a blank before, between and after them.
    pairs = op.Concat(op.expand_like(blank_class, labels)[..., None], labels[..., None], axis=2)
    states = op.Concat(
        op.reshape(pairs, [rows, op.dim(labels, 1) * 2]),
        op.Expand(blank_class, op.vector([rows, 1])),
        axis=1,
    )
    chances = _forward_algorithm(op, log_p, states, frames)

    # A path ends in the last label or in the blank after it.
    ends = op.GatherElements(
        _shifted(op, chances, 1, keep_last=True), lengths * 2 + op.constant([0, 1]), axis=1
    )
    each = -_log_sum(op, [ends[:, 0], ends[:, 1]])
    each = op.Where(each > -_IMPOSSIBLE / 2, 0 if zero_infinity else float("inf"), each)
    if reduction == "mean":
        each = each / op.cast(op.Max(lengths[:, 0], 1), each.dtype)
    return reduced(op, each, op.scalar(rows), reduction)


def _one_for_each_row(op: Builder, given: Any, log_p: Tensor) -> Tensor:
    """Lengths as a column."""
    lengths, column = as_labels(op, given), op.vector([op.dim(log_p, 0), 1])
    if lengths.shape == ():
        return op.Expand(lengths, column)
    complaint = "ctc needs one input length and one target length for each row"
    return op.with_shape_checked(op.Reshape(lengths, [-1, 1]), column, complaint)


def _padded(op: Builder, targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """The targets as [batch, longest], with blanks past each one's length."""
    if targets.rank not in (1, 2):
        raise UsageError(f"the targets of ctc have 1 or 2 axes, not {targets.rank}")
    if targets.rank == 1:
        fits = op.Equal(op.sum(lengths), op.Size(targets))
        lengths = op.checked(
            lengths, fits, "the target lengths of ctc do not add up to the targets"
        )
        places = op.CumSum(lengths, 0, exclusive=1) + op.arange(lengths.max())
        targets = op.Gather(op.pad(targets, 0, 0, 1), op.Min(places, op.Size(targets)))
    wanted = op.vector([op.dim(lengths, 0), op.dim(targets, 1)])
    targets = op.with_shape_checked(targets, wanted, "ctc needs one target for each row")
    fits = (lengths >= 0) & (lengths <= op.dim(targets, 1))
    lengths = op.checked(
        lengths, fits, "a target length of ctc is negative or past the targets' end"
    )
    inside = op.arange(op.dim(targets, 1)) < lengths
    targets = op.checked(
        targets, ~(inside & op.Equal(targets, blank)), f"a target of ctc holds the blank, {blank}"
    )
    return op.Where(inside, targets, blank)


def _forward_algorithm(op: Builder, log_p: Tensor, states: Tensor, frames: Tensor) -> Tensor:
    """For each state, the log-probability of all paths that are in it after the row's last frame."""
    rows, steps, width = op.dim(log_p, 0), op.dim(log_p, 1), op.dim(states, 1)
    for_each_step = op.Expand(states[:, None], op.vector([rows, steps, width]))
    emitted = op.Clip(
        op.move_axis(op.GatherElements(log_p, for_each_step, axis=2), 1, 0), _IMPOSSIBLE
    )
    # A path may skip the blank between two labels, unless they are equal.
    two_before = op.slice(op.pad(states, 1, 2, 0), 1, 0, width)
    skipping = op.cast(op.Equal(states, two_before), log_p.dtype) * _IMPOSSIBLE
    first = op.cast(op.arange(width) > 0, log_p.dtype) * _IMPOSSIBLE
    start = op.Expand(first, op.vector([rows, width]))

    def advance(time: Tensor, state: list[Tensor]) -> Trip:
        (before,) = state
        ways = [
            before,
            _shifted(op, before, 1),
            _shifted(op, before, 2) + op.assume(op.distinct(skipping), before),
        ]
        now = _log_sum(op, ways) + op.assume(op.Gather(emitted, time), before)
        return Trip([op.assume(op.Where(time < frames, now, before), before)])

    return op.loop(op.scalar(steps), [start], advance)[0]


def _shifted(op: Builder, x: Tensor, places: int, keep_last: bool = False) -> Tensor:
    """Each state's value, moved to a later state."""
    longer = op.Pad(x, [0, places, 0, 0], _IMPOSSIBLE)
    return longer if keep_last else op.assume(op.slice(longer, 1, 0, -places), x)


def _log_sum(op: Builder, terms: list[Tensor]) -> Tensor:
    """The result does not depend on `top`, which only keeps Exp in range."""
    top = op.stop_gradient(op.Max(*terms), once=True)
    return op.Log(op.Sum(*(op.Exp(term - top) for term in terms))) + top
