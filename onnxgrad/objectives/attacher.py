"""Putting named losses on a model's values, with an input for each target."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..convert.exporter import Interface
from ..errors import UsageError, notify
from ..files.model import Model
from ..graph.builder import Builder
from ..graph.names import Names, matches, quoted, spellings
from ..graph.types import INT64, Symbol, Type
from ..graph.values import Tensor
from ..model.meanings import row_axis_of
from .arguments import classes_last, fitted, paired
from .losses import right_answers
from .means import Term
from .named import BUILT_IN, Loss
from .predictions import binary_logits, class_axis_of, class_logits, meaning_in_graph
from .recorder import Recorder
from .row_weights import RowWeights
from .user_code import as_objective

_YES_OR_NO = ("bce", "bce_with_logits")
_OVER_CLASSES = ("cross_entropy", "nll", "kl_div", "ctc")
_ON_WHOLE_ROWS = ("ctc", "dice", "kl_div")


class Labels(NamedTuple):
    """An input that holds class indices, which are checked before a batch runs."""

    name: str
    classes: int | None
    ignore_index: int


class Target(NamedTuple):
    on: str  # the value that it is compared with
    class_axis: int | None  # the axis of that value which it lacks
    row_axis: int | None = None  # where a loss on whole rows has taken that value to have them
    has_rows_first: bool = False  # otherwise it has them where that value does


@dataclass
class Attacher:
    op: Builder
    model: Model
    values: Mapping[str, Tensor]
    interface: Interface  # gains the targets
    names: Names
    weights: RowWeights | None = None
    labels: list[Labels] = field(default_factory=list)
    targets: dict[str, Target] = field(default_factory=dict)
    predictions: list[str] = field(default_factory=list)  # the values that the losses read
    accuracy: Term | None = None  # of the first loss that classifies
    _default_targets: dict[tuple[str, bool], str] = field(default_factory=dict)

    def attach(self, losses: Sequence[Loss]) -> Tensor:
        """The weighted sum of the losses."""
        with self.op.named("loss"):
            first, *rest = (self._mean(loss) * loss.weight for loss in losses)
            return sum((self.op.cast(value, first.dtype) for value in rest), first)

    def _mean(self, loss: Loss) -> Tensor:
        op, kind = self.op, loss.kind
        if isinstance(kind, str) and kind not in BUILT_IN:
            if kind not in self.values or not self.values[kind].is_float:
                raise UsageError(
                    f"the loss '{kind}' is neither a float value of the model"
                    f" nor one of {', '.join(BUILT_IN)}"
                )
            if loss.target or loss.class_axis is not None:
                notify(
                    f"the model computes the loss '{kind}' itself, so target and class_axis have no effect"
                )
            self.predictions.append(kind)
            return self._mean_of(op.widened(self.values[kind]), f"the model's '{kind}'")
        on = self._prediction_name(loss)
        self.predictions.append(on)
        if callable(kind) and len(inspect.signature(kind).parameters) == 2:
            if loss.target or loss.labels or loss.class_axis is not None:
                notify(
                    "a loss function of (op, prediction) has no use for target, labels or class_axis"
                )
            return self._own_function(loss, op.widened(self.values[on]))
        prediction, loss = _read_for(op, loss, self.values[on])
        rows = self._row_axis(loss, on)
        target = self._target(loss, on, prediction, rows)
        if self.accuracy is None:
            self.accuracy = _accuracy(op, loss, prediction, target)
        if callable(kind):
            return self._own_function(loss, prediction, _as_predicted(op, loss, prediction, target))
        options = loss.options | ({"class_axis": -1} if _has_option(kind, "class_axis") else {})
        if rows and (kind == "ctc" or not self.weights):
            prediction = op.move_axis(prediction, rows, 0)
            target = target if kind == "ctc" else op.move_axis(target, rows, 0)
        if loss.input_lengths is not None:
            each_row = Type(INT64, prediction.shape and prediction.shape[:1])
            options["input_lengths"] = self._input(loss.input_lengths, each_row)
            self.targets[loss.input_lengths] = Target("", None)
        if self.weights:
            key = loss.target or self._default_targets[on, loss.takes_labels]
            return self.weights.named_loss(BUILT_IN[kind], loss, prediction, target, key, options)
        return BUILT_IN[kind](prediction, target, **options)

    def _row_axis(self, loss: Loss, on: str) -> int | None:
        """For a loss that must tell rows from time: where they are, once the classes are last."""
        y = self.values[on]
        if loss.kind not in _ON_WHOLE_ROWS:
            return None
        if loss.time_axis is not None:
            others = [axis for axis in range(3) if axis != (loss.class_axis or 0) % 3]
            if loss.time_axis % 3 not in others or not -3 <= loss.time_axis < 3:
                raise UsageError(f"'{on}' has no axis {loss.time_axis} for time beside its classes")
            return 1 - others.index(loss.time_axis % 3)
        if isinstance(self.op, Recorder):
            return meaning_in_graph(y).row_axis
        return row_axis_of(y, [self.interface.inputs[x.name] for x in self.model.inputs])

    def _own_function(self, loss: Loss, *arguments: Tensor) -> Tensor:
        assert callable(loss.kind)
        value, place = as_objective(self.op, loss.kind, *arguments)
        if not isinstance(value, Tensor) or not value.is_float:
            raise place.error("a loss function must return a float tensor made with the builder")
        return self._mean_of(value, "the loss function")

    def _mean_of(self, values: Tensor, what: str) -> Tensor:
        return self.weights.own_loss(values, what) if self.weights else values.mean()

    def _prediction_name(self, loss: Loss) -> str:
        floats = [name for name in self.model.scores if self.values[name].is_float]
        if loss.on is None:
            if not floats:
                raise UsageError("the model has no float output: say which value the loss is on")
            return "logits" if "logits" in floats else floats[0]
        known = spellings([*self.model.outputs, *self.model.inner_values])
        found = matches(loss.on, known, "output or inner value")
        if len(found) > 1 or not self.values[found[0]].is_float:
            raise UsageError(f"a loss is on one float value, and '{loss.on}' gives {quoted(found)}")
        return found[0]

    def _target(self, loss: Loss, on: str, prediction: Tensor, rows: int | None) -> Tensor:
        name = loss.target or self._default_targets.get((on, loss.takes_labels))
        if name is None:
            name = self._default_targets[on, loss.takes_labels] = self.names.claim("target")
        is_new, shape = name not in self.interface.inputs, prediction.shape
        if loss.kind == "ctc":
            wanted = Type(INT64, (shape[rows or 0] if shape else Symbol.fresh(), Symbol.fresh()))
        else:
            wanted = (
                Type(INT64, shape and shape[:-1]) if loss.takes_labels else self.values[on].type
            )
        target = self._input(name, wanted, claimed=loss.target is None)
        if is_new:
            told = loss.time_axis is not None or len(shape or ()) != 3
            lacks = loss.class_axis if loss.takes_labels else None
            self.targets[name] = Target(on, lacks, None if told else rows, loss.kind == "ctc")
        if is_new and loss.kind != "ctc" and len(shape or ()) == len(self.values[on].shape or ()):
            self._declare(name, on, loss)
        if loss.takes_labels:
            classes = shape[-1] if shape and isinstance(shape[-1], int) else None
            self.labels.append(Labels(name, classes, loss.ignore_index))
            return self.op.cast(target, INT64)
        target = self.op.cast(target, prediction.dtype)
        return classes_last(self.op, target, loss.class_axis)

    def _input(self, name: str, wanted: Type, claimed: bool = False) -> Tensor:
        inputs = self.interface.inputs
        if name not in inputs:
            if not claimed and self.names.claim(name) != name:
                raise UsageError(
                    f"the target cannot be called '{name}': the model has such a value"
                )
            inputs[name] = self.op.placeholder(wanted, name)
        # Hide the declared sizes, or the loss's check of the target's shape would be folded away.
        given = self.op.distinct(inputs[name], inputs[name].type.with_fresh_symbols())
        given.name = name
        return given

    def _declare(self, name: str, on: str, loss: Loss) -> None:
        self.interface.declare_like(name, on)
        if loss.takes_labels and loss.class_axis is not None and name in self.interface.declared:
            dims = self.interface.declared[name].type.tensor_type.shape.dim
            if -len(dims) <= loss.class_axis < len(dims):
                del dims[loss.class_axis]


def _has_option(kind: str, option: str) -> bool:
    return option in inspect.signature(BUILT_IN[kind]).parameters


def _read_for(op: Builder, loss: Loss, y: Tensor) -> tuple[Tensor, Loss]:
    """The prediction with its classes last, and the loss with what the graph has shown."""
    axis = loss.class_axis
    if loss.takes_labels or loss.kind in _OVER_CLASSES or loss.class_weights is not None:
        axis = class_axis_of(y, axis)
    is_flat = loss.takes_labels and loss.class_axis in (None, -1) and _is_one_pixel(y)
    settled = replace(loss, class_axis=-1 if is_flat or axis is None else axis)
    if _is_yes_or_no(loss):
        y, settled = binary_logits(y, loss.from_logits), replace(settled, from_logits=True)
    elif loss.kind in ("cross_entropy", "focal"):
        y = class_logits(y, loss.from_logits, 1 if is_flat else axis or 0)
        settled = replace(settled, from_logits=True)
    y = op.widened(y)
    return classes_last(op, op.Flatten(y) if is_flat else y, settled.class_axis), settled


def _is_yes_or_no(loss: Loss) -> bool:
    return loss.kind in _YES_OR_NO or (loss.kind == "focal" and not loss.takes_labels)


def _is_one_pixel(scores: Tensor) -> bool:
    """A classifier that ends in a convolution may give [batch, classes, 1, 1]."""
    return scores.shape is not None and scores.shape[2:] == (1, 1) and scores.shape[1] != 1


def _as_predicted(op: Builder, loss: Loss, prediction: Tensor, target: Tensor) -> Tensor:
    if loss.takes_labels:
        return fitted(op, target, prediction, target, classes=True)
    return paired(op, prediction, target)[1]


def _accuracy(op: Builder, loss: Loss, scores: Tensor, target: Tensor) -> Term | None:
    yes_or_no = _is_yes_or_no(loss)
    if loss.kind == "ctc" or not (yes_or_no or loss.takes_labels or loss.kind == "cross_entropy"):
        return None
    target = _as_predicted(op, loss, scores, target)
    if yes_or_no:
        return Term(op.Equal(scores > 0, target > 0.5).sum(), op.Size(target))
    labels = target if loss.takes_labels else op.ArgMax(target, axis=-1, keepdims=0)
    return share_right(op, scores, labels, loss.ignore_index)


def share_right(op: Builder, scores: Tensor, labels: Tensor, ignore_index: int) -> Term:
    return Term(
        right_answers(op, scores, labels, ignore_index), (~op.Equal(labels, ignore_index)).sum()
    )
