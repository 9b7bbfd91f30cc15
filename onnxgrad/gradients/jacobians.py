"""Whole Jacobians and Hessians: one forward pass, then one linear pass for each row or column."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..autodiff.backward import Engine
from ..compile.target import Target
from ..compile.targets import target_for
from ..errors import NotDifferentiableError, UsageError, notify
from ..files.model import Model
from ..files.reader import ModelLike, load
from ..graph.garbage import collector_paused
from ..graph.names import Patterns, as_list, quoted
from ..graph.types import FLOATS, Array, DType, type_from_proto
from ..graph.values import Tensor
from ..model.weights.detaches import StopGradient, stop_patterns
from ..objectives.named import LossLike, as_losses
from ..runtime.feeds import conformed
from .halves import Halves
from .traced import Traced, trace

MatrixFunction = Callable[[Mapping[str, Any]], Array]
_Pair = tuple[Traced, Tensor, Tensor]

MOST_RESULT_BYTES = 2 << 30
FORWARD, REVERSE, AUTO = "forward", "reverse", "auto"


def jacobian(
    model: ModelLike,
    *,
    of: Patterns | None = None,
    wrt: Patterns | None = None,
    loss: LossLike | None = None,
    mode: str = AUTO,
    provider: str = "cpu",
    ties: str = "split",
    threads: int | None = None,
    tf32: bool = False,
    stop_gradient: StopGradient = None,
) -> MatrixFunction:
    """The whole Jacobian of one value with respect to another. See docs/gradients.md.

    Args:
        model: A path or an `onnx.ModelProto`. It is not changed.
        of: One output or inner value. By default the only float output.
        wrt: One input, weight or inner value. By default the only float input or, with none, the
            only weight.
        loss: A loss to differentiate, as for `Trainer`. Its target is the input `target`.
        mode: `"reverse"` takes a pass for each element of `of`, and `"forward"` one for each
            element of `wrt`. `"auto"` takes whichever needs fewer.
        provider: Where it runs: `"cpu"`, `"cuda"`, `"cuda:N"`, `"webgpu"`, or another name that
            onnxruntime knows.
        ties: How ReduceMax and ReduceMin treat tied elements: `"split"` shares the gradient among
            them, and `"all"` gives it to each.
        threads: The number of CPU threads. By default it follows from the cores.
        tf32: Lets CUDA multiply in TensorFloat-32, which is less precise.
        stop_gradient: Names or globs of values that pass no gradient on, beside the stops that the
            exporter recorded. False ignores those, and gives the file's own derivative.

    Returns:
        A function from a dict of inputs to an array of shape `of.shape + wrt.shape`.
    """
    chosen = target_for(provider, tf32)
    request = _Request(load(model), of, wrt, loss, ties, stop_gradient, chosen, threads, "Jacobian")
    return _Matrix(request, mode)


def hessian(
    model: ModelLike,
    *,
    of: Patterns | None = None,
    wrt: Patterns | None = None,
    loss: LossLike | None = None,
    mode: str = AUTO,
    provider: str = "cpu",
    ties: str = "split",
    threads: int | None = None,
    tf32: bool = False,
    stop_gradient: StopGradient = None,
) -> MatrixFunction:
    """The whole Hessian of the sum of one value. See docs/gradients.md.

    Args:
        model: A path or an `onnx.ModelProto`. It is not changed.
        of: One output or inner value. By default the only float output.
        wrt: One input, weight or inner value. By default the only float input or, with none, the
            only weight.
        loss: A loss to differentiate, as for `Trainer`. Its target is the input `target`.
        mode: How the gradient is differentiated: `"reverse"` or `"forward"`. `"auto"` is reverse.
        provider: Where it runs: `"cpu"`, `"cuda"`, `"cuda:N"`, `"webgpu"`, or another name that
            onnxruntime knows.
        ties: How ReduceMax and ReduceMin treat tied elements: `"split"` shares the gradient among
            them, and `"all"` gives it to each.
        threads: The number of CPU threads. By default it follows from the cores.
        tf32: Lets CUDA multiply in TensorFloat-32, which is less precise.
        stop_gradient: Names or globs of values that pass no gradient on, beside the stops that the
            exporter recorded. False ignores those, and gives the file's own derivative.

    Returns:
        A function from a dict of inputs to an array of shape `wrt.shape + wrt.shape`.
    """
    chosen = target_for(provider, tf32)
    request = _Request(load(model), of, wrt, loss, ties, stop_gradient, chosen, threads, "Hessian")
    return _Matrix(request, mode)


@dataclass
class _Request:
    model: Model
    of: Patterns | None
    wrt: Patterns | None
    loss: LossLike | None
    ties: str
    stop_gradient: StopGradient
    target: Target
    threads: int | None
    kind: str

    def __post_init__(self) -> None:
        # They may be iterators, and are read for each mode.
        self.of, self.wrt = (None if x is None else as_list(x) for x in (self.of, self.wrt))
        self.stop_gradient = self.stop_gradient and stop_patterns(self.stop_gradient)

    @collector_paused()
    def traced(self) -> _Pair:
        """The model in a new builder, and the values y and x of dy/dx."""
        model, device = self.model, self.target.device
        no_floats = all(type_from_proto(x.type).dtype not in FLOATS for x in model.inputs)
        traced = trace(model, self.wrt, self.ties, device, no_floats, self.stop_gradient)
        op, x = traced.engine.op, traced.wrt[self._only(traced.wrt, "wrt")]
        if self.loss is None:
            y = traced.values[self._only(traced.chosen(self.of), "of")]
        else:
            on = None if self.of is None else self._only(traced.chosen(self.of), "of")
            y = traced.loss(as_losses(self.loss, on))
        if self.kind == "Hessian":
            with traced.engine.copied([y], [x]) as copy:
                y = _cotangent(traced.engine, copy(y), op.full_like(copy(y), 1), x)
        return traced, y, x

    def _only(self, found: Mapping[str, Tensor], argument: str) -> str:
        if len(found) != 1:
            raise UsageError(
                f"a {self.kind} takes one value as `{argument}`: name one of {quoted(found)}"
                if found
                else f"`{argument}` names nothing"
            )
        ((name, x),) = found.items()
        if x.type.sequence or x.type.optional:
            raise UsageError(f"a {self.kind} is between plain tensors, and '{name}' is not one")
        return name


class _Matrix:
    """What `jacobian` and `hessian` return."""

    def __init__(self, request: _Request, mode: str) -> None:
        if mode not in (AUTO, FORWARD, REVERSE):
            raise UsageError(f"mode must be 'auto', 'forward' or 'reverse', not {mode!r}")
        self._request, self._forced = request, None if mode == AUTO else mode
        traced, y, x = request.traced()
        self._dtypes = {REVERSE: y.dtype, FORWARD: x.dtype}  # of the seeds
        self._dtype: DType = max(x.dtype, y.dtype, key=lambda dtype: dtype.itemsize)
        self._types = {name: given.type for name, given in traced.interface.inputs.items()}
        self._optional = traced.interface.defaults
        self._halves: dict[str, Halves] = {}
        rows, columns = y.static_shape, x.static_shape
        if rows is None or columns is None:
            rows = columns = ()
        self._check_size(rows, columns)
        self._latest = self._mode_for(rows, columns, (traced, y, x))

    def __call__(self, inputs: Mapping[str, Any]) -> Array:
        given = inputs if isinstance(inputs, Mapping) else ()
        used = {n: of for n, of in self._types.items() if n not in self._optional or n in given}
        feeds = conformed(inputs, used)
        if unused := [name for name in inputs if name not in used]:
            notify(f"{quoted(unused)} is not used: the inputs are {quoted(used)}")

        # Only a forward pass tells the sizes, and the last call's mode most likely suits them.
        mode = self._latest
        (rows, columns), saved = self._first_half(mode, feeds)
        if (better := self._mode_for(rows, columns)) != mode:
            mode = self._latest = better
            (rows, columns), saved = self._first_half(mode, feeds)

        result = np.zeros((math.prod(rows), math.prod(columns)), self._dtype)
        lines, shape = (result, rows) if mode == REVERSE else (result.T, columns)
        seed = np.zeros(shape, self._dtypes[mode])
        for index in range(len(lines) if result.size else 0):
            seed.flat[index] = 1
            lines[index] = self._halves[mode].second(feeds, saved, [seed])[0].reshape(-1)
            seed.flat[index] = 0
        return result.reshape([*rows, *columns])

    def _first_half(self, mode: str, feeds: Mapping[str, Any]) -> tuple[list[list[int]], list[Any]]:
        values, saved = self._halves[mode].first(feeds)
        shapes = [shape.tolist() for shape in values]
        self._check_size(*shapes)
        return shapes, saved

    def _check_size(self, rows: Sequence[int], columns: Sequence[int]) -> None:
        size = math.prod([*rows, *columns]) * self._dtype.itemsize
        if size > MOST_RESULT_BYTES:
            raise UsageError(
                f"this {self._request.kind} has shape {[*rows, *columns]} and would take"
                f" {size / 2**30:,.1f} GiB, past the limit of {MOST_RESULT_BYTES >> 30} GiB: pass"
                " fewer rows, or take products with it by add_gradients or add_tangents"
            )

    def _mode_for(
        self, rows: Sequence[int], columns: Sequence[int], traced: _Pair | None = None
    ) -> str:
        """Also builds its sessions, which uses up `traced`."""
        mode = self._forced or (FORWARD if math.prod(columns) < math.prod(rows) else REVERSE)
        if mode not in self._halves:
            try:
                self._halves[mode] = self._build(mode, *(traced or self._request.traced()))
            except NotDifferentiableError:
                if self._forced or mode == REVERSE:
                    raise
                self._forced = REVERSE  # forward mode also needs rules for what rules emit
                return self._mode_for(rows, columns)
        return mode

    @collector_paused()
    def _build(self, mode: str, traced: Traced, y: Tensor, x: Tensor) -> Halves:
        engine, op, request = traced.engine, traced.engine.op, self._request
        with engine.copied([y], [x]) as copy:
            y = copy(y)
            seed = op.placeholder(y.type) if mode == REVERSE else op.distinct(op.zeros_like(y))
            line = _cotangent(engine, y, seed, x)
        if mode == FORWARD:  # that pass is linear in its seed, so a pass through it transposes it
            zeros, seed = seed, op.placeholder(x.type)
            with engine.copied([line], [zeros]) as copy:
                line = _cotangent(engine, copy(line), seed, zeros)
        shapes, device = [op.Shape(y), op.Shape(x)], (request.target, request.threads)
        return Halves(op, traced.interface, shapes, [seed], [line], *device, many_seeds=True)


def _cotangent(engine: Engine, y: Tensor, seed: Tensor, x: Tensor) -> Tensor:
    (g,) = engine.pull_back([(y, seed)], [x])
    return engine.op.zeros_like(x) if g is None else engine.op.assume(g, x)
