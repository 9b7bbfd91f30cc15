"""Finding where a file multiplies by a stored matrix, plain or quantized."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx

from ...files.model import Model
from ...files.wiring import Wiring, operator_of, wiring_of
from ...graph.schemas import read_attribute
from ...graph.traits import traits_of
from ...graph.types import FLOAT32, FLOATS, DType, dtype_of
from ...graph.values import Node
from .aliases import alias_for, is_anonymous

_ON_THE_WAY = ("Identity", "Cast", "Transpose", "DequantizeLinear", "QuantizeLinear")


@dataclass(frozen=True)
class Product:
    """y = alpha · x · matrix, where the matrix has `rows` and `columns`."""

    weight: str
    alias: str
    rows: int
    columns: int
    transposed: bool  # whether the weight is stored as the matrix's transpose
    route: tuple[tuple[str, int], ...]  # each value from the weight on, and the node that reads it
    x: str
    last_node: int  # the node whose output is y
    dtype: DType  # in which a change to y is computed
    alpha: float = 1.0
    flips_x: bool = False
    quantized: bool = False
    x_quantization: tuple[str, ...] = ()  # scale and zero point, where x is an integer
    y_quantization: tuple[str, ...] = ()
    kernel_shape: tuple[int, ...] = ()  # where the matrix is a convolution's kernel


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: read_attribute(attribute) for attribute in node.attribute}


def find_products(model: Model) -> Iterator[Product]:
    wiring = wiring_of(model)
    for index, node in enumerate(wiring.nodes):
        matrix = traits_of(operator_of(node)).matrix
        if matrix is not None and len(node.input) > matrix:
            plain = _plain_product(wiring, wiring.route_to(index, matrix, *_ON_THE_WAY))
            if plain is not None and (product := _with_quantization(wiring, index, plain)):
                yield product


def has_quantized_layers(model: Model) -> bool:
    return any(model.stored[product.weight].dtype not in FLOATS for product in find_products(model))


def float_type_on(wiring: Wiring, route: Sequence[tuple[str, int]]) -> DType:
    """The type that a layer computes in: that of its weight, its scales or a Cast of them."""
    for _, index in route:
        code = _attributes(wiring.nodes[index]).get("to")
        own = [wiring.stored[key].dtype for key in wiring.inputs[index] if key in wiring.stored]
        for dtype in [dtype_of(code)] if code else own:
            if dtype in FLOATS:
                return dtype
    return FLOAT32


def _plain_product(wiring: Wiring, route: list[tuple[str, int]]) -> Product | None:
    (name, _), index = route[-1], route[0][1]
    node, steps = wiring.nodes[index], [wiring.nodes[step] for _, step in route[1:]]
    settings = _attributes(node)
    if name not in wiring.stored or (node.op_type == "FusedMatMul" and settings.get("transA")):
        return None
    transposed, shape = bool(settings.get("transB")), wiring.stored[name].shape
    if "K" in settings and "N" in settings:  # the matrix is packed into bytes
        transposed, shape = not settings.get("transB", 1), (settings["K"], settings["N"])
    for step in steps:
        transposed ^= step.op_type == "Transpose" and _attributes(step).get("perm") != [0, 1]
    if len(shape) != 2 or settings.get("transBatchA"):
        return None
    rows, columns = shape[::-1] if transposed else shape
    alias = name.removesuffix("_quantized").removesuffix("_Q4")
    if is_anonymous(alias):
        alias = alias_for(Node("MatMul", (), {}, name=node.name or node.output[0]), 1, None, node)
    return Product(
        name,
        alias,
        rows,
        columns,
        transposed,
        tuple(route),
        node.input[0],
        index,
        float_type_on(wiring, route),
        settings.get("alpha", 1.0),
        flips_x=bool(settings.get("transA")),
        quantized=any(step.op_type.endswith("Linear") for step in steps),
    )


def _with_quantization(wiring: Wiring, index: int, product: Product) -> Product | None:
    node = wiring.nodes[index]
    if node.op_type in ("QLinearMatMul", "QGemm"):
        result = node.input[6 + (node.op_type == "QGemm") :]
        given, made = (tuple(filter(None, names)) for names in (node.input[1:3], result))
        return replace(product, x_quantization=given, y_quantization=made)
    if node.op_type not in ("MatMulInteger", "MatMulIntegerToFloat"):
        return product
    # Dynamic quantization: the float input comes before, and the rescaling after.
    source = wiring.maker(wiring.inputs[index][0], "DynamicQuantizeLinear")
    rescaled = wiring.only_reader(wiring.only_reader(index, "Cast"), "Mul")
    if source is None or (node.op_type == "MatMulInteger" and rescaled is None):
        return None
    return replace(product, x=wiring.nodes[source].input[0], last_node=rescaled or index)


def is_output_layer(wiring: Wiring, product: Product) -> bool:
    """Whether nothing but a bias, a cap or a Softmax comes after it."""
    pending, seen = [product.last_node], {product.last_node}
    while pending:
        for key in filter(None, wiring.outputs[pending.pop()]):
            if any(_mixes(wiring, reader) for reader in wiring.readers[key]):
                return False
            later = {*wiring.readers[key], *wiring.results[key]} - seen
            seen |= later
            pending += (index for index in later if wiring.nodes[index].op_type != "Shape")
    return True


def _mixes(wiring: Wiring, index: int) -> bool:
    node = wiring.nodes[index]
    if node.op_type in ("Add", "Sum", "Mul"):
        routes = (wiring.route_to(index, k, *_ON_THE_WAY) for k in range(len(node.input)))
        return not any(route[-1][0] in wiring.stored for route in routes)
    traits = traits_of(operator_of(node))
    layer = traits.product or traits.matrix is not None or "Attention" in node.op_type
    return layer or "Norm" in node.op_type or node.domain == "com.microsoft"
