"""Optimizers as functions over the builder, with PyTorch's arguments and arithmetic.

An update is elementwise, and reads each old value only on the way to that value's successor.
That is what lets the trainer run it in place. On the CPU, `a + b * scalar` in that order is
one pass.
"""

from __future__ import annotations

import abc
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

from ...errors import UsageError
from ...graph.builder import Builder
from ...graph.names import quoted
from ...graph.types import FLOAT64
from ...graph.values import Tensor
from .schedules import Schedule

Rate: TypeAlias = float | Schedule | Callable[[int], float]
Slots: TypeAlias = Mapping[str, Tensor]
Options: TypeAlias = Mapping[str, Any]
Groups: TypeAlias = Sequence[Options]  # each has `weights`, and other options for those

WEIGHTS = "weights"


class Clock(NamedTuple):
    """The learning rate and the update's number, from which an update computes its coefficients."""

    lr: Tensor
    number: Tensor  # 1 for the first update

    def warmth(self, op: Builder, beta: float) -> Tensor:
        """Adam's bias correction, 1 - beta^number, in a form that is accurate in float32."""
        if self.number.dtype == FLOAT64 or not beta:
            return 1 - op.Pow(op.constant(beta, self.number.dtype), self.number)
        half = op.Tanh(self.number * (-math.log(beta) / 2))
        return 2 * half / (1 + half)


@dataclass(frozen=True)
class Optimizer(abc.ABC):
    lr: Rate = 1e-3

    def __post_init__(self) -> None:
        for name, value in {**vars(self), "lr": self.rate_after(0)}.items():
            if isinstance(value, numbers.Real) and not 0 <= float(value) < math.inf:
                raise UsageError(f"{name} must be a finite number that is not negative: {value}")
        given = vars(self)["groups"]
        if not isinstance(given, list | tuple) or not all(isinstance(g, Mapping) for g in given):
            raise UsageError('groups is a list of dicts, as in [{"weights": "*.bias", "lr": 0.1}]')
        # A copy, so that a later change to the caller's dicts cannot go unchecked.
        object.__setattr__(self, "groups", tuple(map(self._checked_group, given)))

    def _checked_group(self, group: Options) -> Options:
        known = [name for name in vars(self) if name != "groups"]
        options = {name: value for name, value in group.items() if name != WEIGHTS}
        if odd := [name for name in options if name not in known]:
            raise UsageError(
                f"a group of {type(self).__name__} has no option {quoted(odd)}:"
                f" it takes '{WEIGHTS}' and {quoted(known)}"
            )
        patterns: Any = group.get(WEIGHTS)
        patterns = [patterns] if isinstance(patterns, str) else patterns
        listed = list(patterns) if hasattr(patterns, "__iter__") else []
        if not listed or not all(isinstance(each, str) for each in listed):
            raise UsageError(f"each group needs '{WEIGHTS}': names or globs, not {patterns!r}")
        for name, value in options.items():
            fits = isinstance(value, list | tuple) if name == "betas" else _is_number(value)
            if not (fits or (name == "lr" and (isinstance(value, Schedule) or callable(value)))):
                raise UsageError(f"a group's {name} cannot be {value!r}")
        return {WEIGHTS: listed, **options}

    @property
    def overrides(self) -> list[tuple[list[str], Options]]:
        """Internal. The patterns and the options of each group."""
        return [
            (group[WEIGHTS], {name: x for name, x in group.items() if name != WEIGHTS})
            for group in vars(self)["groups"]
        ]

    def with_options(self, options: Options) -> Optimizer:
        """Internal. A copy with these options and no groups, for the weights of one group."""
        own: dict[str, Any] = {**options, "groups": ()}
        if _is_number(options.get("lr")):
            if isinstance(self.lr, Schedule):
                own["lr"] = self.lr.rescaled(options["lr"])
            elif callable(self.lr):
                raise UsageError(
                    "the rate is a function, which gives no factor to scale a group's lr by:"
                    " use onnxgrad.Schedule, or give the group a function of its own"
                )
        return replace(self, **own)

    def rate_after(self, done: int) -> float:
        """Internal. The graph's `learning_rate` input after `done` updates.

        For a Schedule that is its peak, since the graph applies the schedule itself.
        """
        if isinstance(self.lr, Schedule):
            return self.lr.lr
        return float(self.lr(done) if callable(self.lr) else self.lr)

    def clock(self, op: Builder, lr: Tensor, done: Tensor, start: int) -> Clock:
        """Internal. The scheduled rate and the update's number.

        The schedule counts all updates. The number counts only those since the weight began to
        train, at `start`.
        """
        lr = lr * self.lr.factor(op, done) if isinstance(self.lr, Schedule) else lr
        return Clock(lr, done + (1 - start))

    @property
    @abc.abstractmethod
    def slots(self) -> list[str]:
        """Internal. The names of the state tensors kept for each weight. All start as zeros."""

    @property
    def slot_scales(self) -> dict[str, float]:
        """Internal. For each slot that holds a decayed sum, the factor that makes it a mean."""
        return {}

    @abc.abstractmethod
    def update(
        self, op: Builder, w: Tensor, g: Tensor, old: Slots, clock: Clock
    ) -> tuple[Tensor, Slots]:
        """Internal. The next weight and the next slots."""


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real)


