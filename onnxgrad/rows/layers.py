"""Per-sample gradients of a layer's weight, computed in one pass over the whole batch."""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from ..autodiff.backward import Engine
from ..errors import UnsupportedError
from ..graph.row_rules import elementwise
from ..graph.schemas import attribute
from ..graph.traits import traits_of
from ..graph.types import INT64
from ..graph.values import Node, Tensor
from .tracker import Rows

# A value that all rows share, and its cotangents along a new first axis.
Shares: TypeAlias = list[tuple[Tensor, Tensor]]

_NORMS_BY_CHANNEL = ("InstanceNormalization", "GroupNormalization", "BatchNormalization")
_NORMS_BY_FEATURE = ("LayerNormalization", "RMSNormalization")


def sizes_of(x: Tensor) -> tuple[int, ...]:
    if x.static_shape is None:
        raise UnsupportedError(
            f"the shape of {repr(x.name) if x.name else 'a value'} depends on the data"
        )
    return x.static_shape


def no_form_for(node: Node) -> UnsupportedError:
    return UnsupportedError(f"the {node.op_type} node '{node.name}' has no form for many rows")


@dataclass
class RowLayers:
    """All shapes are fixed, with `count` rows."""

    engine: Engine
    count: int
    rows_of: Callable[[Tensor], Rows]
    cotangents: Mapping[Tensor, Tensor | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._op = self.engine.op

    def apart(self, x: Tensor, rows: Rows) -> Tensor:
        """[count, *the shape that `x` has for one row]"""
        op, axis, sizes = self._op, rows.axis, sizes_of(x)
        if axis is None or rows.trouble or sizes[axis] % self.count:
            raise UnsupportedError(str(rows.trouble or "a value's rows cannot be told apart"))
        entries = sizes[axis] // self.count
        inner = rows.inner or entries
        before, after = math.prod(sizes[:axis]) * entries // inner, math.prod(sizes[axis + 1 :])
        if before > 1:
            x = op.move_axis(op.reshape(x, [before, self.count, inner * after]), 1, 0)
        return op.reshape(x, [self.count, *sizes[:axis], entries, *sizes[axis + 1 :]])

    def shares(self, node: Node, position: int) -> Shares:
        """The per-row cotangents of an input that all rows share, such as a weight."""
        w, y = node.inputs[position], node.outputs[0]
        g, form = self.cotangents.get(y), self._form_of(node, position)
        others = [self.cotangents.get(each) for each in node.outputs[1:]]
        if form is None or w is None or g is None or any(each is not None for each in others):
            raise no_form_for(node)
        return form(node, position, w, g, self.rows_of(y))

    def hidden_rows(self, node: Node, position: int) -> Rows | None:
        """The row axis of an input that has one without reading data, like an expanded class token."""
        x, y = [*node.inputs, *node.captures][position], node.outputs[0]
        rows = self.rows_of(y)
        is_aligned = traits_of(node.operator).rows is elementwise or node.operator == "Concat"
        if not (is_aligned and x is not None and x.node) or rows.axis is None or rows.trouble:
            return None
        axis = rows.axis + x.rank - y.rank
        has_rows = axis >= 0 and sizes_of(x)[axis] == sizes_of(y)[rows.axis]
        return Rows(axis, rows.inner) if has_rows else None

    def has_form_for(self, node: Node, position: int) -> bool:
        return self._form_of(node, position) is not None

    def _form_of(
        self, node: Node, position: int
    ) -> Callable[[Node, int, Tensor, Tensor, Rows], Shares] | None:
        name = node.operator
        if name in ("MatMul", "Gemm"):
            return self._bias if position == 2 else self._product
        if name in ("Conv", "ConvTranspose") and position:
            return self._bias if position == 2 else self._convolution
        if name in (*_NORMS_BY_CHANNEL, *_NORMS_BY_FEATURE) and position in (1, 2):
            return self._bias if position == 2 else self._scale
        if name == "Gather" and position == 0:
            return self._lookup
        if name in ("Expand", "Tile"):
            return self._copied
        if name == "Einsum":
            return self._einsum
        if name == "Concat":
            return self._joined
        return self._elementwise if traits_of(name).rows is elementwise else None

    def _summed_to(self, w: Tensor, g: Tensor, rows: Rows, sizes: tuple[int, ...]) -> Shares:
        """`w` was broadcast from these sizes to the shape of `g`."""
        sizes = (1,) * (g.rank - len(sizes)) + sizes
        if rows.axis is not None and sizes[rows.axis] != 1:
            raise UnsupportedError(f"'{w.name or 'a weight'}' has a value for each row")
        each = self.apart(g, rows)
        axes = [k for k, size in enumerate(sizes, 1) if size == 1 and sizes_of(each)[k] != 1]
        return [(w, self._op.reshape(self._op.sum(each, axes), [self.count, *sizes_of(w)]))]

    def _elementwise(self, node: Node, position: int, w: Tensor, g: Tensor, rows: Rows) -> Shares:
        op, y = self._op, node.outputs[0]
        full = op.distinct(op.expand_like(w, y))
        twin = op.repeat(node, _with(node, position, full))[0]
        return self._summed_to(w, self._pulled(twin, g, full), rows, sizes_of(w))

    def _copied(self, node: Node, position: int, w: Tensor, g: Tensor, rows: Rows) -> Shares:
        pairs = zip(sizes_of(w)[::-1], sizes_of(g)[::-1], strict=False)
        if any(own not in (1, full) for own, full in pairs):
            raise no_form_for(node)
        return self._summed_to(w, g, rows, sizes_of(w))

    def _joined(self, node: Node, position: int, w: Tensor, g: Tensor, rows: Rows) -> Shares:
        axis = attribute(node, "axis") % g.rank
        start = sum(sizes_of(x)[axis] for x in node.operands[:position])
        if axis == rows.axis:
            raise no_form_for(node)
        own = self._op.slice(g, axis, start, start + sizes_of(w)[axis])
        return self._summed_to(w, own, rows, sizes_of(w))

    def _bias(self, node: Node, position: int, w: Tensor, g: Tensor, rows: Rows) -> Shares:
        if node.operator == "Gemm":
            g = g * attribute(node, "beta")
        return self._summed_to(w, self._op.cast(g, w.dtype), rows, _as_broadcast(node, w))

    def _scale(self, node: Node, position: int, w: Tensor, g: Tensor, rows: Rows) -> Shares:
        op, (x, _, *rest) = self._op, node.inputs
        zeros = [None if bias is None else op.zeros_like(bias) for bias in rest[:1]]
        unit = op.repeat(node, [x, op.full_like(w, 1), *zeros, *rest[1:]])[0]
        return self._summed_to(w, op.cast(g * unit, w.dtype), rows, _as_broadcast(node, w))

    def _product(self, node: Node, position: int, w: Tensor, g: Tensor, rows: Rows) -> Shares:
        op, x = self._op, node.operands[1 - position]
        is_gemm = node.operator == "Gemm"
        flipped = [is_gemm and bool(attribute(node, f"trans{side}")) for side in "AB"]
        if w.rank > 2 or x.rank < 2 - position or (w.rank == 1 and position == 0):
            raise no_form_for(node)
        x, g = self.apart(x, self.rows_of(x)), self.apart(g, rows)
        if flipped[1 - position] != (position == 0):  # the features are not last
            x = op.move_axis(x, -2, -1)
        g = (
            op.Unsqueeze(g, [-1])
            if w.rank == 1
            else op.move_axis(g, -2, -1)
            if position == 0
            else g
        )
        g = g * attribute(node, "alpha") if is_gemm else g
        left, right = (x, g) if flipped[position] == (position == 0) else (g, x)
        left, right = (
            op.reshape(each, [self.count, -1, sizes_of(each)[-1]]) for each in (left, right)
        )
        left = op.move_axis(left, 1, 2)
        each = left * right if sizes_of(right)[1] == 1 else left @ right
        return [(w, op.reshape(each, [self.count, *sizes_of(w)]))]

    def _einsum(self, node: Node, position: int, w: Tensor, g: Tensor, rows: Rows) -> Shares:
        """The same sum with one more letter, for the rows, on every operand that has them."""
        op, equation = self._op, attribute(node, "equation").replace(" ", "")
        terms, arrow, result = equation.partition("->")
        row = next(letter for letter in string.ascii_letters if letter not in equation)
        if not arrow:
            raise no_form_for(node)
        copies = op.distinct(op.full([self.count, *sizes_of(w)], 0, w.dtype))
        operands = [
            x if self.rows_of(x).axis is None else self.apart(x, self.rows_of(x))
            for x in node.operands
        ]
        operands[position] = copies
        pairs = zip(terms.split(","), operands, node.operands, strict=True)
        wider = ",".join(term if new is old else row + term for term, new, old in pairs)
        twin = op.Einsum(*operands, equation=f"{wider}->{row}{result}")
        return [(w, self._pulled(twin, self.apart(g, rows), copies))]

    def _convolution(self, node: Node, position: int, w: Tensor, g: Tensor, rows: Rows) -> Shares:
        """Each image becomes a group of one convolution, with a kernel of its own."""
        op, x = self._op, node.operands[0]
        (images, channels, *area), (first, *rest) = sizes_of(x), sizes_of(w)
        kernels = op.distinct(op.full([images * first, *rest], 0, w.dtype))
        grouped = replace(
            node, attributes=node.attributes | {"group": attribute(node, "group") * images}
        )
        twin = op.repeat(grouped, [op.reshape(x, [1, images * channels, *area]), kernels])[0]
        each = self._pulled(twin, op.reshape_like(g, twin), kernels)
        return self._summed_to(w, op.reshape(each, [images, first, *rest]), rows, sizes_of(w))

    def _lookup(self, node: Node, position: int, w: Tensor, g: Tensor, rows: Rows) -> Shares:
        """Each row looks up a table of its own, and all tables lie one after another."""
        op, indices, (size, *rest) = self._op, node.operands[1], sizes_of(w)
        if attribute(node, "axis") % w.rank or (rows.axis or 0) >= indices.rank:
            raise no_form_for(node)
        places = op.Flatten(op.cast(self.apart(indices, rows), INT64)) % size
        places += op.Unsqueeze(op.arange(self.count) * size, [1])
        width = math.prod(rest)
        tables, updates = op.full([self.count * size, width], 0, g.dtype), self.apart(g, rows)
        each = op.scatter_add(
            tables, op.reshape(places, [-1, 1]), op.reshape(updates, [-1, width]), 0
        )
        return [(w, op.reshape(each, [self.count, size, *rest]))]

    def _pulled(self, y: Tensor, g: Tensor, x: Tensor) -> Tensor:
        (found,) = self.engine.pull_back([(y, g)], [x])
        return self._op.zeros_like(x) if found is None else found


def _with(node: Node, position: int, x: Tensor) -> list[Tensor | None]:
    return [x if index == position else each for index, each in enumerate(node.inputs)]


def _as_broadcast(node: Node, w: Tensor) -> tuple[int, ...]:
    """The shape in which a layer's scale or bias meets its output."""
    if node.operator in ("Gemm", *_NORMS_BY_FEATURE):
        return sizes_of(w)
    return (*sizes_of(w), *[1] * (node.outputs[0].rank - 2))
