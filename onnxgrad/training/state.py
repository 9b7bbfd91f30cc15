"""The trainer's numbers, in flat buffers on the device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator, Mapping

from ..graph.builder import Builder
from ..graph.types import Array, DType
from ..graph.values import Tensor
from ..runtime.buffers import Buffer, View
from ..runtime.providers import Provider

ALIGNMENT = 64  # elements: GPU kernels load wide vectors from the start of a tensor


def _aligned_size(shape: tuple[int, ...]) -> int:
    return math.ceil(math.prod(shape) / ALIGNMENT) * ALIGNMENT


class Layout:
    """Where each tensor lies in a flat buffer. The gaps stay zero."""

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], dtype: DType, provider: Provider
    ) -> None:
        self.shapes, self.dtype, self.provider = dict(shapes), dtype, provider
        self._offsets, self.size = {}, 0
        for name, shape in shapes.items():
            self._offsets[name] = self.size
            self.size += _aligned_size(shape)

    def buffer(self) -> Buffer:
        return Buffer(self.size, self.dtype, self.provider)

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
        flat = buffer.read()
        for name, place in self._split(flat).items():
            place[...] = arrays[name]
        buffer.write(flat)


class State:
    def __init__(self, layout: Layout, statistics: Layout, slots: list[str]) -> None:
        self.layout, self.statistics_layout = layout, statistics
        self.weights, self.gradients = layout.buffer(), layout.buffer()
        self.slots = {name: layout.buffer() for name in slots}
        self.statistics, self.next_statistics = statistics.buffer(), statistics.buffer()
        self.step = 0  # updates made
        self.batches = 0  # batches seen, which is what noise depends on
        self.pending = 0  # batches accumulated since the last update

    def inputs(self) -> dict[str, View]:
        return self.layout.views(self.weights) | self.statistics_layout.views(self.statistics)

    def keep_statistics(self) -> None:
        if self.statistics.size:
            self.statistics.write(self.next_statistics.read())

    def values(self) -> dict[str, Array]:
        return self.layout.read(self.weights) | self.statistics_layout.read(self.statistics)

    def set_values(self, arrays: Mapping[str, Array]) -> None:
        self.layout.write(self.weights, arrays)
        self.statistics_layout.write(self.statistics, arrays)
