"""Which nodes compute with each value of a traced model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...graph.traits import Traits, traits_of
from ...graph.values import Node, Tensor


class Use(NamedTuple):
    node: Node
    position: int

    @property
    def traits(self) -> Traits:
        return traits_of(self.node.operator)


class Readers:
    """Who reads each value of a traced model."""

    def __init__(self, nodes: list[Node]) -> None:
        self.direct: dict[Tensor, list[Use]] = defaultdict(list)
        for node in nodes:
            for position, x in enumerate(node.inputs):
                if x is not None:
                    self.direct[x].append(Use(node, position))

    def of(self, x: Tensor) -> Iterator[Use]:
        """The nodes that compute with `x`, however it is rearranged on the way."""
        pending, seen = [x], {x}
        while pending:
            uses = self.direct[pending.pop()]
            for use in uses:
                if not use.traits.rearranges or (use.position and use.node.op_type != "Concat"):
                    yield use
                    continue
                fresh = [y for y in use.node.outputs if y not in seen]
                seen.update(fresh)
                pending += fresh
                yield from (use for y in fresh if not self.direct[y])
