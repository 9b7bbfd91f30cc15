"""Reading each size that varies once, and from the earliest value that has it.

Exporters ask every activation for its shape. Thousands of such nodes slow a run down, and each
waits for its activation, though the size was known from the start.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from .traits import traits_of
from .types import INT64, Array, Dim, Product, Symbol
from .values import Node, Tensor


class _Maker(Protocol):
    def emit(self, op_type: str, *inputs: Any, **attributes: Any) -> list[Tensor]: ...
    def constant(self, value: Any, dtype: Any) -> Tensor: ...


class SharedSizes:
    """Computes each symbolic size once.

    A size is read only from a value that is cheap to compute, since that value stays in the graph.
    """

    def __init__(self, op: _Maker) -> None:
        self._op = op
        self._sources: dict[Symbol, tuple[Tensor, int | None]] = {}  # None: the value is the size
        self._vectors: dict[Symbol, Tensor] = {}
        self._cheap: set[Tensor] = set()
        self._building = False

    def note_input(self, x: Tensor) -> None:
        self._note([x])

    def note(self, node: Node) -> None:
        traits = traits_of(node.operator)
        costly = traits.product or traits.random or node.bodies
        if not costly and all(x.stored is not None or x in self._cheap for x in node.operands):
            self._note(node.outputs)

    def _note(self, values: Iterable[Tensor]) -> None:
        for x in values:
            self._cheap.add(x)
            if x.type.sequence or x.type.optional:
                continue
            for axis, dim in enumerate(x.shape or ()):
                if isinstance(dim, Symbol):
                    self._sources.setdefault(dim, (x, axis))
            if x.entries is not None and x.entries.size == 1 and x.dtype == INT64:
                dim = x.entries.item()
                if isinstance(dim, Symbol):
                    self._sources.setdefault(dim, (x, None))

    def instead_of(self, node: Node) -> Tensor | None:
        """A replacement for the node's output, if that holds only sizes whose sources are known."""
        y = node.outputs[0]
        if self._building or y.entries is None or y.dtype != INT64 or y.entries.ndim > 1:
            return None
        dims = y.entries.ravel().tolist()
        if not all(map(self.knows, dims)):
            return None
        self._building = True
        try:
            parts = [self.vector(dim) for dim in dims]
            (joined,) = self._op.emit("Concat", *parts, axis=0)
            return joined if y.shape else self._op.emit("Reshape", joined, [])[0]
        finally:
            self._building = False

    def knows(self, dim: Dim | None) -> bool:
        if not isinstance(dim, Symbol):
            return dim is not None
        pieces = _pieces(dim)
        return dim in self._sources or bool(pieces and all(map(self.knows, pieces)))

    def vector(self, dim: Dim) -> Tensor:
        """A size that it `knows`, as a vector of one element."""
        if isinstance(dim, int):
            return self._op.constant([dim], INT64)
        if dim not in self._vectors:
            outer, self._building = self._building, True
            made = self._vectors[dim] = self._made(dim)
            self._building = outer
            # Keep the symbol `dim`, even if `assume` has since given its source another shape.
            made.entries = made.entries if made.const is not None else _entries(dim)
        return self._vectors[dim]

    def _made(self, dim: Symbol) -> Tensor:
        emit, pieces = self._op.emit, _pieces(dim)
        if pieces and all(map(self.knows, pieces)):
            vectors = map(self.vector, pieces)
            if len(dim.parts) == 1:
                return functools.reduce(lambda a, b: emit("Mul", a, b)[0], vectors)
            return functools.reduce(
                lambda a, b: emit("Where", emit("Equal", a, 1)[0], b, a)[0], vectors
            )
        x, axis = self._sources[dim]
        if axis is None:
            return emit("Reshape", x, [1])[0]
        return emit("Shape", x, start=axis, end=axis + 1)[0]


def _pieces(dim: Symbol) -> list[Dim]:
    """The sizes that it is the product or the broadcast of, in an order that repeats."""
    if len(dim.parts) > 1:
        each = [Symbol(frozenset({part})) for part in dim.parts]
        each.sort(key=Symbol.order)
        return [*each]
    (part,) = dim.parts
    return [*part.symbols, part.number] if isinstance(part, Product) else []


def _entries(dim: Symbol) -> Array:
    return np.array([dim], object)
