"""An onnxruntime session on a model whose data may be anywhere and of any size."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from ..errors import NonFiniteError, RunError, UsageError
from ..files.model import Model, fill_stub
from ..graph.types import code_of
from . import webgpu
from .buffers import DeviceView, HostView, View
from .failures import runtime_errors
from .library import Library
from .providers import CPU, Provider
from .text import text_value

_LEAST_SHARED_BYTES = 1 << 16
_NO_FEEDS: Mapping[str, Any] = {}


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Rhythm(enum.Enum):
    ORDINARY = enum.auto()
    RAPID = enum.auto()  # a quick graph that runs again and again with nothing in between
    # Each thread then finds its share of a tensor in its own cache. But a late thread's share is
    # cut up anew, so results repeat exactly only if no kernel's rounding depends on the cuts.
    RAPID_IN_EQUAL_SHARES = enum.auto()


class Session:
    def __init__(
        self,
        model: Model,
        provider: Provider | None = None,
        threads: int | None = None,
        profile_to: Path | None = None,
        rhythm: Rhythm = Rhythm.ORDINARY,
        frozen: Mapping[str, Any] = _NO_FEEDS,
        library: Library | None = None,
        guard: Model | None = None,
    ) -> None:
        """`frozen` holds the values of inputs that are the same in every run.

        A `guard` runs first, on the CPU and on some of the same inputs, and may refuse them.
        """
        if threads is not None and threads < 1:
            raise UsageError(f"threads must be at least 1, not {threads}")
        self.provider = provider or Provider()
        self.inputs = [entry.name for entry in model.inputs if entry.name not in frozen]
        self._frozen, self._guard = frozen, Session(guard, threads=1) if guard else None
        self._look_over = partial(_look_over, guard=self._guard, expects_nan=_tests_for_nan(model))
        self.outputs, self._graph = model.outputs, model.proto.graph
        options = _options(threads, profile_to, rhythm)
        if self.provider.name == webgpu.WEBGPU:
            webgpu.add_to(options, (node.name for graph in model.graphs for node in graph.node))
        if library:
            options.register_custom_ops_library(library.path)
        proto, self._shared = model.copy_of_proto(), {}
        main = {tensor.name for tensor in proto.graph.initializer}
        for tensor, stored in model.stubs_in(proto):
            native = stored.dtype.isbuiltin == 1 and stored.dtype != object
            if native and stored.nbytes >= _LEAST_SHARED_BYTES and tensor.name in main:
                # Handed over beside the graph, which could not be serialized past 2 GB.
                self._shared[tensor.name] = ort.OrtValue.ortvalue_from_numpy(stored.numpy())
                tensor.external_data[0].key = "location"
            else:
                fill_stub(tensor, stored)
        if self._shared:
            options.add_external_initializers(list(self._shared), list(self._shared.values()))
        self._session = self._start(proto.SerializeToString(), options)

    def _start(self, serialized: bytes, options: Any) -> Any:
        name, settings = self.provider.name, self.provider.options
        providers = [(name, settings)] + [(CPU, {})] * (name != CPU)
        unwanted = []
        if name == webgpu.WEBGPU:  # a plug-in is named in the options
            providers, unwanted = [], webgpu.FAULTY_FUSIONS
        with runtime_errors("load the graph"):
            session = ort.InferenceSession(
                serialized,
                options,
                providers or None,
                enable_fallback=0,
                disabled_optimizers=unwanted,
            )
        if session.get_providers()[0] != name:
            raise RunError(f"{name} is installed but did not start")
        return session

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, Any]:
        names = list(outputs or self.outputs)
        if self.provider.name != CPU:
            self._look_over(feeds)
        with runtime_errors("run the graph", self._graph, feeds):
            return dict(
                zip(names, self._session.run(names, {**feeds, **self._frozen}), strict=True)
            )

    def check(self, feeds: Mapping[str, Any]) -> None:
        """Run as a guard."""
        self.run({name: feeds[name] for name in self.inputs})

    def bind(self, inputs: Mapping[str, View], outputs: Mapping[str, View]) -> Binding:
        return Binding(
            self._session,
            self._graph,
            inputs,
            outputs,
            self._frozen,
            self.provider.name != CPU,
            self._look_over,
        )

    def end_profiling(self) -> Path:
        return Path(self._session.end_profiling())


class Binding:
    """A session with some inputs and outputs tied to buffers, so that a run copies nothing."""

    def __init__(
        self,
        session: Any,
        graph: onnx.GraphProto,
        inputs: Mapping[str, View],
        outputs: Mapping[str, View],
        frozen: Mapping[str, Any],
        off_the_cpu: bool,
        look_over: Callable[[Mapping[str, Any]], None],
    ) -> None:
        """Off the CPU, some nodes may run where their inputs are not."""
        self._session, self._graph, self._binding = session, graph, session.io_binding()
        self._views = inputs, outputs, frozen  # the binding holds only addresses
        for name, value in frozen.items():
            self._binding.bind_ortvalue_input(name, value)
        self._look_over, self._off_the_cpu = look_over, off_the_cpu
        self._texts: dict[str, Any] = {}
        self._inputs = inputs
        for name, view in inputs.items():
            self._bind_input(name, view)
        for name, view in outputs.items():
            if isinstance(view, DeviceView):
                self._binding.bind_ortvalue_output(name, view.value)
            else:
                self._binding.bind_output(name, *_on_the_host(view))

    def _bind_input(self, name: str, view: View) -> None:
        if isinstance(view, DeviceView):
            self._binding.bind_ortvalue_input(name, view.value)
        else:
            self._binding.bind_input(name, *_on_the_host(view))

    def run(self, feeds: Mapping[str, Any] = _NO_FEEDS) -> None:
        """The least that a run takes. Errors are onnxruntime's own."""
        if self._off_the_cpu:
            self._look_over(feeds)
            # onnxruntime copies an input as it is bound, if a node elsewhere reads it.
            for name, view in self._inputs.items():
                self._bind_input(name, view)
        for name, array in feeds.items():
            if array.dtype.kind in "OU":
                self._texts[name] = text_value(array)
                self._binding.bind_ortvalue_input(name, self._texts[name])
            else:
                self._binding.bind_cpu_input(name, array)
        self._session.run_with_iobinding(self._binding)

    def run_on(self, feeds: Mapping[str, Any], fetched: Sequence[str] = ()) -> dict[str, Any]:
        """Run with more inputs. `fetched` is for bindings that tie no output to a buffer."""
        with runtime_errors("run the graph", self._graph, feeds):
            for name in fetched:  # bound afresh, since the last run's sizes would be enforced
                self._binding.bind_output(name)
            self.run(feeds)
            results = self._binding.copy_outputs_to_cpu() if fetched else []
        return dict(zip(fetched, results, strict=True))


