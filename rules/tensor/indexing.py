"""Gathers and scatters. Indices may repeat and may be negative."""

import functools

import numpy as np

from onnxgrad.rulekit import (
    Builder,
    Cotangents,
    Node,
    RuleSet,
    Site,
    Size,
    Tensor,
    UnsupportedError,
    attribute,
    row_rules,
)

from ..math.matmul import rows_product
from ..math.reductions import Factors

rules = RuleSet()

_IN_TRAINING = "LookupInTraining"


def scatter_along(op: Builder, g: Tensor, positions: Tensor, axis: int, size: Size) -> Tensor:
    """The transpose of gathering a vector of `positions` from an axis of `size` elements."""
    axis %= g.rank
    sizes = op.dims(g)
    sizes[axis] = size
    later_axes = list(range(1, g.rank - axis))
    column = op.Unsqueeze(positions, later_axes) if later_axes else positions
    return op.scatter_add(op.full(sizes, 0, g.dtype), column, g, axis)


def _is_short_table(rows: Size, width: Size) -> bool:
    """Whether a product with one-hot rows beats a scatter, which is slow for each element."""
    return isinstance(rows, int) and isinstance(width, int) and 0 < rows <= min(width, 256)


@rules.fusion("Gather")
def lookup(op: Builder, x: Tensor, indices: Tensor, *, axis: int) -> Tensor | None:
    """Mark a trainer's lookup, whose gradient may be a product with one-hot rows.

    That product spreads an infinity down a column, which is harmless only where such a step is
    refused.
    """
    if axis != 0 or not x.is_float or x.const is not None:
        return None
    return op.known_as(_IN_TRAINING, op.Gather(x, indices))


@rules.fusion("Gather")
def lookup_before_converting(
    op: Builder, x: Tensor, indices: Tensor, *, axis: int
) -> Tensor | None:
    """Gather from a frozen table first, and then transpose or cast only the gathered rows."""
    casts, table = [], x
    while node := table.made_by("Cast"):
        casts.append(table.dtype)
        table = node.operands[0]
    if axis != 0 or indices.shape is None or len(x.shape or ()) != 2:
        return None
    turning = table.made_by("Transpose")
    if turning and turning.attributes.get("perm", [1, 0]) == [1, 0]:
        table, axis = turning.operands[0], 1
        if node := table.made_by("Cast"):
            casts.append(table.dtype)
            table = node.operands[0]
    if table is x or table.stored is None or table.const is not None or not table.is_float:
        return None
    rows = op.Gather(table, indices, axis=axis)
    return functools.reduce(op.cast, reversed(casts), op.move_axis(rows, 0, -1) if axis else rows)


rules.declare("Gather", weights={0: "weight"})


@rules.vjp("Gather")
def gather(
    op: Builder, g: Tensor, y: Tensor, x: Tensor, indices: Tensor, *, axis: int
) -> Cotangents:
    before, size, after = op.around(x, axis)
    count = op.count(indices)
    finite = y.meaning is not None and y.meaning.op_type == _IN_TRAINING and not g.unbounded
    if indices.const is not None and indices.const.size == 1:
        index = int(indices.const.item())
        first = index if index >= 0 else size + index
        spread = op.pad(op.reshape(g, [before, 1, after]), 1, first, size - first - 1)
    elif axis == 0 and finite and _is_short_table(size, after):
        hot = op.Equal(op.reshape(op.cast(indices, np.int64) % size, [count, 1]), op.arange(size))
        spread = rows_product(op, op.cast(hot, g.dtype), op.reshape(g, [count, after]))
    elif axis == 0:
        rows = op.reshape(g, [count, after])
        spread = scatter_along(op, rows, op.reshape(indices, [count]), 0, size)
    else:
        rows = op.reshape(g, [before, count, after])
        spread = scatter_along(op, rows, op.reshape(indices, [count]), 1, size)
    return op.reshape_like(spread, x)


