"""Elementwise passes over the state's buffers, wherever those are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from ..convert.exporter import Interface, export
from ..files.model import Model
from ..graph.builder import Builder, builder_of
from ..graph.types import DType, Symbol, Type
from ..graph.values import Tensor
from ..runtime.buffers import Buffer, DeviceBuffer, HostBuffer, HostView
from ..runtime.device_sweeps import DeviceSweep
from ..runtime.library import Library
from ..runtime.providers import Provider
from ..runtime.sweeps import SUM, HostSweep, Spans, Sweep


def elementwise_graph(
    dtype: DType,
    vectors: Collection[str],
    scalars: Collection[str],
    compute: Callable[[Mapping[str, Tensor]], dict[str, Tensor]],
) -> Model:
    op, piece = Builder(), Type(dtype, (Symbol.fresh(),))
    inputs = {name: op.placeholder(piece, name) for name in vectors}
    inputs |= {name: op.placeholder(Type(dtype, ()), name) for name in scalars}
    return export(op, Interface(inputs, compute(inputs)))


def sweep_over(
    graph: Model,
    vectors: Mapping[str, Buffer],
    scalars: Mapping[str, HostView],
    provider: Provider,
    threads: int | None,
    library: Library | None = None,
    spans: Spans | None = None,
) -> Sweep:
    spans = [(0, next(iter(vectors.values())).size)] if spans is None else spans
    if on_device := {n: x for n, x in vectors.items() if isinstance(x, DeviceBuffer)}:
        return DeviceSweep(graph, on_device, scalars, provider, spans)
    on_host = {n: x for n, x in vectors.items() if isinstance(x, HostBuffer)}
    return HostSweep(graph, on_host, scalars, threads, library, spans)


def sum_of_squares(buffer: Buffer, provider: Provider, threads: int | None) -> Sweep:
    def square(x: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {SUM: builder_of(x["x"]).ReduceSumSquare(x["x"], keepdims=0)}

    graph = elementwise_graph(buffer.dtype, ["x"], (), square)
    return sweep_over(graph, {"x": buffer}, {}, provider, threads)


def copier(source: Buffer, target: Buffer, provider: Provider) -> Callable[[], object]:
    if isinstance(source, HostBuffer) or not source.size:
        return lambda: target.write(source.read())
    graph = elementwise_graph(source.dtype, ["x"], (), lambda x: {"y": x["x"]})
    return sweep_over(graph, {"x": source, "y": target}, {}, provider, 1).run
