"""What a call of `fit` does around its loop: it finds its place, and ends on the best epoch."""

from __future__ import annotations

from pathlib import Path

from ..data.datasets import Dataset
from ..errors import DataError, UsageError, notify
from ..files.saving import check_writable
from .checkpoints import Checkpoint
from .fitting import Fit
from .history import History
from .logs import Log
from .plans import Plan
from .resuming import Course
from .stages import Stages


def fit(stages: Stages, dataset: Dataset, held_out: Dataset | None, plan: Plan) -> History:
    run = stages.run
    if stages.is_fitting:
        raise UsageError("a callback cannot call `fit`")
    if plan.epochs > 1 and not all(each.repeatable for each in (dataset, held_out) if each):
        raise DataError("an iterator is used up after one epoch: pass a list or a data loader")
    log = None
    with run.settings.group.failing_together():
        if plan.log is not None and run.settings.group.rank == 0:
            log = Log(check_writable(plan.log, run.models.files))
    course = Course.of(run.goal, dataset, plan.batch_size, plan.shuffle)
    first, saved = run.position.epoch if plan.checkpoint is None else 0, _saved_for(stages, plan)
    if saved and _is_over(stages, plan, saved):
        stages.resume(saved)
        notify(f"{saved.path} has already done this part of the training, so nothing is left to do")
    else:
        if saved:
            course.check_resumable(saved, plan.epochs)
            stages.resume(saved)
        _take_up(stages, course, dataset, held_out, plan, is_resumed=saved is not None)
        position = stages.run.position
        if log and saved and position.epoch < plan.epochs:
            log.go_back_to(position.log_size, stages.run.state.batches, position.epoch)
        stages.is_fitting = True
        try:
            Fit(stages, dataset, held_out, plan, log).run(first + plan.epochs)
        finally:
            stages.is_fitting = False
    if plan.keep_best and stages.run.best:
        stages.go_back_to_best()
    return History(dict(entry) for entry in stages.run.history[first:])


def _saved_for(stages: Stages, plan: Plan) -> Checkpoint | None:
    if plan.checkpoint is None:
        return None
    exists = check_writable(plan.checkpoint, stages.run.models.files).exists()
    is_found = any(stages.run.settings.group.gather(exists))
    return Checkpoint.read(Path(plan.checkpoint)) if is_found else None


def _is_over(stages: Stages, plan: Plan, saved: Checkpoint) -> bool:
    """Whether the program is run again, and its checkpoint comes from after this call."""
    if stages.is_ahead_of(saved):
        return False
    is_later_stage = len(saved.choices) > len(stages.asked)
    has_stopped = plan.mark(stages) in saved.position.stopped
    return has_stopped or (is_later_stage and saved.position.epoch >= plan.epochs)


def _take_up(
    stages: Stages,
    course: Course,
    dataset: Dataset,
    held_out: Dataset | None,
    plan: Plan,
    is_resumed: bool,
) -> None:
    """The search for the best epoch goes on only with the same weights and validation data."""
    run, position = stages.run, stages.run.position
    course.take_up(position, dataset)
    run.metadata = run.metadata | dataset.metadata
    watched = [course.run["losses"], held_out and held_out.mark]
    is_same = is_resumed and (position.stage, position.watched) == (len(run.choices), watched)
    if is_same and plan.keep_best and position.best_loss is not None and not run.best:
        notify("the checkpoint has not kept its best epoch, so keep_best looks only at later ones")
        is_same = False
    if not is_same:
        position.forget_best()
    if not (is_same and plan.keep_best):
        run.best = {}
    position.stage, position.watched = len(run.choices), watched
    if plan.is_out_of_patience(position) and position.epoch < plan.epochs:
        notify("the checkpoint's run has stopped early: give it more patience to go on")
