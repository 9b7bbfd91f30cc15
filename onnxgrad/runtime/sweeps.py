"""Running an elementwise graph over whole buffers, in place.

`vectors` ties the graph's inputs and outputs to buffers, and `scalars` its other inputs. An output
may share its buffer with an input only if every node that reads the input is an ancestor of that
output. In a general graph such sharing gives wrong results.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeAlias

import numpy as np

from ..files.model import Model
from .buffers import HostBuffer, HostView, View
from .failures import runtime_errors
from .library import DOMAIN, Library
from .session import Binding, Session, available_cores

SUM = "sum"  # an optional scalar output, which is added up over the whole buffer
# A piece's temporaries stay in the core's cache, so a dozen nodes cost about one pass over memory.
PIECE_SIZE = 1 << 16
_LEAST_PIECES_PER_THREAD = 4

Spans: TypeAlias = Sequence[tuple[int, int]]  # the start and the end of parts of a buffer


class Sweep(Protocol):
    def run(self) -> float:
        """Returns the total of the output SUM, or 0 if there is none."""


class HostSweep:
    """Runs a cache-sized piece at a time."""

    def __init__(
        self,
        graph: Model,
        vectors: Mapping[str, HostBuffer],
        scalars: Mapping[str, HostView],
        threads: int | None,
        library: Library | None,
        spans: Spans,
    ) -> None:
        first = next(iter(vectors.values()))
        pieces = [
            (at, min(PIECE_SIZE, end - at))
            for start, end in spans
            for at in range(start, end, PIECE_SIZE)
        ]
        own_threads: int | None = 1
        if [node.domain for node in graph.nodes] == [DOMAIN]:  # it makes its own pieces
            pieces, own_threads, threads = [(a, b - a) for a, b in spans], threads, 1
        most = min(threads or available_cores(), len(pieces) // _LEAST_PIECES_PER_THREAD)
        workers = max(most, 1)
        sessions = [Session(graph, None, own_threads, library=library) for _ in range(workers)]
        self._sums = HostBuffer(len(pieces), first.dtype)
        self._shares: list[list[Binding]] = [[] for _ in sessions]
        for index, (start, length) in enumerate(pieces):
            views: dict[str, View] = {n: x.view(start, (length,)) for n, x in vectors.items()}
            views |= {**scalars, SUM: self._sums.view(index, ())}
            worker = index * workers // len(pieces)
            session = sessions[worker]
            inputs, outputs = (
                {n: views[n] for n in side} for side in (session.inputs, session.outputs)
            )
            self._shares[worker].append(session.bind(inputs, outputs))
        self._pool = ThreadPoolExecutor(max(workers - 1, 1))

    def run(self) -> float:
        with runtime_errors("update the weights"):
            others = [self._pool.submit(_run_all, share) for share in self._shares[1:]]
            _run_all(self._shares[0])
            for future in others:
                future.result()
        return float(self._sums.read().sum(dtype=np.float64))


def _run_all(bindings: Sequence[Binding]) -> None:
    for binding in bindings:
        binding.run()
