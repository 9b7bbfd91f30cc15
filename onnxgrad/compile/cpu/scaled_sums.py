"""Computing `a + b * scalar` in one pass on the CPU, with onnxruntime's own GatedAdd."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection

import numpy as np

from ...convert.exporter import Interface, export
from ...errors import RunError
from ...graph.builder import Builder
from ...graph.types import FLOAT32, Type
from ...graph.values import Node, Tensor, ancestors
from ...runtime.buffers import HostBuffer
from ...runtime.session import Session


def fuse_scaled_sums(
    op: Builder, outputs: Collection[Tensor], stop: Collection[Tensor] = ()
) -> None:
    if not _works_in_place():
        return
    nodes = ancestors(outputs, op.scope, stop)
    readers = Counter([*outputs, *(x for node in nodes for x in node.sources)])
    for node in nodes:
        y = node.outputs[0]
        if node.operator not in ("Add", "Sub") or y.dtype != FLOAT32 or not y.shape:
            continue
        a, term = node.operands
        product = term.made_by("Mul") if readers[term] == 1 and term not in stop else None
        if product is None:
            continue
        b, scale = product.operands
        if scale.shape == () and a.shape == b.shape:
            op.remake(y, _scaled_sum(op, a, b, scale if node.op_type == "Add" else -scale))


def _scaled_sum(op: Builder, a: Tensor, b: Tensor, scale: Tensor) -> Node:
    for_each_row = op.Expand(scale, op.vector([*op.dims(a)[:-1], 1]))
    return Node("GatedAdd", (a, b, for_each_row), {}, "com.microsoft", 1)


@functools.cache
def _works_in_place() -> bool:
    """Whether this build has the kernel, and it may write over either operand as updates do."""
    op, start = Builder(), np.arange(100, dtype=FLOAT32)
    inputs = {name: op.placeholder(Type(FLOAT32, start.shape)) for name in "ab"}
    (y,) = op.add(_scaled_sum(op, inputs["a"], inputs["b"], op.constant(2.0)), [inputs["a"].type])
    buffers = {name: HostBuffer(start.size, FLOAT32) for name in inputs}
    views = {name: buffer.view(0, start.shape) for name, buffer in buffers.items()}
    buffers["a"].write(start)
    buffers["b"].write(1)
    try:
        session = Session(export(op, Interface(inputs, {"y": y})), threads=1)
        for view in views.values():
            session.bind(views, {"y": view}).run_on({})
    except RunError:
        return False
    return np.array_equal(buffers["b"].read(), start + 4)
