"""Adding reverse-mode gradients or forward-mode tangents to a model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import onnx

from ..compile.file import FileTarget
from ..compile.target import Compiled, Graph, Purpose, Target, compile
from ..errors import UsageError
from ..files.model import Model
from ..files.reader import ModelLike, load
from ..graph.builder import Builder
from ..graph.garbage import collector_paused
from ..graph.names import Patterns, quoted
from ..graph.types import type_from_proto
from ..graph.values import Tensor
from ..model.weights.detaches import StopGradient
from ..objectives.named import LossLike, as_losses
from .traced import Traced, trace


@dataclass(frozen=True)
class Differentiated:
    """A model with derivatives, and the names that they were given."""

    compiled: Compiled
    values: list[str]  # the outputs that are not derivatives
    fed: dict[str, str]  # a value's name -> the input that takes its seed or tangent
    derivatives: dict[str, str]  # a value's name -> the output that holds its derivative

    @property
    def model(self) -> Model:
        return self.compiled.model


def add_gradients(
    model: ModelLike,
    *,
    of: Patterns | None = None,
    wrt: Patterns | None = None,
    loss: LossLike | None = None,
    seed: str = "input",
    ties: str = "split",
    weights_as_inputs: bool = False,
    stop_gradient: StopGradient = None,
) -> onnx.ModelProto:
    """Reverse mode: add an output `<name>_grad` for each value in `wrt`. See docs/gradients.md.

    Args:
        model: A path or an `onnx.ModelProto`. It is not changed.
        of: Names or globs of the outputs or inner values to differentiate. By default the float
            outputs.
        wrt: Names or globs of the inputs, weights or inner values to differentiate with respect to.
            By default the float inputs and the weights that train.
        loss: A loss to differentiate, as for `Trainer`. The graph gains the input `target` and the
            output `loss`.
        seed: With `"input"`, each value of `of` above rank 0 gains an input `<name>_seed`, its
            cotangent. With `"ones"`, the gradient is that of their sum.
        ties: How ReduceMax and ReduceMin treat tied elements: `"split"` shares the gradient among
            them, and `"all"` gives it to each.
        weights_as_inputs: Turns the weights in `wrt` into inputs of the graph.
        stop_gradient: Names or globs of values that pass no gradient on, beside the stops that the
            exporter recorded. False ignores those, and gives the file's own derivative.

    Returns:
        A new model.
    """
    traced = trace(load(model), wrt, ties, stop_gradient=stop_gradient)
    return reverse(traced, of, loss, seeding(seed), weights_as_inputs).model.to_proto()


def add_tangents(
    model: ModelLike,
    *,
    of: Patterns | None = None,
    wrt: Patterns | None = None,
    ties: str = "split",
    stop_gradient: StopGradient = None,
) -> onnx.ModelProto:
    """Forward mode: add inputs `<name>_tangent` for `wrt`, and outputs of that form for `of`.

    Args:
        model: A path or an `onnx.ModelProto`. It is not changed.
        of: Names or globs of the outputs or inner values to differentiate. By default the float
            outputs.
        wrt: Names or globs of the inputs, weights or inner values to differentiate with respect to.
            By default the float inputs.
        ties: How ReduceMax and ReduceMin treat tied elements: `"split"` shares the gradient among
            them, and `"all"` gives it to each.
        stop_gradient: Names or globs of values that pass no gradient on, beside the stops that the
            exporter recorded. False ignores those, and gives the file's own derivative.

    Returns:
        A new model.
    """
    traced = trace(load(model), wrt, ties, weights_too=False, stop_gradient=stop_gradient)
    return forward(traced, of).model.to_proto()


def seeding(seed: str) -> Callable[[str], bool] | None:
    if seed not in ("input", "ones"):
        raise UsageError(f"seed must be 'input' or 'ones', not {seed!r}")
    return None if seed == "input" else lambda _: False


@collector_paused()
def reverse(
    traced: Traced,
    of: Patterns | None,
    loss: LossLike | None = None,
    takes_seed: Callable[[str], bool] | None = None,
    weights_as_inputs: bool = False,
    expose: bool = False,
    target: Target | None = None,
) -> Differentiated:
    """By default, values above rank 0 take seeds. With `expose`, all of `of` become outputs.

    Once `takes_seed` picks a value, those that it does not pick add no gradient.
    Without a `target`, the graph is for a file.
    """
    op, interface = traced.engine.op, traced.interface
    chosen = traced.chosen(of) if loss is None else _attach_loss(traced, of, loss)
    if expose:
        interface.outputs |= chosen
    values = list(interface.outputs)

    fed = {
        name: traced.names.claim(f"{name}_seed")
        for name in chosen
        if (takes_seed(name) if takes_seed else not _is_scalar(traced, name))
    }
    with _on_copies(traced, chosen):
        seeds = [
            (
                traced.values[name],
                _new_input(traced, name, fed[name])
                if name in fed
                else _ones_like(op, traced.values[name]),
            )
            for name in (fed if takes_seed and fed else chosen)
        ]
        found = traced.engine.pull_back(seeds, list(traced.wrt.values()))
    derivatives = _new_outputs(traced, traced.wrt, found, "grad")
    if weights_as_inputs:
        stored = {name: x for name, x in traced.wrt.items() if x.stored is not None}
        interface.inputs |= stored
        interface.defaults -= set(stored)
    return Differentiated(_compiled(traced, target or FileTarget()), values, fed, derivatives)


@collector_paused()
def forward(traced: Traced, of: Patterns | None) -> Differentiated:
    """Forward mode, by differentiating the reverse graph with respect to its seeds.

    That graph is linear in the seeds, so this transposes it.
    """
    op, engine = traced.engine.op, traced.engine
    chosen, values = traced.chosen(of), list(traced.interface.outputs)
    fed = {name: traced.names.claim(f"{name}_tangent") for name in traced.wrt}
    with _on_copies(traced, chosen):
        chosen = {name: traced.values[name] for name in chosen}
        seeds = [op.distinct(op.zeros_like(y)) for y in chosen.values()]
        cotangents = engine.pull_back(
            zip(chosen.values(), seeds, strict=True), list(traced.wrt.values())
        )
    tangents = [_new_input(traced, name, given) for name, given in fed.items()]
    pairs = [(g, tangent) for g, tangent in zip(cotangents, tangents, strict=True) if g is not None]
    with engine.copied([g for g, _ in pairs], seeds) as copy:
        found = engine.pull_back([(copy(g), tangent) for g, tangent in pairs], seeds)
    derivatives = _new_outputs(traced, chosen, found, "tangent")
    return Differentiated(_compiled(traced, Target()), values, fed, derivatives)


def _compiled(traced: Traced, target: Target) -> Compiled:
    graph = Graph(traced.engine.op, traced.interface, Purpose.DERIVATIVES, source=traced.model)
    return compile(graph, target)


@contextlib.contextmanager
def _on_copies(traced: Traced, chosen: Iterable[str]) -> Iterator[None]:
    """One pass of the engine. From here on, every name means the copy that the pass works on."""
    outputs, wrt = traced.interface.outputs, list(traced.wrt.values())
    needed = [*outputs.values(), *(traced.values[name] for name in chosen), *wrt]
    with traced.engine.copied(needed, wrt) as copy:
        traced.values = {name: copy(x) for name, x in traced.values.items()}
        for named in (outputs, traced.wrt):
            named.update({name: copy(x) for name, x in named.items()})
        yield


def _ones_like(op: Builder, y: Tensor) -> Tensor:
    if y.type.sequence:
        return op.map_sequences(lambda element: op.full_like(element, 1), y)
    return op.full_like(y, 1)


def _is_scalar(traced: Traced, name: str) -> bool:
    known, declared = traced.values[name].type, traced.interface.declared.get(name)
    if known.shape is None and declared is not None:
        known = type_from_proto(declared.type)
    return known.shape == () and not known.sequence


def _attach_loss(traced: Traced, of: Patterns | None, loss: LossLike) -> dict[str, Tensor]:
    on = [] if of is None else list(traced.chosen(of))
    if len(on) > 1:
        raise UsageError(
            f"a loss is on one value, but `of` gives {quoted(on)}: pass a Loss for each"
        )
    total, interface = traced.loss(as_losses(loss, next(iter(on), None))), traced.interface
    is_own = loss == "loss" and "loss" in interface.outputs and traced.values["loss"].shape == ()
    name = "loss" if is_own else traced.names.claim("loss")
    interface.outputs.setdefault(name, total)
    traced.values = {**traced.values, name: interface.outputs[name]}
    return {name: interface.outputs[name]}


def _new_input(traced: Traced, of: str, name: str) -> Tensor:
    op, like = traced.engine.op, traced.values[of]
    own_type = replace(like.type, optional=False)
    given = traced.interface.inputs[name] = op.placeholder(own_type, name)
    traced.interface.declare_like(name, of)
    if like.static_shape is not None or like.type.sequence or like.type.optional:
        return given
    # Nothing checks a dynamic axis, and a wrong size would broadcast into a wrong gradient.
    unchecked = op.distinct(given, own_type.with_fresh_symbols())
    with op.named(name):
        complaint = f"'{name}' does not have the shape of '{of}'"
        return op.assume(op.with_shape_checked(unchecked, op.Shape(like), complaint), like)


def _new_outputs(
    traced: Traced, values: dict[str, Tensor], found: list[Tensor | None], suffix: str
) -> dict[str, str]:
    op, names = traced.engine.op, {}
    for (of, x), derivative in zip(values.items(), found, strict=True):
        name = names[of] = traced.names.claim(f"{of}_{suffix}")
        with op.named(name):
            result = op.zeros_like(x) if derivative is None else derivative
            traced.interface.outputs[name] = op.assume(result, x)
        traced.interface.declare_like(name, of)
    return names
