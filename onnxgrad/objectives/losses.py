"""The built-in losses, with PyTorch's definitions. `onnxgrad.losses` is their public home.

A loss on classes reads logits, probabilities or log-probabilities, whichever the graph shows its
prediction to hold. `from_logits` and `class_axis` override what it shows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from ..errors import UsageError
from ..graph.builder import Builder, builder_of
from ..graph.types import INT64
from ..graph.values import Tensor
from .arguments import (
    as_chances,
    as_labels,
    as_masses,
    as_tensor,
    classes_last,
    fitted,
    for_each_class,
    paired,
    reduced,
)
from .chunks import Figure, for_each_label
from .logarithms import softplus
from .predictions import (
    binary_logits,
    class_axis_of,
    class_logits,
    log_probabilities,
    probabilities,
)

Weights: TypeAlias = Sequence[float] | Tensor | None

_BEYOND_ANY_CLASS = 2**62 + 2**30  # also when a runtime cuts it to 32 bits


def mse(prediction: Tensor, target: Any, *, reduction: str = "mean") -> Tensor:
    """The squared error.

    Args:
        prediction: The model's values.
        target: A tensor of the prediction's shape, or one number for all elements.
        reduction: `"mean"`, `"sum"`, or `"none"` for the unreduced losses.
    """
    op = builder_of(prediction)
    prediction, target = paired(op, prediction, target)
    error = prediction - target
    return reduced(op, error * error, op.Size(prediction), reduction)


def l1(prediction: Tensor, target: Any, *, reduction: str = "mean") -> Tensor:
    """The absolute error.

    Args:
        prediction: The model's values.
        target: A tensor of the prediction's shape, or one number for all elements.
        reduction: `"mean"`, `"sum"`, or `"none"` for the unreduced losses.
    """
    op = builder_of(prediction)
    prediction, target = paired(op, prediction, target)
    return reduced(op, abs(prediction - target), op.Size(prediction), reduction)


def huber(
    prediction: Tensor, target: Any, *, delta: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """The Huber loss: half the squared error up to `delta`, and linear beyond it.

    Args:
        prediction: The model's values.
        target: A tensor of the prediction's shape, or one number for all elements.
        delta: The size of error at which the loss becomes linear. It is above 0.
        reduction: `"mean"`, `"sum"`, or `"none"` for the unreduced losses.
    """
    if not delta > 0:
        raise UsageError(f"delta must be above 0, not {delta}")
    op = builder_of(prediction)
    prediction, target = paired(op, prediction, target)
    error = prediction - target
    bounded = op.Clip(error, -delta, delta)
    return reduced(op, bounded * (error - bounded * 0.5), op.Size(prediction), reduction)


def cosine(prediction: Tensor, target: Any, *, reduction: str = "mean") -> Tensor:
    """One minus the cosine similarity of the vectors on the last axis.

    Args:
        prediction: The model's values.
        target: A tensor of the prediction's shape, or one number for all elements.
        reduction: `"mean"`, `"sum"`, or `"none"` for the unreduced losses.
    """
    op = builder_of(prediction)
    a, b = (x / op.Max(op.ReduceL2(x, [-1]), 1e-8) for x in paired(op, prediction, target))
    each = 1 - op.sum(a * b, [-1])
    return reduced(op, each, op.Size(each), reduction)


def kl_div(
    prediction: Tensor,
    target: Any,
    *,
    reduction: str = "mean",
    from_logits: bool | None = None,
    class_axis: int | None = None,
) -> Tensor:
    """The Kullback-Leibler divergence of the prediction from the target.

    The mean divides the sum by the batch size, as PyTorch's `batchmean` does.

    Args:
        prediction: Logits, probabilities or log-probabilities.
        target: Probabilities, in the prediction's shape.
        reduction: `"mean"`, `"sum"`, or `"none"` for the unreduced losses.
        from_logits: True reads the prediction as logits, and False as log-probabilities unless the
            graph shows probabilities. By default the graph shows which it holds.
        class_axis: The axis of the classes. By default it is found from the graph.
    """
    op, class_axis = builder_of(prediction), class_axis_of(prediction, class_axis)
    log_p, target = paired(op, log_probabilities(prediction, from_logits, class_axis), target)
    target = as_masses(op, target, "kl_div")
    possible = ~(target <= 0)  # true of NaN, which must reach the loss
    excess = op.Log(op.Where(possible, target, 1)) - op.Where(possible, log_p, 0)
    return reduced(op, target * excess, op.scalar(op.dim(log_p, 0)), reduction)


def bce(
    prediction: Tensor,
    target: Any,
    *,
    class_weights: Weights = None,
    reduction: str = "mean",
    from_logits: bool | None = None,
) -> Tensor:
    """Binary cross-entropy.

    Args:
        prediction: Logits, probabilities or log-probabilities.
        target: The probability of the positive class, in the prediction's shape or as one number.
        class_weights: A weight for the positive examples of each class on the last axis, like
            PyTorch's `pos_weight`.
        reduction: `"mean"`, `"sum"`, or `"none"` for the unreduced losses.
        from_logits: True reads the prediction as logits, and False as probabilities. By default the
            graph shows which it holds.
    """
    op = builder_of(prediction)
    logits, target = paired(op, binary_logits(prediction, from_logits), target)
    target, if_no = as_chances(op, target, "binary cross-entropy"), softplus(op, logits)
    if class_weights is None:
        each = if_no - logits * target
    else:
        positive = for_each_class(op, class_weights, logits) * target
        each = positive * (if_no - logits) + (1 - target) * if_no
    return reduced(op, each, op.Size(logits), reduction)


bce_with_logits = bce


class _Labelled(NamedTuple):
    """Scores as a matrix, and a column for each thing known of its rows."""

    rows: Tensor
    chosen: Tensor  # each row's class
    ignored: Tensor
    weights: Tensor
    total_weight: Tensor
    shape: Tensor  # of the labels

    @staticmethod
    def of(
        op: Builder, scores: Tensor, target: Any, ignore_index: int, class_weights: Weights
    ) -> _Labelled:
        rows, labels = op.Flatten(scores, axis=-1), as_labels(op, target)

        def weighed(labels: Tensor, class_weights: Weights) -> tuple[Tensor, Tensor, Tensor]:
            ignored = op.Equal(labels, ignore_index)
            # A negative index would count from the end. Its remainder is too large, and stops the run.
            chosen = op.Where(ignored, 0, labels % _BEYOND_ANY_CLASS)
            weights = op.constant(1, rows.dtype)
            if class_weights is not None:
                weights = op.Gather(as_tensor(op, class_weights, rows.dtype), chosen)
                op.explain_failure(weights, _BAD_LABEL)
            return chosen, ignored, op.Where(ignored, 0, weights)

        checked = fitted(op, labels, scores, target, classes=True)
        column = op.reshape(checked, [op.dim(rows, 0), 1])
        each_class = None if class_weights is None else for_each_class(op, class_weights, rows)
        # Counted from the labels as they were given, so that counting need not run the model.
        total = op.sum(weighed(op.reshape(labels, [op.count(labels), 1]), class_weights)[2])
        return _Labelled(rows, *weighed(column, each_class), total, op.Shape(scores, end=-1))

    def log_chance(self, op: Builder) -> Tensor:
        return self.for_each(op, _log_chance)

    def for_each(self, op: Builder, figure: Figure, summed: bool = False) -> Tensor:
        return for_each_label(op, figure, self.rows, self.chosen, self.ignored, summed)

    def reduced(self, op: Builder, each: Tensor, reduction: str) -> Tensor:
        each = op.reshape(each, self.shape) if reduction == "none" else each
        return reduced(op, each, self.total_weight, reduction)


def _picked(op: Builder, scores: Tensor, chosen: Tensor) -> Tensor:
    return op.explain_failure(op.GatherElements(scores, chosen, axis=1), _BAD_LABEL)


def _log_chance(op: Builder, logits: Tensor, chosen: Tensor) -> Tensor:
    """The log-softmax of each row at its class."""
    value = _picked(op, op.LogSoftmax(logits, axis=1), chosen)
    # The stand-in has the same gradient, one-hot minus softmax, in three passes over the logits.
    chances = op.stop_gradient(op.Softmax(logits, axis=1), once=True)
    expected = op.sum(logits * chances, [1], keepdims=True)
    return op.straight_through(value, _picked(op, logits, chosen) - expected, once=True)


def _is_best(op: Builder, scores: Tensor, chosen: Tensor) -> Tensor:
    return op.cast(op.Equal(op.ArgMax(scores, axis=1), chosen), INT64)


def right_answers(op: Builder, scores: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """How many labels have the highest of their scores."""
    return op.sum(_Labelled.of(op, scores, labels, ignore_index, None).for_each(op, _is_best))


_BAD_LABEL = "a label is neither a class of the prediction nor the one to be ignored"


def nll(
    prediction: Tensor,
    target: Any,
    *,
    ignore_index: int = -100,
    class_weights: Weights = None,
    class_axis: int | None = None,
    reduction: str = "mean",
    from_logits: bool | None = None,
) -> Tensor:
    """The negative log-likelihood of class indices.

    Args:
        prediction: Logits, probabilities or log-probabilities.
        target: Class indices, in the prediction's shape without its class axis.
        ignore_index: A class index in the target that adds nothing to the loss.
        class_weights: A weight for each class.
        class_axis: The axis of the classes. By default it is found from the graph.
        reduction: `"mean"`, `"sum"`, or `"none"` for the unreduced losses.
        from_logits: True reads the prediction as logits, and False as log-probabilities unless the
            graph shows probabilities. By default the graph shows which it holds.
    """
    op, class_axis = builder_of(prediction), class_axis_of(prediction, class_axis)
    log_p = classes_last(op, log_probabilities(prediction, from_logits, class_axis), class_axis)
    known = _Labelled.of(op, log_p, target, ignore_index, class_weights)
    picked = op.Where(known.ignored, 0, _picked(op, known.rows, known.chosen))
    return known.reduced(op, picked * -known.weights, reduction)


def cross_entropy(
    prediction: Tensor,
    target: Any,
    *,
    ignore_index: int = -100,
    class_weights: Weights = None,
    label_smoothing: float = 0.0,
    class_axis: int | None = None,
    reduction: str = "mean",
    from_logits: bool | None = None,
) -> Tensor:
    """Cross-entropy against class indices or class probabilities.

    Args:
        prediction: Logits, probabilities or log-probabilities.
        target: Class indices if it holds integers, and probabilities in the prediction's shape if
            it holds floats.
        ignore_index: A class index in the target that adds nothing to the loss.
        class_weights: A weight for each class.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over all
            classes.
        class_axis: The axis of the classes. By default it is found from the graph.
        reduction: `"mean"`, `"sum"`, or `"none"` for the unreduced losses.
        from_logits: True reads the prediction as logits, and False as probabilities. By default the
            graph shows which it holds.
    """
    if not 0 <= label_smoothing <= 1:
        raise UsageError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    op, class_axis = builder_of(prediction), class_axis_of(prediction, class_axis)
    scores = class_logits(prediction, from_logits, class_axis)
    logits = classes_last(op, scores, class_axis)
    even_share = label_smoothing / op.scalar(op.dim(logits, -1), logits.dtype)

    def weighted(x: Tensor) -> Tensor:
        log_p = op.LogSoftmax(x, axis=-1)
        return log_p if class_weights is None else log_p * for_each_class(op, class_weights, x)

    if as_tensor(op, target).is_float:
        if ignore_index != -100:
            raise UsageError("ignore_index needs class indices, and the target holds floats")
        chances = classes_last(op, _paired_with_classes(op, scores, target), class_axis)
        smoothed = as_masses(op, chances, "cross_entropy") * (1 - label_smoothing) + even_share
        each = -op.sum(op.Where(smoothed > 0, weighted(logits), 0) * smoothed, [-1])
        return reduced(op, each, op.Size(each), reduction)
    known = _Labelled.of(op, logits, target, ignore_index, class_weights)

    def unweighted(op: Builder, rows: Tensor, chosen: Tensor) -> Tensor:
        each = _log_chance(op, rows, chosen) * (label_smoothing - 1)
        if label_smoothing:
            each -= op.ReduceMean(op.LogSoftmax(rows, axis=1), [1]) * label_smoothing
        return each

    if class_weights is None:
        return known.reduced(op, known.for_each(op, unweighted, reduction != "none"), reduction)
    each = known.log_chance(op) * -known.weights
    if label_smoothing:
        spread = op.Where(known.ignored, 0, op.sum(weighted(known.rows), [1], keepdims=True))
        each = each * (1 - label_smoothing) - spread * even_share
    return known.reduced(op, each, reduction)


def _paired_with_classes(op: Builder, prediction: Tensor, target: Any) -> Tensor:
    given = as_tensor(op, target)
    if given.shape is not None and prediction.shape is not None and given.rank < prediction.rank:
        raise UsageError("class indices are integers, not floats: use .astype(int)")
    return paired(op, prediction, target)[1]


def focal(
    prediction: Tensor,
    target: Any,
    *,
    gamma: float = 2.0,
    alpha: float | None = None,
    ignore_index: int = -100,
    class_weights: Weights = None,
    class_axis: int | None = None,
    reduction: str = "mean",
    from_logits: bool | None = None,
) -> Tensor:
    """The focal loss: cross-entropy times `(1 - p) ** gamma`, for the true class's probability p.

    Args:
        prediction: Logits, probabilities or log-probabilities.
        target: Class indices, if the classes exclude each other. A target of the prediction's shape
            makes each score a binary classification.
        gamma: How strongly easy examples are discounted. 0 gives cross-entropy.
        alpha: The weight of positive targets, against `1 - alpha` for negative ones. Only for
            binary targets.
        ignore_index: A class index in the target that adds nothing to the loss. Only for class
            indices.
        class_weights: A weight for each class. Only for class indices.
        class_axis: The axis of the classes. By default it is found from the graph.
        reduction: `"mean"`, `"sum"`, or `"none"` for the unreduced losses.
        from_logits: True reads the prediction as logits, and False as probabilities. By default the
            graph shows which it holds.
    """
    if not gamma >= 0 or not (alpha is None or 0 <= alpha <= 1):
        raise UsageError("gamma cannot be negative, and alpha must be from 0 to 1")
    op = builder_of(prediction)

    def focus(miss: Tensor) -> Tensor:
        # The slope of a power below 1 is infinite at 0, and rounding can take `miss` below it.
        return op.Max(miss, 1e-12) ** gamma

    if _holds_labels(op, prediction, target):
        if alpha is not None:
            raise UsageError(
                "alpha is for yes-or-no targets: with class indices, use class_weights"
            )
        class_axis = class_axis_of(prediction, class_axis)
        logits = classes_last(op, class_logits(prediction, from_logits, class_axis), class_axis)
        known = _Labelled.of(op, logits, target, ignore_index, class_weights)
        log_p = known.log_chance(op)
        return known.reduced(op, log_p * focus(1 - op.Exp(log_p)) * -known.weights, reduction)
    if class_weights is not None or ignore_index != -100:
        raise UsageError("class_weights and ignore_index need class indices as the target")
    logits, yes = paired(op, binary_logits(prediction, from_logits), target)
    yes, p = as_chances(op, yes, "focal"), op.Sigmoid(logits)
    each = (softplus(op, logits) - logits * yes) * focus(p * (1 - yes) + (1 - p) * yes)
    each = each if alpha is None else each * (alpha * yes + (1 - alpha) * (1 - yes))
    return reduced(op, each, op.Size(logits), reduction)


def _holds_labels(op: Builder, prediction: Tensor, target: Any) -> bool:
    """Integers of the prediction's own rank are a mask of zeros and ones."""
    given = as_tensor(op, target)
    ranks_known = given.shape is not None and prediction.shape is not None
    one_logit = (
        ranks_known and prediction.shape and prediction.shape[-1] == 1 and prediction.rank == 2
    )
    return given.dtype.kind in "iu" and not (
        one_logit or (ranks_known and given.rank == prediction.rank)
    )


