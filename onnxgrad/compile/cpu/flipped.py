"""A ConvTranspose of stride 1 as a Conv with the flipped kernel, which has less to copy."""

from __future__ import annotations

from .conv_layers import Layer
from .layouts import Images, Layout

_LEAST_POSITIONS_PER_CHANNEL = 4  # with fewer, flipping the weights costs what is gained


def gains(layer: Layer) -> bool:
    windows, widest = layer.windows, max(layer.channels, layer.filters)
    return (
        (layer.makes, layer.group, windows.strides + windows.dilations) == ("x", 1, (1,) * 4)
        and min(layer.margins) >= 0
        and windows.positions >= _LEAST_POSITIONS_PER_CHANNEL * widest
    )


def lower(layer: Layer, images: Images) -> None:
    op, source = images.op, images.get(layer.y, Layout.PLAIN)
    kernels = op.move_axis(op.flip(layer.w, [2, 3]), 0, 1)
    images.put(layer.x, Layout.PLAIN, op.Conv(source, kernels, layer.bias, pads=layer.margins))
