"""What a call of `fit` does around its loop: it finds its place, and ends on the best epoch.

With a checkpoint that exists, the first of these cases applies:

- The checkpoint lists this call as finished, so the program is being run again. It is loaded, and
  nothing trains.
- This trainer wrote it, and has been changed since, as by `set_weights`. It goes on as it is.
- Otherwise it is loaded. A choice of weights that it has not come to stays in force.
"""

from __future__ import annotations

import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ..data.datasets import Dataset
from ..errors import DataError, UsageError, notify
from ..files.outputs import check_writable
from ..files.tensor_files import as_json
from ..objectives.objective import LOSS
from .callback_marks import was_killed_in_on_epoch
from .checkpoints import Checkpoint
from .course import Course
from .epochs import Fit
from .history import History
from .logs import Log
from .plans import OR_START, Plan
from .run import Run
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
    first, saved = run.position.epoch if plan.checkpoint is None else 0, _saved_for(stages, plan)
    group, saved_epoch = run.settings.group, saved.position.epoch if saved else 0
    is_cut_short = plan.checkpoint is not None and any(
        group.gather(group.rank == 0 and was_killed_in_on_epoch(plan.checkpoint, saved_epoch))
    )
    if plan.validation_split is not None:
        dataset, held_out = dataset.split(plan.validation_split, (saved or run.state).seed)
    cutter = run.stepper_for(None).cutter
    dataset, held_out = cutter.for_training(dataset), held_out and cutter.for_evaluation(held_out)
    course = Course.of(run.goal, dataset, plan.batch_size, plan.shuffle)
    watched = [course.run, held_out and held_out.mark]
    mark = zlib.crc32(as_json([stages.asked, plan.epochs, plan.patience, course, watched]).encode())
    is_own = saved is not None and is_cut_short and saved.position.call == mark
    if saved and mark in saved.position.finished and not (is_own or stages.is_ahead_of(saved)):
        _pass_over(stages, saved)
    else:
        is_resumed = saved is not None and _resume(stages, course, saved, plan)
        stages.run.metadata = stages.run.metadata | dataset.metadata
        course.take_up(stages.run.position, dataset)
        _start_watching(stages.run, held_out, plan, watched, is_resumed)
        position = stages.run.position
        position.call = mark
        if plan.checkpoint and dataset.metadata:
            position.metadata_by_epochs[str(plan.epochs)] = dataset.metadata
        if log and saved and position.log_size is not None and position.epoch < plan.epochs:
            log.go_back_to(position.log_size, stages.run.state.batches, position.epoch)
        stages.note_end_of_fit(None)
        stages.is_fitting = True
        try:
            Fit(stages, dataset, held_out, plan, log).run(
                first + plan.epochs, is_cut_short and is_resumed
            )
        finally:
            stages.is_fitting = False
    if plan.keep_best and stages.run.best:
        stages.go_back_to_best()
    position = stages.run.position
    is_at_the_end = position.call == mark and mark in position.finished
    stages.note_end_of_fit(Path(plan.checkpoint) if plan.checkpoint and is_at_the_end else None)
    return History(dict(entry) for entry in stages.run.history[first:])


def _saved_for(stages: Stages, plan: Plan) -> Checkpoint | None:
    if plan.checkpoint is None:
        return None
    exists = check_writable(plan.checkpoint, stages.run.models.files).exists()
    is_found = any(stages.run.settings.group.gather(exists))
    return Checkpoint.read(Path(plan.checkpoint)) if is_found else None


def _pass_over(stages: Stages, saved: Checkpoint) -> None:
    if not stages.has_moved_on_from(saved):
        stages.resume(saved)
    notify(
        f"{saved.path} has already trained {saved.position.epoch} epochs, so nothing is left to do"
    )


def _resume(stages: Stages, course: Course, saved: Checkpoint, plan: Plan) -> bool:
    """Returns whether the checkpoint was loaded."""
    course.check_resumable(saved, plan.epochs)
    if stages.has_moved_on_from(saved):
        return False
    stages.resume(saved)
    return True


def _start_watching(
    run: Run, held_out: Dataset | None, plan: Plan, watched: list[Any], is_resumed: bool
) -> None:
    """The search for the best epoch goes on only with the same weights, loss and data."""
    position = run.position
    is_same = is_resumed and (position.stage, position.watched) == (len(run.choices), watched)
    if is_same and plan.keep_best and position.best_loss is not None and not run.best:
        notify("the checkpoint has not kept its best epoch, so keep_best looks only at later ones")
        is_same = False
    if not (is_same and plan.keep_best):
        run.best = {}
    if not is_same:
        earlier = position.best_epoch, position.best_loss
        position.forget_best()
        if plan.keep_best == OR_START and held_out:
            loss = run.evaluate(held_out)[LOSS]
            if math.isclose(loss, earlier[1] or math.nan, rel_tol=1e-5):  # it went back to that
                position.best_epoch = earlier[0]
            position.best_loss = loss if math.isfinite(loss) else None
            run.best = {name: np.array(x) for name, x in run.state.values().items()}
    position.stage, position.watched = len(run.choices), watched
    if plan.is_out_of_patience(position) and position.epoch < plan.epochs:
        notify("the checkpoint's run has stopped early: give it more patience to go on")
