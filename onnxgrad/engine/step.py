"""The step graph: from a batch and the state to the loss, the gradients and the next state.

The trainer runs it in stages or in one run, and export writes it. All three build it here.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..autodiff.recompute import gradients_by_recomputing
from ..compile.target import Target
from ..convert.exporter import Interface
from ..errors import UsageError, notify
from ..graph.names import Names, quoted
from ..graph.types import FLOAT64, DType, Symbol
from ..graph.values import Tensor
from ..model.networks import Network, master_dtype
from ..objectives.inliner import Inliner
from ..objectives.means import divided
from ..objectives.objective import LOSS, Objective
from ..rows.padding.packing import skip_padding
from .optim.groups import Cohort
from .optim.update import Scalars, Update

# A negative number stands for a size that varies, and is the same wherever that number is.
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Step:
    """Everything that decides what a step computes."""

    objective: Objective
    networks: Mapping[str, Network]
    cohorts: Sequence[Cohort]
    ties: str
    recompute: bool
    seed: int
    target: Target

    @cached_property
    def dtype(self) -> DType:
        return master_dtype(self.networks.values())

    @cached_property
    def weights(self) -> list[str]:
        return [n.prefix + name for n in self.networks.values() for name in n.weights]

    def reached_weights(self) -> list[str]:
        """Differentiate once, to report every problem now. Returns the weights that have a gradient."""
        graph = StepGraph(self, first=True)
        found = graph.differentiate()[1]
        reached = [name for name, g in found.items() if g is not None]
        if not reached:
            cause = f"the loss does not depend on any weight that trains ({quoted(self.weights)})"
            raise self.objective.place.error(cause) if self.objective.place else UsageError(cause)
        if skipped := [name for name, g in found.items() if g is None]:
            notify(f"the loss cannot reach {quoted(skipped)}, which will not train")
        asked = any(network.training_mode for network in self.networks.values())
        if asked and not (graph.is_random or graph.next_statistics):
            notify("training_mode changes nothing: the file has no Dropout or BatchNormalization")
        return reached


class StepGraph:
    """One copy of the step in a builder. With `shapes` it holds for those only, and is faster."""

    def __init__(
        self,
        step: Step,
        shapes: Shapes | None = None,
        training: bool = True,
        first: bool = False,
        plain: bool = False,
    ) -> None:
        """A `plain` one has all logits and positions at once, so that rows can be followed through it."""
        self._step, objective = step, step.objective
        seed = step.seed if training else None
        op = self.op = Inliner(
            objective, step.networks, seed, step.ties, step.target.device, first, not plain
        )
        self.interface = Interface(declared=dict(objective.interface.declared))
        symbols: dict[int, Symbol] = defaultdict(Symbol.fresh)
        for name, x in objective.interface.inputs.items():
            of = x.type.with_fresh_symbols()
            if shapes is not None and name in shapes:
                of = of.with_shape(size if size >= 0 else symbols[size] for size in shapes[name])
                self.interface.declared.pop(name, None)
            self.interface.inputs[name] = op.placeholder(of, name)
        self.batch = dict(self.interface.inputs)
        self.state = {n: x for network in op.networks.values() for n, x in network.state.items()}
        if clash := [name for name in self.batch if name in self.state]:
            raise UsageError(
                f"the batch's key {quoted(clash)} is the name of a weight: choose another"
            )
        self.interface.inputs |= self.state
        self.names = Names(self.interface.inputs)

        figures = objective.figures | ({} if training else objective.evaluated_only)
        outputs = {} if training else objective.interface.outputs
        wanted = [x for terms in figures.values() for term in terms for x in term.tensors]
        wanted += outputs.values()
        copies = dict(zip(wanted, op.inline(wanted, self.batch), strict=True))
        self.outputs = {name: copies[y] for name, y in outputs.items()}
        self.figures = {
            name: [term.mapped(copies.__getitem__) for term in terms]
            for name, terms in figures.items()
        }
        self.next_statistics = {
            name: y
            for network in op.networks.values()
            for name, y in network.next_statistics.items()
        }
        self.is_random = op.noise is not None and op.noise.used
        if step.target.skips_padding and not (first or plain):
            weights = [self.state[name] for name in step.weights]
            results = [*copies.values(), *self.next_statistics.values()]
            skip_padding(op.engine, results, weights if training else [])

    def value(self, name: str = LOSS, shares: Tensor | None = None) -> Tensor:
        """The loss or a metric. `shares` weighs its terms, where this is only a part of a batch."""
        op, dtype = self.op, self._step.dtype
        values = [op.cast(divided(term), dtype) for term in self.figures[name]]
        if shares is not None:
            values = [value * op.cast(shares[index], dtype) for index, value in enumerate(values)]
        return op.Sum(*values)

    def sums_and_counts(self) -> Tensor:
        """Of every term in `figures`, as a float64 matrix of two rows. No count is written as 1."""
        terms = list(itertools.chain(*self.figures.values()))
        counts = [self.op.constant(1) if t.count_of is None else t.count_of for t in terms]
        return self.as_vector([*(term.total for term in terms), *counts]).reshape(2, -1)

    def as_vector(self, scalars: Iterable[Tensor]) -> Tensor:
        return self.op.Concat(*(x.astype(FLOAT64).reshape(1) for x in scalars), axis=0)

    def differentiate(
        self, shares: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor | None]]:
        """The loss, and its gradient in each weight. `figures` and `next_statistics` then come
        from the same forward pass as these."""
        engine, loss = self.op.engine, self.value(LOSS, shares)
        wrt = [self.state[name] for name in self._step.weights]
        kept = [x for terms in self.figures.values() for term in terms for x in term.tensors]
        with engine.copied([loss, *kept, *self.next_statistics.values()], wrt) as copy:
            loss = copy(loss)
            self.next_statistics = {name: copy(y) for name, y in self.next_statistics.items()}
            self.figures = {
                name: [term.mapped(copy) for term in terms] for name, terms in self.figures.items()
            }
            if self._step.recompute:
                found = gradients_by_recomputing(engine, loss, wrt)
            else:
                found = engine.pull_back([(loss, self.op.full_like(loss, 1))], wrt)
        return loss, dict(zip(self._step.weights, found, strict=True))

    def gradients(self, shares: Tensor | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        """Like `differentiate`, with zeros for a weight in a branch that the shapes rule out."""
        loss, found = self.differentiate(shares)
        return loss, {
            n: self.op.zeros_like(self.state[n]) if g is None else g for n, g in found.items()
        }

    def squared_norm(self, gradients: Iterable[Tensor]) -> Tensor:
        return self.op.Sum(*(self.op.ReduceSumSquare(g, keepdims=0) for g in gradients))

    def updated(
        self, update: Update, old: Mapping[str, Tensor], given: Scalars
    ) -> dict[str, Tensor]:
        with self.op.named("update"):
            return update(self.op, old, given)
