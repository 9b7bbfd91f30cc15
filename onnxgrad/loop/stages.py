"""Changing which weights train. Each choice makes a new run, which takes over from the last."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UsageError, notify
from ..files.outputs import real
from ..files.tensor_files import as_json
from ..graph.names import Patterns, as_list
from ..graph.types import Array
from ..model.adapters.head import PlacedHead
from ..model.models import FIRST_RULES, SECOND_RULES, Models
from ..model.opened import ALONE, holds_weights_by_values
from ..model.weights.ties import with_tied_copies
from .checkpoints import RESTING, Checkpoint
from .run import Run


class Stages:
    """Holds the current run. A call that fails leaves that as it was."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.is_fitting = False
        # What this program has chosen outside `fit`. A checkpoint that has them all is ahead of it.
        self.asked: list[int] = []
        self._latest: dict[str, Any] = {}
        self._end_of_fit: tuple[object, object] | None = None  # the checkpoint's place, and `_now`

    def choose(self, train: Patterns | None, freeze: Patterns | None) -> None:
        if self.is_fitting and self.run.settings.group.size > 1:
            raise UsageError("callbacks run on one rank only: call set_trainable between two fits")
        given = {"train": train, "freeze": freeze}
        request: dict[str, Any] = {k: None if x is None else as_list(x) for k, x in given.items()}
        request |= {"exactly": None, "quantized": True}  # a checkpoint may have set these
        self._choose(request)
        if self.is_fitting:
            self.run.position.stage = len(self.run.choices)
        else:
            self.asked.append(self.run.choices[-1])
            self._latest = request

    def _choose(self, request: Mapping[str, Any]) -> None:
        old = self.run
        new = self._successor(self._changed_values(), request)
        if len(set(old.settings.group.gather(_mark_of(request)))) > 1:
            raise UsageError("all ranks must call set_trainable with the same weights")
        if old.best:  # a weight that starts now was as it is now in the best epoch
            new.best = {name: np.array(x) for name, x in new.state.values().items()} | old.best
        new.choices = [*old.choices, _mark_of(request)]
        self.run = new

    def _changed_values(self) -> dict[str, Array]:
        """All that may differ from the files."""
        run, state = self.run, self.run.state
        run.check_weights()
        is_changed = state.batches or state.assignments
        return run.resting | (
            with_tied_copies(state.values(), run.models.tied) if is_changed else {}
        )

    def _successor(self, values: Mapping[str, Array], request: Mapping[str, Any]) -> Run:
        old = self.run
        new = Run(old.models.again(values, **request), old.settings, old.state.seed, quiet=True)
        new.state.set_values(values)  # the files' own types may be narrower
        new.state.go_on_from(old.state)
        new.state.assignments = int(bool(values))
        new.start(like=old)
        new.position, new.history, new.metadata = old.position, old.history, old.metadata
        new.choices, new.resting = old.choices, _left_out(new, values)
        return new

    def go_back_to_best(self) -> None:
        """The optimizer's state stays that of the last epoch."""
        run, best = self.run, self.run.best
        if best.keys() <= run.state.values().keys():
            run.state.set_values(best)
        else:
            values = self._changed_values() | with_tied_copies(best, run.models.all_tied)
            self.run = self._successor(values, {})
        self.run.best = {}

    @property
    def _now(self) -> object:
        return len(self.asked), self.run.state.batches, self.run.state.assignments

    def note_end_of_fit(self, path: Path | None) -> None:
        """`path` is a checkpoint that stands where that call ended."""
        place = self.run.state.batches, self.run.position.epoch
        self._end_of_fit = None if path is None else ((real(path), *place), self._now)

    def has_moved_on_from(self, checkpoint: Checkpoint) -> bool:
        """Whether the program has changed the run since a `fit` that left this checkpoint."""
        place = real(checkpoint.path), checkpoint.batches, checkpoint.position.epoch
        ended = self._end_of_fit
        return ended is not None and ended[0] == place and ended[1] != self._now

    def load(self, checkpoint: Checkpoint) -> None:
        if self.is_fitting:
            raise UsageError("a callback cannot load a checkpoint while `fit` runs")
        self._load(checkpoint)
        self.asked, self._latest = checkpoint.choices, {}
        self._end_of_fit = None

    def is_ahead_of(self, checkpoint: Checkpoint) -> bool:
        """Whether this program has made a choice that the checkpoint's run had not come to."""
        remaining = iter(checkpoint.choices)
        return bool(self._latest) and not all(mark in remaining for mark in self.asked)

    def resume(self, checkpoint: Checkpoint) -> None:
        """Like `load`, but a newer choice of weights stays in force."""
        self._load(checkpoint)
        if self.is_ahead_of(checkpoint):
            if self.run.best:  # as the `fit` before that choice had left it
                self.go_back_to_best()
            self._choose(self._latest)

    def _load(self, checkpoint: Checkpoint) -> None:
        old, resting = self.run, checkpoint.section(RESTING)
        checkpoint.check_model(old.origin)
        if old.state.seed not in (0, checkpoint.seed):
            notify(f"{checkpoint.path} goes on with its own random seed, {checkpoint.seed}")
        new = old
        if changes := _needed_for(old, checkpoint):
            models = old.models.again(resting, **changes)
            new = Run(models, old.settings, old.state.seed, quiet=True).start(like=old)
        new.restore(checkpoint)
        new.resting, self.run = resting, new


