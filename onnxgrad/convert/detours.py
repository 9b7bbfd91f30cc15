"""Workarounds for patterns that onnxruntime optimizes wrongly, or that an older one cannot run.

They are applied as a graph is written, since rules and losses can make these patterns too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import numpy as np

from ..graph.builder import Builder
from ..graph.readers import Readers
from ..graph.types import FLOAT32, FLOAT64, INT64
from ..graph.values import Node, Tensor, with_nested

Detour: TypeAlias = Callable[[Builder, Node], Tensor | None]  # None keeps the node
_MOVING = frozenset("Flatten Identity MaxPool Reshape Slice Squeeze Transpose Unsqueeze".split())


def take_detours(op: Builder, nodes: Iterable[Node], detours: Mapping[str, Detour]) -> bool:
    """Change how some outputs of `nodes` are made, and say whether any were."""
    changed = False
    for node in list(with_nested(nodes)):
        y = node.outputs[0]
        if node.operator in detours and y.scope is not None:
            with op.beside(node):
                if (same := detours[node.operator](op, node)) is not None:
                    op.replace(y, same)
                    changed = True
    return changed


def _product(op: Builder, node: Node) -> Tensor | None:
    """A Transpose of `a` is fused into MatMul, and then ignored if `b` is a vector."""
    a, b = node.operands
    if a.dtype == FLOAT64 and any(map(_is_transposed, node.operands)):
        product = op.MatMul(*(_apart_from_transpose(op, x) for x in node.operands))
        assert product.node
        for_a_vector = _product(op, product.node)
        return product if for_a_vector is None else for_a_vector
    if not a.is_float or (a.shape is not None and a.rank < 2):
        return None
    if b.shape is not None:
        return op.Squeeze(a @ op.Unsqueeze(b, [1]), [-1]) if b.rank == 1 else None
    if b.meaning is not None and b.meaning.op_type == "Matrices":
        return None
    added = op.cast(op.Equal(op.Shape(op.Shape(b)), 1), INT64)
    product = a @ op.known_as("Matrices", op.reshape(b, [op.Shape(b), op.full(added, 1, INT64)]))
    shape = op.Shape(product)
    return op.reshape(product, op.slice(shape, 0, 0, op.Shape(shape) - added))


def _is_transposed(x: Tensor) -> bool:
    while copy := x.made_by("Cast", "Identity"):
        x = copy.operands[0]
    return x.made_by("Transpose") is not None


def _apart_from_transpose(op: Builder, x: Tensor) -> Tensor:
    """Keep a Transpose from being fused into a float64 MatMul.

    Before 1.26 onnxruntime fuses the two, though the fused node has no float64 kernel.
    """
    for _ in range(2 if _is_transposed(x) else 0):  # a Reshape would be optimized away
        (x,) = op.add(Node("Neg", (x,), {}), [x.type], verbatim=True)
    return x


def _cast(op: Builder, node: Node) -> Tensor | None:
    """onnxruntime 1.22 has no Cast from 4-bit integers."""
    (x,), y = node.operands, node.outputs[0]
    if x.dtype.name not in ("int4", "uint4"):
        return None
    return op.cast(op.DequantizeLinear(x, op.constant(1, FLOAT32)), y.dtype)


def _gather(op: Builder, node: Node) -> Tensor | None:
    """A Gather of a Range becomes a Slice, to which a negative bound means something else."""
    x, indices = node.operands
    counting = indices.made_by("Range")
    if counting is None:
        return None
    start, _, step = (bound.const for bound in counting.operands)
    if start is not None and step is not None and start >= 0 and step > 0:
        return None
    return op.Gather(x, op.Max(indices, np.iinfo(np.int32).min), **node.attributes)


def _resize(op: Builder, node: Node) -> Tensor | None:
    """Hide scales from shape inference where it would round a size unlike the kernel.

    For example, 10 x 0.7 is 7 in the kernel and 6 in shape inference.
    """
    x, roi, scales, *_ = *node.inputs, None, None
    if x is None or x.shape is None or scales is None or scales.const is None:
        return None
    sizes = [x.shape[axis] for axis in node.attributes.get("axes") or range(x.rank)]
    pairs = [(n, s) for n, s in zip(sizes, scales.const, strict=False) if isinstance(n, int)]
    if all(int(np.float32(n) * scale) == int(n * float(scale)) for n, scale in pairs):
        return None
    zero = op.sum(op.cast(op.slice(x, 0, 0, 0), scales.dtype))  # of no elements, but never folded
    return op.Resize(x, roi, scales + zero, **node.attributes)


def dequantize_by_hand(op: Builder, nodes: Iterable[Node]) -> bool:
    """Dequantize by arithmetic where an int8 activation is then reshaped and not quantized again.

    Otherwise onnxruntime quantizes the result itself, with a node that its next pass makes invalid.
    """
    everything = list(with_nested(nodes))
    readers = Readers(everything)

    def is_moved_in_floats(x: Tensor, moved: bool = False) -> bool:
        return (moved and not readers.direct[x]) or any(
            is_moved_in_floats(each.outputs[0], moved or each.operator != "Identity")
            if each.operator in _MOVING
            else moved and each.operator not in ("QuantizeLinear", "Shape", "Size")
            for each, _ in readers.direct[x]
        )

    def by_hand(op: Builder, node: Node) -> Tensor | None:
        (x, scale, *zero), y = node.operands, node.outputs[0]
        is_activation = x.dtype == np.int8 and x.stored is None and scale.shape in ((), (1,))
        if not (is_activation and is_moved_in_floats(y)):
            return None
        levels = op.cast(x, FLOAT32)
        levels = levels - op.reshape(op.cast(zero[0], FLOAT32), []) if zero else levels
        return op.cast(levels * op.reshape(op.cast(scale, FLOAT32), []), y.dtype)

    own = [node for node in everything if node.operator == "DequantizeLinear"]
    return take_detours(op, own, {"DequantizeLinear": by_hand})


DETOURS: dict[str, Detour] = {
    "Cast": _cast,
    "Gather": _gather,
    "MatMul": _product,
    "Resize": _resize,
}