def dice(
    prediction: Tensor,
    target: Any,
    *,
    smooth: float = 1e-5,
    from_logits: bool | None = None,
    ignore_index: int = -100,
    class_axis: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The Dice loss of each row: `1 - (2 Σ p t + smooth) / (Σ p + Σ t + smooth)`.

    Args:
        prediction: Logits, probabilities or log-probabilities.
        target: A mask of the prediction's shape, or class indices. With indices, each class of each
            row is scored separately.
        smooth: Keeps the quotient defined where both masks are empty.
        from_logits: True reads the prediction as logits, and False as probabilities. By default the
            graph shows which it holds.
        ignore_index: A class index in the target that adds nothing to the loss. Only for class
            indices.
        class_axis: The axis of the classes. By default it is found from the graph.
        reduction: `"mean"`, `"sum"`, or `"none"` for the unreduced losses.
    """
    if not smooth >= 0:
        raise UsageError(f"smooth cannot be negative: {smooth}")
    op = builder_of(prediction)
    if _holds_labels(op, prediction, target):
        class_axis = class_axis_of(prediction, class_axis)
        scores = classes_last(op, probabilities(prediction, from_logits, class_axis), class_axis)
        known = _Labelled.of(op, scores, target, ignore_index, None)
        classes = op.dim(scores, -1)
        chosen = op.checked(known.chosen, known.chosen < classes, _BAD_LABEL)
        p = known.rows * known.weights
        t = op.cast(op.Equal(chosen, op.arange(classes)), p.dtype) * known.weights
        sizes = [op.dim(scores, 0), -1, classes]
    else:
        if ignore_index != -100:
            raise UsageError("ignore_index needs class indices as the target")
        p, t = paired(op, probabilities(prediction, from_logits, None), target)
        t, sizes = as_chances(op, t, "dice"), [op.dim(p, 0), -1]
    shared, both = (op.sum(op.reshape(x, sizes), [1]) for x in (p * t, p + t))
    each = 1 - (2 * shared + smooth) / (both + smooth)
    return reduced(op, each, op.Size(each), reduction)
