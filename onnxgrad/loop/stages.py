"""What a trainer holds between calls, and the change from one choice of weights to the next."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..engine.runner import Runner
from ..errors import UsageError, notify
from ..files.outputs import real
from ..files.reader import PathLike
from ..files.tensor_files import as_json
from ..graph.names import Patterns, as_list
from ..graph.types import Array
from ..model.stated import Stated
from ..model.weights.ties import with_tied_copies
from .checkpoints import BEST, RESTING, Checkpoint, write_checkpoint
from .progress import Progress


class Stages:
    """Each choice of weights has its own runner. A call that fails leaves all as it was."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.progress = runner, Progress()
        self.resting: dict[str, Array] = {}  # the values of weights that trained and are frozen now
        self.best: dict[str, Array] = {}  # those of the best epoch, while `fit` keeps them
        self.is_fitting = False
        self.ready_batches: object = None  # of an unfinished epoch. A checkpoint cannot hold them
        # What this program has chosen outside `fit`. A checkpoint that has them all is ahead of it.
        self.asked: list[int] = []
        self._latest: dict[str, Any] = {}
        self._overtaken: tuple[Path, int] | None = None
        self._written: object = None  # the checkpoint that it wrote last, and how far that was
        self._own: tuple[object, object] | None = None  # see `note_as_own`

    def choose(self, train: Patterns | None, freeze: Patterns | None) -> None:
        if self.is_fitting and self.runner.settings.group.size > 1:
            raise UsageError("callbacks run on one rank only: call set_trainable between two fits")
        given = {"train": train, "freeze": freeze}
        request: dict[str, Any] = {k: None if x is None else as_list(x) for k, x in given.items()}
        self._choose(request)
        if self.is_fitting:
            self.progress.stage = len(self.progress.choices)
        else:
            self.asked.append(self.progress.choices[-1])
            self._latest = request

    def _choose(self, request: Mapping[str, Any]) -> None:
        mark = zlib.crc32(as_json([request["train"], request["freeze"]]).encode())
        stated = self.runner.models.request.stated
        values = self._changed_values()
        new = self._successor(
            values, stated=stated and replace(stated, is_superseded=True), **request
        )
        if len(set(new.settings.group.gather(mark))) > 1:
            raise UsageError("all ranks must call set_trainable with the same weights")
        if self.best:  # a weight that starts now was as it is now in the best epoch
            self.best = {name: np.array(x) for name, x in new.state.values().items()} | self.best
        self.progress.choices.append(mark)
        self._go_on_with(new, values)

    def _changed_values(self) -> dict[str, Array]:
        """All that may differ from the files."""
        runner, state = self.runner, self.runner.state
        runner.check_weights()
        is_changed = state.batches or state.assignments
        return self.resting | (
            with_tied_copies(state.values(), runner.models.tied) if is_changed else {}
        )

    def _successor(self, values: Mapping[str, Array], **changes: Any) -> Runner:
        old = self.runner
        new = Runner(old.models.again(values, **changes), old.settings, old.state.seed, quiet=True)
        new.state.set_values(values)  # the files' own types may be narrower
        new.state.go_on_from(old.state)
        new.state.assignments = int(bool(values))
        return new.start(like=old)

    def _go_on_with(self, runner: Runner, values: Mapping[str, Array]) -> None:
        held = {*runner.state.values(), *runner.models.tied}
        self.resting = {
            name: np.array(x, order="C") for name, x in values.items() if name not in held
        }
        self.runner = runner

    def keep_as_best(self) -> None:
        self.best = {name: np.array(x) for name, x in self.runner.state.values().items()}

    def go_back_to_best(self) -> None:
        """The optimizer's state stays that of the last epoch."""
        state, best = self.runner.state, self.best
        state.set_values(best)
        if not best.keys() <= state.values().keys():
            values = self._changed_values() | with_tied_copies(best, self.runner.models.all_tied)
            self._go_on_with(self._successor(values), values)
        self.best = {}

    def save(self, path: Path) -> None:
        write_checkpoint(path, self.runner, self.progress, {RESTING: self.resting, BEST: self.best})
        self._written = self._place_at(path)

    def _place_at(self, path: Path) -> object:
        """The `place` of a checkpoint that would be written there now."""
        return real(path), self.runner.state.batches, self.progress.epoch

    @property
    def is_overtaken(self) -> bool:
        return self._overtaken is not None and self._overtaken[1] == self.runner.state.batches

    def may_write(self, path: PathLike) -> bool:
        """A program that runs again must not put a later stage's weights in an earlier one's file."""
        if self._overtaken is None or not self.is_overtaken:
            return True
        cause = f"{self._overtaken[0]} has gone past this call of `fit`, and holds later weights"
        if not os.path.exists(path):
            raise UsageError(
                f"cannot write {path}, since {cause}: train again with another checkpoint, or call"
                " load_checkpoint to take the later weights on purpose"
            )
        notify(f"{path} stays as it is, since {cause}")
        return False

    def note_as_overtaken(self, path: Path | None) -> None:
        """The trainer took its state from `path`, which is of a later call of `fit`."""
        self._overtaken = None if path is None else (path, self.runner.state.batches)

    @property
    def _now(self) -> object:
        return len(self.asked), self.runner.state.batches, self.runner.state.assignments

    def note_as_own(self, path: Path | None) -> None:
        """`path` is a checkpoint that stands just where this trainer does."""
        self._own = None if path is None else (self._place_at(path), self._now)

    def owns(self, checkpoint: Checkpoint) -> bool:
        """Whether this trainer has left the checkpoint, or has loaded it on purpose."""
        return checkpoint.place in (self._written, self._own and self._own[0])

    def has_moved_on_from(self, checkpoint: Checkpoint) -> bool:
        """Whether the program has changed the trainer since then."""
        own = self._own
        return own is not None and own[0] == checkpoint.place and own[1] != self._now

    def load(self, checkpoint: Checkpoint) -> None:
        if self.is_fitting:
            raise UsageError("a callback cannot load a checkpoint while `fit` runs")
        self._load(checkpoint)
        self.asked, self._latest = list(self.progress.choices), {}
        self.note_as_own(checkpoint.path)

    def is_ahead_of(self, checkpoint: Checkpoint) -> bool:
        """Whether this program has made a choice that the checkpoint's run had not come to."""
        remaining = iter(checkpoint.progress.choices)
        return bool(self._latest) and not all(mark in remaining for mark in self.asked)

    def resume(self, checkpoint: Checkpoint) -> None:
        """Like `load`, but a newer choice of weights stays in force."""
        is_ahead = self.is_ahead_of(checkpoint)
        self._load(checkpoint)
        if is_ahead:
            if self.best:  # as the `fit` before that choice had left it
                self.go_back_to_best()
            self._choose(self._latest)

    def _load(self, checkpoint: Checkpoint) -> None:
        runner, resting = self.runner, checkpoint.section(RESTING)
        checkpoint.check_model(runner.origin)
        if runner.state.seed not in (0, checkpoint.seed):
            notify(f"{checkpoint.path} goes on with its own random seed, {checkpoint.seed}")
        if stated := self._to_open_again(checkpoint):
            models = runner.models.again(resting, stated=stated)
            runner = Runner(models, runner.settings, runner.state.seed, quiet=True).start(
                like=runner
            )
        checkpoint.restore(runner)
        self.runner, self.progress = runner, checkpoint.progress
        self.resting, self.best = resting, checkpoint.section(BEST)
        self.ready_batches = self._overtaken = None

    def _to_open_again(self, checkpoint: Checkpoint) -> Stated | None:
        """What the checkpoint states of its models, unless the trainer's are just those."""
        has_choices = bool(self.progress.choices or checkpoint.progress.choices)
        stated = Stated.of(checkpoint.about, list(checkpoint.section("weights")), has_choices)
        runner, theirs = self.runner, checkpoint.section(RESTING)
        same_weights = set(stated.weights) == runner.state.layout.shapes.keys() and (
            theirs.keys() == self.resting.keys()
            and all(np.array_equal(x, self.resting[name]) for name, x in theirs.items())
        )
        if stated.opening != runner.models.opening or (
            not same_weights and (has_choices or stated.opening.is_earlier)
        ):
            return stated
        return None
