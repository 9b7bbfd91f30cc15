"""Running convolutions in onnxruntime's channel-blocked layout on the CPU.

Those kernels are faster, by five to ten times for depthwise layers, but onnxruntime picks them
only for constant weights. They belong to one build and processor, so they never go into a file.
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
_LARGEST_DENSE_KERNEL = 7  # a weight gradient's kernel is a whole image
_LEAST_POSITIONS_PER_CHANNEL = 4  # with fewer, reordering the weights costs what is gained


def block_convolutions(op: Builder, outputs: Iterable[Tensor]) -> None:
    candidates = [node for node in ancestors(outputs, op.scope) if _is_plain_convolution(node)]
    if candidates and (block := block_size()):
        for node in candidates:
            if _gains(node, block):
                op.replace(node.outputs[0], _blocked(op, node, block))


@functools.cache
def block_size() -> int | None:
    """The channels in a block, if this build's blocked kernels match its plain ones."""
    op, rng = Builder(), np.random.default_rng(0)
    shapes = {"x": (2, 3, 5, 4), "a": (32, 3, 3, 2), "b": (32, 1, 3, 2), "c": (32, 48, 2, 3)}
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    inputs = {name: op.placeholder(Type(FLOAT32, shape)) for name, shape in shapes.items()}
    first = op.Conv(inputs["x"], inputs["a"])
    second = op.ConvTranspose(first, inputs["b"], group=32, strides=[2, 2], pads=[1, 0, 1, 0])
    plain = [first, second, op.ConvTranspose(second, inputs["c"])]
    for block in (8, 16):
        both = plain + [_blocked(op, y.node, block) for y in plain if y.node]
        graph = export(op, Interface(inputs, {f"y{i}": y for i, y in enumerate(both)}))
        try:
            results = list(Session(graph, threads=1).run(feeds).values())
        except RunError:
            return None
        if all(np.allclose(a, b, atol=1e-2) for a, b in zip(results[:3], results[3:], strict=True)):
            return block
    return None


def _shapes(node: Node) -> list[tuple[int, ...]]:
    """Of the input, the weight and the output."""
    return [x.static_shape or () for x in (*node.operands[:2], node.outputs[0])]


def _is_plain_convolution(node: Node) -> bool:
    if node.operator not in ("Conv", "ConvTranspose") or attribute(node, "auto_pad") != "NOTSET":
        return False
    if node.outputs[0].dtype != FLOAT32 or not all(len(s) == 4 and all(s) for s in _shapes(node)):
        return False
    if node.op_type == "Conv":
        return node.operands[1].stored is None  # onnxruntime blocks a frozen one itself
    return not attribute(node, "output_shape") and max(attribute(node, "dilations") or [1]) == 1


def _gains(node: Node, block: int) -> bool:
    (_, channels, *_), (_, _, *kernel), (batch, filters, *area) = _shapes(node)
    group: int = attribute(node, "group")
    if filters % block or group > 1:
        return filters % block == 0 and channels == filters == group
    if not 1 < max(kernel) <= _LARGEST_DENSE_KERNEL:
        return False
    if batch * math.prod(area) < _LEAST_POSITIONS_PER_CHANNEL * max(channels, filters):
        return False
    if node.op_type == "Conv":
        return channels % block == 0 or channels < block
    return (
        channels % block == 0
        and max(attribute(node, "strides") or [1]) == 1
        and min(_margins(node)) >= 0
    )


def _margins(transposed: Node) -> list[int]:
    """The pads of the Conv that equals a ConvTranspose of stride 1."""
    pads = attribute(transposed, "pads") or [0] * 4
    return [k - 1 - pad for k, pad in zip(_shapes(transposed)[1][2:] * 2, pads, strict=True)]


def _add(op: Builder, op_type: str, inputs: list[Tensor], like: Type, **attributes: Any) -> Tensor:
    return op.add(Node(op_type, tuple(inputs), attributes, _DOMAIN, 1), [like])[0]


def _reordered(op: Builder, x: Tensor) -> Tensor:
    return _add(op, "ReorderInput", [x], x.type)


def _blocked(op: Builder, node: Node, block: int) -> Tensor:
    x, w, *bias = node.operands
    (_, channels, *_), (_, width, *kernel), (_, filters, *_) = _shapes(node)
    attributes, dense = node.attributes, attribute(node, "group") == 1
    images = x if dense and channels < block else _reordered(op, x)
    if node.op_type == "ConvTranspose":
        w = op.flip(w, [2, 3])
        if dense:
            w, width, attributes = op.move_axis(w, 0, 1), channels, {"pads": _margins(node)}
        else:
            images, attributes = _spread_out(op, images, node, block)
    # The kernels want [filter blocks, channel blocks, taps, channel, filter].
    kernels = _reordered(op, op.reshape(w, [1, filters, width, math.prod(kernel)]))
    if width >= block:
        kernels = op.move_axis(op.reshape(kernels, [-1, block, math.prod(kernel), block]), 1, 2)
    y = node.outputs[0]
    result = _add(op, "Conv", [images, op.reshape_like(kernels, w), *bias], y.type, **attributes)
    return _add(op, "ReorderOutput", [result], y.type, channels=filters)


def _spread_out(
    op: Builder, images: Tensor, node: Node, block: int
) -> tuple[Tensor, dict[str, Any]]:
    """A ConvTranspose is a Conv with the flipped kernel, over its input with zeros put between."""
    (batch, channels, *sizes), (_, _, *kernel), (_, _, *wanted) = _shapes(node)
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
