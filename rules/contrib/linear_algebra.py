"""onnxruntime's matrix inverse, pairwise distances and sliding windows."""

from onnxgrad.rulekit import Builder, Cotangents, RuleSet, Site, Tensor, UnsupportedError

rules = RuleSet()


@rules.rewrite("com.microsoft.Inverse")
def with_known_shape(op: Builder, x: Tensor, *, site: Site) -> Tensor:
    """Give the output its input's type. There is no decomposition to infer that from."""
    return op.add(site.node, [x.type])[0]


@rules.vjp("com.microsoft.Inverse")
def inverse(op: Builder, g: Tensor, y: Tensor, x: Tensor) -> Cotangents:
    transposed = op.move_axis(y, -1, -2)
    return -(transposed @ g @ transposed)


@rules.decomposition("com.microsoft.CDist", note="a distance of zero has a zero gradient")
def distances(op: Builder, a: Tensor, b: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    """From differences: the shorter way through a matrix product cancels at close points."""
    differences = op.Unsqueeze(a, [1]) - b
    if metric == "sqeuclidean":
        return op.ReduceSumSquare(differences, [2], keepdims=0)
    if metric == "euclidean":
        return op.ReduceL2(differences, [2], keepdims=0)
    raise UnsupportedError(f"its metric {metric} is not supported")


@rules.decomposition("com.microsoft.UnfoldTensor")
def unfold(op: Builder, x: Tensor, *, size: int, dim: int = -1, step: int = 1) -> Tensor:
    axis = dim % x.rank
    starts = op.arange((op.dim(x, axis) - size) // step + 1) * step
    windows = op.Gather(x, op.Unsqueeze(starts, [1]) + op.arange(size), axis=axis)
    return op.move_axis(windows, axis + 1, -1)
