"""Replacing each group of elementwise nodes with one Chain node."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....graph.builder import Builder
from ....graph.schemas import attribute
from ....graph.types import BOOL
from ....graph.values import Node, Tensor
from .formulas import ALONG_ROWS, ELEMENTWISE, Term, widened
from .groups import Group, Role, groups_in
from .programs import Program, Result
from .regions import Region, put_in_place_of

_SLOW_ALONE = frozenset({"Where", "Softmax", "ReduceSum"})
_LEAST_ELEMENTS = 32


def replace_chains(op: Builder, region: Region, instructions: Sequence[str]) -> None:
    order = {node: index for index, node in enumerate(region.nodes)}
    # All are written before any is put in, which changes the nodes that values point at.
    written = []
    # A Recurrence can take a loop only if all that is elementwise in it is a Chain.
    in_loop = region.scope.iteration is not None
    for group in (each for each in groups_in(region) if in_loop or _gains(each)):
        members = sorted(group.members, key=order.__getitem__)
        if outputs := _read_outside(region, members):
            results = _results_of(region, group, members)
            program = Program(op, instructions, [results[y] for y in outputs])
            if program.fits:
                written.append((members[-1], program, outputs))
    for last, program, outputs in written:
        put_in_place_of(last, "Chain", program.inputs, outputs, program=program.code)


def _gains(group: Group) -> bool:
    sizes = [size for size in group.shape if isinstance(size, int)]
    if len(sizes) == len(group.shape) and math.prod(sizes) < _LEAST_ELEMENTS:
        return False
    return len(group.members) > 1 or any(node.operator in _SLOW_ALONE for node in group.members)


def _read_outside(region: Region, members: list[Node]) -> list[Tensor]:
    """A Chain gives only floats, so a node whose bool is read outside also stays outside."""
    inside, outputs = set(members), []
    for node in reversed(members):
        (y,) = node.outputs
        if y in region.outputs or not inside.issuperset(region.readers[y]):
            if y.dtype == BOOL:
                inside.remove(node)
            else:
                outputs.append(y)
    return outputs[::-1]


def _results_of(region: Region, group: Group, members: list[Node]) -> dict[Tensor, Result]:
    results: dict[Tensor, Result] = {}

    def term_of(x: Tensor, is_narrow: bool = False) -> Term:
        if x in results:
            return results[x].terms[0]
        split = region.maker(x, "Split")
        if split and x.shape == group.shape and _cuts_rows_equally(split):
            part = next(index for index, y in enumerate(split.outputs) if y is x)
            return Term("Load", source=split.operands[0], part=part, parts=len(split.outputs))
        return Term("Load", (), is_narrow, x)

    for node in members:
        role, (y,) = group.members[node], node.outputs
        if role in (Role.JOINED, Role.COLUMN_SUMS):
            parts = node.operands if role is Role.JOINED else node.operands[:1]
            results[y] = Result([widened(term_of(x)) for x in parts], role is Role.COLUMN_SUMS)
        elif node.operator in ALONG_ROWS:
            results[y] = Result([ALONG_ROWS[node.operator](node, term_of(node.operands[0]))])
        else:
            terms = [term_of(x, role is Role.NARROW) for x in node.operands]
            results[y] = Result([ELEMENTWISE[node.operator](node, *terms)])
    return results


def _cuts_rows_equally(split: Node) -> bool:
    shapes, rank = {y.shape for y in split.outputs}, split.outputs[0].rank
    is_last = attribute(split, "axis") % rank == rank - 1
    return is_last and len(shapes) == 1 and len(split.outputs) <= 8
