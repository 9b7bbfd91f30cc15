"""Signs that a tensor is fixed, though a layer might use a weight in the same way."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from ...graph.readers import Readers, Use
from ...graph.stored import Stored
from ...graph.traits import traits_of
from ...graph.values import Tensor

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_STATISTIC = re.compile(r"(.*?(?:^|[./_]))(mean|std|stddev|stdev)(_?)")


def why_a_buffer(
    name: str,
    stored: Stored,
    uses: Sequence[Use],
    readers: Readers,
    fed: Collection[Tensor],
    names: Collection[str],
) -> str | None:
    if not all(use.node.operator in _ARITHMETIC for use in uses):
        return None
    if stored.size == max(stored.shape, default=1):
        if all(_normalizes(use, fed) for use in uses):
            return "a normalization of the input"
        if _is_paired_statistic(name, names):
            return "a mean or a deviation, by its name"
    values = stored.numpy().reshape(-1)
    if values[0] == values[-1] and values[0] != 0 and (values == values[0]).all():
        return _why_one_number(float(values[0]), stored.size, uses, readers)
    return None


def _other(use: Use) -> Tensor:
    return use.node.operands[1 - use.position]


def _source(x: Tensor) -> Tensor:
    while x.node and traits_of(x.node.operator).rearranges:
        x = x.node.operands[0]
    return x


def _is_raw(x: Tensor, fed: Collection[Tensor]) -> bool:
    """Whether it is an input that has been at most rearranged, shifted and scaled."""
    while node := (x := _source(x)).made_by(*_ARITHMETIC):
        varying = [y for y in node.operands if _source(y).stored is None]
        if len(varying) != 1:
            return False
        x = varying[0]
    return x in fed


def _normalizes(use: Use, fed: Collection[Tensor]) -> bool:
    """Whether this use normalizes the model's input, as in (x - mean) / std.

    An Add may be a learned position and a Mul a learned gain, so a Mul counts only after a Sub.
    """
    shapes = (reversed(x.shape or ()) for x in (_other(use), use.node.outputs[0]))
    if any(old == 1 != new for old, new in zip(*shapes, strict=False)):
        return False  # each number of the input meets many, such as the centres of a basis
    if use.node.operator == "Mul":
        return _source(_other(use)).made_by("Sub") is not None and _is_raw(_other(use), fed)
    return use.node.operator != "Add" and use.position == 1 and _is_raw(_other(use), fed)


def _is_paired_statistic(name: str, names: Collection[str]) -> bool:
    """Whether the name is one of a mean and std pair. A lone std is often learned."""
    match = _STATISTIC.fullmatch(name)
    if match is None:
        return False
    partners = ("std", "stddev", "stdev") if match[2] == "mean" else ("mean",)
    return any(f"{match[1]}{partner}{match[3]}" in names for partner in partners)


def _why_one_number(value: float, size: int, uses: Sequence[Use], readers: Readers) -> str | None:
    """Why a tensor of one value is a formula's constant and not a bias, or None.

    Converters give such a constant the rank of the data, so it looks like a bias.
    """
    others = {_other(use) for use in uses}
    is_round = (value * 2).is_integer()
    # A real bias is the only reader of its layer's result, and has a value for each channel.
    read_elsewhere = any(len(readers.direct[x]) > 1 for x in others)
    channels = (
        x.shape[1 if x.made_by("Conv", "ConvTranspose") else -1]
        for x in others
        if x.shape and x.rank > 1
    )
    broadcast = any(isinstance(count, int) and count > 1 for count in channels)
    if size == 1 and (read_elsewhere or broadcast) and (is_round or len(others) > 1):
        return "a single number in a formula, such as an activation"
    clipped = all(
        u.node.op_type in ("Clip", "Relu") for use in uses for u in readers.of(use.node.outputs[0])
    )
    if value in (3, 6) and (clipped or read_elsewhere or len(others) > 1):
        return "a number of a written-out hard sigmoid"
    return None
