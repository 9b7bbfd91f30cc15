"""Choosing the axis along which arrays are cut into batches."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from ..graph.types import Type
from ..model.networks import Network
from ..objectives.batch import RowAxis
from ..rows.batches import BatchSpec, RowOrder
from ..rows.tracker import Meeting, Trouble
from .row_proofs import ModelRows, RowLayout, rows_in_model, rows_of_one
from .step import Shapes

_MOST_ROWS_TRIED = 32


class Chosen(NamedTuple):
    layout: RowLayout
    found: ModelRows


def choose_axes(
    network: Network,
    spec: BatchSpec,
    shapes: Shapes,
    wanted: Collection[str],
    stay_apart: Callable[[Mapping[str, RowAxis], int], bool],
) -> Chosen:
    """The first axis, unless rows would meet along that and provably do not along another.

    Where the graph does not tell, `stay_apart` runs the model on so many rows along these axes.
    """
    first, *others = _guesses(network, spec, shapes)
    if first.fixed == 1:
        return Chosen(first, rows_of_one(network, wanted))
    if not first.axes:  # only the target has rows
        return Chosen(first, ModelRows({}, None))
    usual = Chosen(first, rows_in_model(network, first, wanted))
    if (states := _with_unnamed_states(first, spec)) is not None:
        found = rows_in_model(network, states, wanted)
        if found.trouble is None or found.trouble.kind is Meeting.UNKNOWN:
            first, usual = states, Chosen(states, found)
    if usual.found.trouble is None or usual.found.trouble.kind is Meeting.POOLED:
        return usual
    for layout in others:
        found = rows_in_model(network, layout, wanted)
        if found.trouble or not all(found.axes.values()):
            continue
        if usual.found.trouble.kind is not Meeting.UNKNOWN or (first.fixed and not layout.fixed):
            return Chosen(layout, found)
        count = first.fixed or min(first.rows, _MOST_ROWS_TRIED)
        if bool(first.fixed) == bool(layout.fixed) and not stay_apart(first.axes, count):
            return Chosen(layout, found)
    return usual


def _with_unnamed_states(layout: RowLayout, spec: BatchSpec) -> RowLayout | None:
    """An input such as [layers, rows, size] has its rows on a free axis that is as long as they."""
    found = {
        name: RowAxis(axis)
        for name, shape in layout.shapes.items()
        if name not in layout.axes and (axis := free_axis_of(spec.types[name], shape, layout.rows))
    }
    return layout._replace(axes={**layout.axes, **found}) if found else None


def free_axis_of(declared: Type, shape: tuple[int, ...], size: int) -> int | None:
    """The first axis of this size that the file leaves free."""
    pairs = enumerate(zip(declared.shape or (), shape, strict=False))
    return next((k for k, (dim, own) in pairs if own == size and not isinstance(dim, int)), None)


def _guesses(network: Network, spec: BatchSpec, shapes: Shapes) -> Iterator[RowLayout]:
    """Rows first, and then rows second, as time-major models have them."""
    labels = {
        x.name: [dim.dim_param for dim in x.type.tensor_type.shape.dim]
        for x in network.model.inputs
    }
    own = {name: shapes[name] for name in labels}
    leading = {name: RowAxis(0) for name in labels if name in spec.with_rows}
    yield RowLayout(own, leading | _named_alike(labels, leading, leading), spec.fixed_rows)
    second = {name: RowAxis(1) for name in labels if len(own[name]) > 1}
    if second:
        size = (spec.types[next(iter(second))].shape or (None, None))[1]
        vectors = {name: RowAxis(0) for name in labels if len(own[name]) == 1 and name in leading}
        axes = second | vectors | _named_alike(labels, dict([next(iter(second.items()))]), ())
        # Arrays longer than a fixed first axis can only be meant to be cut along it.
        whole = spec.fixed_rows in (None, own[next(iter(second))][0])
        if size != 1 and whole and len({own[name][axis] for name, (axis, _) in axes.items()}) == 1:
            yield RowLayout(own, axes, size if isinstance(size, int) else None)


def _named_alike(
    labels: dict[str, list[str]], axes: dict[str, RowAxis], settled: Collection[str]
) -> dict[str, RowAxis]:
    """The axes that the file gives the same name as these, such as that of an initial state."""
    names = {labels[name][axis] for name, (axis, _) in axes.items() if labels[name]} - {""}
    return {
        name: RowAxis(axis)
        for name, own in labels.items()
        for axis, label in reversed(list(enumerate(own)))
        if label in names and name not in settled
    }


def order_of(trouble: Trouble | None) -> RowOrder:
    in_order = trouble is not None and trouble.kind is Meeting.IN_ORDER
    return RowOrder(
        str(trouble) if in_order else None,
        trouble is not None and trouble.kind is not Meeting.POOLED,
    )
