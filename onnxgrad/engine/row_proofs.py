"""What the graph proves of a batch's rows: on which axes they lie, and whether it may be cut."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ..autodiff.backward import Engine
from ..convert.exporter import interface_of
from ..errors import Error
from ..graph.builder import Builder
from ..graph.row_rules import Effect
from ..graph.types import type_from_proto
from ..graph.values import Tensor, ancestors, with_nested
from ..model.meanings import row_axis_of
from ..model.networks import BoundNetwork, Network, master_dtype
from ..objectives.batch import RowAxis
from ..objectives.means import Term
from ..objectives.objective import LOSS
from ..rows.tracker import Meeting, Rows, RowTracker, Trouble, worst
from .step import Shapes, Step, StepGraph

_MANY_ROWS = 4099
_BATCH_STATISTICS = Trouble(Meeting.POOLED, "BatchNormalization, unless training_mode=False")


class RowLayout(NamedTuple):
    """A guess at where the rows are, in a batch with these shapes."""

    shapes: Shapes
    axes: Mapping[str, RowAxis]
    fixed: int | None  # the only number of rows that the model takes

    @property
    def rows(self) -> int:
        name, (axis, _) = next(iter(self.axes.items()))
        return self.shapes[name][axis]

    def counts(self, networks: Collection[Network], least: int = 97) -> Iterator[int]:
        """Numbers of rows to trace with: primes that can be told from every other size."""
        if self.fixed:
            return itertools.repeat(self.fixed)
        stored = {size for n in networks for data in n.model.stored.values() for size in data.shape}
        sizes = stored.union(*self.shapes.values()) - {0}
        primes = (n for n in itertools.count(least) if all(n % k for k in range(2, n)))
        return (prime for prime in primes if all(size % prime for size in sizes))

    def with_rows(self, count: int) -> dict[str, tuple[int, ...]]:
        shapes = {name: list(shape) for name, shape in self.shapes.items()}
        for name, (axis, _) in self.axes.items():
            shapes[name][axis] = max(shapes[name][axis] // self.rows, 1) * count
        return {name: tuple(shape) for name, shape in shapes.items()}

    def of_inputs(self, inputs: Mapping[str, Tensor], count: int) -> dict[Tensor, Rows]:
        found = {x: Rows(from_data=True) for x in inputs.values()}
        for name, (axis, interleaved) in self.axes.items():
            size = (inputs[name].static_shape or ())[axis]
            found[inputs[name]] = Rows(axis, 1 if interleaved else size // count, from_data=True)
        return found


class ModelRows(NamedTuple):
    axes: dict[str, RowAxis | None]  # of the values that were asked for. None: it has no rows
    trouble: Trouble | None


def rows_of_one(network: Network, wanted: Collection[str]) -> ModelRows:
    """For a model that is fixed at one row. Sizes of 1 are everywhere, so only a shape can tell."""
    op = Builder()
    inputs = interface_of(op, network.model).inputs
    values = BoundNetwork(Engine(op, quiet=True), network, master_dtype([network]), None)(inputs)
    axes = {name: RowAxis(row_axis_of(values[name], [*inputs.values()])) for name in wanted}
    return ModelRows({name: rows for name, rows in axes.items() if rows.axis}, None)


def rows_in_model(network: Network, layout: RowLayout, wanted: Collection[str]) -> ModelRows:
    """Follow the rows from a model's inputs to some of its values, in evaluation mode."""
    op, count = Builder(), next(layout.counts([network]))
    engine, shapes = Engine(op, quiet=True), layout.with_rows(count)
    types = {entry.name: type_from_proto(entry.type) for entry in network.model.inputs}
    inputs = {name: op.placeholder(of.with_shape(shapes[name]), name) for name, of in types.items()}
    try:
        values = BoundNetwork(engine, network, master_dtype([network]), None)(inputs)
    except Error:
        return ModelRows({}, Trouble(Meeting.UNKNOWN, "this model"))
    tracker = RowTracker(
        engine, [network], count, not layout.fixed, layout.of_inputs(inputs, count)
    )
    found, axes = (
        dict(zip(wanted, tracker.follow([values[name] for name in wanted]), strict=True)),
        {},
    )
    troubles = [rows.trouble for rows in found.values()]
    for name, rows in found.items():
        size = (
            None
            if rows.axis is None or values[name].shape is None
            else (values[name].shape or ())[rows.axis]
        )
        outermost = not isinstance(size, int) or rows.inner in (None, size // count)
        axes[name] = None if rows.axis is None else RowAxis(rows.axis, not outermost)
        if rows.pooled or rows.place or not (outermost or rows.inner == 1):
            troubles.append(
                Trouble(Meeting.POOLED if rows.pooled else Meeting.UNKNOWN, f"'{name}'")
            )
    return ModelRows(axes, worst(troubles))


class Cut(NamedTuple):
    """Whether the parts of a batch can be put together again, and how."""

    trouble: Trouble | None
    in_loss: Trouble | None  # the same, leaving out the metrics
    summed: list[bool]  # for each term of the figures: whether it is a plain sum over the rows

    @staticmethod
    def of(trouble: Trouble | None) -> Cut:
        return Cut(trouble, trouble, [])


def rows_in_step(step: Step, layout: RowLayout, training: bool, with_counts: bool = True) -> Cut:
    """Follow the rows to the loss and the metrics. Without `with_counts`, only `trouble` is of use."""
    count = next(layout.counts(step.networks.values()))
    graph = StepGraph(step, layout.with_rows(count), training, plain=True)
    known = layout.of_inputs(graph.batch, count)
    if count == 1:
        # Sizes of 1 are everywhere, so rows cannot be followed through such a model. It is only
        # defined for one row, so taking one at a time is right, if nothing else joins them.
        known |= {
            y: Rows(0, (y.static_shape or (None,))[0]) if y.shape else Rows(pooled=Effect.AVERAGED)
            for y in graph.op.model_values
        }
    tracker = RowTracker(graph.op.engine, step.networks.values(), count, not layout.fixed, known)
    other = None
    if with_counts and not layout.fixed:  # far apart, so that a test of the number of rows shows
        many = next(layout.counts(step.networks.values(), _MANY_ROWS))
        other = StepGraph(step, layout.with_rows(many), training, plain=True)
    by_figure, summed = {}, []
    for name, terms in graph.figures.items():
        troubles = []
        for term in terms:
            total, *divisor = tracker.follow(term.tensors)
            troubles += [each.trouble for each in (total, *divisor)]
            summed.append(term.count_of is None and total.pooled is Effect.SUMMED)
            if not _can_be_pooled(term, total, divisor, count):
                troubles.append(Trouble(Meeting.UNKNOWN, "the way that the loss is reduced"))
        trouble = worst(troubles)
        if count == 1 and trouble and (step.objective.built_in or trouble.kind is Meeting.UNKNOWN):
            trouble = None
        if any(network.mode.uses_batch_statistics for network in graph.op.networks.values()):
            trouble = worst([_BATCH_STATISTICS, trouble])
        if other and not trouble and _numbers_in(graph, name) != _numbers_in(other, name):
            trouble = Trouble(Meeting.POOLED, "arithmetic on the number of rows")
        by_figure[name] = trouble
    return Cut(worst(by_figure.values()), by_figure[LOSS], summed)


def _can_be_pooled(term: Term, total: Rows, divisor: list[Rows], count: int) -> bool:
    if term.count_of is None:
        return True
    size = term.count_of.const
    grows_with_rows = divisor[0].pooled is Effect.SUMMED if size is None else size % count == 0
    return total.pooled is Effect.SUMMED and bool(grows_with_rows)


def _numbers_in(graph: StepGraph, figure: str) -> list[bytes]:
    """The float constants that the sums read. Folding hides that one came from the batch's size."""
    totals = [term.total for term in graph.figures[figure]]
    read = [x for node in with_nested(ancestors(totals, graph.op.scope)) for x in node.operands]
    return [x.const.tobytes() for x in (*read, *totals) if x.const is not None and x.is_float]
