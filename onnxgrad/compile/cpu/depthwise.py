"""A depthwise layer's weight gradient, where there are no blocked kernels for it.

Sliding each cotangent over its image makes the runtime copy runs of only a few numbers. Sliding
each column of it down the image copies whole rows, and gives every column against every other.
That is more products, yet quicker, and the gradient is sums along the diagonals.
"""

from __future__ import annotations

import numpy as np

from .conv_layers import Layer
from .layouts import Images, Layout

_WIDEST = 128  # the products grow with the square of the width


def gains(layer: Layer) -> bool:
    is_depthwise = layer.channels == layer.filters == layer.group > 1
    return layer.makes == "w" and is_depthwise and layer.windows.counts[1] <= _WIDEST


def lower(layer: Layer, images: Images) -> None:
    op, channels = images.op, layer.channels
    _, sizes, counts, kernel, strides, before, dilations = layer.windows
    x, g = (images.get(each, Layout.PLAIN) for each in (layer.x, layer.y))
    image = op.reshape(op.move_axis(x, 0, 1), [1, -1, *sizes])
    stacked = op.reshape(op.move_axis(g, 0, 1), [channels, -1, counts[1]])
    columns = op.reshape(op.move_axis(stacked, 1, 2), [channels * counts[1], -1, counts[0], 1])
    style = {"strides": [dilations[0], 1], "dilations": [strides[0], 1]}
    pairs = op.Conv(image, columns, group=channels, pads=[before[0], 0, layer.pads[2], 0], **style)

    # For each channel, that is [column of g, tap down, column of x].
    slack = sizes[0] + before[0] + layer.pads[2] - (counts[0] - 1) * strides[0] - 1
    downs = slack // dilations[0] + 1
    down, across, column = np.ogrid[: kernel[0], : kernel[1], : counts[1]]
    meets = column * strides[1] + across * dilations[1] - before[1]
    places = (column * downs + down) * sizes[1] + meets.clip(0, sizes[1] - 1)
    terms = op.Gather(op.reshape(pairs, [channels, -1]), places, axis=1)
    inside = op.constant((meets >= 0) & (meets < sizes[1]), np.float32)
    images.put(layer.w, Layout.PLAIN, op.reshape_like(op.sum(terms * inside, [3]), layer.w))
