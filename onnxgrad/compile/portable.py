"""Making a finished graph fit to run on other providers than the CPU."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from ..convert.detours import take_detours
from ..convert.exporter import Interface
from ..errors import notify
from ..files.model import Model
from ..graph.builder import Builder
from ..graph.types import FLOAT64
from ..graph.values import Node, Tensor, ancestors, with_nested
from ..runtime.providers import CPU, Provider
from ..runtime.webgpu import ON_THE_CPU, WEBGPU
from .cpu.pools import GRADIENT
from .index_guards import guard_indices
from .webgpu.forms import FORMS
from .webgpu.kernels import may_run_on_webgpu


def suit_any_provider(op: Builder, outputs: Collection[Tensor]) -> None:
    """For a file, which may be run anywhere."""
    _avoid_pool_indices(op, outputs)


def suit_provider(
    op: Builder, interface: Interface, provider: Provider, held: Collection[str] = ()
) -> Model | None:
    """Returns the guard that the session needs, if any. `held` inputs stay on the device."""
    if provider.name == CPU:
        return None
    outputs, guard = interface.outputs.values(), guard_indices(op, interface, held)
    _avoid_pool_indices(op, outputs)
    if provider.name == WEBGPU:
        products = (n for n in _nodes(op, outputs) if n.operator in ("Conv", "Gemm", "MatMul"))
        if any(node.outputs[0].dtype == FLOAT64 for node in products):
            notify("webgpu has no float64, so those nodes run on the CPU: use a float32 model")
        take_detours(op, ancestors(outputs, op.scope), FORMS)
        for node in _nodes(op, outputs):
            if not may_run_on_webgpu(node):
                node.name = f"{ON_THE_CPU}{' '.join(node.name.split())}"
    _read_captures_once(op, ancestors(outputs, op.scope))
    return guard


def _read_captures_once(op: Builder, nodes: Iterable[Node]) -> None:
    """An outer value is not copied between devices for a body that reads it on both.

    One that the body makes is. So the body reads a copy, which onnxruntime does not remove.
    """
    for body in (body for node in nodes for body in node.bodies):
        inner = body.nodes
        _read_captures_once(op, inner)
        if not inner:
            continue
        with op.beside(inner[0]):
            plain = (x for x in body.captures if not (x.type.sequence or x.type.optional))
            copies = {x: _copy_of(op, x) for x in plain}
            for node in with_nested(inner):
                node.inputs = tuple(None if x is None else copies.get(x, x) for x in node.inputs)


def _copy_of(op: Builder, x: Tensor) -> Tensor:
    first = op.constant([0])
    raised = op.Unsqueeze(op.distinct(x), first)
    return op.add(Node("Squeeze", (raised, first), {}), [x.type], verbatim=True)[0]


def _avoid_pool_indices(op: Builder, outputs: Collection[Tensor]) -> None:
    """WebGPU loads a MaxPool that has the output Indices, and then fails to run it."""
    for node in _nodes(op, outputs):
        y, meaning = node.outputs[0], node.outputs[0].meaning
        if meaning and meaning.operator == GRADIENT and _is_scattered(node):
            with op.beside(node):
                g, x, _ = meaning.operands
                op.replace(y, meaning.attributes["without_indices"](g, x))
    nodes = _nodes(op, outputs)
    read = {*outputs, *(x for node in nodes for x in node.operands)}
    read.update(y for node in nodes for body in node.bodies for y in body.outputs)
    for node in nodes:
        if node.operator == "MaxPool" and len(node.outputs) > 1 and node.outputs[1] not in read:
            op.remake(node.outputs[0], replace(node))
    op.revision += 1


def _is_scattered(node: Node) -> bool:
    """Whether the gradient is still made as its rule made it, and in no faster way."""
    flat = node.operands[0]
    narrowed = flat.made_by("Cast")
    return (narrowed.operands[0] if narrowed else flat).made_by("ScatterElements") is not None


def _nodes(op: Builder, outputs: Collection[Tensor]) -> list[Node]:
    return list(with_nested(ancestors(outputs, op.scope)))
