"""Dropout, and the random draws that a branch or loop must save rather than repeat."""

from collections.abc import Mapping

import numpy as np

from onnxgrad.rulekit import (
    Body,
    Builder,
    Cotangents,
    Mode,
    Node,
    Outputs,
    RuleSet,
    Site,
    Tensor,
    UnsupportedError,
    is_random,
)

rules = RuleSet()


def _may_drop(node: Node) -> bool:
    training = node.inputs[2] if len(node.inputs) > 2 else None
    return training is not None and (training.const is None or bool(training.const))


rules.declare("Dropout", random=_may_drop, settings=(1, "a setting of Dropout"), structural=True)


@rules.mode("Dropout")
def dropout_in_mode(
    op: Builder,
    x: Tensor,
    ratio: Tensor | None = None,
    switch: Tensor | None = None,
    *,
    seed: int | None,
    mode: Mode,
    site: Site,
) -> Outputs:
    """The trainer's own seed takes the place of the node's."""
    if mode.noise is None or not (_may_drop(site.node) if mode.training is None else mode.training):
        return [x, op.full_like(x, 1, bool)]
    dropped = op.constant(0.5) if ratio is None else op.cast(ratio, np.float32)
    if mode.training is None and switch is not None:
        dropped *= op.cast(switch, np.float32)
    kept = op.assume(mode.noise.uniform(op.Shape(x)) >= dropped, x)
    return [x * (op.cast(kept, x.dtype) * op.cast(1 / (1 - dropped), x.dtype)), kept]


@rules.vjp("Dropout", note="in both modes; the forward mask is reused")
def dropout(
    op: Builder,
    g: Tensor,
    y: Tensor,
    x: Tensor,
    ratio: Tensor | None = None,
    training: Tensor | None = None,
    *,
    seed: int | None,
    site: Site,
) -> Cotangents:
    if training is None or not is_random(site.node):
        return g
    if len(site.node.outputs) == 2:
        mask = site.node.outputs[1]
    else:
        kept, mask = op.emit("Dropout", x, ratio, training, seed=seed, outputs=2)
        op.replace(y, kept)
    dropped = op.constant(0.5, g.dtype) if ratio is None else op.cast(ratio, g.dtype)
    return op.keep(op.assume(mask, x), g / (1 - dropped * op.cast(training, g.dtype)))


def random_nodes(body: Body) -> list[Node]:
    def holds_any(inner: Body) -> bool:
        return any(is_random(n) or any(map(holds_any, n.bodies)) for n in inner.nodes)

    if any(holds_any(inner) for node in body.nodes for inner in node.bodies):
        raise UnsupportedError("random operators in a nested branch or loop cannot be saved")
    drawing = [node for node in body.nodes if is_random(node)]
    read = {x for node in body.nodes for x in node.sources} | set(body.outputs)
    if any(y in read for node in drawing for y in node.outputs[1:] if y.name):
        raise UnsupportedError("the mask of a Dropout in its body is used elsewhere")
    return drawing


def draw(op: Builder, node: Node, inputs: list[Tensor | None]) -> Tensor:
    """The random part of a node's result. For Dropout, that is the factor of each element."""
    if node.op_type == "Dropout" and inputs[0] is not None:
        inputs = [op.full_like(inputs[0], 1), *inputs[1:]]
    return op.repeat(node, inputs)[0]


def apply_draws(
    op: Builder, node: Node, inputs: list[Tensor | None], draws: Mapping[Node, Tensor]
) -> list[Tensor] | None:
    """The outputs of a random node, given what was drawn for it."""
    if node not in draws:
        return None
    if node.op_type == "Dropout" and inputs[0] is not None:
        factor = op.assume(op.distinct(draws[node]), inputs[0])
        return [inputs[0] * factor, factor > 0][: len(node.outputs)]
    return [draws[node]]


def replay_drawing(
    op: Builder, body: Body, outputs: list[Tensor], given: Mapping[Tensor, Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Build the body again. Returns `outputs`, and the draw of each of its random nodes."""
    drawing, draws = set(random_nodes(body)), {}

    def intercept(node: Node, inputs: list[Tensor | None]) -> list[Tensor] | None:
        if node in drawing:
            draws[node] = draw(op, node, inputs)
        return apply_draws(op, node, inputs, draws)

    return op.replay(body.nodes, outputs, given, intercept), list(draws.values())
