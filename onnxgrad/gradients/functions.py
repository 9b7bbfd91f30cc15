"""A model's values and gradients as a Python function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ..compile.targets import target_for
from ..errors import DataError, notify
from ..files.reader import ModelLike, load
from ..graph.names import Patterns, quoted
from ..graph.types import type_from_proto
from ..model.weights.detaches import StopGradient, stop_patterns
from ..objectives.named import LossLike
from ..runtime.feeds import conformed
from .traced import trace
from .transforms import reverse

Arrays = dict[str, Any]
GradientFunction = Callable[[Mapping[str, Any]], tuple[Arrays, Arrays]]


def value_and_grad(
    model: ModelLike,
    *,
    of: Patterns | None = None,
    wrt: Patterns | None = None,
    loss: LossLike | None = None,
    provider: str = "cpu",
    ties: str = "split",
    threads: int | None = None,
    tf32: bool = False,
    stop_gradient: StopGradient = None,
) -> GradientFunction:
    """A model's values and gradients as a Python function. See docs/gradients.md.

    The gradient is that of the sum of `of`. If the inputs hold a cotangent `<name>_seed`, only the
    values that have one count. The inputs may also hold another value for a weight that the file
    lists as an input.

    Args:
        model: A path or an `onnx.ModelProto`. It is not changed.
        of: Names or globs of the outputs or inner values to differentiate. By default the float
            outputs.
        wrt: Names or globs of the inputs, weights or inner values to differentiate with respect to.
            By default the float inputs and the weights that train.
        loss: A loss to differentiate, as for `Trainer`. Its target is the input `target`.
        provider: Where it runs: `"cpu"`, `"cuda"`, `"cuda:N"`, `"webgpu"`, or another name that
            onnxruntime knows.
        ties: How ReduceMax and ReduceMin treat tied elements: `"split"` shares the gradient among
            them, and `"all"` gives it to each.
        threads: The number of CPU threads. By default it follows from the cores.
        tf32: Lets CUDA multiply in TensorFloat-32, which is less precise.
        stop_gradient: Names or globs of values that pass no gradient on, beside the stops that the
            exporter recorded. False ignores those, and gives the file's own derivative.

    Returns:
        A function from a dict of inputs to `(values, gradients)`, which are dicts by the names in
        the model.
    """
    source, chosen = load(model), target_for(provider, tf32)
    stop_gradient = stop_gradient and stop_patterns(stop_gradient)  # read for each set of seeds

    @functools.cache
    def prepare(seeded: frozenset[str]) -> GradientFunction:
        traced = trace(source, wrt, ties, chosen.device, stop_gradient=stop_gradient)
        built = reverse(
            traced, of, loss, lambda name: f"{name}_seed" in seeded, expose=True, target=chosen
        )
        if unknown := seeded - set(built.fed.values()):
            raise DataError(f"{quoted(sorted(unknown))} is the seed of no differentiated value")
        session = built.compiled.session(threads)
        types = {entry.name: type_from_proto(entry.type) for entry in built.model.proto.graph.input}

        def call(inputs: Mapping[str, Any]) -> tuple[Arrays, Arrays]:
            used = {n: of for n, of in types.items() if n in session.inputs or n in inputs}
            results = session.run(conformed(inputs, used))
            if unused := [name for name in inputs if name not in types]:
                notify(f"{quoted(unused)} is not used: the inputs are {quoted(session.inputs)}")
            gradients = {name: results[output] for name, output in built.derivatives.items()}
            return {name: results[name] for name in built.values}, gradients

        return call

    own_inputs = {entry.name for entry in source.inputs}
    prepare(frozenset())  # so that a blocker is reported now

    def evaluate(inputs: Mapping[str, Any]) -> tuple[Arrays, Arrays]:
        keys = inputs if isinstance(inputs, Mapping) else ()
        seeded = frozenset(key for key in keys if key.endswith("_seed") and key not in own_inputs)
        return prepare(seeded)(inputs)

    return evaluate
