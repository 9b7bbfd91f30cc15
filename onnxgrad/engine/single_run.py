"""The whole step in one run, for models so small that each call's overhead counts."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from ..graph.builder import Builder
from ..graph.types import FLOAT64, DType, Type
from ..graph.values import Node, Tensor, ancestors, with_nested
from ..rows.batches import Batch
from ..runtime.buffers import HostBuffer, View
from ..runtime.session import Rhythm
from .bound_graph import BoundGraph
from .coefficients import Coefficients
from .optim.update import GRADIENT, WEIGHT, Scalars
from .state import State
from .step import Shapes, Step

_MOST_SMALL_INPUT = 1 << 16  # elements
_LEAST_LARGE = 1 << 15  # elements: for fewer, a copy is cheap and a second thread no help
_MOST_ON_ONE_THREAD = 1 << 12  # elements
_ROWS = 8  # GatedAdd gives whole rows to its threads
_NO_SHAPE = [-1, -1]
# Elu, Log and others round the last few elements of each thread's share in another way.
_ALIKE_IN_ANY_SHARES = frozenset(
    "Add Cast Clip Concat Div Flatten Gemm Greater Identity MatMul Max Mul Relu Reshape Sigmoid"
    " Sqrt Sub Tanh Transpose com.microsoft.GatedAdd".split()
)


class SingleRunProgram:
    """Updates in place, behind a gate that reads the loss and every gradient.

    So all reads of a weight come before it changes, and the gate stops the run if one of those
    values is not finite.
    """

    def __init__(
        self, step: Step, state: State, shapes: Shapes | None, threads: int | None
    ) -> None:
        (cohort,) = step.cohorts
        self._state, self._rule, self._optimizer = state, cohort.update, cohort.update.optimizer
        self._form: list[tuple[str, tuple[int, ...], DType]] = []
        self._keys: Collection[str] = ()
        bound = self._bound = BoundGraph(step, state, shapes)
        graph, op = bound.graph, bound.graph.op
        loss, gradients = graph.gradients()
        self._zeros = HostBuffer(1, state.layout.dtype)
        self._loss = bound.result(loss).read()  # a view of the buffer
        squares = graph.squared_norm(self._write_gradients(op, gradients))
        self._metric_names, self._metrics, computed = list(graph.figures)[1:], np.zeros(0), []
        if self._metric_names:
            values = [graph.value(name).reshape(1) for name in self._metric_names]
            written = self._joined(op, values, len(values))
            self._metrics = bound.result(written).read()
            # A metric may be NaN, but it too must have been computed from the old weights.
            computed.append(op.sum(op.cast(op.IsNaN(written), step.dtype)))
        total = op.Sum(loss, squares, *map(op.sum, graph.next_statistics.values()), *computed)
        spoilt = op.IsNaN(total - total)

        count, rate = (op.placeholder(Type(FLOAT64, ())) for _ in range(2))
        results = self._update(op, spoilt, Scalars(count, rate, op.Sqrt(op.cast(squares, FLOAT64))))
        self._coefficients = Coefficients(op, results, count, [rate], state.layout)
        bound.read(self._coefficients.values, self._coefficients.views)
        bound.start(threads, rhythm=_rhythm_for(op, results, shapes))

    def _write_gradients(self, op: Builder, gradients: Mapping[str, Tensor]) -> list[Tensor]:
        """Fill the gradient buffer in stretches, so that one update can take it whole.

        The graph does not show that the update reads what these nodes write. So each is a Gemm or
        a Concat, which onnxruntime never lets a reader go round. And each has an idle input of its
        own: were it folded, or taken to equal another, the gate would no longer wait for it.
        """
        layout, buffer = self._state.layout, self._state.gradients
        products = {name: node for name, g in gradients.items() if (node := _large_product(g))}
        written = []
        for names, place in layout.stretches(buffer, alone=products):
            if product := products.get(names[0]):
                zero = self._fed_from(op, self._zeros.view(0, ()))
                node = Node("Gemm", (*product.operands, zero), product.attributes | {"beta": 0.0})
                (g,) = op.add(node, [Type(layout.dtype, place.shape)], verbatim=True)
            else:
                parts = layout.padded(op, {name: gradients[name] for name in names})
                g = self._joined(op, parts, *place.shape)
            self._bound.write({"g": g}, {"g": place})
            written.append(g)
        return written

    def _joined(self, op: Builder, vectors: list[Tensor], size: int) -> Tensor:
        node = Node(
            "Concat", (*vectors, self._fed_from(op, self._zeros.view(0, (0,)))), {"axis": 0}
        )
        return op.add(node, [Type(self._zeros.dtype, (size,))], verbatim=True)[0]

    def _fed_from(self, op: Builder, place: View) -> Tensor:
        x = op.placeholder(Type(self._zeros.dtype, place.shape))
        self._bound.read({"x": x}, {"x": place})
        return x

    def _update(self, op: Builder, spoilt: Tensor, given: Scalars) -> list[Tensor]:
        state, size = self._state, self._state.layout.size
        buffers = state.vectors(self._optimizer.slots)
        shape = (_ROWS, size // _ROWS) if size >= _LEAST_LARGE else (1, size)
        places = {name: buffer.view(0, shape) for name, buffer in buffers.items()}
        old = {name: self._fed_from(op, place) for name, place in places.items()}
        gated = op.reshape(old[GRADIENT], op.Where(spoilt, _NO_SHAPE, op.constant(shape)))
        old[GRADIENT] = op.assume(gated, old[WEIGHT])
        new = self._bound.graph.updated(self._rule, old, given)
        state.layout.target.fuse_update(op, new.values(), old.values(), state.layout.dtype)
        self._bound.write(new, places)
        return list(new.values())

    @property
    def metrics(self) -> dict[str, float]:
        """Those of the latest run."""
        return dict(zip(self._metric_names, self._metrics.tolist(), strict=True))

    def run(self, batch: Batch, keys: Collection[str]) -> float | None:
        """Like `run_alike`, on a checked batch of any form. `keys` are all that it came with."""
        self._form, self._keys = [(name, x.shape, x.dtype) for name, x in batch.items()], set(keys)
        return self._run(batch)

    def run_alike(self, given: Mapping[str, Any]) -> float | None:
        """The loss. None, with no change, if the run stopped or the batch is unlike the last."""
        return self._run(given) if given.keys() == self._keys else None

    def _run(self, given: Mapping[str, Any]) -> float | None:
        state, graph = self._state, self._bound
        feeds: dict[str, Any] = graph.counts(0) if graph.counters else {}
        for name, shape, dtype in self._form:
            x = feeds[name] = given.get(name)
            if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype:
                return None
        self._coefficients.set(state.step, self._optimizer.rate_after(state.step))
        # Counted first, because Ctrl-C during the run is raised as soon as the run is over.
        state.step, state.batches = state.step + 1, state.batches + 1
        try:
            graph.binding.run(feeds)
        except Exception:  # the step is then taken in stages, which names the cause
            state.step, state.batches = state.step - 1, state.batches - 1
            return None
        state.keep_statistics()
        return float(self._loss.item())


def _size_of(x: Tensor) -> int:
    return np.iinfo(np.int64).max if x.static_shape is None else math.prod(x.static_shape)


def _large_product(g: Tensor) -> Node | None:
    node = g.made_by("Gemm")
    large = g.static_shape is not None and _size_of(g) >= _LEAST_LARGE
    return node if node and large and len(node.operands) == 2 else None


def _rhythm_for(op: Builder, results: Iterable[Tensor], shapes: Shapes | None) -> Rhythm:
    if shapes is None or any(size < 0 for shape in shapes.values() for size in shape):
        return Rhythm.ORDINARY
    if sum(map(math.prod, shapes.values())) > _MOST_SMALL_INPUT:
        return Rhythm.ORDINARY
    repeatable = all(
        node.operator in _ALIKE_IN_ANY_SHARES or _size_of(node.outputs[0]) <= _MOST_ON_ONE_THREAD
        for node in with_nested(ancestors(results, op.scope))
    )
    return Rhythm.RAPID_IN_EQUAL_SHARES if repeatable else Rhythm.RAPID
