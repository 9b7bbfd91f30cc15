"""Comparing a model's gradients with finite differences of the file as it is, on the CPU."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...compile.cpu.target import CpuTarget
from ...compile.target import Target
from ...errors import DataError, Notice, RunError, UsageError
from ...files.model import Model
from ...graph.names import Patterns
from ...graph.types import FLOATS, Array
from ...runtime.session import Session
from ..traced import trace
from ..transforms import Differentiated, reverse
from .differences import (
    Point,
    Probe,
    Slope,
    in_unit_interval,
    sample_inputs,
    with_weights_as_inputs,
)

OK, KINK, TIE, ESTIMATE, UNSURE, WRONG = "ok", "kink", "tie", "estimate", "unsure", "WRONG"
SINGULAR, UNDEFINED, NOT_FINITE = "singular", "undefined", "NOT FINITE"
MEANINGS = {
    OK: "agree with finite differences",
    KINK: "sit on a kink or a tie at this point, and agree at points nearby",
    TIE: "pass tied maxima or minima, each of which gets the whole cotangent; --ties split agrees",
    ESTIMATE: "pass quantized nodes, where finite differences cannot judge the estimate",
    UNSURE: "cannot be judged, because finite differences do not settle at this precision",
    SINGULAR: "are infinite or NaN at a point where the model has no derivative",
    UNDEFINED: "cannot be judged, because outputs are empty, infinite or NaN: pass other --data",
    NOT_FINITE: "are infinite or NaN, although the model has a slope there",
    WRONG: "disagree with finite differences",
}


@dataclass(frozen=True)
class Finding:
    name: str
    verdict: str
    slope: Slope

    @property
    def compared(self) -> bool:
        """Whether a faulty gradient could have shown."""
        return self.verdict in (OK, KINK, TIE, NOT_FINITE, WRONG) and not self.slope.flat


class Check:
    def __init__(
        self,
        model: Model,
        inputs: Point | None,
        of: Patterns | None = None,
        wrt: Patterns | None = None,
        ties: str = "split",
        target: Target | None = None,
        random_seed: int = 0,
    ) -> None:
        self._model, self._of, self._wrt, self._ties = model, of, wrt, ties
        self._target, self._rng = target or CpuTarget(), np.random.default_rng(random_seed)
        with warnings.catch_warnings(record=True) as notices:
            warnings.simplefilter("always", Notice)
            self._gradients = self._differentiate(ties)
        self._estimated = any("estimates" in str(notice.message) for notice in notices)
        built, session = self._gradients.built, self._gradients.session
        self.names = list(built.derivatives)
        if inner := [name for name in self.names if name not in session.inputs]:
            raise UsageError(
                f"'{inner[0]}' is an inner value, which finite differences cannot move"
            )
        weights = {name: model.stored[name].numpy() for name in self.names if name in model.stored}
        self.file_runs = True
        try:
            self._forward = with_weights_as_inputs(model, weights, list(built.fed))
        except RunError:  # such as a file with OnesLike or Gradient nodes
            self.file_runs = False
            plain = reverse(
                trace(model, wrt, ties), of, None, lambda _: False, True, True, CpuTarget()
            )
            lowered = Session(plain.model)
            self._forward = lambda point: lowered.run(point, plain.values)
        self._start(inputs, weights)

    def _differentiate(self, ties: str) -> _Gradients:
        traced = trace(self._model, self._wrt, ties, self._target.device)
        built = reverse(traced, self._of, None, lambda _: True, True, True, self._target)
        return _Gradients(built, built.compiled.session(None))

    def _start(self, inputs: Point | None, weights: Point) -> None:
        built, session = self._gradients.built, self._gradients.session
        failure = None
        for candidate in sample_inputs(self._model, self._rng) if inputs is None else [inputs]:
            self._point = candidate | weights
            try:
                self._outputs = self._forward(self._point)
                break
            except RunError as error:
                failure = error
        else:
            hint = "" if inputs else "the model does not run on made-up inputs, so pass --data: "
            raise DataError(f"{hint}{failure}")
        if inputs is None and _has_nan(self._outputs, built.fed):
            self._try_instead(in_unit_interval(candidate, self._rng) | weights)
        if _largest_change(self._outputs, self._forward(self._point)) > 1e-4:
            raise UsageError(
                "the model draws random numbers, so finite differences cannot check it"
            )
        self._probe = Probe(
            self._forward, {name: self._outputs[name] for name in built.fed}, self._rng
        )
        self._seed_feeds = {built.fed[name]: seed for name, seed in self._probe.seeds.items()}
        self.forward_change = _largest_change(
            self._outputs, session.run(self._point | self._seed_feeds)
        )

    def _try_instead(self, point: Point) -> None:
        with contextlib.suppress(RunError):
            outputs = self._forward(point)
            if not _has_nan(outputs, self._gradients.built.fed):
                self._point, self._outputs = point, outputs

    @property
    def forward_unchanged(self) -> bool:
        return self.forward_change <= (0.05 if self._estimated else self._probe.tolerance / 20)

    def findings(self) -> Iterator[Finding]:
        gradients = self._gradients.at(self._point | self._seed_feeds)
        for name in self.names:
            yield self._finding(name, gradients[name])

    def _finding(self, name: str, gradient: Array) -> Finding:
        if self._probe.is_blind:
            return Finding(name, UNDEFINED, Slope(np.nan, np.nan, agrees=False))
        slope = self._probe.compare(self._point, name, gradient)
        verdict = OK if slope.agrees else self._explain(name, slope)
        broken = ~_finite(gradient)
        if verdict == WRONG or not broken.any():
            return Finding(name, verdict, slope)
        verdict, numeric = self._explain_broken(name, broken)
        return Finding(name, verdict, Slope(float(gradient[broken][0]), numeric, agrees=False))

    def _explain_broken(self, name: str, broken: Array) -> tuple[str, float]:
        """Why these elements of a gradient are not finite, and the slope in one if it has any."""
        seeded = self._probe.seeds
        if _has_nan(self._outputs, seeded):
            return UNDEFINED, np.nan
        # An infinity that remains at nearby points comes from a mask. One that does not is a pole.
        finite = {n: _finite(self._outputs[n]) for n in seeded}
        alike = []
        for point, found in self._nearby:
            outputs = self._forward(point)
            if all(np.array_equal(_finite(outputs[n]), finite[n]) for n in seeded):
                alike.append(found[name])
        if not alike and not all(each.all() for each in finite.values()):
            return UNDEFINED, np.nan
        if (numeric := self._probe.smooth_slope(self._point, name, broken)) is not None:
            return NOT_FINITE, numeric
        # A random point does not fall on a singularity.
        return NOT_FINITE if any(not _finite(g).all() for g in alike) else SINGULAR, np.nan

    def _explain(self, name: str, slope: Slope) -> str:
        if self._estimated:
            return ESTIMATE
        nearby = [self._probe.compare(point, name, found[name]) for point, found in self._nearby]
        if slope.bends and any(other.agrees for other in nearby):
            return KINK
        if self._ties == "all":
            points = [self._point, *(point for point, _ in self._nearby)]
            split = (self._split.at(point | self._seed_feeds)[name] for point in points)
            if any(
                not np.array_equal(
                    g, self._gradients.at(point | self._seed_feeds)[name], equal_nan=True
                )
                and self._probe.compare(point, name, g).agrees
                for point, g in zip(points, split, strict=True)
            ):
                return TIE
        # Many small kinks can mislead at one point. A faulty rule is wrong at several.
        return WRONG if sum(other.settled for other in (slope, *nearby)) > 1 else UNSURE

    @cached_property
    def _split(self) -> _Gradients:
        return self._differentiate("split")

    @cached_property
    def _nearby(self) -> list[tuple[Point, Point]]:
        """Points off any kink, with the gradients there."""
        points = [self._probe.nudged(self._point, self.names) for _ in range(2)]
        return [(point, self._gradients.at(point | self._seed_feeds)) for point in points]


@dataclass(frozen=True)
class _Gradients:
    built: Differentiated
    session: Session

    def at(self, feeds: Point) -> Point:
        results = self.session.run(feeds, list(self.built.derivatives.values()))
        return {name: results[output] for name, output in self.built.derivatives.items()}


def _finite(x: Array) -> Array:
    return np.asarray(np.isfinite(x.astype(np.float64)))


def _has_nan(outputs: Point, names: Iterable[str]) -> bool:
    tensors = (outputs[name] for name in names if isinstance(outputs[name], np.ndarray))
    return any(np.isnan(y.astype(np.float64)).any() for y in tensors)


def _largest_change(before: Mapping[str, Array], after: Mapping[str, Array]) -> float:
    """The largest difference in any output, as a fraction of that output's largest value."""
    worst = 0.0
    for name, old in before.items():
        new = after[name]
        if not isinstance(old, np.ndarray):
            continue
        if old.shape != new.shape or (old.dtype not in FLOATS and not np.array_equal(old, new)):
            return np.inf
        if old.dtype in FLOATS:
            finite = np.isfinite(old)
            if not np.array_equal(old[~finite], new[~finite], equal_nan=True):
                return np.inf
            a, b = old[finite].astype(np.float64), new[finite].astype(np.float64)
            difference = np.abs(np.nan_to_num(a - b, nan=np.inf)).max(initial=0)
            worst = max(worst, difference / max(np.abs(a).max(initial=0), 1e-30))
    return float(worst)
