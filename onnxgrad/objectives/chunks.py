"""A loss on many classes, with the output layer run only on labelled rows, a few at a time.

A language model's logits are its largest value. Each chunk of them gives its part of the loss and
of the gradient at once, and is then freed.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeAlias

from ..autodiff.backward import Engine
from ..graph.builder import Builder
from ..graph.control import Trip
from ..graph.schemas import attribute
from ..graph.types import INT64
from ..graph.values import Node, Tensor, ancestors
from .output_layers import OutputLayer

FOR_EACH_LABEL = "ForEachLabel"
LEAST_CLASSES = 2048
MOST_LOGITS = 1 << 24  # in a chunk

# From a matrix of logits and a column of classes, a column of figures.
Figure: TypeAlias = Callable[[Builder, Tensor, Tensor], Tensor]


def for_each_label(
    op: Builder, figure: Figure, logits: Tensor, chosen: Tensor, ignored: Tensor, summed: bool
) -> Tensor:
    """Compute `figure` for each row of the logits, with 0 in the `ignored` rows.

    `summed` promises that the result is only added up, which lets it be computed in chunks.
    """
    column = op.Where(ignored, 0, figure(op, logits, chosen))
    return op.known_as(
        FOR_EACH_LABEL, column, logits, chosen, ignored, figure=figure, summed=summed
    )


@dataclass
class Chunker:
    engine: Engine
    weights: Collection[Tensor]  # that a gradient will be taken in

    def __post_init__(self) -> None:
        self._op = self.engine.op
        self._layers: list[OutputLayer] = []

    def in_chunks(self, meaning: Node) -> Tensor | None:
        """A chunked form of a `for_each_label` result, or None where chunks would gain nothing."""
        op, (logits, chosen, ignored) = self._op, meaning.operands
        classes = (logits.shape or (None,))[-1]
        if not isinstance(classes, int) or classes < LEAST_CLASSES or op.scope.parent:
            return None
        if (layer := OutputLayer.of(logits)) is None:
            return None
        self._layers.append(layer)
        counted = op.Reshape(~ignored, [-1])
        # The first row is always taken, so that the selection is never empty.
        taken = counted | op.Equal(op.arange(op.dim(counted, 0)), 0)
        picks = op.Reshape(op.NonZero(taken), [-1])
        places = op.Gather(op.Reshape(layer.places(op, logits), [-1]), picks)
        rows = [op.Gather(op.Flatten(x, axis=-1), places) for x in layer.inputs]
        figures = self._of_rows(
            layer, meaning, rows, op.Gather(chosen, picks), op.Gather(~ignored, picks)
        )
        back = op.CumSum(op.cast(taken, INT64), op.scalar(0)) - 1
        return op.Where(ignored, 0, op.assume(op.Gather(figures, back), chosen))

    def _of_rows(
        self, layer: OutputLayer, meaning: Node, rows: list[Tensor], chosen: Tensor, counted: Tensor
    ) -> Tensor:
        op, figure = self._op, meaning.attributes["figure"]
        nodes = ancestors([*rows, *layer.parameters], op.scope)
        varying = self.engine.active_values(nodes, self.weights)
        trained = [x for x in layer.parameters if x in varying]
        most = max(MOST_LOGITS // int(op.dim(layer.logits, -1)), 1)  # type: ignore[arg-type]
        if trained:  # each chunk then makes a gradient of the matrix's size anyway
            most = max([most, *(n for x in rows if isinstance(n := op.dim(x, 1), int))])
        all_rows = op.dim(meaning.operands[0], 0)
        fit_one_chunk = isinstance(all_rows, int) and all_rows <= most
        # The loop computes the layer's gradient as it goes, which assumes that all rows have the
        # same cotangent. That is known only if they are summed.
        if trained and (fit_one_chunk or not meaning.attributes["summed"]):
            plain: Tensor = figure(op, layer.on_rows(op, rows), chosen)
            return plain
        count = op.vector([op.dim(chosen, 0)])
        trips = (count + (most - 1)) // most
        size = (count + trips - 1) // trips
        moving = [index for index, x in enumerate(rows) if x in varying]

        def chunk(trip: Tensor) -> Trip:
            wanted = op.arange(size) + trip * size
            own = op.Min(wanted, count - 1)  # the last chunk is filled up
            part = [op.Gather(x, own) for x in rows]
            with op.one_derivative():
                y = figure(op, layer.on_rows(op, part), op.Gather(chosen, own))
                wrt = [*(part[index] for index in moving), *trained]
                real = op.Gather(counted, own) & op.Unsqueeze(wanted < count, [1])
                found = self.engine.pull_back([(y, op.assume(op.cast(real, y.dtype), y))], wrt)
            slopes = [op.zeros_like(x) if g is None else g for x, g in zip(wrt, found, strict=True)]
            return Trip(slopes[len(moving) :], [y, *slopes[: len(moving)]])

        def step(trip: Tensor, totals: list[Tensor]) -> Trip:
            own = chunk(trip)
            return Trip([a + b for a, b in zip(totals, own.state, strict=True)], own.stacked)

        def in_a_loop() -> list[Tensor]:
            return op.loop(trips, [op.zeros_like(x) for x in trained], step)

        def at_once() -> list[Tensor]:
            """A single chunk, without the loop's running total, which is as large as the matrix."""
            only = chunk(op.scalar(0))
            return [*only.state, *(op.Unsqueeze(y, [0]) for y in only.stacked)]

        results = op.cond(trips > 1, in_a_loop, at_once) if trained else in_a_loop()
        value, *slopes = (
            op.slice(op.Flatten(y, axis=2), 0, 0, count) for y in results[len(trained) :]
        )
        # Each stand-in is linear, with the slope that the loop found.
        terms = [
            op.sum(
                rows[index] * op.stop_gradient(op.assume(slope, rows[index])), [1], keepdims=True
            )
            for index, slope in zip(moving, slopes, strict=True)
        ]
        share = op.cast(counted, value.dtype)
        for x, slope in zip(trained, results, strict=False):
            terms.append(op.sum(x * op.stop_gradient(slope)) * (share / op.Max(op.sum(share), 1)))
        return op.straight_through(value, op.assume(op.Sum(*terms), value) if terms else None)

    def spare_logits(self, outputs: Collection[Tensor]) -> None:
        """Rewrite the Shape and Size nodes that read the full logits, so those are never computed."""
        op = self._op
        owners = {y: layer for layer in self._layers for y in layer.values}
        asking = ancestors(outputs, op.scope) if owners else []
        done: set[Node] = set()
        while asking := [n for n in asking if _asks_for_shape(n, owners) and n not in done]:
            for node in asking:
                (y,) = node.operands
                shape = op.vector([op.Shape(owners[y].places(op, y), end=-1), op.dim(y, -1)])
                if node.op_type == "Size":
                    op.replace(node.outputs[0], op.ReduceProd(shape, keepdims=0))
                else:
                    end = node.attributes.get("end", y.rank)
                    op.replace(node.outputs[0], op.slice(shape, 0, attribute(node, "start"), end))
            done.update(asking)
            asking = ancestors(outputs, op.scope)


def _asks_for_shape(node: Node, values: Collection[Tensor]) -> bool:
    return node.operator in ("Shape", "Size") and node.operands[0] in values
