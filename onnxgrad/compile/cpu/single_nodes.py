"""Quicker forms of single elementwise nodes."""

from __future__ import annotations

import numpy as np

from ...graph.builder import Builder
from ...graph.types import FLOAT32
from ...graph.values import Node


def fuse_relu_mask(op: Builder, node: Node) -> None:
    """Cast(y > 0) in a third of the time. It is exactly 1 for every normal number above 0."""
    if node.operator != "Cast" or node.outputs[0].dtype != FLOAT32:
        return
    test = node.operands[0].made_by("Greater")
    if test and test.operands[0].made_by("Relu") and test.operands[1] is op.constant(0.0):
        steep = {"alpha": float(np.finfo(FLOAT32).max), "beta": 0.0}
        op.replace(node.outputs[0], op.HardSigmoid(test.operands[0], **steep))


def give_scalar_a_rank(op: Builder, node: Node) -> None:
    """onnxruntime applies a scalar to one number at a time where the last size is 1.

    That is so in the update of a pointwise convolution, which only an export makes in its shape.
    """
    shape = node.outputs[0].shape or ()
    if node.operator in ("Add", "Sub", "Mul", "Div") and len(shape) > 2 and shape[-1] == 1:
        ones = [1] * len(shape)
        node.inputs = tuple(op.reshape(x, ones) if x.shape == () else x for x in node.operands)