def _needed_for(run: Run, checkpoint: Checkpoint) -> dict[str, Any]:
    """How the models have to be made, for a run to go on with the weights that it had."""
    models, about = run.models, checkpoint.about
    changes: dict[str, Any] = {}
    rules, accumulates = (
        about.get("rules", FIRST_RULES),
        run.settings.accumulate > 1 or checkpoint.pending,
    )
    if rules in models.differs_by or (accumulates and rules < models.request.rules):
        changes["rules"] = max(rules, SECOND_RULES) if models.folders else rules
    if (head := _head_as_placed(models, about["adaptation"])) is not None:
        changes["head"] = head
    if "choices" not in about and any(network.grids for network in models.networks.values()):
        changes["quantized"] = False
    if (by_values := holds_weights_by_values(about)) != holds_weights_by_values(run.origin):
        changes["by_values"] = by_values
    weights = checkpoint.section("weights").keys()
    is_same = weights == run.state.layout.shapes.keys() and _are_equal(
        run.resting, checkpoint.section(RESTING)
    )
    reaches_more = run.stepper and not run.state.layout.shapes.keys().isdisjoint(
        about.get("unreached", ())
    )
    if (
        run.choices or checkpoint.choices or (reaches_more and rules < models.request.rules)
    ) and not is_same:
        changes["exactly"] = list(weights)
    return changes


def _head_as_placed(models: Models, adaptation: Mapping[str, Any]) -> PlacedHead | None:
    """The checkpoint's head, if it is the one that was asked for and was put in another place."""
    asked = models.request.head
    for key, own in models.adapted.items():
        ours, theirs = (
            own.recipe["head"],
            (adaptation.get(key) or {} if key else adaptation).get("head"),
        )
        if asked and ours and theirs and ours != theirs and not asked.replace:
            head = PlacedHead(**theirs)
            same = (head.outputs, head.mask) == (asked.outputs, asked.mask)
            same &= head.replace or (
                head.pooling == asked.pooling and head.on in (None, ours["on"])
            )
            if same:
                return head if key == ALONE else replace(head, on=f"{key}/{head.on or ''}")
    return None


def _are_equal(a: Mapping[str, Array], b: Mapping[str, Array]) -> bool:
    return a.keys() == b.keys() and all(np.array_equal(a[name], b[name]) for name in a)


def _left_out(run: Run, values: Mapping[str, Array]) -> dict[str, Array]:
    held = {*run.state.layout.shapes, *run.state.statistics_layout.shapes, *run.models.tied}
    return {name: np.array(x, order="C") for name, x in values.items() if name not in held}


def _mark_of(request: Mapping[str, Any]) -> int:
    return zlib.crc32(as_json([request["train"], request["freeze"]]).encode())
