"""Convolutions in onnxruntime's channel-blocked kernels.

They are faster, by five to ten times for depthwise layers, but onnxruntime picks them only for
constant weights.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...graph.builder import Builder
from ...graph.values import Tensor
from .conv_layers import Layer
from .layouts import Images, Layout, blocked_kernel, shape_of

_LARGEST_DENSE_KERNEL = 7  # a weight gradient's kernel is a whole image
_LEAST_POSITIONS_PER_CHANNEL = 4  # with fewer, reordering the weights costs what is gained


def is_depthwise(layer: Layer, images: Images) -> bool:
    is_whole = images.can_block(layer.x) and layer.group % images.block == 0
    return is_whole and layer.channels == layer.filters == layer.group


def gains(layer: Layer, images: Images, beside_blocked: bool) -> bool:
    """Whether the blocked kernels are faster for this layer.

    `beside_blocked` says that the layer's input or output is blocked in any case.
    """
    windows, (read, made) = layer.windows, (shape_of(x)[1] for x in (layer.source, layer.result))
    if layer.makes == "w" or (layer.makes == "x" and windows.dilations != (1, 1)):
        return False
    if not (images.can_block(layer.x) and images.can_block(layer.y)):
        return False
    if made % (block := images.block) or layer.group > 1:
        return is_depthwise(layer, images)
    if windows.kernel == (1, 1):
        return layer.makes == "y" and read % block == 0 and beside_blocked
    if max(windows.kernel) > _LARGEST_DENSE_KERNEL:
        return False
    if windows.positions < _LEAST_POSITIONS_PER_CHANNEL * max(read, made):
        return False
    if layer.makes == "y":
        return read % block == 0 or read < block
    return read % block == 0 and windows.strides == (1, 1) and min(layer.margins) >= 0


def lower(layer: Layer, images: Images) -> None:
    op, block, windows = images.op, images.block, layer.windows
    w, narrow = layer.w, shape_of(layer.source)[1] < block
    source = images.get(layer.source, Layout.PLAIN if narrow else Layout.BLOCKED)
    style: dict[str, Any]
    if layer.makes == "y":
        style = {"strides": windows.strides, "dilations": windows.dilations, "pads": layer.pads}
    elif layer.group == 1:
        w, style = op.move_axis(op.flip(w, [2, 3]), 0, 1), {"pads": layer.margins}
    else:
        w, source, style = op.flip(w, [2, 3]), _spread_out(op, source, layer, block), {}
    operands = [source, blocked_weights(images, w), *([] if layer.bias is None else [layer.bias])]
    y = blocked_kernel(op, "Conv", operands, shape_of(layer.result), group=layer.group, **style)
    images.put(layer.result, Layout.BLOCKED, y)


def blocked_weights(images: Images, w: Tensor) -> Tensor:
    """The kernels want [filter blocks, channel blocks, taps, channel, filter]."""
    op, block, (filters, width, *kernel) = images.op, images.block, shape_of(w)
    taps = math.prod(kernel)
    blocks = images.get(op.reshape(w, [1, filters, width, taps]), Layout.BLOCKED)
    if width >= block and taps > 1:
        blocks = op.move_axis(op.reshape(blocks, [-1, block, taps, block]), 1, 2)
    return op.reshape_like(blocks, w)


def _spread_out(op: Builder, blocks: Tensor, layer: Layer, block: int) -> Tensor:
    """A ConvTranspose is a Conv with the flipped kernel, over its input with zeros put between."""
    batch, wanted, sizes, kernel, strides, pads, _ = layer.windows
    sources, present = [], []
    for size, k, length, stride, pad in zip(sizes, kernel, wanted, strides, pads, strict=True):
        source, between = np.divmod(np.arange(length + k - 1) - (k - 1 - pad), stride)
        sources.append(source)
        present.append((between == 0) & (source >= 0) & (source < size))
    area = math.prod(sizes)
    picks = np.where(np.outer(*present), np.add.outer(sources[0] * sizes[1], sources[1]), area)
    pixels = op.pad(op.reshape(blocks, [-1, area, block]), 1, 0, 1)
    spread = op.Gather(pixels, picks.ravel(), axis=1)
    return op.reshape(spread, [batch, layer.channels, *picks.shape])
