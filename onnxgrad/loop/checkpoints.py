"""Everything that a run needs to go on exactly where it stopped. See docs/formats.md."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from ..engine.interrupts import interrupts_deferred
from ..engine.state import BufferLayout, Signature, State
from ..errors import DataError
from ..files.tensor_files import read_tensors, write_tensors
from ..graph.names import quoted
from ..graph.types import Array
from ..runtime.buffers import Buffer
from .history import History, Position

# Beside the state: weights that have trained and are frozen now, and those of the best epoch.
RESTING, BEST = "resting", "best"

Scales: TypeAlias = Mapping[str, Mapping[str, float]]  # `slot_scales`, of each weight's optimizer


def _sections(
    state: State, pending: int, counts: list[float] | None
) -> dict[str, tuple[BufferLayout, Buffer]]:
    buffers = {"weights": state.weights, **state.slots}
    if pending:
        names = ["accumulated"] if counts is None else [f"sum{k}" for k in range(len(counts))]
        buffers |= dict(zip(names, state.sums(len(names)), strict=True))
    sections = {name: (state.layout, buffer) for name, buffer in buffers.items()}
    return sections | {"statistics": (state.statistics_layout, state.statistics)}


def write_checkpoint(
    path: Path,
    state: State,
    beside: Mapping[str, Mapping[str, Array]],
    origin: Mapping[str, Any],
    scales: Scales,
    position: Position,
    history: History,
) -> None:
    tensors = {
        f"{section}/{name}": array
        for section, (layout, buffer) in _sections(state, state.pending, state.counts).items()
        for name, array in layout.read(buffer).items()
    }
    tensors |= {f"{section}/{n}": x for section, own in beside.items() for n, x in own.items()}
    usual = next(iter(scales.values()))
    about = {
        "kind": "checkpoint",
        **origin,
        **{
            key: getattr(state, key)
            for key in (
                "step",
                "batches",
                "pending",
                "counts",
                "seed",
                "specialized",
                "pattern",
                "started",
            )
        },
        "slot_scales": usual,
        "other_slot_scales": {name: own for name, own in scales.items() if own != usual},
        "position": {key: value for key, value in vars(position).items() if key != "source"},
        "history": history,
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
    position: Position
    history: History

    @staticmethod
    def read(path: Path) -> Checkpoint:
        tensors, about = read_tensors(path)
        if about.get("kind") != "checkpoint":
            raise DataError(f"{path} is not an onnxgrad checkpoint")
        try:
            step, batches, pending, seed = (
                int(about[key]) for key in ("step", "batches", "pending", "seed")
            )
            counts = about.get("counts") if pending else []
            return Checkpoint(
                path,
                tensors,
                about,
                step,
                batches,
                pending,
                counts and [float(count) for count in counts],
                seed,
                [tuple(map(tuple, shapes)) for shapes in about["specialized"]],
                tuple(map(tuple, about["pattern"])) if about.get("pattern") else None,
                Position(**about["position"]),
                History(about["history"]),
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise DataError(f"{path} is damaged: {error}") from None

    def section(self, name: str) -> dict[str, Array]:
        parted = ((key.partition("/"), array) for key, array in self.tensors.items())
        return {own: array for (section, _, own), array in parted if section == name}

    @property
    def choices(self) -> list[int]:
        return list(self.about.get("choices", ()))

    def check_model(self, origin: Mapping[str, Any]) -> None:
        if self.about.get("model") != origin["model"]:
            raise DataError(f"{self.path} is the checkpoint of a different model")

    def _check_origin(self, origin: Mapping[str, Any], absent: Collection[str]) -> None:
        what = {"adaptation": "head or LoRA", "tied": "tying"}
        tied = {copy: table for copy, table in origin["tied"].items() if table not in absent}
        for key in ("optimizer", "adaptation", "tied"):
            if self.about.get(key) == (tied if key == "tied" else origin[key]):
                continue
            raise DataError(
                f"{self.path} was written with another {what.get(key, key)}: {self.about.get(key)}"
            )

    def restore(
        self, state: State, origin: Mapping[str, Any], scales: Scales, may_lack: bool
    ) -> None:
        """Load the state, or raise and leave it as it was.

        With `may_lack`, the weights that the checkpoint's loss did not reach keep their values.
        """
        absent = set(self.about.get("unreached", ()) if may_lack else ())
        self._check_origin(origin, absent)
        sections = _sections(state, self.pending, self.counts)
        wanted = {
            (f"{section}/{name}", shape)
            for section, (layout, _) in sections.items()
            for name, shape in layout.shapes.items()
            if name not in absent
        }
        present = {(key, x.shape) for key, x in self.tensors.items()}
        if odd := wanted ^ {
            each for each in present if each[0].partition("/")[0] not in (RESTING, BEST)
        }:
            raise DataError(
                f"{self.path} was written with other trained weights or optimizer options:"
                f" they differ in {quoted(sorted(key for key, _ in odd), 3)}"
            )
        with interrupts_deferred():
            for total in state.accumulated:
                total.write(0)
            for section, (layout, buffer) in sections.items():
                layout.write(
                    buffer,
                    {
                        name: self.tensors[f"{section}/{name}"]
                        for name in layout.shapes
                        if name not in absent
                    },
                )
            self._rescale_slots(state, scales, absent)
            state.started, state.waiting_statistics = dict(self.about.get("started", {})), None
            state.assignments += 1
            state.step, state.batches, state.seed = self.step, self.batches, self.seed
            state.pending, state.counts = self.pending, self.counts
            state.specialized, state.pattern = self.specialized, self.pattern

    def _rescale_slots(self, state: State, scales: Scales, absent: Collection[str]) -> None:
        """With other betas, a run keeps the same averages."""
        usual, others = (self.about.get(key, {}) for key in ("slot_scales", "other_slot_scales"))
        for slot, buffer in state.slots.items():
            rescaled = {
                name: self.tensors[f"{slot}/{name}"] * (old / new)
                for name, own in scales.items()
                if (new := own.get(slot)) and name not in absent
                if (old := others.get(name, usual).get(slot, new)) != new
            }
            if rescaled:
                state.layout.write(buffer, rescaled)
