"""The trainer's numbers, in buffers in the target's memory."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from ..compile.target import Graph, Purpose, Target, compile
from ..convert.exporter import Interface
from ..graph.builder import Builder
from ..graph.types import Array, DType
from ..graph.values import Tensor
from ..runtime.buffers import Buffer, DeviceBuffer, View
from ..runtime.session import Rhythm, Session
from .optim.update import GRADIENT, WEIGHT
from .sweeps import copier

ALIGNMENT = 64  # elements: kernels load wide vectors from the start of a tensor


def _aligned_size(shape: tuple[int, ...]) -> int:
    return math.ceil(math.prod(shape) / ALIGNMENT) * ALIGNMENT


class BufferLayout:
    """Where each tensor lies in a flat buffer. The gaps stay zero."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], dtype: DType, target: Target) -> None:
        self.shapes, self.dtype, self.target = dict(shapes), dtype, target
        self._offsets, self.size = {}, 0
        for name, shape in shapes.items():
            self._offsets[name] = self.size
            self.size += _aligned_size(shape)

    def buffer(self) -> Buffer:
        spots = [(self._offsets[name], shape) for name, shape in self.shapes.items()]
        return self.target.buffer(self.size, self.dtype, spots)

    def views(self, buffer: Buffer) -> dict[str, View]:
        return {
            name: buffer.view(self._offsets[name], shape) for name, shape in self.shapes.items()
        }

    def stretches(self, buffer: Buffer, alone: Container[str]) -> Iterator[tuple[list[str], View]]:
        """The place of each tensor in `alone`, and of those between them as one vector."""
        for lone, run in itertools.groupby(self.shapes, lambda name: name in alone and [name]):
            names = list(run)
            size = sum(_aligned_size(self.shapes[name]) for name in names)
            shape = self.shapes[names[0]] if lone else (size,)
            yield names, buffer.view(self._offsets[names[0]], shape)

    def spans(self, names: Collection[str]) -> list[tuple[int, int]]:
        """Where these tensors lie, with neighbours joined."""
        spans = []
        for wanted, run in itertools.groupby(self.shapes, set(names).__contains__):
            if wanted:
                own = list(run)
                start = self._offsets[own[0]]
                spans.append((start, start + sum(_aligned_size(self.shapes[n]) for n in own)))
        return spans

    def padded(self, op: Builder, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """The tensors as vectors, each followed by the zeros of its gap."""
        parts = []
        for name, x in tensors.items():
            parts.append(op.Reshape(x, [-1]))
            if gap := -math.prod(self.shapes[name]) % ALIGNMENT:
                parts.append(op.full([gap], 0, self.dtype))
        return parts

    def _split(self, flat: Array) -> dict[str, Array]:
        return {
            name: flat[self._offsets[name] :][: math.prod(shape)].reshape(shape)
            for name, shape in self.shapes.items()
        }

    def read(self, buffer: Buffer) -> dict[str, Array]:
        """The tensors by name. On the CPU they share the buffer's memory."""
        return self._split(buffer.read())

    def write(self, buffer: Buffer, arrays: Mapping[str, Array]) -> None:
        is_replaced = isinstance(buffer, DeviceBuffer) and arrays.keys() >= self.shapes.keys()
        flat = np.zeros(self.size, self.dtype) if is_replaced else buffer.read()
        for name, place in self._split(flat).items():
            if name in arrays:
                place[...] = arrays[name]
        buffer.write(flat)


Signature = tuple[tuple[int, ...], ...]  # the shapes of a batch's arrays


class State:
    """All that changes in training, and so all that a checkpoint holds."""

    def __init__(
        self,
        weights: Mapping[str, Array],
        statistics: Mapping[str, Array],
        slots: list[str],
        dtype: DType,
        target: Target,
        seed: int,
    ) -> None:
        self._lay_out(weights, slots, dtype, target)
        self.statistics_layout = BufferLayout(
            {n: x.shape for n, x in statistics.items()}, dtype, target
        )
        self.statistics, self.next_statistics = (self.statistics_layout.buffer() for _ in range(2))
        self.statistics_layout.write(self.statistics, statistics)
        self._keep_statistics = copier(self.next_statistics, self.statistics, target.provider)
        # A file may rule a class out with a bias of minus infinity, which training leaves alone.
        self.infinite_at_first = {name for name, x in weights.items() if np.isinf(x).any()}
        self.seed = seed
        self.step = 0  # updates made
        self.started: dict[str, int] = {}  # the `step` at which a weight began to train, if not 0
        self.assignments = 0  # how often values were put in from outside
        self.batches = 0  # batches seen, which is what noise depends on
        # The running statistics that the latest `gradients` would leave, and `batches` at that time.
        self.waiting_statistics: tuple[int, Array] | None = None
        self.pending = 0  # batches accumulated since the last update
        # What each sum in `accumulated` will be divided by. None: there is one sum, of `pending`
        # batches that weigh the same, as an older checkpoint has it.
        self.counts: list[float] | None = []
        self.specialized: list[Signature] = []
        self.pattern: Signature | None = None  # of all other shapes so far

    def _lay_out(
        self, weights: Mapping[str, Array], slots: Iterable[str], dtype: DType, target: Target
    ) -> None:
        layout = self.layout = BufferLayout(
            {name: x.shape for name, x in weights.items()}, dtype, target
        )
        self.weights, self.gradients = layout.buffer(), layout.buffer()
        self.slots = {name: layout.buffer() for name in slots}
        self.accumulated: list[Buffer] = []
        layout.write(self.weights, weights)

    def narrowed(self, names: Collection[str]) -> State:
        """The same state, for only these weights."""
        if len(names) == len(self.layout.shapes):
            return self
        new, old = copy.copy(self), self.layout
        kept = {name: x for name, x in old.read(self.weights).items() if name in names}
        new._lay_out(kept, self.slots, old.dtype, old.target)
        sums = zip(self.accumulated, new.sums(len(self.accumulated)), strict=True)
        for source, place in (*zip(self.slots.values(), new.slots.values(), strict=True), *sums):
            new.layout.write(place, old.read(source))
        return new

    def go_on_from(self, old: State) -> None:
        """Take over the counters, and the optimizer's state of the weights that both have."""
        for name in "step batches pending counts specialized pattern".split():
            setattr(self, name, copy.copy(getattr(old, name)))
        starts = {
            name: old.started.get(name, 0) if name in old.layout.shapes else old.step
            for name in self.layout.shapes
        }
        self.started = {name: start for name, start in starts.items() if start}
        sums = zip(old.accumulated, self.sums(len(old.accumulated)), strict=True)
        slots = ((old.slots[name], x) for name, x in self.slots.items() if name in old.slots)
        for source, place in (*slots, *sums):
            self.layout.write(place, old.layout.read(source))

    def sums(self, count: int) -> list[Buffer]:
        """Buffers to accumulate gradients in."""
        self.accumulated += [self.layout.buffer() for _ in range(count - len(self.accumulated))]
        return self.accumulated[:count]

    def vectors(self, slots: Iterable[str]) -> dict[str, Buffer]:
        """What an update with these slots reads."""
        return {WEIGHT: self.weights, GRADIENT: self.gradients} | {s: self.slots[s] for s in slots}

    def inputs(self) -> dict[str, View]:
        return self.layout.views(self.weights) | self.statistics_layout.views(self.statistics)

    def session(
        self,
        op: Builder,
        interface: Interface,
        purpose: Purpose,
        threads: int | None,
        profile_to: Path | None = None,
        rhythm: Rhythm = Rhythm.ORDINARY,
    ) -> Session:
        """For a graph that reads this state, on the target that holds it."""
        graph = Graph(op, interface, purpose, self.inputs(), threads)
        return compile(graph, self.layout.target).session(threads, profile_to, rhythm)

    def keep_statistics(self) -> None:
        if self.statistics.size:
            self._keep_statistics()

    def values(self) -> dict[str, Array]:
        return self.layout.read(self.weights) | self.statistics_layout.read(self.statistics)

    def set_values(self, some: Mapping[str, Array]) -> None:
        self.assignments, self.waiting_statistics = self.assignments + 1, None
        for layout, buffer in (
            (self.layout, self.weights),
            (self.statistics_layout, self.statistics),
        ):
            layout.write(buffer, {name: x for name, x in some.items() if name in layout.shapes})