def _look_over(feeds: Mapping[str, Any], guard: Session | None, expects_nan: bool) -> None:
    """Find on the host what a GPU's kernels would let pass."""
    if guard:
        guard.check(feeds)
    for name, x in () if expects_nan else feeds.items():
        if isinstance(x, np.ndarray) and x.dtype.kind == "f" and not x.max(initial=0) < np.inf:
            raise NonFiniteError(
                f"'{name}' holds NaN or infinity, which a GPU's Relu, Max and Clip would turn into"
                " a number: put a number in its place, or use the cpu provider"
            )


def _tests_for_nan(model: Model) -> bool:
    """Such a graph takes NaN for a missing value."""
    return any(
        node.op_type in ("IsNaN", "IsInf", "Imputer")
        or node.op_type.startswith("TreeEnsemble")
        or (node.op_type == "Equal" and node.input[0] == node.input[1])
        for node in model.nodes
    )


def _on_the_host(view: HostView) -> tuple[Any, ...]:
    return "cpu", 0, code_of(view.buffer.dtype), view.shape, view.address


def _options(threads: int | None, profile_to: Path | None, rhythm: Rhythm) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    # Given 0, onnxruntime pins a thread to each physical core, even one that the process was denied.
    cores = available_cores()
    options.intra_op_num_threads = threads or (0 if cores == os.cpu_count() else cores)
    # Following the file's order frees activations early. A memory pattern would hold them all,
    # and planned reuse holds each until another tensor of its size comes.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_pattern = options.enable_mem_reuse = rhythm is not Rhythm.ORDINARY
    if rhythm is Rhythm.RAPID_IN_EQUAL_SHARES:
        options.add_session_config_entry("session.dynamic_block_base", "1")
    if (
        rhythm is Rhythm.ORDINARY
    ):  # idle workers would spin on the cores that the next session needs
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile_to is not None:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_to)
    return options
