"""Examples of different lengths, and batches of them that need little padding."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..graph.types import INT64, Array

# Examples are sorted within pools of so many batches, so each epoch mixes them anew.
_BATCHES_IN_A_POOL = 16


@dataclass(frozen=True)
class Sequences:
    examples: Sequence[Mapping[str, Array]]  # each array is one row
    padding: Mapping[str, int]  # by key
    mark: int  # what tells these examples from others

    def only(self, indices: Array) -> Sequences:
        mark = zlib.crc32(indices.astype("<i8").tobytes(), self.mark)
        return Sequences([self.examples[index] for index in indices], self.padding, mark)

    def groups(self, batch_size: int, shuffle: Sequence[int] | None) -> list[Array]:
        """The examples of each batch. Without `shuffle`, they keep their order."""
        count = len(self.examples)
        if shuffle is None:
            return _cut(np.arange(count), batch_size)
        random = np.random.RandomState(shuffle)
        groups = []
        for pool in _cut(random.permutation(count), batch_size * _BATCHES_IN_A_POOL):
            lengths = [sum(map(len, self.examples[index].values())) for index in pool]
            groups += _cut(pool[np.argsort(lengths, kind="stable")], batch_size)
        return [groups[index] for index in random.permutation(len(groups))]

    def batch(self, indices: Array) -> dict[str, Array]:
        """Padded on the right."""
        batch = {}
        for key, padding in self.padding.items():
            rows = [self.examples[index][key] for index in indices]
            batch[key] = np.full((len(rows), max(map(len, rows))), padding, INT64)
            for place, row in zip(batch[key], rows, strict=True):
                place[: len(row)] = row
        return batch


def _cut(indices: Array, size: int) -> list[Array]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
