"""`to_torch`. The files that import PyTorch are loaded only when it is called."""

from __future__ import annotations

import importlib.util
from typing import Any

from ...errors import Error
from ...files.reader import ModelLike, load
from ...graph.names import Patterns
from ...model.weights.detaches import StopGradient
from .callable_models import Settings
from .lone_networks import chosen_outputs, network_of


def to_torch(
    model: ModelLike,
    *,
    outputs: Patterns | None = None,
    train: Patterns | None = None,
    provider: str = "cpu",
    ties: str = "split",
    threads: int | None = None,
    tf32: bool = False,
    stop_gradient: StopGradient = None,
    tie_embeddings: bool = True,
) -> Any:
    """The model as a `torch.nn.Module`, for which onnxruntime computes both passes.

    See docs/pytorch.md.

    Args:
        model: A path or an `onnx.ModelProto`. It is not changed.
        outputs: Names or globs of the outputs or inner values to return. By default the file's
            outputs.
        train: Names or globs of the weights that become parameters. By default those that `Trainer`
            would train.
        provider: Where it runs: `"cpu"`, `"cuda"`, `"cuda:N"`, `"webgpu"`, or another name that
            onnxruntime knows.
        ties: How ReduceMax and ReduceMin treat tied elements: `"split"` shares the gradient among
            them, and `"all"` gives it to each.
        threads: The number of CPU threads. By default it follows from the cores.
        tf32: Lets CUDA multiply in TensorFloat-32, which is less precise.
        stop_gradient: Names or globs of values that pass no gradient on, beside the stops that the
            exporter recorded. False ignores those, and gives the file's own derivative.
        tie_embeddings: Whether a matrix and its stored transpose train as one weight.

    Returns:
        A module that takes tensors in input order or by keyword, and returns a tensor or a tuple of
        several. Its `save(path)` writes the model with the parameters' values.
    """
    if importlib.util.find_spec("torch") is None:
        raise Error("to_torch needs PyTorch: run `pip install torch`")
    from .modules import OnnxModule

    network = network_of(load(model), train, tie_embeddings, stop_gradient)
    settings = Settings(provider, tf32, threads, ties)
    return OnnxModule(network, chosen_outputs(network.model, outputs), settings)
