"""Adding up the gradients of several runs, in place."""

from __future__ import annotations

from collections.abc import Mapping

from ..graph.values import Tensor
from ..runtime.buffers import Buffer, HostBuffer
from .state import State
from .sweeps import copier, elementwise_graph, sweep_over


class Accumulator:
    """A weighted sum of what the gradient buffer held."""

    def __init__(self, state: State, total: Buffer, threads: int | None) -> None:
        self.total = total
        self._factor = HostBuffer(1, total.dtype)
        vectors = {"g": state.gradients, "total": total}
        in_place = vectors | {f"new_{name}": buffer for name, buffer in vectors.items()}
        scalars = {"factor": self._factor.view(0, ())}
        self._add, self._take = (
            sweep_over(
                elementwise_graph(total.dtype, vectors, scalars, compute),
                in_place,
                scalars,
                state.layout.target.provider,
                threads,
            )
            for compute in (_added, _taken)
        )

    def add(self, weight: float = 1) -> None:
        self._factor.write(weight)
        self._add.run()

    def take(self, factor: float = 1) -> None:
        """Move the sum, times `factor`, into the gradient buffer, and start again from zero."""
        self._factor.write(factor)
        self._take.run()


class Holder:
    """Keeps what the gradient buffer held, while that is used for another gradient."""

    def __init__(self, state: State) -> None:
        aside, provider = state.layout.buffer(), state.layout.target.provider
        self.put_aside = copier(state.gradients, aside, provider)
        self.bring_back = copier(aside, state.gradients, provider)


def _added(x: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {"new_total": x["total"] + x["g"] * x["factor"]}


def _taken(x: Mapping[str, Tensor]) -> dict[str, Tensor]:
    moved = x["total"] * x["factor"]
    return {"new_g": moved, "new_total": moved - moved}  # zeros that wait until `total` is read
