"""Matrix products."""

from __future__ import annotations

from ...graph.builder import Builder
from ...graph.values import Node, Tensor


def stacked_product(
    op: Builder, a: Tensor, b: Tensor, transA: int, transB: int, standard: bool
) -> Tensor:
    """A batched product that takes in its transposes, unless only `standard` operators may be used.

    onnxruntime would fuse them too, but it schedules the nodes that it makes last.
    """
    left, right = (op.move_axis(x, -1, -2) if flip else x for x, flip in ((a, transA), (b, transB)))
    plain = left @ right
    return plain if standard else op.add(_fused(a, b, transA, transB), [plain.type])[0]


def fuse_transposes(op: Builder, product: Node) -> None:
    (a, transA), (b, transB) = map(_untransposed, product.operands)
    if (transA or transB) and min(len(x.shape or ()) for x in product.operands) > 2:
        op.remake(product.outputs[0], _fused(a, b, transA, transB))


def _fused(a: Tensor, b: Tensor, transA: int, transB: int) -> Node:
    return Node("FusedMatMul", (a, b), {"transA": transA, "transB": transB}, "com.microsoft", 1)


def _untransposed(x: Tensor) -> tuple[Tensor, int]:
    """The operand before its last two axes were swapped, and whether they were."""
    node = x.made_by("Transpose")
    perm = list(node.attributes.get("perm", ())) if node else []
    swaps_last = perm == [*range(len(perm) - 2), len(perm) - 1, len(perm) - 2]
    return (node.operands[0], 1) if node and swaps_last else (x, 0)
