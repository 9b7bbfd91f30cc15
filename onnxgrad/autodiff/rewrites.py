"""What the rule table does to nodes while a model is read."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from ..convert.importer import Rewrite
from ..errors import UnsupportedError, notify
from ..files.model import Model, opsets_of
from ..files.structure import GRADIENT, names_in_gradient_node
from ..graph.schemas import schema_of
from ..graph.types import UNKNOWN
from ..graph.values import Node, Tensor, ancestors
from .backward import Engine, Site
from .modes import Mode
from .rules import as_tensors


def rewrites_of(engine: Engine, fuse: bool = False) -> Rewrite:
    def rewrite(node: Node, count: int) -> Sequence[Tensor] | None:
        if (node.domain, node.op_type) == GRADIENT:
            return _expand_gradient_node(engine, node)
        for rule in engine.table.rewrites.get(node.operator, ()):
            if rule.kind == "fusion" and not fuse:
                continue
            try:
                result = rule.call(node, [engine.op], outputs=count, site=Site(engine, node, set()))
            except UnsupportedError:
                if any(isinstance(value, Tensor) for value in node.attributes.values()):
                    raise  # left as it is, it would give the weights in its attributes zeros
                continue  # it stays, and is reported only if a gradient has to pass it
            if result is not None:
                return [y for y in as_tensors(result) if y is not None]
        return _typed_by_decomposition(engine, node, count)

    return rewrite


def rewrites_for_mode(engine: Engine, mode: Mode) -> Rewrite:
    def rewrite(node: Node, count: int) -> Sequence[Tensor] | None:
        rule = engine.table.modes.get(node.operator)
        if rule is None:
            return None
        result = rule.call(node, [engine.op], mode=mode, site=Site(engine, node, set()))
        return None if result is None else [y for y in as_tensors(result) if y is not None]

    return rewrite


def _typed_by_decomposition(engine: Engine, node: Node, count: int) -> Sequence[Tensor] | None:
    """A foreign node stays as it is, but its decomposition tells the shapes of its outputs."""
    rule = engine.table.derivatives.get(node.operator)
    foreign = bool(node.domain) or schema_of(node) is None
    if not foreign or rule is None or rule.kind != "decomposition":
        return None
    try:
        parts = engine.decompose(rule, node, count)
    except UnsupportedError:
        return None
    first = next(part for part in parts if part is not None)
    types = [first.type.with_shape(None) if part is None else part.type for part in parts]
    if first.dtype == UNKNOWN:
        return None
    if not rule.estimate:
        engine.parts[node] = parts
    return engine.op.add(node, types)


def _expand_gradient_node(engine: Engine, node: Node) -> list[Tensor]:
    """The gradient of `y` in `xs`, with the node's inputs put in for `xs` and `zs`."""
    op, values = engine.op, node.attributes["values"]
    xs, zs = ([values[name] for name in node.attributes.get(key, ())] for key in ("xs", "zs"))
    y = values[node.attributes["y"]]
    points = [op.distinct(x) for x in node.operands]
    given = dict(zip(xs + zs, points, strict=True))
    between = ancestors([y], op.scope, given)
    (again,) = op.replay(between, [y], given)
    return engine.gradient(again, points[: len(xs)])


def named_by_gradient_nodes(model: Model) -> set[str]:
    return {name for node in model.proto.graph.node for name in names_in_gradient_node(node)}


def warn_of_unknown_opset(model: Model) -> None:
    opset, known = opsets_of(model.proto).get("", 0), onnx.defs.onnx_opset_version()
    if opset > known:
        message = f"opset {opset} is newer than the installed onnx; it is read as opset {known}"
        notify(message)
