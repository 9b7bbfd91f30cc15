"""Telling one traced objective from another, whatever its function is called or where it stands."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from ..graph.values import Body, Node, Tensor, ancestors
from .objective import LOSS, Objective

_UNSTABLE = (
    "place",
    "names",
    "row_axes",
)  # attributes that say where code stands, or repeat outputs


def fingerprint_of(objective: Objective, weights: Collection[str]) -> list[int]:
    """Empty if none of it is the user's code.

    Otherwise marks of the code that traced it and of the `weights` that train, and two of its
    loss: one that holds for any choice of weights, and an exact one.
    """
    if objective.built_in:
        return []
    ends = [x for term in objective.figures[LOSS] for x in term.tensors]
    nodes = ancestors(ends, objective.op.root)
    marks = (_Marks(objective, is_exact).of(ends, nodes) for is_exact in (False, True))
    return [_tracing_code(), _checksum(sorted(weights)), *map(_checksum, marks)]


def are_alike(a: Sequence[int], b: Sequence[int]) -> bool:
    """Another release may trace the same function to other nodes, so then nothing can be told."""
    if not (a and b) or a[0] != b[0]:
        return True
    return a[3] == b[3] if a[1] == b[1] else a[2] == b[2]


@functools.cache
def _tracing_code() -> int:
    folders = Path(__file__).parent, Path(__file__).parents[1] / "graph"
    return _checksum([path.read_bytes() for each in folders for path in sorted(each.glob("*.py"))])


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())


class _Marks:
    """Unless it `is_exact`, a penalty on the weights is known by its operators and numbers alone.

    So the mark stays when `set_trainable` changes which weights the penalty runs over.
    """

    def __init__(self, objective: Objective, is_exact: bool) -> None:
        self._is_exact = is_exact
        self._marks: dict[Tensor, object] = {x: n for n, x in objective.interface.inputs.items()}

    def of(self, outputs: Sequence[Tensor], nodes: Sequence[Node]) -> list[object]:
        for node in nodes:
            self._visit(node)
        return [_plain(self._mark(y)) for y in outputs]

    def _mark(self, x: Tensor | None) -> object:
        if x is not None and x.stored is not None:
            return frozenset([zlib.crc32(b"".join(x.stored.chunks()))]) if x.dtype != object else 0
        return None if x is None else self._marks.get(x)

    def _visit(self, node: Node) -> None:
        inputs = [self._mark(x) for x in node.inputs]
        about = {k: self._attribute(x) for k, x in node.attributes.items() if k not in _UNSTABLE}
        sets = [mark for mark in inputs if isinstance(mark, frozenset)]
        is_on_weights = len(sets) == len(node.operands) and not node.bodies
        if is_on_weights and node.op_type != "Call" and not self._is_exact:
            own = (
                []
                if node.op_type in ("Weight", "Add", "Sum")
                else [_checksum([node.op_type, about])]
            )
            self._marks |= dict.fromkeys(node.outputs, frozenset(own).union(*sets))
            return
        whole = _checksum([node.op_type, about, [_plain(mark) for mark in inputs]])
        names = node.attributes.get("names") or range(len(node.outputs))
        self._marks |= {y: _checksum([whole, n]) for y, n in zip(node.outputs, names, strict=True)}

    def _attribute(self, value: object) -> object:
        if isinstance(value, Body):
            self._marks |= {x: index for index, x in enumerate(value.inputs)}
            return self.of(value.outputs, value.nodes)
        return value.tolist() if isinstance(value, np.ndarray) else value


def _plain(mark: object) -> object:
    return sorted(mark) if isinstance(mark, frozenset) else mark