@rules.vjp("GatherElements")
def gather_elements(
    op: Builder, g: Tensor, y: Tensor, x: Tensor, indices: Tensor, *, axis: int
) -> Cotangents:
    return op.scatter_add(op.zeros_like(x), indices, g, axis)


@rules.vjp("TopK", all_outputs=True, ignores=["largest", "sorted"])
def top_k(
    op: Builder, g: list[Tensor], y: list[Tensor], x: Tensor, k: Tensor, *, axis: int
) -> Cotangents:
    return op.scatter_add(op.zeros_like(x), y[1], g[0], axis)


def _as_rows(
    op: Builder, x: Tensor, indices: Tensor, batch_dims: int = 0
) -> tuple[Tensor, Size, Size]:
    """View `x` as a matrix: the row that each index tuple names, and the two sizes."""
    depth = op.dim(indices, -1)
    shape = op.Shape(x)
    indexed = op.slice(shape, 0, batch_dims, batch_dims + depth)
    tuples = op.Flatten(op.cast(indices, np.int64), axis=-1) % indexed
    if not isinstance(depth, int):
        raise UnsupportedError("the length of its index tuples is not known")
    sizes = [op.dim(x, axis) for axis in range(batch_dims + depth)]
    strides = [op.product(sizes[axis + 1 :]) for axis in range(batch_dims, len(sizes))]
    rows = op.sum(tuples * op.vector(strides), [1])
    if batch_dims:
        batches, block = op.product(sizes[:batch_dims]), op.product(sizes[batch_dims:])
        offsets = op.Unsqueeze(op.arange(batches) * block, [1])
        each = op.count(indices, range(batch_dims, indices.rank - 1))
        rows = op.Reshape(op.reshape(rows, [batches, each]) + offsets, [-1])
    return rows, op.product(sizes), op.count(x, range(len(sizes), x.rank))


@rules.vjp("GatherND")
def gather_nd(
    op: Builder, g: Tensor, y: Tensor, x: Tensor, indices: Tensor, *, batch_dims: int
) -> Cotangents:
    rows, height, width = _as_rows(op, x, indices, batch_dims)
    flat = op.reshape(g, [op.dim(rows, 0), width])
    return op.reshape_like(scatter_along(op, flat, rows, 0, height), x)


@rules.decomposition("ScatterND", note="as ScatterElements, whose repeated updates do not race")
def scatter_nd(
    op: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str
) -> Tensor:
    rows, height, width = _as_rows(op, x, indices)
    flat = op.reshape(op.widened(updates), [op.dim(rows, 0), width])
    targets = op.expand_like(op.Unsqueeze(rows, [1]), flat)
    matrix = op.reshape(op.widened(x), [height, width])
    scattered = op.ScatterElements(matrix, targets, flat, axis=0, reduction=reduction)
    return op.reshape_like(op.cast(scattered, x.dtype), x)


