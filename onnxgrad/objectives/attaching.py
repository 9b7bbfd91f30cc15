"""Putting named losses on a model's values, with an input for each target."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..convert.exporting import Interface
from ..errors import UsageError, notify
from ..files.model import Model
from ..graph.builder import Builder
from ..graph.names import Names, matches, quoted, spellings
from ..graph.types import INT64, Symbol, Type
from ..graph.values import Tensor
from .arguments import classes_last, fitted, paired, warn_if_squashed
from .losses import right_answers
from .means import Term
from .named import BUILT_IN, Loss
from .probabilities import logits_name
from .user_code import as_objective
from .weighting import RowWeights


class Labels(NamedTuple):
    """An input that holds class indices, which are checked before a batch runs."""

    name: str
    classes: int | None
    ignore_index: int


class Target(NamedTuple):
    on: str  # the value that it is compared with
    class_axis: int | None  # the axis of that value which it lacks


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
            if loss.target or loss.class_axis != -1:
                notify(
                    f"the model computes the loss '{kind}' itself, so target and class_axis have no effect"
                )
            self.predictions.append(kind)
            return self._mean_of(op.widened(self.values[kind]), f"the model's '{kind}'")
        on = self._prediction_name(loss)
        read = logits_name(on) if kind == "cross_entropy" and logits_name(on) in self.values else on
        warn_if_squashed(str(loss.kind), self.values[read], f"'{on}'")
        self.predictions.append(on)
        prediction = op.widened(self.values[read])
        if callable(kind) and len(inspect.signature(kind).parameters) == 2:
            if loss.target or loss.labels or loss.class_axis != -1:
                notify(
                    "a loss function of (op, prediction) has no use for target, labels or class_axis"
                )
            return self._own_function(loss, prediction)
        if loss.takes_labels and loss.class_axis == -1 and _is_one_pixel(prediction):
            prediction = op.Flatten(prediction)
        if loss.takes_labels or loss.class_axis != -1:
            prediction = classes_last(op, prediction, loss.class_axis)
        target = self._target(loss, on, prediction)
        if self.accuracy is None:
            self.accuracy = _accuracy(op, loss, prediction, target)
        if callable(kind):
            return self._own_function(loss, prediction, _as_predicted(op, loss, prediction, target))
        options = loss.options
        if loss.input_lengths is not None:
            rows = Type(INT64, prediction.shape and prediction.shape[:1])
            options["input_lengths"] = self._input(loss.input_lengths, rows)
            self.targets[loss.input_lengths] = Target(on, None)
        if self.weights:
            key = loss.target or self._default_targets[on, loss.takes_labels]
            return self.weights.named_loss(BUILT_IN[kind], loss, prediction, target, key, options)
        return BUILT_IN[kind](prediction, target, **options)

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

    def _target(self, loss: Loss, on: str, prediction: Tensor) -> Tensor:
        name = loss.target or self._default_targets.get((on, loss.takes_labels))
        if name is None:
            name = self._default_targets[on, loss.takes_labels] = self.names.claim("target")
        is_new, shape = name not in self.interface.inputs, prediction.shape
        if loss.kind == "ctc":
            wanted = Type(INT64, (shape[0] if shape else Symbol.fresh(), Symbol.fresh()))
        else:
            wanted = (
                Type(INT64, shape and shape[:-1]) if loss.takes_labels else self.values[on].type
            )
        target = self._input(name, wanted, claimed=loss.target is None)
        if is_new:
            self.targets[name] = Target(on, loss.class_axis if loss.takes_labels else None)
        if is_new and loss.kind != "ctc" and len(shape or ()) == len(self.values[on].shape or ()):
            self._declare(name, on, loss)
        if loss.takes_labels:
            classes = shape[-1] if shape and isinstance(shape[-1], int) else None
            self.labels.append(Labels(name, classes, loss.ignore_index))
            return self.op.cast(target, INT64)
        target = self.op.cast(target, prediction.dtype)
        return target if loss.class_axis == -1 else self.op.move_axis(target, loss.class_axis, -1)

    def _input(self, name: str, wanted: Type, claimed: bool = False) -> Tensor:
        inputs = self.interface.inputs
        if name not in inputs:
            if not claimed and self.names.claim(name) != name:
                raise UsageError(
                    f"the target cannot be called '{name}': the model has such a value"
                )
            inputs[name] = self.op.placeholder(wanted, name)
        # Its type says what it should be. The loss checks that, so it must not be taken as known.
        given = self.op.distinct(inputs[name], inputs[name].type.with_fresh_symbols())
        given.name = name
        return given

    def _declare(self, name: str, on: str, loss: Loss) -> None:
        self.interface.declare_like(name, on)
        if loss.takes_labels and name in self.interface.declared:
            dims = self.interface.declared[name].type.tensor_type.shape.dim
            if -len(dims) <= loss.class_axis < len(dims):
                del dims[loss.class_axis]


def _is_one_pixel(scores: Tensor) -> bool:
    """A classifier that ends in a convolution may give [batch, classes, 1, 1]."""
    return scores.shape is not None and scores.shape[2:] == (1, 1) and scores.shape[1] != 1


def _as_predicted(op: Builder, loss: Loss, prediction: Tensor, target: Tensor) -> Tensor:
    if loss.takes_labels:
        return fitted(op, target, prediction, target, classes=True)
    return paired(op, prediction, target)[1]


def _accuracy(op: Builder, loss: Loss, scores: Tensor, target: Tensor) -> Term | None:
    yes_or_no = loss.kind == "bce_with_logits" or (loss.kind == "focal" and not loss.takes_labels)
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
