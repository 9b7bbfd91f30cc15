"""The main graph and each body in it, as lists of nodes that know their readers."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ....graph.builder import Builder
from ....graph.readers import Readers
from ....graph.types import FLOAT32
from ....graph.values import Node, Scope, Tensor, ancestors
from ....runtime.library import DOMAIN

MOST_AXES = 8


class Region:
    """`inputs` are fed from outside, whatever nodes would make them."""

    def __init__(self, outputs: Collection[Tensor], scope: Scope, inputs: Collection[Tensor]):
        self.outputs, self.scope, self.inputs = set(outputs), scope, inputs
        for node in ancestors(outputs, scope, inputs):
            node.inputs = tuple(x if x is None else self.original(x) for x in node.inputs)
        self.nodes = ancestors(outputs, scope, inputs)
        self.readers = Readers(self.nodes)
        self._fixed: set[Tensor] = set()
        for node in self.nodes:
            if self.is_fixed(node):
                self._fixed.update(node.outputs)

    def original(self, x: Tensor) -> Tensor:
        """Look through Identity nodes, which would hide their source from a pattern."""
        while (copy := self.maker(x, "Identity")) and copy.operands[0].type == x.type:
            x = copy.operands[0]
        return x

    def maker(self, x: Tensor, *operators: str) -> Node | None:
        """The node of this region that makes `x`, if it is one of these."""
        node = x.node if x.scope is self.scope and x not in self.inputs else None
        return node if node and node.operator in operators else None

    def only_reader(self, x: Tensor) -> Node | None:
        readers = self.readers[x]
        return readers[0] if len(readers) == 1 and x not in self.outputs else None

    def is_fixed(self, node: Node) -> bool:
        """Whether it reads only stored values. onnxruntime computes such a node just once."""
        return all(
            x in self._fixed or (x.stored is not None and x not in self.inputs)
            for x in node.sources
        )


def regions(
    op: Builder, outputs: Collection[Tensor], inputs: Collection[Tensor]
) -> Iterator[Region]:
    """Bodies come before the graph around them, since changing them changes what they read."""

    def within(results: Collection[Tensor], scope: Scope) -> Iterator[Region]:
        for node in ancestors(results, scope, inputs):
            for body in node.bodies:
                yield from within(body.outputs, body.scope)
        yield Region(results, scope, inputs)
        op.revision += 1

    return within(outputs, op.scope)


def is_float32(x: Tensor) -> bool:
    is_tensor = not (x.type.sequence or x.type.optional)
    return x.dtype == FLOAT32 and is_tensor and x.shape is not None and x.rank <= MOST_AXES


def put_in_place_of(
    last: Node, op_type: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], **attributes: Any
) -> None:
    """Make `outputs` with one of the library's operators, at the time when `last` would run."""
    node = Node(
        op_type, tuple(inputs), attributes, DOMAIN, 1, last.name, last.number, tuple(outputs)
    )
    for y in outputs:
        y.node, y.meaning = node, None
