"""The processes that train together: one, or several over MPI."""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import DataError, Error, RunError
from ..graph.types import Array
from ..runtime.buffers import Buffer

_MOST_REDUCED = 1 << 26  # elements in one reduction, well inside MPI's 32-bit counts


class Group:
    """A single process."""

    rank, size, local_rank, local_size = 0, 1, 0, 1

    def gather(self, value: Any) -> list[Any]:
        return [value]

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """For work on each rank's own rows. If it fails on one, all raise that error."""
        failure = None
        try:
            yield
        except Error as error:
            failure = error
        for other in self.gather(failure and (type(failure), str(failure))):
            if failure or other:
                raise failure or (other[0] if issubclass(other[0], DataError) else RunError)(
                    other[1]
                )

    def total(self, array: Array) -> Array:
        """The sum of a small array over the ranks."""
        total: Array = np.sum(self.gather(array), axis=0)
        return total

    def sum(self, buffer: Buffer) -> None:
        """Add the buffers of all ranks, in place. Call it right after `gather`."""

    def leave(self, reason: str = "it exited") -> list[str]:
        """Tell the others that this rank is done. Returns the reasons of all who left with it."""
        return [reason]


@dataclass(frozen=True)
class _Departure:
    reason: str


class MpiGroup(Group):
    """Every exchange starts with a gather, in which a rank that ends says so instead.

    The others then fail at once rather than wait for it for ever. A rank that is killed
    outright is noticed by mpiexec.
    """

    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            cause = str(error).splitlines()[0]
            raise RunError(
                f"distributed training needs MPI ({cause}): `pip install mpi4py mpich`"
            ) from None
        self._mpi, self._world = MPI, MPI.COMM_WORLD.Dup()
        local = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        self.rank, self.size = self._world.rank, self._world.size
        self.local_rank, self.local_size = local.rank, local.size
        self._ended = False
        atexit.register(lambda: self.leave(str(getattr(sys, "last_value", "")) or "it exited"))

    def gather(self, value: Any) -> list[Any]:
        if self._ended:
            raise RunError("the distributed job has ended")
        values = self._world.allgather(value)
        for rank, other in enumerate(values):
            if isinstance(other, _Departure):
                self._ended = True
                raise RunError(f"rank {rank} stopped: {other.reason}")
        return values

    def sum(self, buffer: Buffer) -> None:
        flat = buffer.read()
        for start in range(0, len(flat), _MOST_REDUCED):
            self._world.Allreduce(self._mpi.IN_PLACE, flat[start : start + _MOST_REDUCED])
        buffer.write(flat)

    def leave(self, reason: str = "it exited") -> list[str]:
        if self._ended or self._mpi.Is_finalized():
            return [reason]
        self._ended = True
        values = self._world.allgather(_Departure(reason))
        return [value.reason for value in values if isinstance(value, _Departure)]


@functools.cache
def group_for(distributed: bool) -> Group:
    return MpiGroup() if distributed else Group()
