"""Which nodes read each value of a traced graph. files/wiring.py does that for a file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .traits import Traits, traits_of
from .values import Node, Tensor


class Use(NamedTuple):
    node: Node
    position: int

    @property
    def traits(self) -> Traits:
        return traits_of(self.node.operator)


class Readers:
    def __init__(self, nodes: Iterable[Node]) -> None:
        self.direct: dict[Tensor, list[Use]] = defaultdict(list)
        self._capturing: dict[Tensor, list[Node]] = defaultdict(list)
        for node in nodes:
            for position, x in enumerate(node.inputs):
                if x is not None:
                    self.direct[x].append(Use(node, position))
            for x in node.captures:
                self._capturing[x].append(node)

    def __getitem__(self, x: Tensor) -> list[Node]:
        """The nodes that read `x`, as an input or in one of their bodies."""
        return [use.node for use in self.direct[x]] + self._capturing[x]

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
