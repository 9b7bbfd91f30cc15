"""A convolution and its two gradients, as three products of one layer."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ...graph.schemas import attribute
from ...graph.types import FLOAT32
from ...graph.values import Node, Tensor
from .layouts import is_image, shape_of
from .tap_tables import Windows

WEIGHT_GRADIENT = "onnxgrad.ConvWeightGradient"


class Layer(NamedTuple):
    """The three tensors of y = Conv(x, w), and which of them a node `makes` from the other two.

    A Conv makes `y`, a ConvTranspose `x`, and a weight gradient `w`.
    """

    makes: Literal["x", "w", "y"]
    x: Tensor
    w: Tensor
    y: Tensor
    bias: Tensor | None
    group: int
    pads: list[int]
    windows: Windows

    @staticmethod
    def of(node: Node) -> Layer | None:
        if node.operator not in ("Conv", "ConvTranspose", WEIGHT_GRADIENT):
            return None
        (a, b, *bias), result = node.operands, node.outputs[0]
        if result.dtype != FLOAT32 or not all(map(is_image, (a, b, result))):
            return None
        if attribute(node, "auto_pad") not in (None, "NOTSET") or attribute(node, "output_shape"):
            return None
        makes: Literal["x", "w", "y"]
        if node.operator == "Conv":
            makes, x, w, y = "y", a, b, result
        elif node.operator == "ConvTranspose":
            makes, x, w, y = "x", result, b, a
        else:
            makes, x, w, y = "w", b, result, a
        if w.static_shape is None:
            return None
        windows = Windows.of(node, x, y, shape_of(w)[2:])
        group, pads = attribute(node, "group"), attribute(node, "pads") or [0] * 4
        return Layer(makes, x, w, y, next(iter(bias), None), group, pads, windows)

    @property
    def result(self) -> Tensor:
        return {"x": self.x, "w": self.w, "y": self.y}[self.makes]

    @property
    def source(self) -> Tensor:
        """The image that is read. A weight gradient reads `x` as well."""
        return self.x if self.makes == "y" else self.y

    @property
    def margins(self) -> list[int]:
        """The pads of the Conv that equals a ConvTranspose of stride 1."""
        return [k - 1 - pad for k, pad in zip(self.windows.kernel * 2, self.pads, strict=True)]

    @property
    def channels(self) -> int:
        return shape_of(self.x)[1]

    @property
    def filters(self) -> int:
        return shape_of(self.y)[1]