def survivors(op: Builder, into: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Which updates remain when a scatter overwrites repeated indices."""
    numbers = op.reshape_like(op.arange(op.count(indices)), indices)
    last = op.ScatterElements(op.full_like(into, 0, np.int64), indices, numbers, axis=axis)
    return op.Equal(op.GatherElements(last, indices, axis=axis), numbers)


@rules.vjp("ScatterElements", note="tied maxima and minima share evenly")
def scatter_elements(
    op: Builder,
    g: Tensor,
    y: Tensor,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int,
    reduction: str,
    site: Site,
) -> Cotangents:
    def at_updates(values: Tensor) -> Tensor:
        return op.assume(op.GatherElements(values, indices, axis=axis), updates)

    if reduction == "add":
        return g, None, at_updates(g)
    if reduction == "none":
        dx = op.ScatterElements(g, indices, op.zeros_like(updates), axis=axis)
        return dx, None, op.keep(survivors(op, x, indices, axis), at_updates(g))
    if reduction == "mul":
        own, new = Factors(op, x), Factors(op, updates)
        totals = (
            op.ScatterElements(own.nonzero, indices, new.nonzero, axis=axis, reduction="mul"),
            op.scatter_add(own.zero_count, indices, new.zero_count, axis),
            op.scatter_add(own.zero_value, indices, new.zero_value, axis),
        )
        dupdates = at_updates(g) * new.others(op, *map(at_updates, totals))
        return g * own.others(op, *totals), None, dupdates
    y, (x, _, updates) = site.comparable()
    own_wins, new_wins = op.Equal(x, y), op.Equal(updates, at_updates(y))
    tied = op.scatter_add(op.cast(own_wins, g.dtype), indices, op.cast(new_wins, g.dtype), axis)
    share = g / op.Max(tied, 1)
    return op.keep(own_wins, share), None, op.keep(new_wins, at_updates(share))


@rules.vjp("Compress")
def compress(
    op: Builder, g: Tensor, y: Tensor, x: Tensor, condition: Tensor, *, axis: int | None
) -> Cotangents:
    size = op.count(x) if axis is None else op.dim(x, axis)
    kept = op.Reshape(op.NonZero(op.slice(condition, 0, 0, size)), [-1])
    return op.reshape_like(scatter_along(op, g, kept, axis or 0, size), x)


@rules.vjp("Unique", all_outputs=True, note="the first occurrence gets the gradient")
def unique(
    op: Builder, g: list[Tensor], y: list[Tensor], x: Tensor, *, axis: int | None, sorted: int
) -> Cotangents:
    _, firsts = op.emit("Unique", x, axis=axis, sorted=sorted, outputs=2)
    size = op.count(x) if axis is None else op.dim(x, axis)
    return op.reshape_like(scatter_along(op, g[0], op.Reshape(firsts, [-1]), axis or 0, size), x)


rules.declare("OneHot", settings=(0, "a setting of OneHot"), structural=True)


@rules.vjp("OneHot", note="in its off and on values")
def one_hot(
    op: Builder, g: Tensor, y: Tensor, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int
) -> Cotangents:
    hot = op.cast(op.OneHot(indices, depth, op.constant([0.0, 1.0]), axis=axis), g.dtype)
    sums = [op.Unsqueeze(op.sum(g * part), [0]) for part in (1 - hot, hot)]
    return None, None, op.Concat(*sums, axis=0)


def _rows_in_gather(node: Node, position: int, axis: int) -> row_rules.Answer:
    x, indices = node.operands
    picked: int = attribute(node, "axis") % x.rank
    if position == 1:
        return picked + axis
    if axis == picked:
        return row_rules.Effect.INDEXED
    return axis if axis < picked else axis + indices.rank - 1


def _rows_in_gather_nd(node: Node, position: int, axis: int) -> row_rules.Answer:
    (x, indices), shared = node.operands, attribute(node, "batch_dims")
    if position == 1 or axis < shared:
        return None if position == 1 and axis == indices.rank - 1 else axis
    depth = (indices.shape or ())[-1]
    if isinstance(depth, int) and axis >= shared + depth:
        return axis + node.outputs[0].rank - x.rank
    return row_rules.Effect.INDEXED if axis == 0 else None


def _rows_in_elements(node: Node, position: int, axis: int) -> row_rules.Answer:
    if axis != attribute(node, "axis") % node.operands[0].rank:
        return axis
    return (
        axis
        if position and node.op_type == "GatherElements"
        else row_rules.Effect.INDEXED
        if not position
        else None
    )


def _rows_in_one_hot(node: Node, position: int, axis: int) -> row_rules.Answer:
    return None if position else axis + (attribute(node, "axis") % node.outputs[0].rank <= axis)


rules.declare("Gather", rows=_rows_in_gather)
rules.declare("GatherND", rows=_rows_in_gather_nd)
rules.declare("GatherElements", "ScatterElements", rows=_rows_in_elements)
rules.declare(
    "ScatterND",
    rows=lambda node, position, axis: None if position or axis else row_rules.Effect.INDEXED,
)
rules.declare("TopK", rows=row_rules.along(row_rules.its_axis, row_rules.Effect.POOLED))
rules.declare("OneHot", rows=_rows_in_one_hot)
