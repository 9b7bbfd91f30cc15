"""Recognizing a softmax whose mask is known before the layers run."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from ...graph.builder import Builder
from ...graph.schemas import attribute
from ...graph.types import FLOAT32
from ...graph.values import Node, Tensor
from .places import RESHAPES, Grid, Placing, locate, stride_of

# A key whose mask is this far below another's has a weight of exactly 0. The -10000 of older
# files proves nothing, since the scores of raw features can differ by more.
_MASKED_BY = 1e8
_SCALINGS = ("Mul", "Div")


@dataclass(frozen=True)
class MaskedSoftmax:
    masked: Tensor  # the scores with their mask, as [rows, ..., queries, keys]
    scores: Tensor
    masking: tuple[Node, ...]  # the nodes from `scores` to `masked`

    @staticmethod
    def of(node: Node | None, late: Collection[Tensor]) -> MaskedSoftmax | None:
        if node is None or node.operator != "Softmax":
            return None
        x = masked = node.operands[0]
        while step := masked.made_by(*RESHAPES, "Cast"):
            masked = step.operands[0]
        if not (x.shape and masked.shape and masked.rank >= 3 and x.shape[-1] == masked.shape[-1]):
            return None
        if attribute(node, "axis") % x.rank != x.rank - 1:
            return None
        scores, masking = masked, list[Node]()
        while (source := _before_masking(scores, late)) is not None:
            assert scores.node is not None
            masking.insert(0, scores.node)
            scores = source
        has_mask = any(each.op_type in ("Add", "Sub", "Where") for each in masking)
        if not (has_mask and _is_moderate(scores)):
            return None
        return MaskedSoftmax(masked, scores, tuple(masking))

    @property
    def keys(self) -> Placing:
        shape = self.masked.shape or ()
        return Placing.of(Grid(shape[0], shape[-1]), stride_of(shape, 0), 1)

    @property
    def queries(self) -> Placing:
        """Where the query positions lie, given that they are the same positions as the keys."""
        return self.keys._replace(position_stride=self.keys.grid.length)

    @property
    def is_square(self) -> bool:
        return (self.masked.shape or ())[-2] == self.keys.grid.length

    def attended(self, op: Builder) -> Tensor:
        """1 where a query attends to a key in any head. It broadcasts to [rows, queries, keys]."""
        (bias,) = op.replay(
            self.masking, [self.masked], {self.scores: op.constant(0, self.scores.dtype)}
        )
        rank = self.masked.rank
        bias = op.cast(bias, FLOAT32)
        bias = op.Unsqueeze(bias, [*range(rank - bias.rank)]) if bias.rank < rank else bias
        # Written so that a query whose keys are all masked attends to all, as it then does.
        attended = op.cast(~(bias < op.ReduceMax(bias, [rank - 1]) - _MASKED_BY), FLOAT32)
        return op.ReduceMax(attended, [*range(1, rank - 2)], keepdims=0) if rank > 3 else attended


def _before_masking(x: Tensor, late: Collection[Tensor]) -> Tensor | None:
    node = x.made_by("Add", "Sub", "Where", "Max", "Cast", "Identity", *_SCALINGS)
    own = [index for index, each in enumerate(node.operands) if each in late] if node else []
    if node is None or len(own) != 1 or any(each.shape is None for each in node.operands):
        return None
    if node.op_type in _SCALINGS:
        return _before_scaling(node)
    is_scores = own != [0] if node.op_type == "Where" else own == [0] or node.op_type != "Sub"
    return node.operands[own[0]] if is_scores else None


def _before_scaling(node: Node) -> Tensor | None:
    """The operand that a Mul or Div scales by one number, which need not be a constant."""
    for x, factor in (node.operands, node.operands[::-1])[: 1 + (node.op_type == "Mul")]:
        if factor.static_shape is not None and set(factor.static_shape) <= {1}:
            return x
    return None


def _is_moderate(scores: Tensor) -> bool:
    """Whether the scores come straight from a product or a tanh, and so hold no other mask."""
    while node := scores.made_by(*RESHAPES, "Cast", *_SCALINGS):
        source = _before_scaling(node) if node.op_type in _SCALINGS else node.operands[0]
        if source is None:
            return False
        scores = source
    return scores.made_by("MatMul", "Tanh") is not None


def in_values(node: Node, late: Collection[Tensor]) -> Placing | None:
    """For the product of attention's weights and values: where the values have the keys."""
    weights, values = node.operands
    softmax = MaskedSoftmax.of(_softmax_behind(weights), late)
    if softmax is None or not (weights.shape and values.shape and weights.rank == values.rank):
        return None
    grid, row_stride, _ = softmax.keys
    if not weights.shape[-1] == values.shape[-2] == grid.length:
        return None
    if row_stride:
        axis, within = locate(weights.shape, row_stride, grid.rows) or (weights.rank, 0)
        if axis >= weights.rank - 2 or weights.shape[axis] != values.shape[axis]:
            return None
        row_stride = stride_of(values.shape, axis, within)
    return Placing(grid, row_stride, values.shape[-1])


def _softmax_behind(x: Tensor, depth: int = 8) -> Node | None:
    """The softmax whose zeros `x` keeps, as it does through dropout."""
    node = x.made_by("Softmax", *RESHAPES, "Cast", "Mul", "Where")
    if node is None or node.op_type == "Softmax" or not depth:
        return node
    sources = node.operands[:1]
    if node.op_type == "Mul":
        sources = [each for each in node.operands if each.shape == x.shape]
    elif node.op_type == "Where":
        orders = node.operands[1:], node.operands[:0:-1]
        sources = [
            a for a, b in orders if a.shape == x.shape and b.const is not None and not b.const.any()
        ]
    return next(filter(None, (_softmax_behind(each, depth - 1) for each in sources)), None)
