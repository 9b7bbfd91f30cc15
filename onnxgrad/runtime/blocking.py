"""Running depthwise convolutions in onnxruntime's channel-blocked layout on the CPU.

Those kernels are five to ten times faster, but onnxruntime picks them only for constant
weights. They belong to one build and processor, so they are used in sessions and never in files.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..errors import RunError
from ..graph.builder import Builder
from ..graph.exporting import Interface, export
from ..graph.schemas import attribute
from ..graph.types import FLOAT32, Type
from ..graph.values import Node, Tensor, ancestors
from .session import Session

_DOMAIN = "com.microsoft.nchwc"


def block_depthwise_convolutions(op: Builder, outputs: Iterable[Tensor]) -> None:
    candidates = [node for node in ancestors(outputs, op.scope) if _is_depthwise(node)]
    if candidates and (block := block_size()):
        for node in candidates:
            if attribute(node, "group") % block == 0:
                op.replace(node.outputs[0], _blocked(op, node, block))


@functools.cache
def block_size() -> int | None:
    """The channels in a block, if this build's blocked kernels match its plain ones."""
    op, rng = Builder(), np.random.default_rng(0)
    shapes = {"x": (2, 32, 5, 4), "w": (32, 1, 3, 2), "b": (32,)}
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    inputs = {name: op.placeholder(Type(FLOAT32, shape)) for name, shape in shapes.items()}
    plain = op.ConvTranspose(*inputs.values(), group=32, strides=[2, 2], pads=[1, 0, 1, 0])
    assert plain.node is not None
    for block in (8, 16):
        outputs = {"plain": plain, "blocked": _blocked(op, plain.node, block)}
        try:
            results = Session(export(op, Interface(inputs, outputs)), threads=1).run(feeds)
        except RunError:
            return None
        if np.allclose(results["blocked"], results["plain"], atol=1e-4):
            return block
    return None


def _is_depthwise(node: Node) -> bool:
    if node.operator not in ("Conv", "ConvTranspose") or attribute(node, "auto_pad") != "NOTSET":
        return False
    x, w, y = *node.operands[:2], node.outputs[0]
    if x.dtype != FLOAT32 or not all(
        each.static_shape and all(each.static_shape) for each in (x, w, y)
    ):
        return False
    if x.rank != 4 or (w.shape or ())[:2] != (attribute(node, "group"), 1):
        return False
    if node.op_type == "Conv":
        return w.stored is None  # a frozen one is blocked by onnxruntime itself
    return not attribute(node, "output_shape") and max(attribute(node, "dilations") or [1]) == 1


def _add(op: Builder, op_type: str, inputs: list[Tensor], like: Type, **attributes: Any) -> Tensor:
    return op.add(Node(op_type, tuple(inputs), attributes, _DOMAIN, 1), [like])[0]


def _blocked(op: Builder, node: Node, block: int) -> Tensor:
    x, w, *bias = node.operands
    y, channels, attributes = node.outputs[0], attribute(node, "group"), node.attributes
    images = _add(op, "ReorderInput", [x], x.type)
    if node.op_type == "ConvTranspose":
        images, attributes = _spread_out(op, images, node, block)
        w = op.flip(w, [2, 3])
    as_image = op.reshape(w, [1, channels, *op.dims(w)[2:]])
    kernels = op.reshape_like(_add(op, "ReorderInput", [as_image], as_image.type), w)
    result = _add(op, "Conv", [images, kernels, *bias], y.type, **attributes)
    return _add(op, "ReorderOutput", [result], y.type, channels=channels)


def _spread_out(
    op: Builder, images: Tensor, node: Node, block: int
) -> tuple[Tensor, dict[str, Any]]:
    """A ConvTranspose is a Conv with the flipped kernel, over its input with zeros put between."""
    (batch, channels, *sizes), (_, _, *kernel), (_, _, *wanted) = (
        each.static_shape or () for each in (*node.operands[:2], node.outputs[0])
    )
    strides, pads = attribute(node, "strides") or [1, 1], attribute(node, "pads") or [0] * 4
    sources, present = [], []
    for size, k, length, stride, pad in zip(sizes, kernel, wanted, strides, pads, strict=False):
        source, between = np.divmod(np.arange(length + k - 1) - (k - 1 - pad), stride)
        sources.append(source)
        present.append((between == 0) & (source >= 0) & (source < size))
    area = math.prod(sizes)
    picks = np.where(np.outer(*present), np.add.outer(sources[0] * sizes[1], sources[1]), area)
    pixels = op.pad(op.reshape(images, [batch * channels // block, area, block]), 1, 0, 1)
    spread = op.Gather(pixels, picks.ravel(), axis=1)
    return op.reshape(spread, [batch, channels, *picks.shape]), {"group": channels}
