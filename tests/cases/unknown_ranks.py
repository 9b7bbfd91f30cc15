"""After a Squeeze with no axes on dynamic shapes, only running the model tells the rank."""

from ..support import ints
from .case import Between, Case


def squeezed(name, nodes, x, **others):
    return Case(f"{name}_of_unknown_rank", f"s = Squeeze(x) {nodes}", fixed="w r", x=x, **others)


CASES = [
    squeezed("Gemm", "y = Gemm(s, w)", (2, 3, 1), w=(3, 2)),
    squeezed("MatMul", "y = MatMul(s, s)", (2, 1, 3, 3)),
    squeezed("MatMul_vector", "y = MatMul(w, s)", (1, 3), w=(2, 2, 3)),
    squeezed("Conv", "y = Conv(s, w)", (2, 2, 1, 4), w=(2, 2, 2)),
    squeezed("GRU", "y = GRU<hidden_size=1>(s, w, r)", (3, 1, 2, 2), w=(1, 3, 2), r=(1, 3, 1)),
    squeezed("Tile", "y = Tile(s, n)", (2, 1, 3), n=ints(2, 1)),
    squeezed("Gather", "y = Gather<axis=-1>(s, i)", (2, 1, 3), i=ints(2, 2)),
    squeezed("Slice", "y = Slice(s, i, j)", (3, 1, 2), i=ints(1), j=ints(3)),
    squeezed("Softmax", "p = Softmax(s) y = ReduceMax(p, a)", (2, 1, 3), a=ints(0)),
    squeezed("GlobalAveragePool", "y = GlobalAveragePool(s)", (2, 2, 1, 3)),
    squeezed(
        "BatchNormalization",
        "y = BatchNormalization(s, w, w, w, w)",
        (2, 2, 1, 3),
        w=Between(1, 2, (2,)),
    ),
]
