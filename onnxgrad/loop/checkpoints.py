"""Everything that a run needs to go on exactly where it stopped. See docs/formats.md."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..engine.interrupts import interrupts_deferred
from ..engine.runner import Runner
from ..engine.state import BufferLayout, Signature, State
from ..errors import DataError
from ..files.outputs import real
from ..files.tensor_files import CHECKPOINT_FORMAT, read_tensors, write_tensors
from ..graph.names import quoted
from ..graph.types import Array
from ..runtime.buffers import Buffer
from .history import Epochs
from .progress import Progress

# Beside the state: weights that have trained and are frozen now, and those of the best epoch.
RESTING, BEST, _HISTORY = "resting", "best", "history"
_COUNTERS = "step batches pending counts seed specialized pattern started".split()


def _sections(
    state: State, pending: int, counts: list[float] | None
) -> dict[str, tuple[BufferLayout, Buffer]]:
    sums = state.sums(len(counts or [None]) if pending else 0)
    buffers = {"weights": state.weights, **state.slots}
    buffers |= {f"sum{index}": buffer for index, buffer in enumerate(sums)}
    sections = {name: (state.layout, buffer) for name, buffer in buffers.items()}
    return sections | {"statistics": (state.statistics_layout, state.statistics)}


def write_checkpoint(
    path: Path, runner: Runner, progress: Progress, beside: Mapping[str, Mapping[str, Array]]
) -> None:
    runner.check_weights()
    state, scales = runner.state, runner.slot_scales
    sections = _sections(state, state.pending, state.counts).items()
    read = {name: layout.read(buffer) for name, (layout, buffer) in sections}
    parts = {**read, **beside, _HISTORY: progress.epochs.tensors}
    tensors = {f"{section}/{n}": x for section, own in parts.items() for n, x in own.items()}
    usual = next(iter(scales.values()))
    about = {
        "format": CHECKPOINT_FORMAT,
        "kind": "checkpoint",
        **runner.origin,
        **{key: getattr(state, key) for key in _COUNTERS},
        "metadata": progress.metadata,
        "unreached": runner.unreached,
        "weighed": runner.weighed_rows,
        "slot_scales": usual,
        "other_slot_scales": {name: own for name, own in scales.items() if own != usual},
        "progress": progress.as_json(),
        "figures": progress.epochs.names,
    }
    write_tensors(path, tensors, about, sealed=True)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: dict[str, Array]
    about: dict[str, Any]
    step: int
    batches: int
    pending: int
    counts: list[float] | None
    seed: int
    specialized: list[Signature]
    pattern: Signature | None
    started: dict[str, int]
    progress: Progress

    @staticmethod
    def read(path: Path) -> Checkpoint:
        tensors, about = read_tensors(path)
        if about.get("kind") != "checkpoint":
            raise DataError(f"{path} is not an onnxgrad checkpoint")
        try:
            epochs = Epochs(about["figures"], *(tensors[f"{_HISTORY}/{n}"] for n in Epochs.TENSORS))
            return Checkpoint(
                path,
                tensors,
                about,
                step=int(about["step"]),
                batches=int(about["batches"]),
                pending=int(about["pending"]),
                counts=about["counts"] and [float(count) for count in about["counts"]],
                seed=int(about["seed"]),
                specialized=[tuple(map(tuple, shapes)) for shapes in about["specialized"]],
                pattern=tuple(map(tuple, about["pattern"])) if about["pattern"] else None,
                started=dict(about["started"]),
                progress=Progress(epochs, **about["progress"]),
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise DataError(f"{path} is damaged: {error}") from None

    @property
    def place(self) -> object:
        """Its file, and how far its run had come."""
        return real(self.path), self.batches, self.progress.epoch

    def section(self, name: str) -> dict[str, Array]:
        parted = ((key.partition("/"), array) for key, array in self.tensors.items())
        return {own: array for (section, _, own), array in parted if section == name}

    def check_model(self, origin: Mapping[str, Any]) -> None:
        if self.about.get("model") != origin["model"]:
            raise DataError(f"{self.path} is the checkpoint of a different model")

    def _check_origin(self, origin: Mapping[str, Any], absent: Collection[str]) -> None:
        what = {"adaptation": "head or LoRA", "tied": "tying"}
        tied = {copy: table for copy, table in origin["tied"].items() if table not in absent}
        for key in ("optimizer", "adaptation", "tied"):
            if self.about.get(key) != (tied if key == "tied" else origin[key]):
                raise DataError(
                    f"{self.path} was written with another {what.get(key, key)}: {self.about.get(key)}"
                )

    def restore(self, runner: Runner) -> None:
        """Load the state, or raise and leave it as it was."""
        # Before its first batch, an objective has not shown which weights it will leave out.
        state, absent = runner.state, set(() if runner.stepper else self.about["unreached"])
        self._check_origin(runner.origin, absent)
        sections = _sections(state, self.pending, self.counts)
        wanted = {
            (f"{section}/{name}", shape)
            for section, (layout, _) in sections.items()
            for name, shape in layout.shapes.items()
            if name not in absent
        }
        beside = tuple(f"{section}/" for section in (RESTING, BEST, _HISTORY))
        if odd := wanted ^ {
            (k, x.shape) for k, x in self.tensors.items() if not k.startswith(beside)
        }:
            raise DataError(
                f"{self.path} was written with other trained weights or optimizer options:"
                f" they differ in {quoted(sorted(key for key, _ in odd), 3)}"
            )
        with interrupts_deferred():
            for total in state.accumulated:
                total.write(0)
            for section, (layout, buffer) in sections.items():
                layout.write(buffer, self.section(section))
            self._rescale_slots(runner, absent)
            for key in _COUNTERS:
                setattr(state, key, getattr(self, key))
            state.assignments, state.waiting_statistics = state.assignments + 1, None
        runner.restart(self.about["weighed"])

    def _rescale_slots(self, runner: Runner, absent: Collection[str]) -> None:
        """With other betas, a run keeps the same averages."""
        usual, others = self.about["slot_scales"], self.about["other_slot_scales"]
        for slot, buffer in runner.state.slots.items():
            rescaled = {
                name: self.tensors[f"{slot}/{name}"] * (old / new)
                for name, own in runner.slot_scales.items()
                if (new := own.get(slot)) and name not in absent
                if (old := others.get(name, usual).get(slot, new)) != new
            }
            if rescaled:
                runner.state.layout.write(buffer, rescaled)
