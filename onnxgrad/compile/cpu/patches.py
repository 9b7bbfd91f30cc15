"""Strided and pointwise convolutions as one matrix product, where the channels are last."""

from __future__ import annotations

import math

from .conv_layers import Layer
from .layouts import Images, Layout, shape_of
from .tap_tables import add_back, pick

_LEAST_CHANNELS = 16  # gathering shorter runs is slow


def gains(layer: Layer, images: Images) -> bool:
    read = (layer.x, layer.y) if layer.makes == "w" else (layer.source,)
    return (
        layer.group == 1
        and layer.channels >= _LEAST_CHANNELS
        and any(images.layout_of(x) is Layout.ROWS for x in read)
        and layer.windows.unroll_cheaply(layer.channels)
    )


def lower(layer: Layer, images: Images) -> None:
    op, windows, table = images.op, layer.windows, layer.windows.table().T.reshape(1, -1)
    if layer.makes != "x":
        picked = pick(op, images.get(layer.x, Layout.ROWS), table)
        patches = op.reshape(picked, [-1, math.prod(windows.kernel) * layer.channels])
    if layer.makes != "y":
        g = op.reshape(images.get(layer.y, Layout.ROWS), [-1, layer.filters])
    if layer.makes == "w":
        taps = op.reshape(op.Gemm(g, patches, transA=1), [layer.filters, -1, layer.channels])
        images.put(layer.w, Layout.PLAIN, op.reshape_like(op.move_axis(taps, 1, 2), layer.w))
        return
    taps = op.reshape(layer.w, [*shape_of(layer.w)[:2], -1])
    kernels = op.Flatten(op.move_axis(taps, 1, 2))
    if layer.makes == "y":
        rows = op.Gemm(patches, kernels, transB=1)
        rows = op.reshape(rows, [windows.batch, *windows.counts, layer.filters])
    else:
        rows = add_back(op, op.reshape(g @ kernels, [-1, layer.channels]), table, windows)
    images.put(layer.result, Layout.ROWS, rows if layer.bias is None else rows + layer.bias)
