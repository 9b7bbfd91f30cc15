"""3x3 convolutions by Winograd's F(2x2, 3x3), which takes 4 products for every 9.

Its factors are 1 and a half, so it rounds about as little as the plain sum. Larger tiles do not.
"""

from __future__ import annotations

import math

import numpy as np

from ...graph.values import Tensor
from .conv_layers import Layer
from .layouts import Images, Layout, Operators, shape_of
from .tap_tables import Pair, Windows, add_back, pick
from .transposed_matmul import stacked_product

_OF_IMAGE = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
_OF_KERNEL = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
_OF_RESULT = np.array([[1, 0], [1, 1], [1, -1], [0, -1]])
_FLIPPED = [3, 1, 2, 0]  # flipping a kernel only swaps two rows of its transform

_LEAST_CHANNELS = 32  # with fewer, the transforms cost what the products save
_LEAST_CHANNELS_TO_BEAT_BLOCKS = 128
_LEAST_POSITIONS = 128  # with fewer, transforming the kernels does


def _tiles(batch: int, sizes: Pair, result: Pair, extent: int, before: Pair) -> Windows:
    counts = tuple(math.ceil(size / 2) for size in result)
    return Windows(batch, sizes, counts, (extent, extent), (2, 2), before)


def gains(layer: Layer, images: Images) -> bool:
    windows, widths = layer.windows, (layer.channels, layer.filters)
    tiles = _tiles(windows.batch, windows.sizes, windows.counts, 4, windows.before)
    least = _LEAST_CHANNELS_TO_BEAT_BLOCKS if images.can_block(layer.x) else _LEAST_CHANNELS
    return (
        (layer.group, windows.kernel, windows.strides + windows.dilations) == (1, (3, 3), (1,) * 4)
        and min(widths) >= least
        and windows.positions >= _LEAST_POSITIONS
        and tiles.unroll_cheaply(max(widths))
    )


class Winograd:
    def __init__(self, images: Images) -> None:
        self._images, self._op = images, images.op
        self._transformed: dict[object, Tensor] = {}  # the two gradients share the cotangent's

    def lower(self, layer: Layer) -> None:
        op, (batch, sizes, counts, *_) = self._op, layer.windows
        before, order = layer.windows.before, slice(None) if layer.makes == "y" else _FLIPPED
        if layer.makes != "y":  # both gradients come from convolving with the flipped kernel
            sizes, counts, before = counts, sizes, tuple(2 - pad for pad in before)
        spectra = self._transform(
            layer.source, _tiles(batch, sizes, counts, 4, before), _OF_IMAGE[order]
        )
        cells, of_kernel = _tiles(batch, counts, counts, 2, (0, 0)), self._both_axes(_OF_KERNEL)
        if layer.makes == "w":
            others = self._transform(layer.x, cells, _OF_RESULT[order])
            sums = op.Flatten(self._product(spectra, others, transA=1))
            result = op.reshape_like(op.Gemm(sums, of_kernel, transA=1), layer.w)
            self._images.put(layer.w, Layout.PLAIN, result)
            return
        kernels = op.Gemm(of_kernel, op.reshape(layer.w, [-1, 9]), transB=1)
        kernels = op.reshape(kernels, [16, layer.filters, layer.channels])
        products = self._product(spectra, kernels, transB=int(layer.makes == "y"))
        values = self._both_axes(_OF_RESULT[order].T) @ op.Flatten(products)
        rows = add_back(
            op, op.reshape(values, [-1, shape_of(layer.result)[1]]), cells.table(), cells
        )
        self._images.put(
            layer.result, Layout.ROWS, rows if layer.bias is None else rows + layer.bias
        )

    def _product(self, a: Tensor, b: Tensor, transA: int = 0, transB: int = 0) -> Tensor:
        standard = self._images.operators is Operators.STANDARD
        return stacked_product(self._op, a, b, transA, transB, standard)

    def _both_axes(self, matrix: np.ndarray) -> Tensor:
        return self._op.constant(np.kron(matrix, matrix), np.float32)

    def _transform(self, x: Tensor, tiles: Windows, matrix: np.ndarray) -> Tensor:
        """[16, tiles, channels]"""
        op, key = self._op, (x, tiles, matrix.tobytes())
        if key not in self._transformed:
            taps = pick(op, self._images.get(x, Layout.ROWS), tiles.table())
            mixed = self._both_axes(matrix) @ op.Flatten(taps)
            self._transformed[key] = op.reshape(mixed, [16, -1, shape_of(x)[1]])
        return self._transformed[key]
