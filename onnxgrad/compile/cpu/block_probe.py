"""Finding out whether this onnxruntime has channel-blocked kernels that can be trusted."""

from __future__ import annotations

import functools

import numpy as np

from ...convert.exporter import Interface, export
from ...errors import RunError
from ...graph.builder import Builder
from ...graph.types import FLOAT32, Type
from ...graph.values import ancestors
from ...runtime.session import Session
from . import blocked
from .conv_layers import Layer
from .layouts import Images, Layout, Operators


@functools.cache
def block_size() -> int:
    """The channels in a block, if this build's blocked kernels match its plain ones, or else 0."""
    op, rng = Builder(), np.random.default_rng(0)
    shapes = {"x": (2, 3, 5, 4), "a": (32, 3, 3, 2), "b": (32, 1, 3, 2), "c": (32, 48, 2, 3)}
    shapes["d"] = (32, 48, 1, 1)
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    inputs = {name: op.placeholder(Type(FLOAT32, shape)) for name, shape in shapes.items()}
    first = op.Conv(inputs["x"], inputs["a"])
    second = op.ConvTranspose(first, inputs["b"], group=32, strides=[2, 2], pads=[1, 0, 1, 0])
    last = op.Conv(op.ConvTranspose(second, inputs["c"]), inputs["d"])
    layers = [layer for node in ancestors([last], op.scope) if (layer := Layer.of(node))]
    for block in (8, 16):
        images = Images(op, block, Operators.RUNTIME)
        for layer in layers:
            blocked.lower(layer, images)
        both = {"plain": op.move_axis(last, 1, 3), "blocked": images.get(last, Layout.ROWS)}
        try:
            found = Session(export(op, Interface(inputs, both)), threads=1).run(feeds)
        except RunError:
            return 0
        if np.allclose(found["plain"], found["blocked"], rtol=1e-3, atol=0.1):
            return block
    return 0
