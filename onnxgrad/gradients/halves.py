"""A graph with derivatives as two sessions, so that seeds can come after the forward pass."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ..compile.target import Graph, Purpose, Target, run_passes
from ..convert.detours import DETOURS, take_detours
from ..convert.exporter import Interface, export
from ..files.model import Model
from ..graph.builder import Builder
from ..graph.names import Names
from ..graph.traits import is_random
from ..graph.types import UNKNOWN
from ..graph.values import Node, Tensor, ancestors, with_nested
from ..runtime.frozen import with_frozen_inputs
from ..runtime.session import Session


class Halves:
    """The first half gives `values`, and saves what the second needs to give `derivatives`."""

    def __init__(
        self,
        op: Builder,
        given: Interface,
        values: Sequence[Tensor],
        seeds: Sequence[Tensor],
        derivatives: Sequence[Tensor],
        target: Target,
        threads: int | None,
        many_seeds: bool = False,
        weights: Collection[str] = (),
    ) -> None:
        """`given` has the inputs, of which `weights` are no part of a batch.

        For `many_seeds`, the first half does all that no seed goes into. Otherwise it does only
        what the values need, which saves less.
        """
        names = Names(given.inputs)

        def named(stem: str, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
            return {names.claim(f"onnxgrad/{stem}"): x for x in tensors}

        early, fed = named("value", values), named("seed", seeds)
        late = named("derivative", derivatives)
        op.drop_stand_ins()
        whole = Interface(given.inputs | fed, early | late, defaults=given.defaults)
        graph, provider = Graph(op, whole, Purpose.DERIVATIVES, [*weights, *fed]), target.provider
        run_passes(graph, target)
        take_detours(op, ancestors(whole.outputs.values(), op.scope), DETOURS)  # before the cut

        nodes = ancestors(whole.outputs.values(), op.scope)
        wanted = nodes if many_seeds else ancestors(values, op.scope)
        made_first = _made_first(nodes, set(wanted), given.inputs.values(), seeds)
        second = ancestors(derivatives, op.scope, made_first)
        read = dict.fromkeys([*(x for node in second for x in node.sources), *derivatives])
        saved = named("saved", (x for x in read if x in made_first))
        for x in saved.values():
            x.name = None  # an output that the file leaves out has an empty name
        reread = {name: x for name, x in given.inputs.items() if x in read}

        def start(
            inputs: dict[str, Tensor], outputs: dict[str, Tensor], by: Model | None
        ) -> Session:
            model = export(op, Interface(inputs, outputs, defaults=given.defaults))
            model, frozen = with_frozen_inputs(model, provider, but_for=given.defaults)
            return Session(model, provider, threads, frozen=frozen, guard=by)

        # The name of a node whose draws no other run would repeat.
        self.draws = next((node.name for node in with_nested(nodes) if is_random(node)), None)
        self._values, self._saved, self._seeds, self._reread = [*early], [*saved], [*fed], [*reread]
        self._first = start(given.inputs, early | saved, graph.guard)
        self._second = start(reread | saved | fed, late, None) if late else None

    def first(self, inputs: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
        """The values, and what is saved."""
        results = self._first.run(inputs)
        return [results[name] for name in self._values], [results[name] for name in self._saved]

    def second(
        self, inputs: Mapping[str, Any], saved: Sequence[Any], seeds: Sequence[Any]
    ) -> list[Any]:
        if self._second is None:
            return []
        feeds = {name: inputs[name] for name in self._reread if name in inputs}
        feeds.update(zip([*self._saved, *self._seeds], [*saved, *seeds], strict=True))
        return list(self._second.run(feeds).values())


def _made_first(
    nodes: Sequence[Node],
    wanted: Collection[Node],
    inputs: Iterable[Tensor],
    seeds: Iterable[Tensor],
) -> set[Tensor]:
    """The values that the forward session passes to the backward one.

    Values that depend only on stored data are computed in both, since onnxruntime folds them.
    """
    varying, seeded, first = set(inputs), set(seeds), set[Tensor]()
    for node in nodes:
        sources, draws = node.sources, any(map(is_random, with_nested([node])))
        outputs = [y for y in node.outputs if y.node is node]
        if not seeded.isdisjoint(sources):
            seeded.update(outputs)
        elif draws or not varying.isdisjoint(sources):
            varying.update(outputs)
            measures = node.operator in ("Shape", "Size") and sources[0] in first
            if draws or ((node in wanted or measures) and all(map(_fits_numpy, outputs))):
                first.update(outputs)
    return first


def _fits_numpy(x: Tensor) -> bool:
    return x.dtype != UNKNOWN and x.dtype.isbuiltin == 1
