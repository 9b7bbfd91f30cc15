"""Checking indices before a GPU uses them. Its kernels would read or write past a table's end."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ..convert.exporter import Interface, export
from ..files.model import Model
from ..graph.builder import Builder, Size
from ..graph.names import Names, quoted
from ..graph.traits import is_random
from ..graph.types import INT64, Array
from ..graph.values import Node, Tensor, ancestors, with_nested

_ALONG_AN_AXIS = {
    "Gather": "axis",
    "GatherElements": "axis",
    "ScatterElements": "axis",
    "com.microsoft.GatherBlockQuantized": "gather_axis",
}
_BY_TUPLES = ("GatherND", "ScatterND")
_RESHAPING = frozenset("Flatten Identity Reshape Squeeze Unsqueeze".split())
_ELEMENTWISE = frozenset(
    "Add And Cast Div Equal Greater Less Max Min Mod Mul Not Or Sub Where".split()
)


def guard_indices(op: Builder, interface: Interface, held: Collection[str]) -> Model | None:
    """A graph for the CPU, which fails if a batch holds a token id or label that is out of range.

    It reads only the inputs that are not `held` on the device. Where an index or its range is not
    known until the model has run, the check goes into the model's own graph.
    """
    fed = {x: name for name, x in interface.inputs.items() if name not in held and not x.stored}
    top = op.scope
    nodes = ancestors(interface.outputs.values(), top)
    batch, origins, checks = _FromTheBatch(op, fed), _origins(nodes, fed), []
    weights = {interface.inputs[name] for name in held if name in interface.inputs}
    for node in list(with_nested(nodes)):
        if node.operator not in (*_ALONG_AN_AXIS, *_BY_TUPLES):
            continue
        is_nested = node.outputs[0].scope is not top
        sources = sorted(origins.get(node.operands[1], ()))
        with op.beside(node):
            checks += _guard(op, node, None if is_nested else batch, sources, weights)
    read = {x for node in ancestors(checks, op.scope) for x in node.operands}
    inputs = {name: x for x, name in fed.items() if x in read}
    names = Names(inputs)
    return (
        export(op, Interface(inputs, {names.claim("check"): y for y in checks})) if inputs else None
    )


def _guard(
    op: Builder,
    node: Node,
    batch: _FromTheBatch | None,
    origins: list[str],
    weights: Collection[Tensor],
) -> list[Tensor]:
    """Returns the check if it can run first. In a body, which may not run, `batch` is None."""
    sizes, indices = _ranges(op, node), node.operands[1]
    if not sizes:
        return []
    by_tuples, reads_a_table, early = (
        node.operator in _BY_TUPLES,
        _reads_a_table(node, weights),
        None,
    )
    if indices.stored:
        if batch and (reads_a_table or node.operands[0].is_float):  # and not a shape
            early = _extremes(op, indices.stored.numpy(), len(sizes))
        matters = early is not None
    else:
        if batch:
            early = batch.exactly(indices) if by_tuples else batch.values_of(indices)
        # Positions are made from shapes, and can only be too many for a table of fixed size.
        is_fixed = all(isinstance(size, int) for size in sizes)
        counts_trips = batch is None and indices.shape == ()
        matters = bool(origins) or (
            is_fixed and (early is not None or (reads_a_table and not counts_trips))
        )
    if not matters:
        return []
    bound = op.vector(sizes) if by_tuples else op.scalar(sizes[0])
    complaint = node.complaint or _complaint(node, origins, sizes)
    if batch and early is not None and batch.exactly(bound) is not None:
        return [op.checked(op.constant(0), _is_inside(op, early, bound), complaint)]
    checked = op.checked(indices, _is_inside(op, indices, bound), complaint)
    node.inputs = (node.inputs[0], checked, *node.inputs[2:])
    return []


def _extremes(op: Builder, indices: Array, axes: int) -> Tensor | None:
    """Positions are constants in a graph for one shape. Every axis has a first and a last."""
    if np.isin(indices, (0, -1)).all():
        return None
    rows = indices.reshape(-1, axes)
    return op.constant(np.stack([rows.min(0), rows.max(0)]))


def _reads_a_table(node: Node, weights: Collection[Tensor]) -> bool:
    table = node.operands[0]
    while copy := table.made_by("Identity"):
        table = copy.operands[0]
    is_sizes = table.dtype == INT64  # a check amid shape arithmetic would mislead inference
    return (table.stored is not None and not is_sizes) or table in weights


def _is_inside(op: Builder, indices: Tensor, bound: Tensor) -> Tensor:
    wide = op.cast(indices, INT64)
    return (wide >= -bound) & (wide < bound)


class _FromTheBatch:
    """Finds what can be computed before the model runs."""

    def __init__(self, op: Builder, fed: Collection[Tensor]) -> None:
        self._op, self._exact, self._seen = op, set(fed), set[Tensor]()
        self._flat: dict[Tensor, Tensor] = {}  # all but the shape is known, as of checked labels

    def exactly(self, x: Tensor) -> Tensor | None:
        for node in ancestors([x], self._op.scope, self._seen):
            self._seen.update(node.outputs)
            if not node.bodies and not is_random(node) and all(map(self._is_exact, node.operands)):
                self._exact.update(node.outputs)
            elif (flat := self._flattened(node)) is not None:
                self._flat[node.outputs[0]] = flat
        return x if self._is_exact(x) else None

    def values_of(self, x: Tensor) -> Tensor | None:
        """A tensor of any shape that holds the same numbers."""
        if self.exactly(x) is not None:
            return x
        spreading = x.made_by("Expand")
        return self.values_of(spreading.operands[0]) if spreading else self._flat.get(x)

    def _is_exact(self, x: Tensor) -> bool:
        """A stored matrix of floats starts work that is too much to do twice."""
        return x in self._exact or x.const is not None or bool(x.stored and x.dtype == INT64)

    def _flattened(self, node: Node) -> Tensor | None:
        op, y = self._op, node.outputs[0]
        if y.is_float:
            return None
        if node.operator in _RESHAPING:
            x = node.operands[0]
            return op.Reshape(x, [-1]) if self._is_exact(x) else self._flat.get(x)
        whole = [x for x in node.operands if not (x.shape == () and self._is_exact(x))]
        if node.operator in _ELEMENTWISE and all(
            x in self._flat and x.shape is not None and x.shape == y.shape for x in whole
        ):
            return op.repeat(node, [self._flat.get(x, x) for x in node.operands])[0]
        return None


def _origins(nodes: Sequence[Node], fed: Mapping[Tensor, str]) -> dict[Tensor, set[str]]:
    """The inputs whose numbers go into each value, other than by way of computing with floats."""
    origins = {x: {name} for x, name in fed.items()}
    _follow(nodes, origins)
    return origins


def _follow(nodes: Sequence[Node], origins: dict[Tensor, set[str]]) -> None:
    for node in nodes:
        for body in node.bodies:
            state = zip(body.inputs[2:], node.inputs[2:], strict=False)  # a Loop's, at its start
            origins |= {x: origins[start] for x, start in state if start in origins}
            _follow(body.nodes, origins)
            results = zip(reversed(node.outputs), reversed(body.outputs), strict=False)
            origins |= {y: origins[inner] for y, inner in results if inner in origins}
        passes_on = node.operator in (*_RESHAPING, "Cast", "Gather", "Slice", "Split", "Transpose")
        read = [origins[x] for x in node.operands if x in origins and (passes_on or not x.is_float)]
        if read and node.operator not in ("Shape", "Size", "NonZero"):
            own = [y for y in node.outputs if not y.is_float or node.operands[0] in origins]
            origins |= dict.fromkeys(own, set[str]().union(*read))


def _ranges(op: Builder, node: Node) -> list[Size]:
    """The sizes of the axes that a lookup indexes, if they are known."""
    if node.operator in _ALONG_AN_AXIS:
        return [op.dim(node.operands[0], node.attributes.get(_ALONG_AN_AXIS[node.operator], 0))]
    table, indices = node.operands[:2]
    first, depth = node.attributes.get("batch_dims", 0), op.dim(indices, -1)
    return [op.dim(table, first + k) for k in range(depth)] if isinstance(depth, int) else []


def _complaint(node: Node, inputs: list[str], sizes: list[Size]) -> str:
    table = node.operands[0].name
    what = f"'{table}'" if table else f"what node '{node.name}' reads"
    count = f"the {sizes[0]} entries of " if len(sizes) == 1 and isinstance(sizes[0], int) else ""
    if not inputs:
        return f"the batch is too long for {count}{what}, or leads to an index outside them"
    return f"{quoted(inputs)} holds an index that is outside {count}{what}"
