"""Matrix products."""

from onnxgrad.rulekit import Builder, Cotangents, RuleSet, Tensor

rules = RuleSet()


def swap_last_axes(op: Builder, x: Tensor) -> Tensor:
    return op.move_axis(x, -1, -2)


def rows_product(op: Builder, a: Tensor, b: Tensor) -> Tensor:
    """aᵀ·b with all leading axes taken as rows: one Gemm, not a batch of products and a sum."""
    return op.Gemm(op.Flatten(a, axis=-1), op.Flatten(b, axis=-1), transA=1)


@rules.vjp("MatMul")
def mat_mul(op: Builder, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Cotangents:
    if b.rank == 1:
        column = op.Unsqueeze(g, [-1])
        return column * b, op.reshape_like(rows_product(op, a, column), b)
    if b.rank == 2:
        return _against_matrix(op, g, a, b)
    if a.rank == 1:
        row = op.Unsqueeze(g, [-2])
        return op.sum(row * b, [*range(b.rank - 2), -1]), op.Unsqueeze(a, [1]) * row
    da, db = g @ swap_last_axes(op, b), swap_last_axes(op, a) @ g
    return op.unbroadcast(da, a), op.unbroadcast(db, b)


def _against_matrix(op: Builder, g: Tensor, a: Tensor, b: Tensor) -> Cotangents:
    flat = op.Flatten(g, axis=-1)
    transposition = b.made_by("Transpose")
    if transposition and transposition.attributes.get("perm", [1, 0]) == [1, 0]:
        # Formed transposed, the gradient's Transpose cancels against that of the weight.
        da = flat @ transposition.operands[0]
        return op.reshape_like(da, a), op.Transpose(rows_product(op, g, a), perm=[1, 0])
    return op.reshape_like(op.Gemm(flat, b, transB=1), a), rows_product(op, a, g)


@rules.vjp("Gemm")
def gemm(
    op: Builder,
    g: Tensor,
    y: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Cotangents:
    def product(left: Tensor, flip_left: int, right: Tensor, flip_right: int) -> Tensor:
        return op.Gemm(left, right, alpha=alpha, transA=flip_left, transB=flip_right)

    da = product(b, transB, g, 1) if transA else product(g, 0, b, 1 - transB)
    db = product(g, 1, a, transA) if transB else product(a, 1 - transA, g, 0)
    return da, db, None if c is None else op.unbroadcast(g, c) * beta
