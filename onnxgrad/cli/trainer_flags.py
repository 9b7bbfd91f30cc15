"""The flags that `train`, `finetune` and `export` share, and the trainer that they describe."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ..errors import UsageError, notify
from . import options
from .objective_files import load_objective

if TYPE_CHECKING:
    from ..engine.optim.optimizers import Optimizer
    from ..loop.trainer import Trainer

Names = list[str] | None
_LOSS_FLAGS = (
    "of label_smoothing ignore_index class_weight class_axis time_axis from_logits soft_targets gamma alpha"
    " blank input_lengths"
).split()


def flag(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text)


@dataclasses.dataclass
class Setup:
    loss: Annotated[
        str | None, flag("L", f"{options.LOSSES}, or a loss that the model outputs.")
    ] = None
    objective: Annotated[
        str | None, flag("FILE.py:NAME", "Instead of --loss: your function (op, model, batch).")
    ] = None
    of: Annotated[str | None, flag("NAME", "The output or inner value that the loss is on.")] = None
    label_smoothing: Annotated[float, flag("X", "For cross_entropy.")] = 0.0
    ignore_index: Annotated[int, flag("N", "The label that does not count.")] = -100
    class_weight: Annotated[list[float] | None, flag("X", "Give one for each class, in order.")] = (
        None
    )
    class_axis: Annotated[
        int | None, flag("N", "The axis of the classes. Default: where the model puts them.")
    ] = None
    time_axis: Annotated[
        int | None, flag("N", "For ctc: the axis of the steps. Default: where the model puts them.")
    ] = None
    from_logits: Annotated[
        bool | None,
        Option(
            "--from-logits/--from-probabilities",
            help="What the output holds. Default: what `inspect` shows.",
        ),
    ] = None
    soft_targets: Annotated[
        bool | None,
        Option(
            "--soft-targets/--labels",
            help="For cross_entropy, focal and dice: targets of the prediction's shape, or class indices.",
        ),
    ] = None
    gamma: Annotated[float, flag("X", "For focal.")] = 2.0
    alpha: Annotated[float | None, flag("X", "For focal with --soft-targets.")] = None
    blank: Annotated[int, flag("N", "For ctc: the class of the blank.")] = 0
    input_lengths: Annotated[
        str | None, flag("KEY", "For ctc: the array of each row's time steps.")
    ] = None
    optimizer: Annotated[str, flag("NAME", "sgd, adam, adamw or rmsprop.")] = "adamw"
    lr: Annotated[float | None, flag("X", "The learning rate. Default: 0.001; rmsprop 0.01.")] = (
        None
    )
    momentum: Annotated[float | None, flag("X", "For sgd and rmsprop.")] = None
    weight_decay: Annotated[float | None, flag("X", "Default: 0.01 for adamw, else 0.")] = None
    group: Annotated[
        Names,
        flag(
            "NAME:OPTION=X",
            "Other options for some weights, as in '*.bias:lr=1e-4,weight_decay=0'.",
        ),
    ] = None
    warmup: Annotated[int, flag("STEPS", "Raise the rate linearly over so many updates.")] = 0
    decay: Annotated[str | None, flag("linear|cosine", "Then lower it to zero.")] = None
    total_steps: Annotated[
        int | None, flag("N", "Where the decay ends. Default: the last update.")
    ] = None
    clip_norm: Annotated[float | None, flag("X", "Clip the gradient to this global norm.")] = None
    train: Annotated[Names, flag("NAME", "Train only these weights: names or globs.")] = None
    freeze: Annotated[Names, flag("NAME", "Leave these weights as they are.")] = None
    lora: Annotated[
        Names, flag("NAME", "Train adapters on these MatMul, Gemm or Conv weights.")
    ] = None
    lora_rank: Annotated[int, flag("N", "The adapters' rank.")] = 8
    lora_alpha: Annotated[
        float | None, flag("X", "Scales adapters by alpha / rank. Default: the rank.")
    ] = None
    head: Annotated[
        int | None, flag("N", "Add a linear layer with N outputs, and put the loss on it.")
    ] = None
    replace_head: Annotated[
        bool, Option("--replace-head", help="Put that layer in the place of the model's last one.")
    ] = False
    head_on: Annotated[str | None, flag("NAME", "The value that the head reads.")] = None
    pooling: Annotated[str, flag("P", "Before the head: mean, max, first or none.")] = "mean"
    training_mode: Annotated[
        bool | None,
        Option(
            "--training-mode/--eval-mode",
            help="Turn Dropout and batch statistics on or off. Default: as exported.",
        ),
    ] = None
    untie: Annotated[bool, Option("--untie", help="Train a tied weight's two copies apart.")] = (
        False
    )
    recompute: Annotated[
        bool, Option("--recompute", help="Save memory by computing activations twice.")
    ] = False
    ties: options.Ties = "split"
    random_seed: options.RandomSeed = 0
    stop_gradient: options.StopGradient = None

    def chosen_optimizer(self) -> "Optimizer":
        from ..engine.optim.optimizers import optimizer_named
        from ..engine.optim.schedules import Schedule

        kind = optimizer_named(self.optimizer)
        settings = {"lr": self.lr, "momentum": self.momentum, "weight_decay": self.weight_decay}
        given: dict[str, Any] = {name: x for name, x in settings.items() if x is not None}
        if "momentum" in given and not hasattr(kind, "momentum"):
            raise UsageError(f"{self.optimizer} takes no --momentum")
        if self.warmup or self.decay:
            given["lr"] = Schedule(
                kind(**given).rate_after(0), self.warmup, self.decay, self.total_steps
            )
        given["groups"] = [_group_in(text) for text in self.group or ()]
        return kind(**given)

    def goal(self) -> dict[str, Any]:
        """The trainer's `loss` or its `objective`."""
        from .._public import Loss

        if (self.loss is None) == (self.objective is None):
            raise UsageError("give either --loss or --objective")
        if self.loss is None:
            assert self.objective is not None
            if given := [
                name for name in _LOSS_FLAGS if getattr(self, name) != getattr(Setup, name)
            ]:
                raise UsageError(
                    f"--{given[0].replace('_', '-')} goes with --loss: an objective sets its own"
                )
            return {"objective": load_objective(self.objective)}
        loss = Loss(
            self.loss,
            on=self.of,
            label_smoothing=self.label_smoothing,
            ignore_index=self.ignore_index,
            class_weights=self.class_weight or None,
            class_axis=self.class_axis,
            time_axis=self.time_axis,
            from_logits=self.from_logits,
            labels=None if self.soft_targets is None else not self.soft_targets,
            gamma=self.gamma,
            alpha=self.alpha,
            blank=self.blank,
            input_lengths=self.input_lengths,
        )
        return {"loss": loss}

    def trainer(self, model: Path | dict[str, Path], **more: Any) -> "Trainer":
        from .._public import Head, LoRA, Trainer

        if not self.lora and (self.lora_rank != Setup.lora_rank or self.lora_alpha is not None):
            notify("--lora-rank and --lora-alpha have no effect without --lora")
        if self.total_steps is not None and not (self.decay or self.warmup):
            notify("--total-steps has no effect without --decay")
        if self.head is None and (self.head_on or self.pooling != "mean" or self.replace_head):
            raise UsageError("--head-on, --pooling and --replace-head need --head")
        where = self.head_on, self.pooling
        return Trainer(
            model,
            optimizer=self.chosen_optimizer(),
            train=self.train or None,
            freeze=self.freeze,
            clip_norm=self.clip_norm,
            random_seed=self.random_seed,
            ties=self.ties,
            head=None if self.head is None else Head(self.head, *where, replace=self.replace_head),
            lora=LoRA(self.lora, self.lora_rank, self.lora_alpha) if self.lora else None,
            training_mode=self.training_mode,
            tie_embeddings=not self.untie,
            recompute=self.recompute,
            stop_gradient=self.stop_gradient,
            **self.goal(),
            **more,
        )


def _group_in(text: str) -> dict[str, Any]:
    """A name may hold colons and commas, so only what follows the last colon is split."""
    pattern, _, listed = text.rpartition(":")
    try:
        options = {
            key.strip().replace("-", "_"): float(x)
            for key, x in (each.split("=") for each in listed.split(","))
        }
    except ValueError:
        options = {}
    if not (pattern and options):
        raise UsageError(
            f"--group takes a name or glob and numbers, as in '*.bias:lr=1e-4', not '{text}'"
        )
    return {"weights": pattern, **options}


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give each parameter of a command that is a dataclass as one flag for each of its fields."""
    own = inspect.signature(command).parameters
    groups = {
        name: {
            key: field
            for key, field in inspect.signature(each.annotation).parameters.items()
            if key not in getattr(each.annotation, "left_out", ())
        }
        for name, each in own.items()
        if dataclasses.is_dataclass(each.annotation) and isinstance(each.annotation, type)
    }
    flags = [
        each.replace(kind=each.KEYWORD_ONLY)
        for name in own
        for each in groups.get(name, {name: own[name]}).values()
    ]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        for name, keys in groups.items():
            given[name] = own[name].annotation(**{key: given.pop(key) for key in keys})
        command(**given)

    run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in flags}
    return run
