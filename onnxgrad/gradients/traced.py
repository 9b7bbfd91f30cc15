"""A model traced for differentiation, with `of` and `wrt` resolved to values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..autodiff.backward import Engine
from ..autodiff.rewrites import named_by_gradient_nodes, rewrites_of, warn_of_unknown_opset
from ..convert.exporter import Interface, interface_of
from ..convert.importer import Importer
from ..errors import UsageError
from ..files.model import Model
from ..graph.builder import Builder
from ..graph.garbage import collector_paused
from ..graph.names import Names, Patterns, as_list, matches, spellings
from ..graph.tracer import ROUNDED
from ..graph.types import type_from_proto
from ..graph.values import Tensor, ancestors, with_nested
from ..model.weights.defaults import aliases_of, find_weights
from ..model.weights.detaches import StopGradient, find_stops, named_stops, stop_names
from ..objectives.attacher import Attacher
from ..objectives.named import Loss


@dataclass
class Traced:
    model: Model
    engine: Engine
    interface: Interface
    names: Names
    values: Mapping[str, Tensor]
    wrt: dict[str, Tensor]

    def chosen(self, of: Patterns | None) -> dict[str, Tensor]:
        """The values to differentiate."""
        if of is not None:
            known = spellings(
                [*self.model.outputs, *self.model.inner_values, *self.interface.inputs]
            )
            found = _matches_of(of, known, "output or inner value")
            return _floats(found, self.values)
        floats = {n: self.values[n] for n in self.model.scores if self.values[n].is_float}
        if not floats:
            raise UsageError("the model has no float output: name an inner value with `of`")
        return floats

    def loss(self, losses: Sequence[Loss]) -> Tensor:
        """As the trainer computes it, so a logarithm that the file rounds to infinity is finite."""
        op = self.engine.op
        for node in with_nested(ancestors(self.values.values(), op.scope)):
            if (meaning := node.outputs[0].meaning) and meaning.op_type == ROUNDED:
                op.replace(node.outputs[0], meaning.operands[0])
                op.revision += 1
        return Attacher(op, self.model, self.values, self.interface, self.names).attach(losses)


@collector_paused()
def trace(
    model: Model,
    wrt: Patterns | None,
    ties: str,
    device: str = "cpu",
    weights_too: bool = True,
    stop_gradient: StopGradient = False,
) -> Traced:
    """Read the model. Without `wrt`, choose its float inputs and, if asked, its weights.

    Unless `stop_gradient` is given, if only as None, derivatives are the file's own.
    """
    warn_of_unknown_opset(model)
    op, weights = Builder(), find_weights(model)
    engine = Engine(op, ties, device)
    interface = interface_of(op, model)
    if wrt is None:
        chosen = [name for name, x in interface.inputs.items() if x.is_float]
        chosen += [name for name, weight in weights.items() if weights_too and not weight.frozen]
        found = {name: [name] for name in chosen}
    else:
        candidates = [*interface.inputs, *model.stored, *model.inner_values]
        found = _matches_of(
            wrt, spellings(candidates, aliases_of(weights)), "input, weight or value"
        )
    wanted = {name for names in found.values() for name in names} | named_by_gradient_nodes(model)

    # The result may be differentiated again, so nothing is folded that could be a weight.
    variables = wanted | {
        name
        for name, weight in weights.items()
        if not weight.frozen or not (weight.structural or name in model.constant_nodes)
    }
    overridable = [x for x in model.proto.graph.input if x.name in model.stored]
    if model.proto.ir_version < 4:  # such files had to list their weights as inputs
        overridable = []
    variables |= {x.name for x in overridable}
    named = named_stops(stop_gradient, stop_names(model, aliases_of(weights)))
    stops = find_stops(model, named, recorded=stop_gradient is not False)
    pinned = wanted - set(model.stored)
    importer = Importer(op, model, variables, pinned, [rewrites_of(engine)], stops=stops)
    for entry in overridable:
        importer.tensor(entry.name).type = type_from_proto(entry.type)
    values = dict(importer.run(interface.inputs))
    values |= {name: importer.tensor(name) for name in wanted if name in model.stored}

    interface.defaults = {x.name for x in overridable}
    listed = (x.name for x in model.proto.graph.input)
    interface.inputs = {
        n: values[n] for n in listed if n in {*interface.inputs, *interface.defaults}
    }
    interface.outputs = {name: values[name] for name in model.outputs}
    resolved = _floats(found, values)
    if not resolved:
        raise UsageError("nothing to differentiate with respect to: name a value with `wrt`")
    return Traced(model, engine, interface, model.taken_names(), values, resolved)


def _matches_of(patterns: Patterns, known: Mapping[str, str], what: str) -> dict[str, list[str]]:
    return {pattern: matches(pattern, known, what) for pattern in as_list(patterns)}


def _floats(found: Mapping[str, list[str]], values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The float values among the matches. Each pattern must have one."""
    floats: dict[str, Tensor] = {}
    for pattern, names in found.items():
        own = {name: values[name] for name in names if name in values and values[name].is_float}
        if not own:
            kind = values[names[0]].dtype if names[0] in values else "not computed"
            raise UsageError(f"'{pattern}' is {kind}, and only float values have gradients")
        floats |= own
    return floats
