"""`compile(graph, target)`, and what a target has to say of itself."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeAlias

from ..convert.exporter import Interface, export
from ..files.model import Model
from ..graph.builder import Builder
from ..graph.types import FLOAT32, FLOATS, DType
from ..graph.values import Tensor
from ..runtime.buffers import Buffer, DeviceBuffer, HostBuffer
from ..runtime.frozen import can_be_shared, with_frozen_inputs
from ..runtime.library import Library
from ..runtime.providers import Provider
from ..runtime.session import Rhythm, Session


class Purpose(enum.Enum):
    TRAINING = enum.auto()
    EVALUATION = enum.auto()
    PREDICTION = enum.auto()  # it must answer as the user's file does, rounding included
    DERIVATIVES = enum.auto()  # the user's own graph, with gradients or tangents added
    UPDATE = enum.auto()  # elementwise arithmetic on the optimizer's buffers


@dataclass
class Graph:
    """A finished graph. Passes change how its outputs are computed, and never their values."""

    op: Builder
    interface: Interface
    purpose: Purpose
    held: Collection[str] = ()  # the inputs that stay in the target's memory between runs
    threads: int | None = None
    source: Model | None = None  # whose metadata the result carries
    dtype: DType = FLOAT32  # of an update's buffers
    guard: Model | None = None  # set by a pass: it checks a batch on the host before each run

    @property
    def outputs(self) -> Collection[Tensor]:
        return self.interface.outputs.values()


Pass: TypeAlias = Callable[[Graph], None]


class Target:
    """Where a graph will run. Nothing outside compile/ asks which one it has.

    This base class changes no graph, and keeps the state where its provider's memory is.
    """

    device: ClassVar[str] = "gpu"  # what gradient rules are told, to choose between equal forms
    # It takes counting positions, which a device would wait for.
    skips_padding: ClassVar[bool] = False
    updates_in_one_run: ClassVar[bool] = False  # whether a run may write to its own inputs
    survives_fork: ClassVar[bool] = False
    most_tokens: ClassVar[int | None] = None  # in one run. A longer batch runs in parts

    def __init__(self, provider: Provider | None = None) -> None:
        self.provider = provider or Provider()

    def passes(self, graph: Graph) -> Sequence[Pass]:
        """In the order in which they run."""
        return ()

    def library(self, graph: Graph) -> Library | None:
        """The custom operators that those passes may put in."""
        return None

    def fuse_update(
        self, op: Builder, new: Collection[Tensor], old: Collection[Tensor], dtype: DType
    ) -> None:
        """A chance to change an optimizer's formula before its coefficients are taken out."""

    def for_files(self) -> Sequence[Pass]:
        """The passes that a step which was built for this target gets when it is exported."""
        return ()

    def buffer(
        self, size: int, dtype: DType, spots: Sequence[tuple[int, tuple[int, ...]]]
    ) -> Buffer:
        """Zeros, in which tensors lie at these offsets with these shapes."""
        memory = self.provider.memory
        return DeviceBuffer(size, dtype, memory, [*spots]) if memory else HostBuffer(size, dtype)

    @property
    def most_unchecked_updates(self) -> int:
        """How rarely the weights may be checked for NaN. On the host, each check is felt."""
        return 1 if self.provider.memory else 16


@dataclass(frozen=True)
class Compiled:
    """It does not hold on to the builder, whose graph may be large."""

    model: Model
    target: Target
    purpose: Purpose
    library: Library | None
    guard: Model | None

    def session(
        self, threads: int | None, profile_to: Path | None = None, rhythm: Rhythm = Rhythm.ORDINARY
    ) -> Session:
        provider, model, frozen = self.target.provider, self.model, dict[str, object]()
        if self.purpose is not Purpose.DERIVATIVES:
            model, frozen = with_frozen_inputs(model, provider, self._packed_by_kernels())
        return Session(
            model, provider, threads, profile_to, rhythm, frozen, self.library, self.guard
        )

    def _packed_by_kernels(self) -> set[str]:
        """On the host, quantized layers answer as the file's do only if they pack their own weights."""
        if self.purpose is not Purpose.PREDICTION or self.target.provider.memory:
            return set()
        stored = self.model.stored.items()
        packed = {name for name, x in stored if can_be_shared(x) and x.dtype not in FLOATS}
        return {
            x for node in self.model.nodes if not packed.isdisjoint(node.input) for x in node.input
        }


def run_passes(graph: Graph, target: Target) -> None:
    for each in target.passes(graph):
        each(graph)


def compile(graph: Graph, target: Target) -> Compiled:
    """No gradient can be taken in the graph's builder afterwards."""
    run_passes(graph, target)
    model = export(graph.op, graph.interface, graph.source)
    return Compiled(model, target, graph.purpose, target.library(graph), graph.guard)