def _decayed(g: Tensor, w: Tensor, weight_decay: float) -> Tensor:
    return g + w * weight_decay if weight_decay else g


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, with the arithmetic of `torch.optim.SGD`.

    Args:
        lr: The learning rate: a number, a `Schedule`, or a function of the number of updates so
            far.
        momentum: The share of the velocity that is kept from one update to the next.
        nesterov: Uses Nesterov momentum. It needs a `momentum` and no `dampening`.
        weight_decay: The factor of an L2 penalty, which adds that multiple of each weight to its
            gradient.
        dampening: The share of each gradient, after the first, that is left out of the velocity.
        groups: Other options for some weights, as in `[{"weights": ["*.bias"], "weight_decay":
            0}]`. A later group overrides an earlier one.
    """

    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    _: KW_ONLY
    dampening: float = 0.0
    groups: Groups = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.nesterov, bool):
            raise UsageError("nesterov is True or False; pass dampening by keyword")
        if self.nesterov and (not self.momentum or self.dampening):
            raise UsageError("nesterov needs a momentum and no dampening")

    @property
    def slots(self) -> list[str]:
        return ["momentum"] if self.momentum else []

    def update(
        self, op: Builder, w: Tensor, g: Tensor, old: Slots, clock: Clock
    ) -> tuple[Tensor, Slots]:
        g, new = _decayed(g, w, self.weight_decay), {}
        if self.momentum:
            undamped = (
                1 - op.cast(clock.number > 1, w.dtype) * self.dampening if self.dampening else 1
            )
            velocity = new["momentum"] = g * undamped + old["momentum"] * self.momentum
            g = g + velocity * self.momentum if self.nesterov else velocity
        return w - g * op.cast(clock.lr, w.dtype), new


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam, with the arithmetic of `torch.optim.Adam`.

    Args:
        lr: The learning rate: a number, a `Schedule`, or a function of the number of updates so
            far.
        betas: The decay rates of the running means of the gradient and of its square.
        eps: Added to the denominator, for numerical stability.
        weight_decay: The factor of an L2 penalty, which adds that multiple of each weight to its
            gradient.
        amsgrad: Uses the largest mean square so far, and not the latest.
        groups: Other options for some weights, as in `[{"weights": ["*.bias"], "weight_decay":
            0}]`. A later group overrides an earlier one.
    """

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    _: KW_ONLY
    groups: Groups = ()
    _decoupled: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise UsageError(f"betas must be two numbers from 0 up to but not 1: {self.betas}")

    @property
    def slots(self) -> list[str]:
        return ["gradient_sum", "square_sum", *["square_peak"] * self.amsgrad]

    @property
    def slot_scales(self) -> dict[str, float]:
        return {
            slot: 1 - float(self.betas[0 if slot == "gradient_sum" else 1]) for slot in self.slots
        }

    def update(
        self, op: Builder, w: Tensor, g: Tensor, old: Slots, clock: Clock
    ) -> tuple[Tensor, Slots]:
        beta1, beta2 = self.betas
        if not self._decoupled:
            g = _decayed(g, w, self.weight_decay)
        elif self.weight_decay:
            w = w * op.cast(1 - clock.lr * self.weight_decay, w.dtype)
        # The moments are kept without their factors 1 - beta, which join the bias corrections
        # in two scalars. That saves four passes over the weights.
        first, second = g + old["gradient_sum"] * beta1, g * g + old["square_sum"] * beta2
        new = {"gradient_sum": first, "square_sum": second}
        if self.amsgrad:
            second = new["square_peak"] = op.Max(old["square_peak"], second)
        to_mean = (1 - beta1) / clock.warmth(op, beta1)
        to_root = op.Sqrt((1 - beta2) / clock.warmth(op, beta2))
        eps, size = (
            op.cast(x / to_root, w.dtype)
            for x in (op.constant(self.eps, clock.lr.dtype), clock.lr * to_mean)
        )
        return w - first / (op.Sqrt(second) + eps) * size, new


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay, with the arithmetic of `torch.optim.AdamW`.

    Args:
        lr: The learning rate: a number, a `Schedule`, or a function of the number of updates so
            far.
        betas: The decay rates of the running means of the gradient and of its square.
        eps: Added to the denominator, for numerical stability.
        weight_decay: Each update first multiplies the weights by `1 - lr * weight_decay`.
        amsgrad: Uses the largest mean square so far, and not the latest.
        groups: Other options for some weights, as in `[{"weights": ["*.bias"], "weight_decay":
            0}]`. A later group overrides an earlier one.
    """

    weight_decay: float = 1e-2
    _decoupled: ClassVar[bool] = True


@dataclass(frozen=True)
class RMSprop(Optimizer):
    """RMSprop, with the arithmetic of `torch.optim.RMSprop`.

    Args:
        lr: The learning rate: a number, a `Schedule`, or a function of the number of updates so
            far.
        alpha: The decay rate of the running mean of the squared gradient.
        eps: Added to the denominator, for numerical stability.
        weight_decay: The factor of an L2 penalty, which adds that multiple of each weight to its
            gradient.
        momentum: The share of the velocity that is kept from one update to the next.
        centered: Divides by the gradient's running standard deviation, and not by its root mean
            square.
        groups: Other options for some weights, as in `[{"weights": ["*.bias"], "weight_decay":
            0}]`. A later group overrides an earlier one.
    """

    lr: Rate = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False
    _: KW_ONLY
    groups: Groups = ()

    @property
    def slots(self) -> list[str]:
        return [
            "square_mean",
            *["gradient_mean"] * self.centered,
            *["momentum"] * bool(self.momentum),
        ]

    def update(
        self, op: Builder, w: Tensor, g: Tensor, old: Slots, clock: Clock
    ) -> tuple[Tensor, Slots]:
        g = _decayed(g, w, self.weight_decay)
        share = g * (1 - self.alpha)
        spread = share * g + old["square_mean"] * self.alpha
        new = {"square_mean": spread}
        if self.centered:
            mean = new["gradient_mean"] = share + old["gradient_mean"] * self.alpha
            spread = op.Max(spread - mean * mean, 0)  # rounding can take it below zero
        direction = g / (op.Sqrt(spread) + self.eps)
        if self.momentum:
            direction = new["momentum"] = direction + old["momentum"] * self.momentum
        return w - direction * op.cast(clock.lr, w.dtype), new


OPTIMIZERS: dict[str, type[Optimizer]] = {
    kind.__name__.lower(): kind for kind in (SGD, Adam, AdamW, RMSprop)
}
SLOT_NAMES = (
    "momentum",
    "gradient_sum",
    "square_sum",
    "square_peak",
    "square_mean",
    "gradient_mean",
)


def optimizer_named(name: str) -> type[Optimizer]:
    if str(name).lower() not in OPTIMIZERS:
        raise UsageError(f"unknown optimizer {name!r}: use one of {', '.join(OPTIMIZERS)}")
    return OPTIMIZERS[name.lower()]
