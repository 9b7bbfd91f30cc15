"""One call of `fit`: where it starts, which is at its end if a checkpoint has seen it finish."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..data.datasets import Dataset
from ..errors import DataError, NonFiniteError, UsageError, notify
from ..files.outputs import check_writable
from ..files.tensor_files import as_json
from ..objectives.objective import LOSS
from .callback_marks import was_killed_in_on_epoch
from .checkpoints import Checkpoint
from .course import Course
from .datasets import datasets_for_fit
from .epochs import Loop
from .history import History
from .logs import Log
from .metrics import Metric, figures_of
from .plans import OR_START, Plan
from .stages import Stages


def fit(
    stages: Stages, data: Any, validation: Any, plan: Plan, metrics: Mapping[str, Metric]
) -> History:
    if stages.is_fitting:
        raise UsageError("a callback cannot call `fit`")
    saved, first = _saved_for(stages, plan), 0 if plan.checkpoint else stages.progress.epoch
    dataset, held_out = datasets_for_fit(stages, data, validation, plan, saved)
    if plan.epochs > 1 and not all(each.repeatable for each in (dataset, held_out) if each):
        raise DataError("an iterator is used up after one epoch: pass a list or a data loader")
    loop = Loop(stages, dataset, held_out, plan, _log_for(stages, plan), metrics)
    course = Course.of(stages.runner, dataset, plan)
    watched = [course.run, held_out and held_out.fingerprint]
    arguments = [stages.asked, plan.epochs, plan.patience, course[:2], watched]
    call, is_cut_short = zlib.crc32(as_json(arguments).encode()), _was_killed(stages, plan, saved)
    if saved and _has_finished(stages, saved, course, call, is_cut_short):
        _pass_over(stages, saved, call)
    else:
        is_resumed = saved is not None and _resume(stages, course, saved, plan)
        progress = stages.progress
        stages.note_as_overtaken(None)
        progress.metadata = progress.metadata | dataset.metadata
        course.take_up(stages, dataset, call)
        _start_watching(stages, held_out, plan, watched, is_resumed)
        if plan.checkpoint and dataset.metadata:
            progress.metadata_by_epochs[str(plan.epochs)] = dataset.metadata
        if loop.log and saved and progress.log_size is not None and progress.epoch < plan.epochs:
            loop.log.go_back_to(progress.log_size, stages.runner.state.batches, progress.epoch)
        _train(loop, first + plan.epochs, is_cut_short and is_resumed)
    if plan.keep_best and stages.best:
        stages.go_back_to_best()
    if saved and (stages.progress.call != call or stages.progress.epoch > plan.epochs > 0):
        stages.note_as_overtaken(saved.path)
    is_at_the_end = stages.progress.call == call and call in stages.progress.finished
    stages.note_as_own(Path(plan.checkpoint) if plan.checkpoint and is_at_the_end else None)
    return stages.progress.epochs.since(first)


def _train(loop: Loop, last_epoch: int, repeats_on_epoch: bool) -> None:
    stages = loop.stages
    stages.note_as_own(None)
    stages.is_fitting = True
    try:
        loop.run(last_epoch, repeats_on_epoch)
    except NonFiniteError as error:
        if loop.plan.keep_best and stages.best:
            stages.go_back_to_best()
            error.add_note(
                f"The trainer is back on the weights of epoch {stages.progress.best_epoch}"
            )
        raise
    finally:
        stages.is_fitting = False


def _saved_for(stages: Stages, plan: Plan) -> Checkpoint | None:
    if plan.checkpoint is None:
        return None
    exists = check_writable(plan.checkpoint, stages.runner.models.files).exists()
    is_found = any(stages.runner.settings.group.gather(exists))
    return Checkpoint.read(Path(plan.checkpoint)) if is_found else None


def _log_for(stages: Stages, plan: Plan) -> Log | None:
    group = stages.runner.settings.group
    with group.failing_together():
        if plan.log is not None and group.rank == 0:
            return Log(check_writable(plan.log, stages.runner.models.files))
    return None


def _was_killed(stages: Stages, plan: Plan, saved: Checkpoint | None) -> bool:
    if plan.checkpoint is None:
        return False
    group, epoch = stages.runner.settings.group, saved.progress.epoch if saved else 0
    return any(group.gather(group.rank == 0 and was_killed_in_on_epoch(plan.checkpoint, epoch)))


def _has_finished(
    stages: Stages, saved: Checkpoint, course: Course, call: int, is_cut_short: bool
) -> bool:
    progress = saved.progress
    if is_cut_short and progress.call == call:
        return False
    is_same = call in progress.finished and course.has_graph_of(progress, call)
    return is_same and not stages.is_ahead_of(saved)


def _pass_over(stages: Stages, saved: Checkpoint, call: int) -> None:
    epochs, is_latest = saved.progress.epoch, saved.progress.call == call
    if not stages.has_moved_on_from(saved):
        stages.resume(saved)
    later = "" if is_latest else ". The trainer now has the weights of a later call of `fit`"
    notify(f"{saved.path} has already trained {epochs} epochs, so nothing is left to do{later}")


def _resume(stages: Stages, course: Course, saved: Checkpoint, plan: Plan) -> bool:
    """Returns whether the checkpoint was loaded."""
    course.check_resumable(
        saved, plan.epochs, any(stages.runner.settings.group.gather(stages.owns(saved)))
    )
    if stages.has_moved_on_from(saved):
        return False
    stages.resume(saved)
    return True


def _start_watching(
    stages: Stages, held_out: Dataset | None, plan: Plan, watched: list[Any], is_resumed: bool
) -> None:
    """The search for the best epoch goes on only with the same weights, loss and data."""
    progress = stages.progress
    is_same = is_resumed and (progress.stage, progress.watched) == (len(progress.choices), watched)
    if is_same and plan.keep_best and progress.best_loss is not None and not stages.best:
        notify("the checkpoint has not kept its best epoch, so keep_best looks only at later ones")
        is_same = False
    if not (is_same and plan.keep_best):
        stages.best = {}
    if not is_same:
        earlier = progress.best_epoch, progress.best_loss
        progress.forget_best()
        if plan.keep_best == OR_START and held_out:
            loss = figures_of(stages.runner, held_out, {})[LOSS]
            if math.isclose(loss, earlier[1] or math.nan, rel_tol=1e-5):  # it went back to that
                progress.best_epoch = earlier[0]
            progress.best_loss = loss if math.isfinite(loss) else None
            stages.keep_as_best()
    progress.stage, progress.watched = len(progress.choices), watched
    if plan.is_out_of_patience(progress) and progress.epoch < plan.epochs:
        notify("the checkpoint's run has stopped early: give it more patience to go on")
