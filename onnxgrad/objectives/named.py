"""`Loss`: a loss given by its name and options, on one value of one model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, TypeAlias

from ..errors import UsageError
from ..graph.builder import builder_of
from ..graph.types import INT64
from ..graph.values import Tensor
from . import losses
from .ctc import ctc

LossFunction: TypeAlias = Callable[..., Tensor]

PADDING = -100
NEXT_TOKEN = "next_token"  # cross-entropy for a language model. See objectives/next_token.py


def _ctc_on_padded_labels(
    prediction: Tensor,
    target: Tensor,
    *,
    input_lengths: Tensor | None = None,
    blank: int = 0,
    ignore_index: int = PADDING,
    zero_infinity: bool = False,
    from_logits: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    op = builder_of(prediction)
    frames = op.scalar(op.dim(prediction, 1)) if input_lengths is None else input_lengths
    lengths = op.sum(op.cast(~op.Equal(target, ignore_index), INT64), [1])
    options: dict[str, Any] = {"zero_infinity": zero_infinity, "from_logits": from_logits}
    return ctc(prediction, target, frames, lengths, blank, **options, reduction=reduction)


BUILT_IN: dict[str, LossFunction] = {
    name: getattr(losses, name)
    for name in "mse l1 huber cross_entropy bce bce_with_logits nll cosine kl_div dice focal".split()
} | {"ctc": _ctc_on_padded_labels}
_ON_LABELS = ("cross_entropy", "nll", "focal", "ctc")
_ON_EITHER = ("cross_entropy", "focal", "dice")
_FOR_EVERY_KIND = ("kind", "on", "target", "weight", "class_axis", "time_axis", "labels")


@dataclass(frozen=True)
class Loss:
    """One term of a loss, with its options. See docs/losses.md.

    A list of terms is their weighted sum. An option that `kind` does not take is an error.

    Args:
        kind: The name of a built-in loss, the name of a loss that the model computes itself, or a
            function `(op, prediction, target)` over the builder. A function of `(op, prediction)`
            has no target.
        on: The output or inner value to put the loss on. By default `logits`, or else the first
            float output.
        target: The key of the target in a batch. By default `target`.
        weight: The factor of this term in the sum.
        ignore_index: A class index in the target that adds nothing to the loss.
        class_weights: A weight for each class. For `bce`, it is PyTorch's `pos_weight`.
        label_smoothing: For `cross_entropy`, the share of the target that is spread evenly over all
            classes.
        class_axis: The axis of the classes. By default it is found from the graph.
        labels: Whether the target holds class indices. By default it does for `cross_entropy`,
            `nll`, `focal` and `ctc`.
        delta: For `huber`, the size of error at which the loss becomes linear.
        gamma: For `focal`, how strongly easy examples are discounted.
        alpha: For `focal` on binary targets, the weight of the positive ones.
        smooth: For `dice`, what is added to the numerator and the denominator.
        from_logits: True reads the prediction as logits, and False as probabilities, or as their
            logarithms for `nll`, `kl_div` and `ctc`. By default the graph shows which it holds.
        blank: For `ctc`, the index of the blank class.
        input_lengths: For `ctc`, the key in a batch of each row's number of time steps. By default
            all steps count.
        zero_infinity: For `ctc`, gives 0 for a row whose input is too short for its target.
        time_axis: For `ctc`, the axis of the time steps. By default it is found from the graph.
    """

    kind: str | LossFunction
    _: KW_ONLY
    on: str | None = None
    target: str | None = None
    weight: float = 1.0
    ignore_index: int = PADDING
    class_weights: Sequence[float] | None = None
    label_smoothing: float = 0.0
    class_axis: int | None = None
    labels: bool | None = None
    delta: float = 1.0
    gamma: float = 2.0
    alpha: float | None = None
    smooth: float = 1e-5
    from_logits: bool | None = None
    blank: int = 0
    input_lengths: str | None = None
    zero_infinity: bool = False
    time_axis: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.label_smoothing <= 1 or self.delta <= 0:
            raise UsageError("label_smoothing must be from 0 to 1, and delta above 0")
        for option in self.options:
            kinds = [
                name for name, f in BUILT_IN.items() if option in inspect.signature(f).parameters
            ]
            if ("cross_entropy" if self.kind == NEXT_TOKEN else self.kind) not in kinds:
                raise UsageError(f"{option} applies only to {' and '.join(kinds)}")
        if self.time_axis is not None and self.kind != "ctc":
            raise UsageError("time_axis applies only to ctc")
        if self.labels is not None and isinstance(self.kind, str) and self.kind not in _ON_EITHER:
            raise UsageError(f"labels applies only to {' and '.join(_ON_EITHER)}")

    @property
    def takes_labels(self) -> bool:
        """Internal. Whether the target holds class indices."""
        return self.kind in _ON_LABELS if self.labels is None else self.labels

    @property
    def described(self) -> dict[str, Any]:
        """Internal. The loss as a checkpoint records it.

        Defaults are left out, so that older checkpoints still match when an option is added.
        """
        own = {f.name: getattr(self, f.name) for f in fields(self) if f.name in _FOR_EVERY_KIND}
        given = {
            f.name: own[f.name] for f in fields(self) if own.get(f.name, f.default) != f.default
        }
        if self.class_axis == -1:
            del given["class_axis"]
        return given | self.options | {"kind": name_of(self.kind)}

    @property
    def options(self) -> dict[str, Any]:
        """Internal. The options to pass to the loss's function: those not at their defaults."""
        own = ((f, getattr(self, f.name)) for f in fields(self) if f.name not in _FOR_EVERY_KIND)
        return {
            f.name: value
            for f, value in own
            if (value is not None if f.default is None else value != f.default)
        }


def name_of(function: object) -> str:
    return (
        function
        if isinstance(function, str)
        else getattr(function, "__name__", type(function).__name__)
    )


LossLike: TypeAlias = str | Loss | LossFunction | Sequence[str | Loss | LossFunction]


def next_token_among(loss: LossLike | None) -> Loss | None:
    losses = [] if loss is None else as_losses(loss)
    if all(each.kind != NEXT_TOKEN for each in losses):
        return None
    if len(losses) > 1:
        raise UsageError(f"{NEXT_TOKEN} cannot be one of several losses: write an objective")
    return losses[0]


def as_losses(loss: LossLike, default_on: str | None = None) -> list[Loss]:
    listed: list[Any] = list(loss) if isinstance(loss, list | tuple) else [loss]
    if not listed or not all(isinstance(each, str | Loss) or callable(each) for each in listed):
        raise UsageError(f"a loss is one of {', '.join(BUILT_IN)}, a Loss, a function or a list")
    built_in = {function: name for name, function in BUILT_IN.items()} | {ctc: "ctc"}
    listed = [built_in.get(each, each) if inspect.isfunction(each) else each for each in listed]
    terms = [each if isinstance(each, Loss) else Loss(each) for each in listed]
    return [replace(each, on=each.on or default_on) for each in terms]
