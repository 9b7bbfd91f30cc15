"""Gradients and update in one run, for models so small that each call's overhead counts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..graph.builder import Builder
from ..graph.types import FLOAT64, DType, Type
from ..graph.values import Node, Tensor, ancestors, with_nested
from ..objectives.objective import total_of
from ..runtime.buffers import Buffer, View
from ..runtime.session import Rhythm
from .batches import Batch, BatchSpec
from .coefficients import Coefficients
from .plan import Plan, Shapes
from .programs import BoundGraph
from .state import State
from .updating import Updater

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


class WholeStepProgram:
    """Updates in place, behind a gate that reads the loss and every gradient.

    So all reads of a weight come before it changes, and the gate stops the run if one of those
    values is not finite.
    """

    def __init__(
        self,
        plan: Plan,
        state: State,
        spec: BatchSpec,
        shapes: Shapes | None,
        threads: int | None,
        updater: Updater,
    ) -> None:
        self._state, self._updater, layout = state, updater, state.layout
        self._form: list[tuple[str, tuple[int, ...], DType]] = []
        graph = self._graph = BoundGraph(plan, state, spec, shapes)
        op, loss = graph.forward.engine.op, total_of(graph.forward.terms)
        self._loss_value = graph.scalar(loss).read()  # on the CPU, a view of the buffer
        written = self._write_gradients(op, plan.dense_gradients(graph.forward, loss))
        squares = [op.ReduceSumSquare(g, keepdims=0) for g in written]
        watched = [loss, *squares, *map(op.sum, graph.forward.next_statistics.values())]
        total = op.Sum(*(op.cast(x, plan.dtype) for x in watched))
        spoilt = op.IsNaN(total - total)

        step, lr = (op.placeholder(Type(FLOAT64, ())) for _ in range(2))
        given = {"step": step, "lr": lr, "norm": op.Sqrt(op.cast(op.Sum(*squares), FLOAT64))}
        results = self._update(op, spoilt, given)
        self._coefficients = Coefficients(op, results, step, [lr], layout)
        graph.read(self._coefficients.values, self._coefficients.views)
        graph.start(threads, rhythm=_rhythm_for(op, results, shapes))

    def _write_gradients(self, op: Builder, gradients: Mapping[str, Tensor]) -> list[Tensor]:
        """Fill the gradient buffer in stretches, so that one update can take it whole.

        The graph does not show that the update reads what these nodes write. So each is a Gemm or
        a Concat, which onnxruntime never lets a reader go round. And each has an idle input of its
        own: were it folded, or taken to equal another, the gate would no longer wait for it.
        """
        layout, buffer = self._state.layout, self._state.gradients
        zeros = Buffer(1, layout.dtype, layout.provider)
        products = {name: node for name, g in gradients.items() if (node := _large_product(g))}
        written = []
        for names, place in layout.stretches(buffer, alone=products):
            if product := products.get(names[0]):
                zero = self._fed_from(op, zeros.view(0, ()))
                node = Node("Gemm", (*product.operands, zero), product.attributes | {"beta": 0.0})
            else:
                parts = layout.padded(op, {name: gradients[name] for name in names})
                empty = self._fed_from(op, zeros.view(0, (0,)))
                node = Node("Concat", (*parts, empty), {"axis": 0})
            (g,) = op.add(node, [Type(layout.dtype, place.shape)], verbatim=True)
            self._graph.write({"g": g}, {"g": place})
            written.append(g)
        return written

    def _fed_from(self, op: Builder, place: View) -> Tensor:
        x = op.placeholder(Type(place.buffer.dtype, place.shape))
        self._graph.read({"x": x}, {"x": place})
        return x

    def _update(self, op: Builder, spoilt: Tensor, given: Mapping[str, Tensor]) -> list[Tensor]:
        state, size = self._state, self._state.layout.size
        buffers = {"w": state.weights, "g": state.gradients, **state.slots}
        shape = (_ROWS, size // _ROWS) if size >= _LEAST_LARGE else (1, size)
        places = {name: buffer.view(0, shape) for name, buffer in buffers.items()}
        old = {name: self._fed_from(op, place) for name, place in places.items()}
        gated = op.reshape(old["g"], op.Where(spoilt, _NO_SHAPE, op.constant(shape)))
        new = self._updater.next_state(op, old | {"g": op.assume(gated, old["w"])}, given)
        self._graph.write(new, places)
        return list(new.values())

    def run(self, batch: Batch) -> float | None:
        """Like `run_alike`, on a checked batch of any form."""
        feeds = self._graph.fitted(batch)
        self._form = [(name, x.shape, x.dtype) for name, x in feeds.items()]
        return self.run_alike(feeds)

    def run_alike(self, given: Mapping[str, Any]) -> float | None:
        """The loss. None, with no change, if the run stopped or the batch is unlike the last."""
        state, graph = self._state, self._graph
        feeds: dict[str, Any] = graph.counts(0) if graph.counters else {}
        for name, shape, dtype in self._form:
            x = feeds[name] = given.get(name)
            if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype:
                return None
        self._coefficients.set(state.step, self._updater.optimizer.rate_after(state.step))
        # Counted first, because Ctrl-C during the run is raised as soon as the run is over.
        state.step, state.batches = state.step + 1, state.batches + 1
        try:
            graph.binding.run(feeds)
        except Exception:  # the step is then taken in stages, which names the cause
            state.step, state.batches = state.step - 1, state.batches - 1
            return None
        state.keep_statistics()
        return float(self._loss_value.item())


def _size_of(x: Tensor) -> int:
    return np.iinfo(np.int64).max if x.static_shape is None else math.prod(x.static_shape)


def _large_product(g: Tensor) -> Node | None:
    node = g.made_by("Gemm")
    large = g.static_shape is not None and _size_of(g) >= _LEAST_LARGE
    return node if node and large and len(node.operands) == 2 else None


def _rhythm_for(op: Builder, results: Iterable[Tensor], shapes: Shapes | None) -> Rhythm:
    if shapes is None or sum(map(math.prod, shapes.values())) > _MOST_SMALL_INPUT:
        return Rhythm.ORDINARY
    repeatable = all(
        node.operator in _ALIKE_IN_ANY_SHARES or _size_of(node.outputs[0]) <= _MOST_ON_ONE_THREAD
        for node in with_nested(ancestors(results, op.scope))
    )
    return Rhythm.RAPID_IN_EQUAL_SHARES if repeatable else Rhythm.RAPID
