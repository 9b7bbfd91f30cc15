"""onnxruntime's WebGPU plug-in, some of whose kernels are missing or wrong."""

from __future__ import annotations

from collections.abc import Sequence

from ...convert.detours import take_detours
from ...errors import notify
from ...graph.types import FLOAT64
from ...graph.values import Node, ancestors
from ...runtime.webgpu import ON_THE_CPU
from ..common_passes import nodes_of
from ..device import DeviceTarget
from ..target import Graph, Pass
from .forms import FORMS
from .kernels import may_run_on_webgpu


class WebGpuTarget(DeviceTarget):
    def own_passes(self) -> Sequence[Pass]:
        return [_avoid_faulty_kernels]


def keep_on_the_cpu(node: Node) -> None:
    """A session places a node by its name."""
    node.name = f"{ON_THE_CPU}{' '.join(node.name.split())}"


def _avoid_faulty_kernels(graph: Graph) -> None:
    products = (n for n in nodes_of(graph) if n.operator in ("Conv", "Gemm", "MatMul"))
    if any(node.outputs[0].dtype == FLOAT64 for node in products):
        notify("webgpu has no float64, so those nodes run on the CPU: use a float32 model")
    take_detours(graph.op, ancestors(graph.outputs, graph.op.scope), FORMS)
    for node in nodes_of(graph):
        if not may_run_on_webgpu(node):
            keep_on_the_cpu(node)
