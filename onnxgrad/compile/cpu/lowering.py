"""The walk that chooses a form for each node."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from ...graph.builder import Builder
from ...graph.types import BOOL, FLOAT32
from ...graph.values import Node, Tensor, ancestors
from . import blocked, depthwise, flipped, patches, pools, winograd
from .block_probe import block_size
from .conv_layers import Layer
from .layouts import Images, Layout, Operators, is_image, shape_of
from .packed_weights import BLOCK_WEIGHTS, lower_block_weights
from .single_nodes import fuse_relu_mask, give_scalar_a_rank
from .transposed_matmul import fuse_transposes

_ELEMENTWISE = frozenset(
    "Abs Add And Cast Clip Div Elu Equal Erf Exp Gelu Greater GreaterOrEqual HardSigmoid HardSwish"
    " Identity LeakyRelu Less LessOrEqual Max Min Mul Neg Not Or Relu Sigmoid Softplus Sub Sum Tanh"
    " Where".split()
)


def lower(op: Builder, outputs: Collection[Tensor], operators: Operators) -> None:
    """Change how `outputs` are computed. No gradient can be taken afterwards."""
    standard = operators is Operators.STANDARD
    op.drop_stand_ins()
    for node in ancestors(outputs, op.scope):
        fuse_relu_mask(op, node)
        if standard:
            give_scalar_a_rank(op, node)
    nodes = ancestors(outputs, op.scope)
    if any(node.operator in ("Conv", "ConvTranspose", "MaxPool") for node in nodes):
        walk = _Walk(Images(op, 0 if standard else block_size(), operators), nodes)
        for node in nodes:
            walk.visit(node)
        walk.make_plain(outputs)


def lower_weights(op: Builder, outputs: Collection[Tensor]) -> None:
    """Change how packed weights are expanded."""
    for node in ancestors(outputs, op.scope):
        if (meaning := node.outputs[0].meaning) and meaning.op_type == BLOCK_WEIGHTS:
            lower_block_weights(op, meaning)


class _Walk:
    def __init__(self, images: Images, nodes: Sequence[Node]) -> None:
        self._images, self._op, self._winograd = images, images.op, winograd.Winograd(images)
        self._wanted_blocked: set[Tensor] = set()
        for node in reversed(nodes):
            layer = Layer.of(node)
            if layer and blocked.is_depthwise(layer, images):
                self._wanted_blocked.add(layer.source)
            elif node.outputs[0] in self._wanted_blocked:
                self._wanted_blocked.update(_elementwise_images(node))

    def visit(self, node: Node) -> None:
        meaning = node.outputs[0].meaning
        if (meaning and self._lowered(meaning)) or self._lowered(node):
            return
        self.make_plain(node.sources)
        self._op.postpone(node)  # keeps the order, on which the peak of memory depends
        is_product = node.operator == "MatMul" and node.outputs[0].dtype == FLOAT32
        if is_product and self._images.operators is not Operators.STANDARD:
            fuse_transposes(self._op, node)

    def make_plain(self, values: Collection[Tensor]) -> None:
        for x in values:
            if self._images.layout_of(x) is not Layout.PLAIN:
                self._images.get(x, Layout.PLAIN)

    def _lowered(self, node: Node) -> bool:
        """Try another form, and say whether it makes the node itself needless."""
        if layer := Layer.of(node):
            return self._convolution(layer)
        if node.operator == "MaxPool":
            pools.lower_pool(node, self._images)
            return False  # the node stays for whatever reads its indices
        if node.operator == pools.GRADIENT:
            return pools.lower_gradient(node, self._images)
        if node.operator == "ReduceSum":
            return self._sum_of_planes(node)
        return self._elementwise(node)

    def _convolution(self, layer: Layer) -> bool:
        images = self._images
        if layer.makes == "y" and layer.w.stored is not None:
            return False  # onnxruntime blocks a frozen layer itself
        beside_blocked = (
            images.layout_of(layer.source) is Layout.BLOCKED or layer.result in self._wanted_blocked
        )
        if winograd.gains(layer, images):
            self._winograd.lower(layer)
        elif patches.gains(layer, images):
            patches.lower(layer, images)
        elif blocked.gains(layer, images, beside_blocked):
            blocked.lower(layer, images)
        elif depthwise.gains(layer) and not blocked.is_depthwise(layer, images):
            depthwise.lower(layer, images)
        elif flipped.gains(layer):
            flipped.lower(layer, images)
        else:
            return False
        return True

    def _elementwise(self, node: Node) -> bool:
        images, read = self._images, _elementwise_images(node)
        layout = next((own for own in map(images.layout_of, read) if own is not Layout.PLAIN), None)
        if layout is None:
            return False
        inputs = [images.get(x, layout) if x in set(read) else x for x in node.inputs]
        images.put(node.outputs[0], layout, self._op.repeat(node, inputs)[0])
        return True

    def _sum_of_planes(self, node: Node) -> bool:
        """The first step to a bias gradient."""
        op, images, (x, *axes), y = self._op, self._images, node.operands, node.outputs[0]
        layout = images.layout_of(x)
        if layout is Layout.PLAIN or set(axes) != {op.constant([2, 3])}:
            return False
        _, channels, *area = shape_of(x)
        width = channels if layout is Layout.ROWS else images.block
        sums = op.sum(op.reshape(images.get(x, layout), [-1, math.prod(area), width]), [1])
        op.replace(y, op.reshape_like(sums, y))
        return True


def _elementwise_images(node: Node) -> list[Tensor]:
    """The images that a node reads, if it could as well take them in any one layout."""
    y = node.outputs[0]
    if node.operator not in _ELEMENTWISE or not is_image(y):
        return []
    read = [x for x in node.operands if x.shape != ()]
    fitting = all(x.shape == y.shape and x.dtype in (FLOAT32, BOOL) for x in (*read, y))
    return read if fitting else []
