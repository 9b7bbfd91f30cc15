"""The flags that `train` and `finetune` share, and the run that they describe."""

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from ..errors import Error, NonFiniteError, UsageError, WriteError, notify
from . import options, output
from .disk_room import rescued, room_for_run
from .output import complain, counted, say, table
from .output_checks import check_outputs
from .trainer_flags import Setup

if TYPE_CHECKING:
    from ..engine.profiles import Timing
    from ..loop.trainer import Trainer

_INTERRUPTED = 130

BatchSize = Annotated[int, Option(metavar="N", min=1, help="Rows in a batch, over all ranks.")]


@dataclasses.dataclass
class Loop:
    epochs: Annotated[int, Option(metavar="N", min=0, help="Passes over the data.")] = 3
    batch_size: BatchSize = 32
    accumulate: Annotated[int, Option(metavar="N", min=1, help="Batches for each update.")] = 1
    validation: Annotated[
        Path | None, Option(metavar="PATH", help="Data to evaluate after each epoch.")
    ] = None
    validation_split: Annotated[
        float | None, Option(metavar="SHARE", help="Or hold out this share of the data for that.")
    ] = None
    patience: Annotated[
        int | None,
        Option(metavar="N", min=0, help="Stop after N epochs without a lower validation loss."),
    ] = None
    keep_best: Annotated[
        bool, Option("--keep-best", help="End on the epoch with the lowest validation loss.")
    ] = False
    unfreeze_after: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Train only the head and adapters for the first N epochs."),
    ] = None
    log: Annotated[
        Path | None, Option(metavar="FILE", help="Add a line of JSON for each step and each epoch.")
    ] = None
    shuffle: Annotated[bool, Option(help="Reorder the rows for each epoch.")] = True
    checkpoint: Annotated[
        Path | None,
        Option(metavar="PATH", help="Save progress here, and resume from it if it exists."),
    ] = None
    checkpoint_every: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Batches between checkpoints. Default: a minute's."),
    ] = None
    plot: Annotated[
        Path | None, Option(metavar="PICTURE", help="Draw the loss curve: .png, .svg or .pdf.")
    ] = None
    adapter: Annotated[
        Path | None, Option(metavar="FILE", help="Also write LoRA alone, as an .onnx_adapter.")
    ] = None
    adapter_base: Annotated[
        Path | None, Option(metavar="PATH", help="And the original model with inputs for it.")
    ] = None
    inference: Annotated[
        bool, Option("--inference", help="Save with Dropout off and running statistics in use.")
    ] = False
    profile: Annotated[
        bool, Option("--profile", help="Show a step's time by operator at the end.")
    ] = False
    provider: options.Provider = "cpu"
    tf32: Annotated[
        bool, Option("--tf32", help="On CUDA, trade precision for speed in products.")
    ] = False
    threads: Annotated[int | None, Option(metavar="N", min=1, help="Default: all cores.")] = None
    distributed: Annotated[
        bool, Option("--distributed", help="Share each batch among the ranks of mpiexec.")
    ] = False

    @contextlib.contextmanager
    def on_every_rank(self) -> Iterator[None]:
        """The first rank speaks for all, of failures too."""
        from ..engine.ranks import group_for

        group = group_for(self.distributed)
        output.silent = group.rank > 0
        try:
            yield
        except KeyboardInterrupt:
            resumable = self.checkpoint and self.checkpoint.exists()
            complain(
                "stopped", "run the same command to resume" if resumable else "nothing was saved"
            )
            raise typer.Exit(_INTERRUPTED) from None
        except Exception as error:
            group.leave(str(error))
            raise
        if failures := [reason for reason in group.leave("") if reason]:
            first, *rest = failures[0].split("\n")
            raise Error(first).followed_by(*rest)

    def check_outputs(
        self, model: Path | dict[str, Path], inputs: list[Path | None], out: Path
    ) -> None:
        """Fail now rather than after hours of training."""
        from ..files.outputs import real
        from ..loop.history import blank_figure

        check_outputs(
            model,
            [*inputs, self.validation],
            out,
            [self.checkpoint, self.plot, self.adapter, self.log],
        )
        if self.adapter_base:
            if not self.adapter or real(self.adapter_base) == real(out):
                raise UsageError("--adapter-base needs --adapter, and another path than the output")
            if self.adapter_base.suffix == ".onnx":
                check_outputs(model, inputs, out, [self.adapter_base])
            else:
                check_outputs(model, inputs, self.adapter_base, [])
        if self.plot:
            blank_figure(self.plot)

    def train(
        self,
        setup: Setup,
        model: Path | dict[str, Path],
        data: Any,
        validation: Any,
        count_rows: Callable[[], int],
        out: Path,
        files: dict[str, bytes | None] | None = None,
    ) -> None:
        from ..data.splits import held_out_count

        if self.unfreeze_after and not (setup.train if setup.lora else setup.head):
            raise UsageError("--unfreeze-after needs --head, or --lora with --train for afterwards")
        if self.unfreeze_after and self.unfreeze_after >= self.epochs:
            raise UsageError("--unfreeze-after leaves no epoch to unfreeze for: raise --epochs")
        if setup.decay and setup.total_steps is None:
            rows = count_rows()
            rows -= held_out_count(rows, self.validation_split) if self.validation_split else 0
            batches = math.ceil(rows / self.batch_size)
            setup.total_steps = self.epochs * math.ceil(batches / self.accumulate)
        trainer = setup.trainer(
            model,
            accumulate=self.accumulate,
            provider=self.provider,
            threads=self.threads,
            tf32=self.tf32,
            distributed=self.distributed,
        )
        if self.adapter:
            with tempfile.TemporaryDirectory() as trial:  # if it is refused, then before training
                trainer.save_adapter(Path(trial, "trial.onnx_adapter"))
        if self.checkpoint and self.checkpoint.exists():
            say(f"resuming from {self.checkpoint}")
        copies = 1 + len(setup.chosen_optimizer().slots) + self.keep_best + (self.accumulate > 1)
        room = room_for_run(trainer, model, [out, self.adapter_base], self.checkpoint, copies)
        with self._keeping_the_best(trainer, out, files), rescued(trainer, WriteError), room:
            if self.unfreeze_after:
                later = trainer.weight_shapes
                trainer.set_trainable(train=[], freeze=setup.freeze)
                if trainer.weight_shapes == later:
                    notify(
                        "--unfreeze-after finds nothing more to train: name weights with --train"
                    )
                self._fit(trainer, data, validation, self.unfreeze_after)
                trainer.set_trainable(setup.train or None, setup.freeze)
            self._fit(trainer, data, validation, self.epochs)
        if trainer.is_overtaken:
            raise UsageError(
                f"{self.checkpoint} has gone on from this run, and holds later weights: name another"
                " --checkpoint to train again, or write those weights with `onnxgrad apply`"
            )
        with rescued(trainer, Error):
            trainer.save(out, inference=self.inference, files=files)
            say(f"wrote {out}")
            if self.adapter:
                trainer.save_adapter(self.adapter, self.adapter_base)
                say(f"wrote {self.adapter}")
        if self.adapter_base:
            say(f"wrote {self.adapter_base}")
        if self.plot and not output.silent:
            trainer.history.plot(self.plot)
            say(f"wrote {self.plot}")
        if self.profile and not output.silent:
            _show_profile(trainer.profile(data, self.batch_size))

    @contextlib.contextmanager
    def _keeping_the_best(
        self, trainer: "Trainer", out: Path, files: dict[str, bytes | None] | None
    ) -> Iterator[None]:
        """A run that diverges still fails, but its best epoch is not lost."""
        try:
            yield
        except NonFiniteError as error:
            if not (self.keep_best and trainer.best_epoch):
                raise
            trainer.save(out, inference=self.inference, files=files)
            raise error.followed_by(f"The best epoch, {trainer.best_epoch}, is in {out}") from None

    def _fit(self, trainer: "Trainer", data: Any, validation: Any, last_epoch: int) -> None:
        sizes = [math.prod(shape) for shape in trainer.weight_shapes.values()]
        say(f"training {counted(len(sizes), 'weight')} with {counted(sum(sizes), 'value')}")
        done = len(trainer.history)
        trainer.fit(
            data,
            last_epoch if self.checkpoint else last_epoch - done,
            self.batch_size,
            validation,
            shuffle=self.shuffle,
            checkpoint=self.checkpoint,
            checkpoint_every=self.checkpoint_every,
            on_epoch=lambda entry: say(describe_epoch(entry, self.epochs)),
            validation_split=self.validation_split,
            patience=self.patience,
            keep_best="or_start" if self.keep_best and done else self.keep_best,
            log=self.log,
        )
        if len(trainer.history) < last_epoch:
            say(f"stopped early, after {counted(len(trainer.history), 'epoch')}")
        if self.keep_best and trainer.best_epoch:
            say(f"keeping the weights of epoch {trainer.best_epoch}")


def describe_epoch(entry: dict[str, float], epochs: int) -> str:
    figures = (f"{name} {value:.4f}" for name, value in entry.items() if name != "epoch")
    return "  ".join([f"epoch {entry['epoch']}/{epochs}", *figures])


def _show_profile(timings: list["Timing"]) -> None:
    total = sum(timing.milliseconds for timing in timings)
    say(f"one step, {total:.2f} ms:")
    rows = [
        (t.operator, t.nodes, f"{t.milliseconds:9.2f}", f"{t.milliseconds / total:5.0%}")
        for t in timings
    ]
    table([("operator", "nodes", "       ms", "share"), *rows])
