"""Finding the layer that made some logits, so that it can be run on only some of their rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..graph.builder import Builder
from ..graph.schemas import attribute
from ..graph.tracer import STRAIGHT_THROUGH
from ..graph.values import OWN_DOMAIN, Node, Tensor

# Each row of their result comes from the same row of their first input, and from nothing else.
_PRODUCTS = frozenset(
    "MatMul Gemm com.microsoft.FusedMatMul com.microsoft.MatMulNBits com.microsoft.MatMulBnb4".split()
)
_ELEMENTWISE = frozenset("Add Sub Mul Div Tanh Neg Cast Identity Clip Sum".split())
_MOST_NODES = 400


@dataclass
class OutputLayer:
    """Matrix products, and what follows them: a bias, a scale, a soft cap, a reshape or a slice."""

    logits: Tensor
    inputs: list[Tensor] = field(default_factory=list)  # all have the same rows
    parameters: list[Tensor] = field(default_factory=list)  # the same for every row
    # Each value after the products, and the operands of its node that have rows.
    values: dict[Tensor, list[Tensor]] = field(default_factory=dict)
    _sliced: set[Tensor] = field(default_factory=set)

    @staticmethod
    def of(logits: Tensor) -> OutputLayer | None:
        layer = OutputLayer(logits)
        found = layer._follow(logits) and len({(x.shape or ())[:-1] for x in layer.inputs}) == 1
        return layer if found else None

    def _follow(self, y: Tensor) -> bool:
        if y in self.values:
            return True
        node = y.node
        if node is None or y.scope is not self.logits.scope or len(self.values) > _MOST_NODES:
            return False
        if not (y.shape and y.rank > 1 and isinstance(y.shape[-1], int)):
            return False
        with_rows = self.values[y] = _operands_with_rows(node, y)
        if not _moves_rows(node):
            self.parameters += (x for x in node.operands if x not in {*with_rows, *self.parameters})
        if node.operator in _PRODUCTS:
            self.inputs += (x for x in with_rows if x not in set(self.inputs))
            return bool(with_rows)
        if not (with_rows and all(map(self._follow, with_rows))):
            return False
        if node.operator == "Slice" or not self._sliced.isdisjoint(with_rows):
            self._sliced.add(y)
        return y not in self._sliced or len(with_rows) == 1

    def places(self, op: Builder, y: Tensor) -> Tensor:
        """Which row of the inputs each row of `y` comes from. The last axis has size 1."""
        node, x = y.node, self.values[y][0]
        assert node is not None
        if node.operator in _PRODUCTS:
            rows = op.count(x, range(x.rank - 1))
            return op.reshape(op.arange(rows), [*op.dims(x)[:-1], 1])
        inputs: list[Tensor | None] = [self.places(op, x), *node.inputs[1:]]
        if node.operator == "Reshape":
            inputs[1] = op.vector([op.slice(node.operands[1], 0, 0, -1), 1])
        return op.repeat(node, inputs)[0] if _moves_rows(node) else self.places(op, x)

    def on_rows(self, op: Builder, rows: Sequence[Tensor]) -> Tensor:
        """The logits of these rows of the `inputs`, as a matrix."""
        made: dict[Tensor, Tensor] = {}
        given = dict(zip(self.inputs, rows, strict=True))

        def again(y: Tensor) -> Tensor:
            node, with_rows = y.node, self.values[y]
            assert node is not None
            if y not in made and _moves_rows(node):
                made[y] = again(with_rows[0])
            elif y not in made:
                is_product = node.operator in _PRODUCTS
                new = {x: given[x] if is_product else again(x) for x in with_rows}
                first = new[with_rows[0]]
                inputs = [
                    x if x is None else new.get(x, _with_low_rank(op, x, is_product))
                    for x in node.inputs
                ]
                (result,) = op.repeat(node, inputs)
                result.type = result.type.with_shape(((first.shape or ())[0], (y.shape or ())[-1]))
                made[y] = result
            return made[y]

        return again(self.logits)


def _with_low_rank(op: Builder, x: Tensor, is_product: bool) -> Tensor:
    return op.Reshape(x, [-1]) if not is_product and _is_one_row(x) and x.rank > 2 else x


def _moves_rows(node: Node) -> bool:
    return node.operator in ("Reshape", "Flatten", "Slice")


def _is_one_row(x: Tensor) -> bool:
    return x.shape is not None and all(size == 1 for size in x.shape[:-1])


def _operands_with_rows(node: Node, y: Tensor) -> list[Tensor]:
    """The operands that have rows, if the node treats each row alone and alike. Otherwise none."""
    if not node.operands or not (x := node.operands[0]).is_float or x.shape is None:
        return []
    if node.operator in _PRODUCTS:
        turned = any(node.attributes.get(key) for key in ("transA", "transBatchA", "transBatchB"))
        matrix, *others = node.operands[1:]
        packed = "N" in node.attributes
        plain = packed or (len(matrix.shape or ()) == 2 and all(map(_is_one_row, others)))
        return [x] if plain and not turned and x not in set(node.operands[1:]) else []
    if _moves_rows(node):
        return [x] if x.shape[-1:] == (y.shape or ())[-1:] and not _cuts_last_axis(node) else []
    if node.operator == "Concat":
        return node.operands if attribute(node, "axis") % x.rank == x.rank - 1 else []
    stops = (node.domain, node.op_type) == (OWN_DOMAIN, STRAIGHT_THROUGH) and node.inputs[1] is None
    with_rows = [each for each in dict.fromkeys(node.operands) if not _is_one_row(each)]
    alike = all(each.shape == y.shape for each in with_rows)
    return with_rows if alike and (stops or node.operator in _ELEMENTWISE) else []


def _cuts_last_axis(node: Node) -> bool:
    if node.operator != "Slice":
        return False
    axes = node.inputs[3].const if len(node.inputs) > 3 and node.inputs[3] is not None else None
    return axes is None or any(
        axis % node.operands[0].rank == node.operands[0].rank - 1 for axis in axes
    )
