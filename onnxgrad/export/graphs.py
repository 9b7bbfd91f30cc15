"""The step graph as train.onnx and eval.onnx, and its models as predict.onnx. See docs/formats.md."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx

from ..autodiff.backward import Engine
from ..compile.file import FileTarget
from ..compile.target import Graph, Purpose, compile
from ..convert.exporter import Interface, interface_of
from ..engine.optim.update import GRADIENT, WEIGHT, Scalars
from ..engine.step import Step, StepGraph
from ..files.model import Model
from ..graph.builder import Builder
from ..graph.delays import zero_after
from ..graph.names import Names
from ..graph.types import INT64, Array, Type
from ..graph.values import Tensor
from ..model.networks import BoundNetwork, as_declared
from ..objectives.objective import LOSS
from .descriptions import Indices, described, kept_off_webgpu, mark_for_webgpu, mark_of
from .manifests import EVAL, PREDICT, TRAIN

_LARGE_WEIGHT = 2**16  # elements; holding a smaller gradient costs less than the wait


class Exported(NamedTuple):
    graphs: dict[str, Model]  # by file name
    state: dict[str, Array]
    manifest: dict[str, Any]


def exported(
    step: Step,
    values: Mapping[str, Array],
    slots: Mapping[str, Mapping[str, Array]],
    steps_made: int,
    first_rate: float,
) -> Exported:
    indices = _indices_of(step)
    graph = StepGraph(step)
    op, interface, names = graph.op, graph.interface, _names_in_use(step, graph)
    figures = {name: _name_for(name, step, names) for name in graph.figures}
    loss, gradients = graph.gradients()
    count, rate = op.placeholder(Type(INT64, ())), op.placeholder(Type(step.dtype, ()))
    for counter, value in zip(op.counters, (count, op.scalar(0)), strict=True):
        op.replace(counter, value)
    is_clipped = any(cohort.update.clip_norm is not None for cohort in step.cohorts)
    early_norm = op.Sqrt(graph.squared_norm(gradients.values())) if is_clipped else None
    given = Scalars(count, rate, early_norm)

    step_name, rate_name = names.claim("step"), names.claim("learning_rate")
    interface.inputs |= {step_name: count, rate_name: rate}
    state = dict(values)
    state[step_name] = np.array(steps_made, INT64)
    state[rate_name] = np.array(first_rate, step.dtype)
    updates = {weight: cohort.update for cohort in step.cohorts for weight in cohort.weights}
    successors: dict[str, Tensor] = {}
    for weight, g in gradients.items():
        # A browser's WebGPU build has no float64, not even on the CPU.
        update = replace(updates[weight], scalar_type=step.dtype)
        own = {slot: names.claim(f"{weight}.{slot}") for slot in update.optimizer.slots}
        for slot, name in own.items():
            interface.inputs[name], state[name] = (
                op.placeholder(graph.state[weight].type),
                slots[slot][weight],
            )
        own[WEIGHT] = weight
        old = {role: interface.inputs[name] for role, name in own.items()}
        scalars = given._replace(rate=_rate_of(rate, first_rate, update.optimizer.rate_after(0)))
        new = graph.updated(update, old | {GRADIENT: g}, scalars)
        successors |= {own[role]: y for role, y in new.items()}

    successors |= graph.next_statistics | {step_name: count + 1}
    feedback = {name: names.claim(f"{name}_next") for name in successors}
    interface.outputs = {figures[LOSS]: loss} | {
        feedback[name]: y for name, y in successors.items()
    }
    metrics = {name: output for name, output in figures.items() if name != LOSS}
    interface.outputs |= {output: graph.value(name) for name, output in metrics.items()}
    interface.outputs[norm := names.claim("gradient_norm")] = (
        _norm_beside_updates(graph, values, gradients, successors)
        if early_norm is None
        else early_norm
    )
    manifest: dict[str, Any] = {
        "batch": list(graph.batch),
        "loss": figures[LOSS],
        "state": feedback,
        "weights": list(graph.state),
        "learning_rate": rate_name,
        "gradient_norm": norm,
    } | ({"metrics": metrics} if metrics else {})
    prediction, of_prediction = _prediction(step)
    graphs = {
        TRAIN: _finished(op, interface, Purpose.TRAINING, step, indices, [count, rate]),
        EVAL: _evaluation(step, figures, indices),
        PREDICT: prediction,
    }
    manifest |= {
        "inputs": described(graphs[TRAIN], graph.batch),
        "predict": of_prediction,
        "limits": indices.limits,
        "graph_crc32": mark_of(graphs[TRAIN]),
        "webgpu_cpu_nodes": {file: kept_off_webgpu(model) for file, model in graphs.items()},
    }
    return Exported(graphs, state, manifest)


def _norm_beside_updates(
    graph: StepGraph,
    values: Mapping[str, Array],
    gradients: Mapping[str, Tensor],
    successors: Mapping[str, Tensor],
) -> Tensor:
    """Each large term waits for its weight's update, so that its gradient is freed at once.

    onnxruntime works out one output after the other, and would hold all gradients for the norm.
    It makes a node's younger input first, so the squares are summed before the update reuses `g`.
    """
    op, terms = graph.op, []
    for weight, g in gradients.items():
        waits = [successors[weight]] if values[weight].size >= _LARGE_WEIGHT else []
        terms.append(zero_after(op, waits, g.dtype) + graph.squared_norm([g]))
    return op.Sqrt(op.Sum(*terms))


def _indices_of(step: Step) -> Indices:
    graph, indices = StepGraph(step, training=False, plain=True), Indices(step.objective.labels)
    indices.add(graph.op, graph.batch, [graph.sums_and_counts(), *graph.outputs.values()])
    return indices


def _finished(
    op: Builder,
    interface: Interface,
    purpose: Purpose,
    step: Step,
    indices: Indices,
    scalars: Sequence[Tensor] = (),
) -> Model:
    target = FileTarget(step.target, [partial(mark_for_webgpu, indices, scalars)])
    return compile(Graph(op, interface, purpose, source=_source(step)), target).model


def _rate_of(given: Tensor, first: float, own: float) -> Tensor:
    """A client that changes `learning_rate` changes each group's rate in proportion."""
    return given if own == first else given * (own / first)


