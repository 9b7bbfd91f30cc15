"""What all losses do with their arguments and their result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import DataError, UsageError
from ..graph.builder import Builder
from ..graph.types import INT64, DType
from ..graph.values import Tensor
from .means import mean_of

_SLACK = 1e-4  # a resized or averaged mask can be just outside its range


def reduced(op: Builder, each: Tensor, count: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise UsageError(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction == "none":
        return each
    return op.sum(each) if reduction == "sum" else mean_of(op.sum(each), count)


def as_tensor(op: Builder, x: Any, dtype: DType | None = None) -> Tensor:
    tensor = x if isinstance(x, Tensor) else op.constant(np.asarray(x))
    return tensor if dtype is None else op.cast(tensor, dtype)


def as_labels(op: Builder, target: Any) -> Tensor:
    labels = as_tensor(op, target)
    if labels.is_float:
        raise UsageError(f"class indices are integers, not {labels.dtype}: use .astype(int)")
    return op.cast(labels, INT64)


def fitted(op: Builder, x: Tensor, like: Tensor, target: Any, classes: bool = False) -> Tensor:
    """`x`, a target or what was made of it, checked to have the shape of `like`.

    Arithmetic would broadcast a target of the wrong shape into a wrong loss. With `classes`,
    `like` has a last axis that the target lacks. A column means the same as a vector.
    """
    name = f"'{target.name}'" if isinstance(target, Tensor) and target.name else "the target"
    sizes = op.Shape(like, end=-1 if classes else None)
    if x.shape is None or like.shape is None:
        return op.reshape(x, sizes)
    what = "one class index for each prediction" if classes else "the shape of the prediction"
    complaint, extra = f"{name} does not have {what}", x.rank - like.rank + classes
    if extra == 1 and (x.shape[-1] == 1 or not isinstance(x.shape[-1], int)):
        sizes_given = op.vector([sizes, 1])
    elif extra == -1:
        x, sizes_given = op.Unsqueeze(x, [-1]), sizes
    elif extra == 0:
        sizes_given = sizes
    else:
        raise DataError(f"{complaint}: it has {x.rank} axes, and the prediction {like.rank}")
    return op.reshape(op.with_shape_checked(x, sizes_given, complaint), sizes)


def paired(op: Builder, prediction: Tensor, target: Any) -> tuple[Tensor, Tensor]:
    """The prediction, and a target of its type and shape. One number stands for all."""
    prediction = op.widened(prediction)
    if not prediction.is_float:
        raise UsageError(f"a prediction holds floats, not {prediction.dtype}")
    values = as_tensor(op, target, prediction.dtype)
    if values.shape == ():
        return prediction, op.expand_like(values, prediction)
    return prediction, op.assume(fitted(op, values, prediction, target), prediction)


def classes_last(op: Builder, x: Tensor, class_axis: int | None) -> Tensor:
    if class_axis is None:
        return x
    if x.shape is not None and not -x.rank <= class_axis < x.rank:
        raise UsageError(f"the prediction has rank {x.rank}: no axis {class_axis} for classes")
    return x if class_axis == -1 else op.move_axis(x, class_axis, -1)


def for_each_class(op: Builder, weights: Sequence[float] | Tensor, like: Tensor) -> Tensor:
    vector, classes = as_tensor(op, weights, like.dtype), op.dim(like, -1)
    if vector.rank != 1:
        raise UsageError("class_weights is a list with one number for each class")
    if (
        isinstance(given := op.dim(vector, 0), int)
        and isinstance(classes, int)
        and given != classes
    ):
        raise UsageError(f"class_weights has {given} values for {classes} classes")
    complaint = "class_weights does not have one value for each class"
    return op.with_shape_checked(vector, op.vector([classes]), complaint)


def as_chances(op: Builder, target: Tensor, loss: str) -> Tensor:
    """Check that the targets are from 0 to 1. Outside that range these losses have no minimum."""
    outside = (target < -_SLACK) | (target > 1 + _SLACK)
    return op.checked(target, ~outside, f"the targets of {loss} must be from 0 to 1")


def as_masses(op: Builder, target: Tensor, loss: str) -> Tensor:
    """Check that the targets are not negative, which catches logits given as probabilities."""
    return op.checked(
        target, ~(target < -_SLACK), f"the targets of {loss} cannot be negative: pass probabilities"
    )
