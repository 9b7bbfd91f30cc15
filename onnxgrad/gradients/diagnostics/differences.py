"""Finite differences that know their own error."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from ...errors import UsageError
from ...files.model import Model
from ...graph.stored import Stored
from ...graph.types import FLOAT32, FLOAT64, FLOATS, Array, code_of, type_from_proto
from ...runtime.session import Session

Point = dict[str, Any]
Forward = Callable[[Point], Point]

_STEPS = (1e-2, 1e-3, 3e-2, 3e-3, 3e-4, 1e-4, 1e-1, 3e-5, 1e-5)  # of a tensor's typical size
_HUGE = 1e6
_MOST_ELEMENTS_TRIED = 8
_SAMPLE_SIZES = (8, 32, 64, 512, 4096)
_MOST_SAMPLE_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Slope:
    """The objective's slope along one direction."""

    ours: float
    numeric: float
    agrees: bool
    settled: bool = False  # two step sizes agree with each other, and clearly not with ours
    bends: bool = False  # the slopes on the two sides differ however small the step
    flat: bool = False  # both slopes are lost in rounding, so their agreement shows little


class Probe:
    """Measures the slope of the outputs' sum, weighted by random seeds."""

    def __init__(
        self, forward: Forward, outputs: Mapping[str, Array], rng: np.random.Generator
    ) -> None:
        if not all(isinstance(y, np.ndarray) for y in outputs.values()):
            raise UsageError("only tensors can be checked: choose other values with --of")
        self._forward, self._rng = forward, rng
        self._ordinary = {name: _ordinary(y) for name, y in outputs.items()}
        self.seeds = {}
        for name, y in outputs.items():
            largest = np.abs(y[self._ordinary[name]].astype(np.float64)).max(initial=0)
            scale = 1 if largest < _HUGE else 1 / largest  # or it would drown the other outputs
            seed = rng.normal(size=y.shape) * self._ordinary[name] * scale
            self.seeds[name] = np.asarray(seed, y.dtype)
        self.is_blind = not any(seen.any() for seen in self._ordinary.values())
        dtypes = {y.dtype for y in outputs.values()}
        self._rounding = (
            2e-16 if dtypes == {FLOAT64} else 1.2e-7 if dtypes <= {FLOAT32, FLOAT64} else 1e-3
        )
        self.tolerance = 0.02 if self._rounding < 1e-6 else 0.1

    def _terms(self, point: Point) -> Array:
        outputs = self._forward(point)
        if any(outputs[name].shape != seed.shape for name, seed in self.seeds.items()):
            return np.array([np.nan])  # the step changed a shape
        parts = (
            np.where(self._ordinary[n], outputs[n], 0).astype(np.float64) * s
            for n, s in self.seeds.items()
        )
        return np.concatenate([part.ravel() for part in parts])

    def nudged(self, point: Point, names: Iterable[str]) -> Point:
        moved = {
            n: point[n] + self._rng.uniform(-0.05, 0.05, point[n].shape) * _size(point[n])
            for n in names
        }
        return point | {name: np.asarray(x, point[name].dtype) for name, x in moved.items()}

    def compare(self, point: Point, name: str, gradient: Array) -> Slope:
        """Along the gradient, which shows a wrong size best, and along a random direction.

        Elements whose gradient is not finite stay where they are.
        """
        if gradient.shape != point[name].shape:
            return Slope(np.nan, np.nan, agrees=False, settled=True)
        finite = np.isfinite(gradient.astype(np.float64))
        if finite.size and not finite.any():
            return Slope(np.nan, np.nan, agrees=False)
        gradient = np.where(finite, gradient.astype(np.float64), 0)
        random = (self._rng.random(gradient.shape, np.float32) * 2 - 1) * finite
        steepest = gradient / max(np.abs(gradient).max(initial=0), 1e-300)
        centre, slopes = self._terms(point), []
        for direction in (steepest, random) if steepest.any() else (random,):
            # A random slope can be near zero by chance, so its typical size sets the tolerance.
            typical = float(np.linalg.norm(gradient * direction))
            slopes.append(self._along(point, name, direction, gradient, centre, typical))
        return next((slope for slope in slopes if not slope.agrees), slopes[0])

    def smooth_slope(self, point: Point, name: str, among: Array) -> float | None:
        """The slope in one of the elements that `among` marks, if any that is tried has one."""
        x, centre = point[name], self._terms(point)
        noise = 8 * self._rounding * float(np.linalg.norm(centre))
        step = _size(x) * (1e-3 if self._rounding < 1e-6 else 1e-2)
        for index in self._rng.permutation(np.flatnonzero(among))[:_MOST_ELEMENTS_TRIED]:
            unit = np.zeros(x.shape)
            unit.flat[index] = 1
            far_above, far_below, above, below = (
                self._terms(point | {name: np.asarray(x + by * step * unit, x.dtype)}).sum()
                - centre.sum()
                for by in (10, -10, 1, -1)
            )
            # With a tenth of the step, a bend shrinks to a hundredth, but a kink only to a tenth.
            no_kink = abs(above + below) <= abs(far_above + far_below) / 30 + noise
            no_pole = abs(above - below) <= abs(far_above - far_below) / 7 + noise
            if no_kink and no_pole and np.isfinite(far_above + far_below):
                return float(above - below) / (2 * step)
        return None

    def _along(
        self,
        point: Point,
        name: str,
        direction: Array,
        gradient: Array,
        centre: Array,
        typical: float,
    ) -> Slope:
        x, ours = point[name], float(np.vdot(gradient, direction))
        allowed = self.tolerance * max(abs(ours), typical)
        noise = 8 * self._rounding * float(np.linalg.norm(centre))
        seen = []
        for step in (_size(x) * fraction for fraction in _STEPS):
            above, below = (
                self._terms(point | {name: np.asarray(x + by * direction, x.dtype)}).sum()
                - centre.sum()
                for by in (step, -step)
            )
            numeric, error = float(above - below) / (2 * step), noise / step
            flat = (
                max(abs(above), abs(below), abs(ours) * step) <= noise and step >= _size(x) * 1e-1
            )
            if flat or (abs(numeric - ours) <= allowed and error <= 4 * allowed):
                return Slope(ours, numeric, agrees=True, flat=bool(flat or ours == 0))
            if np.isfinite(numeric) and error <= self.tolerance * max(abs(numeric), abs(ours)):
                seen.append((step, numeric, float(above + below) / step))
        if not seen:
            return Slope(ours, np.nan, agrees=False)
        seen.sort()
        _, numeric, bend = seen[0]
        scale = self.tolerance * max(abs(numeric), abs(ours))
        bends = abs(bend) > scale
        drift = abs(seen[1][1] - numeric) if len(seen) > 1 else np.inf
        settled = bool(drift <= scale and abs(numeric - ours) > 3 * (drift + abs(bend)))
        return Slope(ours, numeric, False, settled, bends)


