"""Tracing an objective, the user's own or a named loss, into the form that a step is built from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ..convert.exporter import Interface, interface_of
from ..errors import notify
from ..graph.names import quoted
from ..graph.types import Type
from ..graph.values import Node, Tensor
from ..model.networks import Network, master_dtype
from .attacher import Attacher, Labels, Target
from .batch import Form, RowAxis, TracedBatch
from .calls import CallableModel, Result
from .lookups import Models
from .means import Term, terms_of, values_read_from
from .named import Loss
from .recorder import Recorder
from .row_weights import SAMPLE_WEIGHT, RowWeights
from .user_code import Place, as_objective

ObjectiveFunction: TypeAlias = Callable[[Any, Any, Any], Any]

LOSS = "loss"


@dataclass
class Objective:
    """A graph from a batch to the loss, in which each model call is still one node.

    Nothing changes it. Every session and exported file gets a copy, with the calls filled in.
    """

    op: Recorder
    interface: Interface  # the batch's inputs, and any model outputs to give beside the loss
    figures: dict[str, list[Term]]  # the loss, and then the metrics
    from_batch: set[Tensor]  # what changes with the batch's arrays, not counting single numbers
    from_values: set[Tensor]  # what changes with its numbers, and not only with its sizes
    place: Place | None = None  # where the user's function returned
    evaluated_only: dict[str, list[Term]] = field(default_factory=dict)
    targets: dict[str, Target] = field(default_factory=dict)  # the inputs that named losses added
    predictions: list[str] = field(default_factory=list)  # the values that they read
    built_in: bool = False  # whether none of it is the user's code
    labels: list[Labels] = field(default_factory=list)
    checks_labels: bool = True  # whether a run stops by itself on a label that is out of range
    rows_are_sequences: bool = False  # a language model's: first in every array, and in any order
    is_own_loss: bool = False  # whether the loss is just the model's output `loss`

    @property
    def types(self) -> dict[str, Type]:
        return {name: x.type for name, x in self.interface.inputs.items()}

    def nodes(self, op_type: str) -> list[Node]:
        return [node for node in self.op.deferred if node.op_type == op_type]


def trace_losses(
    network: Network, losses: Sequence[Loss], weighed: Mapping[str, RowAxis] | None = None
) -> Objective:
    """The objective of named losses: one call of the model, and a target for each.

    With `weighed`, the place of each array's rows, it also takes a weight for each row.
    """
    op, model = Recorder(master_dtype([network])), network.model
    interface = interface_of(op, model)
    own = dict(interface.inputs)
    result = Result(op, "", network, own, original=False)
    weights = None if weighed is None else RowWeights(op, own, weighed, master_dtype([network]))
    attacher = Attacher(op, model, result, interface, model.taken_names(), weights)
    loss = attacher.attach(losses)
    if weights:
        interface.inputs[SAMPLE_WEIGHT] = weights.input
        attacher.targets[SAMPLE_WEIGHT] = Target("", None)
    objective = split_into_terms(op, interface, {LOSS: loss})
    interface.outputs = dict(result)
    objective.targets, objective.predictions = attacher.targets, attacher.predictions
    objective.built_in = not any(callable(loss.kind) for loss in losses)
    objective.labels = attacher.labels
    objective.checks_labels = not any(callable(loss.kind) and loss.takes_labels for loss in losses)
    objective.is_own_loss = not weights and [(loss.kind, loss.weight) for loss in losses] == [
        (LOSS, 1)
    ]
    objective.evaluated_only = {"accuracy": [attacher.accuracy]} if attacher.accuracy else {}
    return objective


def trace_function(
    networks: Mapping[str, Network], function: ObjectiveFunction, forms: Mapping[str, Form]
) -> Objective:
    op = Recorder(master_dtype(networks.values()), gives_all_outputs=True)
    batch = TracedBatch(op, forms)
    models = {key: CallableModel(op, key, network, batch) for key, network in networks.items()}
    returned, place = as_objective(op, function, models.get("") or Models(models), batch)
    scalars = _scalars(op, returned, place)
    inputs = batch.inputs
    if SAMPLE_WEIGHT in forms and SAMPLE_WEIGHT not in inputs:
        raise place.error(
            f"the batch holds '{SAMPLE_WEIGHT}', which the objective does not read: take its losses"
            " with reduction='none', and return (losses * weights).sum() / weights.sum()"
        )
    if unread := [name for name in forms if name not in inputs]:
        notify(f"the objective does not read {quoted(unread)}, which the batch holds")
    objective = split_into_terms(op, Interface(inputs), scalars)
    objective.place = place
    return objective


def _scalars(op: Recorder, returned: Any, place: Place) -> dict[str, Tensor]:
    named = dict(returned) if isinstance(returned, Mapping) else {LOSS: returned}
    if LOSS not in named:
        raise place.error(
            f"the objective returns {quoted(named) or 'an empty dict'}, but no 'loss'"
        )
    scalars = {}
    for name, y in {LOSS: named[LOSS], **named}.items():
        what = "the objective's loss" if name == LOSS else f"the metric {name!r}"
        if not isinstance(name, str) or name == "epoch" or name.startswith("val_"):
            raise place.error(f"{what} needs another name: `fit` uses 'epoch' and 'val_...' itself")
        if not isinstance(y, Tensor) or y.tracer is not op:
            raise place.error(f"{what} must be a scalar tensor made in this call, not {y!r}")
        if y.shape is None or any(size != 1 for size in y.shape) or y.type.sequence:
            shape = "an unknown shape" if y.shape is None else f"shape {list(y.shape)}"
            raise place.error(f"{what} must be a scalar, and has {shape}: take its .mean()")
        if name == LOSS and not y.is_float:
            raise place.error(f"{what} is {y.dtype}, and only a float has a gradient")
        scalars[name] = y if y.is_float else y.astype(float)
    return scalars


def split_into_terms(
    op: Recorder, interface: Interface, scalars: Mapping[str, Tensor]
) -> Objective:
    op.meanings.clear()  # they hold on to a trace of each model, and so to its weights
    weighted = [y for node in op.deferred if node.op_type != "Form" for y in node.outputs]
    from_weights = values_read_from(op, weighted, scalars.values(), sizes_too=False)
    arrays = [x for x in interface.inputs.values() if x.shape != ()]
    from_batch = values_read_from(op, arrays, scalars.values(), sizes_too=True)
    figures = {name: terms_of(y, from_batch, from_weights) for name, y in scalars.items()}
    parts = [x for terms in figures.values() for term in terms for x in term.tensors]
    reach = (values_read_from(op, arrays, parts, too) for too in (True, False))
    return Objective(op, interface, figures, next(reach), next(reach))
