"""Expanding 4-bit weights in one pass, with the kernel that onnxruntime has for embeddings."""

from __future__ import annotations

import functools

import numpy as np

from ...convert.exporter import Interface, export
from ...errors import RunError
from ...graph.builder import Builder
from ...graph.types import FLOAT32, Type
from ...graph.values import Node, Tensor
from ...runtime.session import Session

BLOCK_WEIGHTS = "BlockWeights"  # reads bytes, scales and any zero points, each as a matrix


def lower_block_weights(op: Builder, meaning: Node) -> None:
    packed, scales, *zeros = meaning.operands
    suits = meaning.attributes["bits"] == 4 and scales.dtype == FLOAT32
    if suits and all(each.dtype == packed.dtype for each in zeros) and has_kernel():
        (y,) = meaning.outputs
        op.replace(y, _every_row(op, meaning.operands, y.type, meaning.attributes["block_size"]))


def _every_row(op: Builder, inputs: list[Tensor], of: Type, block_size: int) -> Tensor:
    packed, *others = inputs
    rows = op.arange(op.dim(packed, 0))
    settings = {"block_size": block_size, "gather_axis": 0, "quantize_axis": 1}
    node = Node("GatherBlockQuantized", (packed, rows, *others), settings, "com.microsoft", 1)
    return op.add(node, [of])[0]


@functools.cache
def has_kernel() -> bool:
    """Whether this build reads the bytes as MatMulNBits does, with an odd number of blocks too."""
    op, rng = Builder(), np.random.default_rng(0)
    levels, zeros = rng.integers(0, 16, (2, 3, 16), np.uint8), rng.integers(0, 16, (2, 4), np.uint8)
    scales = rng.random((2, 3), np.float32)
    packed, points = ((x[..., ::2] | x[..., 1::2] << 4).reshape(2, -1) for x in (levels, zeros))
    given = [op.constant(x) for x in (packed, scales, points)]
    outputs = {f"y{n}": _every_row(op, given[:n], Type(FLOAT32, (2, 48)), 16) for n in (2, 3)}
    try:
        found = Session(export(op, Interface({}, outputs)), threads=1).run({})
    except RunError:
        return False
    return all(
        np.allclose(y.reshape(2, 3, 16), (levels - zero) * scales[..., None])
        for y, zero in zip(found.values(), (8.0, zeros[:, :3, None].astype(float)), strict=True)
    )