def _ordinary(x: Array) -> Array:
    """A mask of the elements that are not huge, as masked attention scores are.

    A finite-difference step is lost in the rounding of those. If all are huge, they count as
    ordinary.
    """
    size = np.abs(x.astype(np.float64))
    small = size < _HUGE
    return np.asarray(small if small.any() else size < 1e30)


def _size(x: Array) -> float:
    sample = np.abs(x.ravel()[:: max(x.size // 4096, 1)].astype(np.float64))
    ordinary = sample[_ordinary(sample)]
    return float(ordinary.mean()) if ordinary.any() else 0.1


def sample_inputs(model: Model, rng: np.random.Generator) -> Iterator[Point]:
    """Made-up inputs, with ever longer dynamic axes, for the caller to try in turn."""
    types = {entry.name: type_from_proto(entry.type) for entry in model.inputs}
    for name, of in types.items():
        if (
            of.shape is None
            or of.sequence
            or (of.dtype not in FLOATS and of.dtype.kind not in "biu")
        ):
            raise UsageError(f"cannot make up a value for the input '{name}': pass --data")
    for length in _SAMPLE_SIZES:
        point = {}
        for name, of in types.items():
            lengths = itertools.chain([2], itertools.repeat(length))
            shape = [
                d if isinstance(d, int) else n
                for d, n in zip(of.shape or (), lengths, strict=False)
            ]
            if np.prod(shape, dtype=float) > _MOST_SAMPLE_ELEMENTS:
                return
            if "mask" in name.lower() or of.dtype.kind == "b":
                point[name] = np.ones(shape, of.dtype)
            else:
                drawn = (
                    rng.normal(size=shape) if of.dtype in FLOATS else rng.integers(2, size=shape)
                )
                point[name] = np.asarray(drawn, of.dtype)
        yield point


def in_unit_interval(point: Point, rng: np.random.Generator) -> Point:
    """Made-up inputs for a model that takes their logarithm or root."""
    floats = {n: x for n, x in point.items() if x.dtype in FLOATS and "mask" not in n.lower()}
    return point | {
        n: np.asarray(rng.uniform(0.2, 0.8, x.shape), x.dtype) for n, x in floats.items()
    }


def with_weights_as_inputs(
    model: Model, weights: Mapping[str, Array], outputs: Iterable[str]
) -> Forward:
    """The file's own nodes on onnxruntime, untouched by the importer that is being checked."""
    proto = model.copy_of_proto()
    graph = proto.graph
    graph.output.extend(onnx.ValueInfoProto(name=n) for n in outputs if n not in model.outputs)
    constants = {node.output[0] for node in graph.node if node.op_type == "Constant"}
    fed = weights.keys() & (constants | {tensor.name for tensor in graph.initializer})
    kept = onnx.GraphProto(
        node=[node for node in graph.node if fed.isdisjoint(node.output)],
        initializer=[tensor for tensor in graph.initializer if tensor.name not in fed],
        input=[entry for entry in graph.input if entry.name not in fed],
    )
    for name in sorted(fed):
        kept.input.append(
            onnx.helper.make_tensor_value_info(
                name, code_of(weights[name].dtype), weights[name].shape
            )
        )
    for field in ("node", "initializer", "input", "value_info"):
        graph.ClearField(field)
    graph.MergeFrom(kept)
    opened = replace(model, proto=proto)
    session = Session(opened)

    def forward(point: Point) -> Point:
        # A weight inside a subgraph or an attribute cannot be fed, so it takes a new session.
        moved = {
            n: Stored.of(point[n]) for n in weights if n not in fed and point[n] is not weights[n]
        }
        own = Session(opened.with_values(moved)) if moved else session
        return own.run({name: point[name] for name in own.inputs})

    return forward
