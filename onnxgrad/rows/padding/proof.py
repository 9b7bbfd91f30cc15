"""Proving that a value matters only at some positions, which are known before the layers run.

The walk goes back from the results. A position first matters where the loss picks it or weighs it
by a mask. Row-wise nodes pass that on, and attention adds the keys that such a position reads.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ...graph.types import product_of
from ...graph.values import Node, Tensor
from .attention import MaskedSoftmax, in_values
from .picks import MaskMaker, by_index, by_mask, where_not_finite
from .places import Grid, Placing, in_operand

# For each placing of a tensor: whether the keys matter too, beside the positions that are picked.
Placings = dict[Placing, bool]


@dataclass
class Needs:
    """What decides which positions of a grid matter."""

    picked: list[MaskMaker] = field(default_factory=list)
    # The queries of these are positions of this grid too.
    self_attention: list[MaskedSoftmax] = field(default_factory=list)
    other_attention: list[MaskedSoftmax] = field(default_factory=list)


def is_linear_layer(node: Node) -> bool:
    if node.operator not in ("MatMul", "Gemm") or node.attributes.get("transA"):
        return False
    x, matrix = node.operands[:2]
    return matrix.static_shape is not None and matrix.rank == 2 and len(x.shape or ()) in (2, 3)


class Proof:
    def __init__(
        self, nodes: Sequence[Node], outputs: Collection[Tensor], active: Collection[Tensor]
    ) -> None:
        """A gradient will be taken through the `active` values."""
        self._active = active
        # Values that depend on a linear layer. They come too late to make a mask from.
        self.late: set[Tensor] = set()
        self._grids: dict[Grid, None] = {}
        for node in nodes:
            if is_linear_layer(node) or not self.late.isdisjoint(node.sources):
                self.late.update(node.outputs)
            if is_linear_layer(node):
                self._note_grid(node.operands[0])
        self.needs: dict[Grid, Needs] = defaultdict(Needs)
        self.placings: dict[Tensor, Placings] = {y: {} for y in outputs}
        for node in reversed(nodes if self._grids else []):
            if node.outputs[0] in self.late:
                self._visit(node)
        read = (x for node in nodes if node.outputs[0] in self.late for x in node.operands)
        for x in dict.fromkeys(read):
            if x.is_float and x not in self.late:
                self._keep_where_not_finite(x)

    def _keep_where_not_finite(self, x: Tensor) -> None:
        """Keep the positions whose input is not finite.

        In the file a NaN spreads past the mask. It must do so here too, so that the step is
        refused.
        """
        if x.shape and isinstance(x.shape[-1], int):
            for grid, needs in self.needs.items():
                if x.shape[:-1] in (grid, (product_of(grid),)):
                    needs.picked.append(where_not_finite(x))

    def _note_grid(self, x: Tensor) -> None:
        if x.rank == 2 and (flattening := x.made_by("Reshape", "Flatten")):
            x = flattening.operands[0]
        if x.shape is not None and x.rank == 3 and x.shape[1] != 1:
            self._grids[Grid(*x.shape[:2])] = None

    def _visit(self, node: Node) -> None:
        if node.operator in ("Shape", "Size"):
            return
        # An output that only has its shape read is not listed, and asks nothing of the operands.
        read = [y for y in node.outputs if y.node is node and y in self.placings]
        for position, x in enumerate(node.inputs):
            if x in self.late and x is not None:
                for y in read:
                    self._narrow(x, self._asked_of(node, position, y))
        for x in node.captures:
            self._narrow(x, {})

    def _narrow(self, x: Tensor, asked: Placings) -> None:
        """A position can be left out only if no reader needs it."""
        known = self.placings.setdefault(x, asked)
        self.placings[x] = {p: keys or asked[p] for p, keys in known.items() if p in asked}

    def _asked_of(self, node: Node, position: int, y: Tensor) -> Placings:
        asked: Placings = {}
        for placing, with_keys in self.placings[y].items():
            if own := in_operand(node, position, y, placing):
                asked[own] = with_keys
        if softmax := MaskedSoftmax.of(node, self.late):
            needs = self.needs[softmax.keys.grid]
            is_own = softmax.is_square and softmax.queries in self.placings[y]
            (needs.self_attention if is_own else needs.other_attention).append(softmax)
            asked[softmax.keys] = True
        elif node.operator == "MatMul" and position == 1:
            if keys := in_values(node, self.late):
                asked[keys] = True
        elif not asked and (picking := self._picking(node, position, y)):
            self.needs[picking[0].grid].picked.append(picking[1])
            asked[picking[0]] = False
        return asked

    def _picking(self, node: Node, position: int, y: Tensor) -> tuple[Placing, MaskMaker] | None:
        """If the node reads only some positions of this operand: their placing, and which."""
        x = node.inputs[position]
        assert x is not None
        if node.operator not in ("Gather", "Slice", "Mul", "Where") or not x.shape:
            return None
        others = [each for index, each in enumerate(node.operands) if index != position]
        deciding = others[:1] if node.operator == "Where" else others
        if any(
            each in self.late or each in self._active or each.shape is None for each in deciding
        ):
            return None
        for grid in self._grids:
            axes = 2 if x.shape[:2] == grid else 1 if x.shape[0] == product_of(grid) else 0
            if not axes:
                continue
            if node.operator in ("Gather", "Slice"):
                maker = None if position else by_index(node, axes)
            else:
                maker = by_mask(node, position, axes) if x.shape == y.shape else None
            if maker:
                return Placing.leading(grid, product_of(x.shape[axes:])), maker
        return None
