"""A model and its derivatives as functions of arrays, for a framework with its own autograd.

Every function takes the same first arguments: the inputs, the weights, the running statistics, and
a number that all random draws follow from. So running one again gives the same result.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...autodiff.backward import Engine, check_ties
from ...autodiff.noise import Noise
from ...compile.targets import target_for
from ...convert.exporter import Interface
from ...errors import UsageError
from ...graph.builder import Builder
from ...graph.garbage import collector_paused
from ...graph.names import Names
from ...graph.types import FLOAT32, HALVES, INT64, Type, type_from_proto
from ...graph.values import Tensor
from ...model.networks import BoundNetwork, Network, master_dtype
from ..halves import Halves
from .lone_networks import in_memory
from .modes import switches_of

_MOST_PROGRAMS = 8


class Settings(NamedTuple):
    provider: str
    tf32: bool
    threads: int | None
    ties: str


class Pullback(NamedTuple):
    """From seeds for some of a function's results to gradients in some of its arguments."""

    of: tuple[int, ...]
    wrt: tuple[int, ...]


class Function(NamedTuple):
    """The model, which gives its outputs, or a pullback of a function.

    A pullback takes that function's arguments and then its seeds.
    """

    training: bool
    pullbacks: tuple[Pullback, ...] = ()

    def pulled_back(self, pullback: Pullback) -> Function:
        return Function(self.training, (*self.pullbacks, pullback))


class Program(NamedTuple):
    """A function in its first half, and perhaps one pullback of it in the second."""

    halves: Halves
    names: list[str]  # of the function's arguments
    floats: tuple[int, ...]  # which results can be differentiated
    reached: list[int]  # the arguments that the pullback gives gradients in
    updates: list[str]  # the statistics whose next values follow the results
    is_noisy: bool  # whether it reads the number for random draws

    def run(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return self.halves.first(dict(zip(self.names, arguments, strict=True)))

    def gradients(
        self, arguments: Sequence[Any], saved: Sequence[Any], seeds: Sequence[Any]
    ) -> list[Any]:
        return self.halves.second(dict(zip(self.names, arguments, strict=True)), saved, seeds)


class CallableModel:
    """It holds no values that change, so copies of a module can share one."""

    def __init__(self, network: Network, outputs: list[str], settings: Settings) -> None:
        check_ties(settings.ties)
        self.network, self.outputs, self._settings = network, outputs, settings
        self._target = target_for(settings.provider, settings.tf32)
        self.dtype, self.switches = master_dtype([network]), switches_of(network)
        self.inputs = {x.name: _widened(type_from_proto(x.type)) for x in network.model.inputs}
        self.program = functools.lru_cache(_MOST_PROGRAMS)(self._program)
        # Which results get seeds is known only afterwards. Those of last time are the best guess.
        self.last_seeded: dict[tuple[Function, tuple[int, ...]], tuple[int, ...]] = {}

    def __deepcopy__(self, _: object) -> CallableModel:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return CallableModel, (in_memory(self.network), self.outputs, self._settings)

    @collector_paused()
    def _program(self, function: Function, pullback: Pullback | None) -> Program:
        if function.training and self.switches.obstacle:
            raise UsageError(
                f"{self.switches.obstacle}, so it cannot be in training mode: call eval()"
            )
        op, target = Builder(), self._target
        engine = Engine(op, self._settings.ties, target.device)
        key = op.placeholder(Type(INT64, ()))
        noise = Noise(op, 0, [key])
        network = replace(self.network, training_mode=self.switches.mode_for(function.training))
        bound = BoundNetwork(engine, network, self.dtype, noise)
        inputs = {name: op.placeholder(of, name) for name, of in self.inputs.items()}
        values = bound(inputs)
        results = [values[name] for name in self.outputs]
        for name, x in [*inputs.items(), *zip(self.outputs, results, strict=True)]:
            if x.type.sequence or x.type.optional or x.type.opaque:
                hint = "" if name in inputs else ": choose others with `outputs`"
                raise UsageError(f"a module takes and gives plain tensors, unlike '{name}'{hint}")

        floats = tuple(index for index, y in enumerate(results) if y.is_float)
        updates = [] if function.pullbacks else list(bound.mode.updated)
        results += [bound.next_statistics[name] for name in updates] if updates else []
        arguments = [*inputs.values(), *bound.state.values(), key]
        for earlier in function.pullbacks:
            _, seeds, found = _pulled_back(engine, results, arguments, earlier)
            results = list(found.values())
            arguments, floats = arguments + seeds, tuple(range(len(results)))
        results, seeds, found = _pulled_back(engine, results, arguments, pullback)

        names = Names()
        given = Interface({names.claim(x.name or "onnxgrad/argument"): x for x in arguments})
        gradients, threads, held = list(found.values()), self._settings.threads, bound.state
        halves = Halves(op, given, results, seeds, gradients, target, threads, weights=held)
        return Program(halves, list(given.inputs), floats, list(found), updates, noise.used)


def _widened(of: Type) -> Type:
    """Half precision is computed as float32."""
    return replace(of, dtype=FLOAT32) if of.dtype in HALVES else of


def _pulled_back(
    engine: Engine, results: list[Tensor], arguments: list[Tensor], pullback: Pullback | None
) -> tuple[list[Tensor], list[Tensor], dict[int, Tensor]]:
    """The results as the pass computes them, its seeds, and the gradients that it reaches."""
    if pullback is None:
        return results, [], {}
    op, wrt = engine.op, [arguments[index] for index in pullback.wrt]
    with engine.copied(results, wrt) as copy:
        results = [copy(y) for y in results]
        seeded = [results[index] for index in pullback.of]
        seeds = [op.placeholder(y.type) for y in seeded]
        found = engine.pull_back(zip(seeded, seeds, strict=True), wrt)
    pairs = zip(pullback.wrt, found, strict=True)
    return results, seeds, {index: g for index, g in pairs if g is not None}
