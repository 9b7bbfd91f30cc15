"""The loop over epochs, with its progress bar and checkpoints."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ..data.datasets import Dataset
from ..engine.interrupts import interrupts_deferred, unwinding_on_termination
from ..engine.runner import Runner
from ..errors import DataError, NonFiniteError
from ..objectives.next_token import count_tokens
from ..objectives.objective import LOSS
from ..rows.batches import Batch
from .callback_marks import marked_as_ending
from .logs import Log
from .metrics import Metric, figures_of
from .plans import Callback, Plan
from .stages import Stages

_SECONDS_BETWEEN_CHECKPOINTS = 60


class _TokenSpeed:
    """Padding does not count. Nor does the first batch, for which a session may be starting."""

    def __init__(self) -> None:
        self._tokens, self._since = 0, 0.0

    def after(self, batch: Batch) -> str:
        if not self._since:
            self._since = time.perf_counter()
            return ""
        self._tokens += count_tokens(batch)
        return f"  {self._tokens / (time.perf_counter() - self._since):,.0f} tokens/s"


@dataclass
class Loop:
    """A callback may replace the runner, so that is looked up afresh after each."""

    stages: Stages
    dataset: Dataset
    held_out: Dataset | None
    plan: Plan
    log: Log | None
    metrics: Mapping[str, Metric]

    def run(self, last_epoch: int, repeats_on_epoch: bool) -> None:
        console, plan, progress = Console(stderr=True), self.plan, self.stages.progress
        shown = self._speaks and (console.is_terminal if plan.progress is None else plan.progress)
        columns = (
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
        )
        self._saved_at, self._saved = time.monotonic(), (self._runner, self._runner.state.batches)
        if self.log and progress.log_size != self.log.size:
            progress.log_size = self.log.size
            self._checkpoint()  # or a run that is killed early would log its steps twice
        with unwinding_on_termination() if plan.checkpoint else contextlib.nullcontext():
            try:
                if repeats_on_epoch:
                    with interrupts_deferred():
                        self._close_epoch(
                            progress.epochs.since(progress.epoch - 1)[0], is_saved=True
                        )
                while progress.epoch < last_epoch and not self._is_out_of_patience:
                    with Progress(
                        *columns, console=console, disable=not shown, transient=True
                    ) as bar:
                        self._train(bar, f"epoch {progress.epoch + 1}/{last_epoch}")
                    self._finish_epoch()
            except BaseException as error:
                # Steps are whole, so whatever went wrong, the state is sound.
                if (self._runner, self._runner.state.batches) != self._saved or isinstance(
                    error, KeyboardInterrupt | NonFiniteError
                ):
                    self._checkpoint()
                raise

    @property
    def _runner(self) -> Runner:
        return self.stages.runner

    @property
    def _speaks(self) -> bool:
        return self._runner.settings.group.rank == 0

    @property
    def _is_out_of_patience(self) -> bool:
        return self.plan.is_out_of_patience(self.stages.progress)

    def _train(self, bar: Progress, title: str) -> None:
        progress, every = self.stages.progress, self.plan.checkpoint_every
        task = bar.add_task(title, total=self.dataset.length, completed=progress.batch)
        noise = [self._runner.state.seed, progress.epoch]
        is_text = self._runner.stepper_for(None).step.objective.rows_are_sequences
        speed = _TokenSpeed() if is_text else None
        for given in self.dataset.batches(
            noise if self.plan.shuffle else None, progress.batch, noise
        ):
            stepper = self._runner.stepper_for(given)
            batch = stepper.spec.conformed(given)
            # A callback belongs to its step: a run that resumed between them would skip it.
            with interrupts_deferred():
                figures = {LOSS: stepper.take(batch), **stepper.metrics}
                progress.add_batch(figures, stepper.spec.rows(batch), stepper.spec.mass(batch))
                place = {"step": stepper.state.batches, "epoch": progress.epoch + 1}
                is_changed = self._call(self.plan.on_step, self._logged(place | figures | place))
            text = f"loss {progress.means[LOSS]:.4f}" + (speed.after(batch) if speed else "")
            bar.update(task, advance=1, description=f"{title}  {text}")
            overdue = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
            if is_changed or (stepper.state.batches % every == 0 if every else overdue):
                self._checkpoint()

    def _finish_epoch(self) -> None:
        runner, progress = self._runner, self.stages.progress
        if not progress.rows:
            raise DataError("the data gave no batches")
        runner.stepper_for(None).flush()
        runner.check_weights()
        figures = progress.means
        if self.held_out:
            held_out = figures_of(runner, self.held_out, self.metrics)
            figures |= {f"val_{name}": value for name, value in held_out.items()}
        with interrupts_deferred():
            entry = self._logged({"epoch": progress.epoch + 1, **figures})
            progress.epochs.append({name: x for name, x in figures.items() if name != "epoch"})
            progress.start_epoch()
            self._judge(entry.get(f"val_{LOSS}", math.nan))
            self._close_epoch(entry, is_saved=False)

    def _close_epoch(self, entry: dict[str, float], is_saved: bool) -> None:
        """The epoch is saved before `on_epoch`, which a resumed run repeats if it was killed."""
        is_marked = (self.plan.on_epoch or is_saved) and self._speaks
        path, epoch = self.plan.checkpoint if is_marked else None, self.stages.progress.epoch
        with marked_as_ending(path, epoch) if path else contextlib.nullcontext():
            if not is_saved:
                self._checkpoint()
            if self._call(self.plan.on_epoch, entry):
                self._checkpoint()

    def _judge(self, loss: float) -> None:
        progress = self.stages.progress
        if loss < (math.inf if progress.best_loss is None else progress.best_loss):
            progress.best_epoch, progress.best_loss = progress.epoch, loss
            if self.plan.keep_best:
                self.stages.keep_as_best()
        if (
            self.plan.checkpoint
            and progress.call is not None
            and (self._is_out_of_patience or progress.epoch == self.plan.epochs)
        ):
            progress.finished.append(progress.call)

    def _logged(self, entry: dict[str, float]) -> dict[str, float]:
        if self.log:
            self.stages.progress.log_size = self.log.add(entry)
        return entry

    def _call(self, callback: Callback | None, entry: dict[str, float]) -> bool:
        """Returns whether it chose other weights, which a resumed run would not do again."""
        runner = self._runner
        if callback and self._speaks:
            callback(entry)
        return self._runner is not runner

    def _checkpoint(self) -> None:
        if self.plan.checkpoint:
            self._saved = self._runner, self._runner.state.batches
            if self._speaks:
                self.stages.save(Path(self.plan.checkpoint))
            self._saved_at = time.monotonic()