def _names_in_use(step: Step, graph: StepGraph) -> Names:
    """eval.onnx also gives the outputs of a named loss's model, so their names are kept free."""
    return Names([*graph.interface.inputs, *step.objective.interface.outputs])


def _name_for(figure: str, step: Step, names: Names) -> str:
    return figure if figure == LOSS and step.objective.is_own_loss else names.claim(figure)


def _evaluation(step: Step, figures: Mapping[str, str], indices: Indices) -> Model:
    graph = StepGraph(step, training=False)
    outputs = graph.interface.outputs = {
        output: graph.value(name) for name, output in figures.items()
    }
    if graph.outputs:
        for name, y in as_declared(graph.op, _source(step), graph.outputs).items():
            outputs.setdefault(name, y)
    return _finished(graph.op, graph.interface, Purpose.EVALUATION, step, indices)


def _prediction(step: Step) -> tuple[Model, dict[str, Any]]:
    """As `Trainer.predict`: several models share an input of one name, unless its types differ."""
    op, interface = Builder(), Interface()
    engine, networks = Engine(op, device=step.target.device, quiet=True), step.networks.values()
    forms: dict[str, set[bytes]] = defaultdict(set)
    for entry in (entry for network in networks for entry in network.model.inputs):
        forms[entry.name].add(entry.type.SerializeToString())
    weights: dict[str, Tensor] = {}
    for network in networks:
        own, inputs = interface_of(op, network.model), {}
        public = {n: n if len(forms[n]) == 1 else network.prefix + n for n in own.inputs}
        for name, x in own.inputs.items():
            inputs[name] = interface.inputs.setdefault(public[name], x)
        bound = BoundNetwork(engine, network, step.dtype, None, as_shipped=True)
        outputs = as_declared(op, network.model, bound(inputs))
        interface.outputs |= {network.prefix + name: y for name, y in outputs.items()}
        for name, entry in own.declared.items():
            full = public.get(name, network.prefix + name)
            interface.declared[full] = onnx.ValueInfoProto(name=full, type=entry.type)
        weights |= bound.state
    own_inputs, indices = list(interface.inputs), Indices(())
    indices.add(op, interface.inputs, interface.outputs.values())
    interface.inputs |= weights
    interface.declared = {n: x for n, x in interface.declared.items() if n not in weights}
    model = _finished(op, interface, Purpose.PREDICTION, step, indices)
    return model, {
        "inputs": described(model, own_inputs),
        "outputs": model.outputs,
        "limits": indices.limits,
    }


def _source(step: Step) -> Model:
    """The model whose metadata the graphs carry, and all files that must not be overwritten."""
    models = [network.model for network in step.networks.values()]
    files = frozenset(file for model in models for file in model.files)
    return replace(models[0], files=files, external=any(model.external for model in models))
