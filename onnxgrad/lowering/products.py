"""Matrix products."""

from __future__ import annotations

from ..graph.builder import Builder
from ..graph.values import Node, Tensor


def stacked_product(op: Builder, a: Tensor, b: Tensor, transA: int = 0, transB: int = 0) -> Tensor:
    """onnxruntime would fuse the transposes too, but it runs the nodes that it makes last."""
    left, right = (op.move_axis(x, -1, -2) if flip else x for x, flip in ((a, transA), (b, transB)))
    node = Node("FusedMatMul", (a, b), {"transA": transA, "transB": transB}, "com.microsoft", 1)
    return op.add(node, [(left @ right).type])[0]


def fuse_transposes(op: Builder, product: Node) -> None:
    a, b = map(_untransposed, product.operands)
    if (a, b) != (None, None) and min(len(x.shape or ()) for x in product.operands) > 2:
        left, right = (
            own if x is None else x for x, own in zip((a, b), product.operands, strict=True)
        )
        flips = {"transA": int(a is not None), "transB": int(b is not None)}
        op.remake(product.outputs[0], Node("FusedMatMul", (left, right), flips, "com.microsoft", 1))


def _untransposed(x: Tensor) -> Tensor | None:
    node = x.made_by("Transpose")
    perm = list(node.attributes.get("perm", ())) if node else []
    swaps_last = perm == [*range(len(perm) - 2), len(perm) - 1, len(perm) - 2]
    return node.operands[0] if node and swaps_last else None
