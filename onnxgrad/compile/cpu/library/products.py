"""Matrix products as Product nodes, which take in transposes, 4-bit weights and a sum."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ....graph.schemas import attribute
from ....graph.types import FLOAT32
from ....graph.values import Node, Tensor
from ..packed_weights import BLOCK_WEIGHTS
from .regions import Region, is_float32, put_in_place_of

_PRODUCTS = ("MatMul", "Gemm", "com.microsoft.FusedMatMul")
_LEAST_ROWS, _LEAST_COLUMNS = 4, 4  # onnxruntime has better kernels for a vector


@dataclass
class _Operand:
    """`source` with its axes in the order `axes`."""

    source: Tensor
    axes: list[int]

    def flipped(self) -> _Operand:
        return _Operand(self.source, [*self.axes[:-2], self.axes[-1], self.axes[-2]])


def second_factor(product: Node) -> list[Tensor]:
    """The inputs of a Product that make up b: one matrix, or the parts of a 4-bit one."""
    _threads, addends, *_ = product.attributes["settings"]
    return product.operands[1 : len(product.operands) - addends]


def keeps_rows(product: Node) -> bool:
    """Whether each row of its result comes from the same row of a."""
    _threads, _addends, _block_size, rank, *axes = product.attributes["settings"]
    return bool(rank == 2 and axes[:2] == axes[-2:] == [0, 1])


def replace_products(region: Region, threads: int) -> None:
    taken: set[Node] = set()  # each sum goes to one product only
    for node in reversed(region.nodes):
        if node.operator in _PRODUCTS and _suits(node) and not region.is_fixed(node):
            _replace(region, node, threads, taken)


def _suits(node: Node) -> bool:
    (a, b, *addend), y = node.operands, node.outputs[0]
    if not all(map(is_float32, (*node.operands, y))) or y.node is not node:
        return False
    if any(node.attributes.get(name, 1) != 1 for name in ("alpha", "beta")):
        return False
    if node.attributes.get("transBatchA") or node.attributes.get("transBatchB"):
        return False
    against_one = a.rank > b.rank == 2 and not node.attributes.get("transA")
    if not (against_one or a.rank == b.rank > 1) or not all(_can_add(x, y) for x in addend):
        return False
    *_, rows, columns = y.shape or ()
    few_rows = isinstance(rows, int) and rows < _LEAST_ROWS and not against_one
    return not (few_rows or (isinstance(columns, int) and columns < _LEAST_COLUMNS))


def _can_add(x: Tensor, y: Tensor) -> bool:
    return is_float32(x) and x.shape in (y.shape, (y.shape or ())[-1:])


def _replace(region: Region, node: Node, threads: int, taken: set[Node]) -> None:
    (left, right, *addend), last = node.operands, node
    a = _before_transposes(region, left, node, "transA", through=left.rank == right.rank)
    b = _before_transposes(region, right, node, "transB", through=True)
    rank = right.rank
    a.axes, order = a.axes if left.rank == rank else [0, 1], list(range(rank))
    weights, block_size = _four_bits(b.source)

    y = node.outputs[0]
    reader = region.only_reader(y)
    if reader and reader not in taken and reader.outputs[0].node is reader:
        others = [x for x in reader.operands if x is not y]
        if reader.operator == "Add" and others and not addend and _can_add(others[0], y):
            addend, last = others, reader
        elif reader.operator == "Transpose" and left.rank == rank and not addend:
            wanted = _axes_of(reader)
            if wanted[-1] == rank - 1:
                order, last = wanted, reader
            elif wanted[-1] == rank - 2 and not block_size:  # (a b)ᵀ = bᵀ aᵀ
                a, b, last = b.flipped(), a.flipped(), reader
                order = [{rank - 1: rank - 2, rank - 2: rank - 1}.get(n, n) for n in wanted]
    taken.add(last)
    settings = [threads, len(addend), block_size, rank, *a.axes, *b.axes, *order]
    inputs = [a.source, *(weights or [b.source]), *addend]
    put_in_place_of(last, "Product", inputs, last.outputs, settings=settings)


def _axes_of(transpose: Node) -> list[int]:
    return list(attribute(transpose, "perm") or reversed(range(transpose.operands[0].rank)))


def _before_transposes(region: Region, x: Tensor, node: Node, flag: str, through: bool) -> _Operand:
    operand = _Operand(x, list(range(x.rank)))
    operand = operand.flipped() if node.attributes.get(flag) else operand
    while through and (turn := operand.source.made_by("Transpose")):
        source = turn.operands[0]
        # A matrix that is turned once, before a loop or at the start, is then quicker to pack.
        is_ready = region.maker(operand.source, "Transpose") is None or region.is_fixed(turn)
        if not is_float32(source) or (
            is_ready and source.stored is None and not _four_bits(source)[1]
        ):
            break
        axes = [_axes_of(turn)[axis] for axis in operand.axes]
        if x.rank - 1 not in axes[-2:]:  # a row or a column must lie together in memory
            break
        operand = _Operand(source, axes)
    return operand


def _four_bits(x: Tensor) -> tuple[list[Tensor], int]:
    """The bytes, scales and any zero points that `x` is expanded from, and their block size."""
    while x.meaning is None and (copy := x.made_by("Identity")):
        x = copy.operands[0]
    if (meaning := x.meaning) is None or meaning.op_type != BLOCK_WEIGHTS:
        return [], 0
    _, scales, *zeros = meaning.operands
    size = meaning.attributes["block_size"]
    suits = meaning.attributes["bits"] == 4 and size >= 16 and size.bit_count() == 1
    if suits and scales.dtype == FLOAT32 and all(each.dtype == np.uint8 for each in zeros):
        return meaning.operands, size
    return [], 0
