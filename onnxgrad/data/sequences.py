"""Rows of tokens of different lengths, in batches that need little padding."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..graph.types import INT64, Array
from ..rows.batches import Batch, BatchSpec, RowFinder, RowOrder
from .examples import padded
from .sources import Seed, Source, in_groups

# Examples are sorted within pools of so many batches, so each epoch mixes them anew.
_BATCHES_IN_A_POOL = 16


@dataclass(frozen=True)
class Sequences(Source):
    examples: Sequence[Mapping[str, Array]]  # each array is one row
    padding: Mapping[str, int]  # by key
    mark: int  # what tells these examples from others

    def __len__(self) -> int:
        return len(self.examples)

    def fingerprint(self, chosen: Array | None) -> list[int]:
        return [
            self.mark if chosen is None else zlib.crc32(chosen.astype("<i8").tobytes(), self.mark)
        ]

    def groups(self, rows: Array, size: int, shuffle: Seed) -> list[Array]:
        if shuffle is None:
            return in_groups(rows, size)
        random, groups = np.random.RandomState(shuffle), []
        for pool in in_groups(rows[random.permutation(len(rows))], size * _BATCHES_IN_A_POOL):
            lengths = [sum(map(len, self.examples[index].values())) for index in pool]
            groups += in_groups(pool[np.argsort(lengths, kind="stable")], size)
        return [groups[index] for index in random.permutation(len(groups))]

    def batch(self, indices: Array, noise: Seed = None) -> Batch:
        return {
            key: padded(key, [self.examples[k][key][None] for k in indices], value).astype(INT64)
            for key, value in self.padding.items()
        }

    def check(self, spec: BatchSpec, find_rows: RowFinder, batch_size: int) -> RowOrder:
        for example in self.examples:
            spec.check_labels(example)
        return super().check(spec, find_rows, batch_size)
