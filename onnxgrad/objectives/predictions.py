"""A prediction in the form that a loss wants, whatever the model gives."""

from __future__ import annotations

from dataclasses import replace

from ..errors import UsageError
from ..graph.builder import Builder, builder_of
from ..graph.values import Tensor
from ..model.meanings import Kind, Meaning, meaning_of
from . import logarithms
from .recorder import Recorder


def meaning_in_graph(x: Tensor) -> Meaning:
    op = builder_of(x)
    return meaning_of(x, op.meanings if isinstance(op, Recorder) else None)


def class_axis_of(x: Tensor, given: int | None) -> int:
    """An objective that has rearranged its logits has put the classes where it wants them."""
    if given is not None:
        return given
    op, meaning = builder_of(x), meaning_in_graph(x)
    is_own = isinstance(op, Recorder) and op.notation.in_objective and x not in op.meanings
    return -1 if is_own and not meaning.adds_up else meaning.class_axis or -1


def _held_by(x: Tensor, from_logits: bool | None, otherwise: Kind) -> Meaning:
    """Whether `x` holds logits, probabilities or their logarithms.

    With `from_logits=False`, it is `otherwise` unless the graph shows which.
    """
    if from_logits:
        return Meaning()
    meaning = meaning_in_graph(x)
    if from_logits is not None and meaning.kind in (Kind.LOGITS, Kind.MIXED):
        return replace(meaning, kind=otherwise)
    if meaning.kind is Kind.MIXED:
        name = f"'{x.name}'" if x.name else "the prediction"
        raise UsageError(
            f"{name} holds {meaning.kind.value}, so one loss cannot read all of it: put the loss on"
            " a part with `on` (--of), or say what it holds with from_logits (--from-logits)"
        )
    return meaning


def _in_form(x: Tensor, form: logarithms.Form) -> Tensor:
    """Apply `form` to `x`. In an objective it is deferred until the model calls are inlined."""
    op = builder_of(x)
    if not isinstance(op, Recorder):
        return form(op, x)
    return op.defer("Form", [x], [op.widened(x).type], op.scope, form=form.__name__).outputs[0]


def class_logits(x: Tensor, from_logits: bool | None, class_axis: int) -> Tensor:
    """Scores whose softmax gives the probability of each class. One score is that of a yes."""
    op, meaning = builder_of(x), _held_by(x, from_logits, Kind.PROBABILITIES)
    classes = x.shape[class_axis] if x.shape and -x.rank <= class_axis < x.rank else None
    if classes == 1:
        yes = binary_logits(x, from_logits)
        return op.Concat(op.zeros_like(yes), yes, axis=class_axis)
    if meaning.kind is not Kind.PROBABILITIES:
        return op.widened(x)
    if meaning.adds_up:
        is_same_axis = x.shape is None or class_axis % x.rank - x.rank == meaning.class_axis
        return _in_form(x, logarithms.logits if is_same_axis else logarithms.logarithm)
    if classes == 2:
        return _in_form(x, logarithms.scores_of_two_classes)
    return _in_form(x, logarithms.scores_of_classes)


def binary_logits(x: Tensor, from_logits: bool | None) -> Tensor:
    """Scores whose sigmoid gives the probability of each yes."""
    kind = _held_by(x, from_logits, Kind.PROBABILITIES).kind
    if kind is Kind.LOGITS:
        return builder_of(x).widened(x)
    is_logarithm = kind is Kind.LOG_PROBABILITIES
    return _in_form(x, logarithms.log_odds_of_logarithm if is_logarithm else logarithms.log_odds)


def log_probabilities(x: Tensor, from_logits: bool | None, class_axis: int) -> Tensor:
    op, kind = builder_of(x), _held_by(x, from_logits, Kind.LOG_PROBABILITIES).kind
    if kind is Kind.PROBABILITIES:
        return _in_form(x, logarithms.logarithm)
    x = op.widened(x)
    return op.LogSoftmax(x, axis=class_axis) if kind is Kind.LOGITS else x


def probabilities(x: Tensor, from_logits: bool | None, class_axis: int | None) -> Tensor:
    """Without a `class_axis`, each logit is a yes or a no."""
    op: Builder = builder_of(x)
    kind, x = _held_by(x, from_logits, Kind.PROBABILITIES).kind, op.widened(x)
    if kind is not Kind.LOGITS:
        return x if kind is Kind.PROBABILITIES else op.Exp(x)
    return op.Sigmoid(x) if class_axis is None else op.Softmax(x, axis=class_axis)
