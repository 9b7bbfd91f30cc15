"""Moving the positions that matter into one matrix, and running row-wise layers on that."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from ...autodiff.backward import Engine
from ...graph import row_rules
from ...graph.builder import Builder, Size
from ...graph.schemas import attribute
from ...graph.traits import is_random, traits_of
from ...graph.types import FLOAT32, INT64, product_of
from ...graph.values import OWN_DOMAIN, Node, Tensor, ancestors
from .places import RESHAPES, Grid, Placing
from .proof import Needs, Proof, is_linear_layer

_ALONG_AN_AXIS = (
    "LayerNormalization",
    "RMSNormalization",
    "Softmax",
    "LogSoftmax",
    "Split",
    "Concat",
)


def skip_padding(engine: Engine, outputs: Collection[Tensor], wrt: Sequence[Tensor]) -> None:
    """Change how `outputs` are computed, but neither them nor their gradients in `wrt`."""
    op = engine.op
    nodes = ancestors(outputs, op.scope)
    if not any(map(is_linear_layer, nodes)):
        return
    while engine.unfold(outputs, wrt):
        nodes = ancestors(outputs, op.scope)
    proof = Proof(nodes, outputs, engine.active_values(nodes, wrt))
    if any(proof.placings.get(node.outputs[0]) for node in nodes if is_linear_layer(node)):
        walk = _Walk(op, proof)
        for node in nodes:
            walk.visit(node)


class Packer:
    """Moves values between a grid and a matrix with a row for each position that is kept."""

    def __init__(self, op: Builder, mask: Tensor) -> None:
        self._op = op
        flat = op.reshape(mask, [op.count(mask)])
        kept = (flat > 0) | op.Equal(op.arange(op.count(mask)), 0)  # so that there is a row
        self._picks = op.Reshape(op.NonZero(kept), [-1])
        self._kept = op.Unsqueeze(op.cast(kept, FLOAT32), [1])
        # A position that is left out gets the row before it, since any finite numbers will do.
        self._sources = op.CumSum(op.cast(kept, INT64), op.scalar(0)) - 1
        self.packed: dict[Tensor, Tensor] = {}

    def pack(self, x: Tensor) -> Tensor:
        op = self._op
        if x not in self.packed:
            self.packed[x] = op.linear(self._picked(x), self._with_zeros_elsewhere)
        return self.packed[x]

    def unpack(self, rows: Tensor, like: Tensor) -> Tensor:
        # The cotangent is 0 at each position that is left out, so there is nothing to add up.
        op = self._op
        sources = op.reshape(self._sources, op.dims(like)[:-1])
        return op.linear(op.assume(op.Gather(rows, sources), like), self._picked)

    def _picked(self, x: Tensor) -> Tensor:
        return self._op.Gather(self._op.Flatten(x, axis=-1), self._picks)

    def _with_zeros_elsewhere(self, g: Tensor) -> Tensor:
        return self._op.Gather(g, self._sources) * self._op.cast(self._kept, g.dtype)


def _mask_of(op: Builder, grid: Grid, needs: Needs, with_keys: bool) -> Tensor:
    assert op.sizes is not None
    sizes: list[Size] = [dim if isinstance(dim, int) else op.sizes.vector(dim) for dim in grid]
    mask = op.Max(
        op.full(sizes, 0, FLOAT32), *dict.fromkeys(make(op, sizes) for make in needs.picked)
    )
    if not with_keys:
        return op.reshape(mask, sizes)
    for attended in dict.fromkeys(each.attended(op) for each in needs.other_attention):
        mask = op.Max(mask, op.ReduceMax(attended, [1], keepdims=0))
    if needs.self_attention:
        attended = op.Max(*dict.fromkeys(each.attended(op) for each in needs.self_attention))

        def with_their_keys(queries: Tensor) -> Tensor:
            return op.Max(
                queries, op.ReduceMax(op.Unsqueeze(queries, [2]) * attended, [1], keepdims=0)
            )

        # If those keys read further keys, as in a sliding window, every key that is read is kept.
        once = with_their_keys(mask)
        spreads = op.ReduceMax(with_their_keys(once) - once, [1])
        mask = op.Max(once, spreads * op.ReduceMax(attended, [1], keepdims=0))
    return op.reshape(mask, sizes)


class _Walk:
    def __init__(self, op: Builder, proof: Proof) -> None:
        self._op, self._proof = op, proof
        self._packers: dict[tuple[Grid, bool], Packer] = {}
        self._made_packed: set[Tensor] = set()

    def visit(self, node: Node) -> None:
        op = self._op
        read = [y for y in node.outputs if y.node is node and y in self._proof.placings]
        gains = is_linear_layer(node) or not self._made_packed.isdisjoint(node.operands)
        kinds = {self._kind_of(y) for y in read} if gains else set()
        kind = kinds.pop() if len(kinds) == 1 else None
        with_rows = _operands_with_rows(node) if kind else None
        if kind is None or with_rows is None:
            op.postpone(node)  # keeps the order, on which the peak of memory depends
            return
        if kind not in self._packers:
            self._packers[kind] = Packer(
                op, _mask_of(op, kind[0], self._proof.needs[kind[0]], kind[1])
            )
        packer = self._packers[kind]
        results = _on_matrices(op, node, {x: packer.pack(x) for x in with_rows})
        for y, rows in zip(node.outputs, results, strict=True):
            if y in set(read):
                op.replace(y, packer.unpack(rows, y))
                packer.packed[y] = rows
                self._made_packed.add(y)

    def _kind_of(self, y: Tensor) -> tuple[Grid, bool] | None:
        """Which positions are kept, if `y` has one row for each position."""
        sizes = self._op.sizes
        if sizes is None or not (y.shape and y.rank > 1 and isinstance(y.shape[-1], int)):
            return None
        for placing, with_keys in self._proof.placings[y].items():
            grid = placing.grid
            fits = product_of(y.shape[:-1]) == product_of(grid) and all(
                map(sizes.knows, (*grid, *y.shape))
            )
            if fits and placing == Placing.leading(grid, y.shape[-1]):
                return grid, with_keys
        return None


def _operands_with_rows(node: Node) -> list[Tensor] | None:
    """None unless the node works on each row alone, and its other operands serve for every row."""
    x, y = node.operands[0], node.outputs[0]
    if is_random(node) or any(each.shape is None for each in (*node.operands, *node.outputs)):
        return None
    assert x.shape is not None and y.shape is not None
    if node.operator in RESHAPES:
        return [x] if x.shape[-1:] == y.shape[-1:] and x.rank > 1 else None
    if is_linear_layer(node):
        candidates = [x, *node.operands[2:]]
    elif node.operator.startswith("Reduce"):
        axes = row_rules.listed_in(1)(node)
        is_last = axes is not None and [axis % x.rank for axis in axes] == [x.rank - 1]
        candidates = [x] if is_last and attribute(node, "keepdims") else []
    elif node.operator in _ALONG_AN_AXIS:
        is_last = attribute(node, "axis") % x.rank == x.rank - 1
        moved = node.operands[:1] if node.op_type == "Split" else node.operands
        candidates = moved if is_last else []
    elif node.domain == OWN_DOMAIN or traits_of(node.operator).rows is row_rules.elementwise:
        candidates = [] if node.operator == "Expand" else node.operands
    else:
        return None
    with_rows = [each for each in candidates if (each.shape or ())[:-1] == y.shape[:-1]]
    others = (each for each in candidates if each not in set(with_rows))
    is_fixed = all(isinstance((each.shape or ())[-1], int) for each in with_rows)
    if with_rows and is_fixed and all(set((each.shape or ())[:-1]) <= {1} for each in others):
        return with_rows
    return None


def _on_matrices(op: Builder, node: Node, packed: dict[Tensor, Tensor]) -> list[Tensor]:
    if node.operator in RESHAPES:
        return [packed[node.operands[0]]]
    inputs = [
        None if x is None else packed.get(x, op.Flatten(x, axis=-1) if x.rank > 2 else x)
        for x in node.inputs
    ]
    if node.operator.startswith("Reduce"):
        inputs[1:] = [op.constant([1], INT64)]
    elif node.operator in _ALONG_AN_AXIS:
        node = replace(node, attributes=node.attributes | {"axis": -1})
    return op.repeat(node, inputs)
