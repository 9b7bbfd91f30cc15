"""Finding the runs of nodes that one pass over one shape can compute."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from ....graph.schemas import attribute
from ....graph.types import BOOL, Shape
from ....graph.values import Node, Tensor
from .formulas import ALONG_ROWS, ELEMENTWISE
from .regions import MOST_AXES, Region, is_float32

_MOST_NODES = 48
_LONGEST_SUMMED_ROW = 1 << 13  # a longer one would not stay in the cache
_BLOCKED_WITH_CONV = frozenset(
    "Add Clip HardSigmoid HardSwish LeakyRelu Mul Relu Sigmoid Sum Tanh".split()
)


class Role(enum.Enum):
    WIDE = enum.auto()  # its result has the group's shape
    NARROW = enum.auto()  # has one number for each row
    COLUMN_SUMS = enum.auto()
    JOINED = enum.auto()  # its operands side by side


@dataclass(eq=False)
class Group:
    shape: Shape
    members: dict[Node, Role] = field(default_factory=dict)


def groups_in(region: Region) -> list[Group]:
    """The groups of nodes that can each be fused into one Chain.

    A group is closed once a node outside it reads one of its values, so fusing makes no cycle.
    """
    open_groups: dict[Tensor, Group] = {}  # by the values that they make
    group_of: dict[Node, Group] = {}
    convolved: set[Tensor] = set()
    for node in region.nodes:
        read = list(dict.fromkeys(open_groups[x] for x in node.sources if x in open_groups))
        place = (
            None
            if _stays_with_conv(node, convolved) or region.is_fixed(node)
            else _place_of(node, read)
        )
        joined = [group for group in read if place and _can_join(node, place[0], group)]
        if sum(len(group.members) for group in joined) >= _MOST_NODES:
            joined = []
        for group in read:
            for member in group.members:
                del open_groups[member.outputs[0]]
        if place is None or (
            place[1] in (Role.NARROW, Role.JOINED)
            and not joined
            and node.operator not in ALONG_ROWS
        ):
            continue
        merged = Group(place[0], {n: role for group in joined for n, role in group.members.items()})
        merged.members[node] = place[1]
        for member in merged.members:
            open_groups[member.outputs[0]] = group_of[member] = merged
    return list(dict.fromkeys(group_of.values()))


def _can_join(node: Node, shape: Shape, group: Group) -> bool:
    roles = (group.members.get(x.node) for x in node.operands if x.node)
    return group.shape == shape and {Role.COLUMN_SUMS, Role.JOINED}.isdisjoint(roles)


def _stays_with_conv(node: Node, convolved: set[Tensor]) -> bool:
    """Whether to leave a node unfused, as onnxruntime runs it in or beside a frozen Conv."""
    if node.operator == "Conv":
        stays = node.operands[1].stored is not None
    else:
        follows = node.operator in _BLOCKED_WITH_CONV or node.operator.endswith("Pool")
        stays = follows and not convolved.isdisjoint(
            node.operands[: 1 if node.operator == "Mul" else 2]
        )
    if stays:
        convolved.update(node.outputs)
    return stays


def _place_of(node: Node, read: list[Group]) -> tuple[Shape, Role] | None:
    """The shape of a group that the node could be in, and its role there."""
    y = node.outputs[0]
    if y.node is not node or not _is_held(y) or not node.operands:
        return None
    x = node.operands[0]
    if node.operator in ELEMENTWISE:
        if not (y.shape and all(map(_is_held, node.operands))):
            return None
        if node.operator == "Cast" and x.dtype != BOOL:
            return None
        if y.shape[-1] != 1:
            return y.shape, Role.WIDE
        rows = (group.shape for group in read if group.shape[:-1] == y.shape[:-1])
        return next(((shape, Role.NARROW) for shape in rows), None)
    if not (is_float32(x) and x.shape and x.shape[-1] != 1):
        return None
    last, width = x.rank - 1, x.shape[-1]
    if node.operator == "Concat":
        alike = all(each.shape == x.shape for each in node.operands) and len(node.operands) <= 8
        return (
            (x.shape, Role.JOINED) if alike and attribute(node, "axis") % x.rank == last else None
        )
    if node.operator not in ALONG_ROWS:
        return None
    axes, keeps = _axes_of(node), node.operator == "Softmax" or attribute(node, "keepdims")
    if axes == {last} and keeps and not (isinstance(width, int) and width > _LONGEST_SUMMED_ROW):
        return x.shape, Role.WIDE if node.operator == "Softmax" else Role.NARROW
    if node.operator == "ReduceSum" and last and axes == set(range(last)) and not keeps:
        return x.shape, Role.COLUMN_SUMS
    return None


def _axes_of(node: Node) -> set[int]:
    x, *given = node.operands
    if node.operator == "Softmax":
        return {attribute(node, "axis") % x.rank}
    known = given[0].const if given else None
    return set() if known is None else {int(axis) % x.rank for axis in known.flat}


def _is_held(x: Tensor) -> bool:
    """Whether a register can hold it."""
    is_truth = x.dtype == BOOL and x.shape is not None and x.rank <= MOST_AXES
    return is_float32(x) or (is_truth and not (x.type.sequence or x.type.optional))
