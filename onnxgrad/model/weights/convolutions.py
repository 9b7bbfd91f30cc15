"""Finding where a file convolves with a stored kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...files.model import Model
from ...files.wiring import wiring_of
from ...graph.values import Node
from .aliases import alias_for, is_anonymous
from .linear_layers import Product, float_type_on

_KERNEL_INPUT = {"Conv": 1, "ConvTranspose": 1, "FusedConv": 1, "DeformConv": 1}
_INTEGER_KERNEL_INPUT = {"ConvInteger": 1, "QLinearConv": 3}
_ON_THE_WAY = ("Identity", "Cast", "DequantizeLinear", "QuantizeLinear")


def find_convolutions(model: Model) -> Iterator[Product]:
    """Each as a product with a matrix: the kernel, with all axes but its first joined."""
    wiring = wiring_of(model)
    for index, node in enumerate(wiring.nodes):
        if node.op_type not in _KERNEL_INPUT or len(node.input) < 2:
            continue
        route = wiring.route_to(index, 1, *_ON_THE_WAY)
        name = route[-1][0]
        if name not in model.stored or len(shape := model.stored[name].shape) < 3:
            continue
        alias = name.removesuffix("_quantized")
        if is_anonymous(alias):
            alias = alias_for(Node("Conv", (), {}, name=node.name or node.output[0]), 1, None, node)
        outputs_first, sizes = node.op_type != "ConvTranspose", (shape[0], math.prod(shape[1:]))
        rows, columns = sizes[::-1] if outputs_first else sizes
        yield Product(
            name,
            alias,
            rows,
            columns,
            outputs_first,
            tuple(route),
            node.input[0],
            index,
            float_type_on(wiring, route),
            quantized=any(wiring.nodes[step].op_type.endswith("Linear") for _, step in route),
            kernel_shape=shape,
        )


def integer_kernels(model: Model) -> list[str]:
    """Those of convolutions that compute in integers, which have no float kernel to add to."""
    nodes = (node for node in model.nodes if node.op_type in _INTEGER_KERNEL_INPUT)
    return [node.input[_INTEGER_KERNEL_INPUT[node.op_type]] for node in nodes]
