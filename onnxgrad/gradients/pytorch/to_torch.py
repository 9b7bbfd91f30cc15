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

    It takes tensors in input order or by keyword, and returns a tensor, or a tuple of several.
    `outputs` names others than the file's, and `train` other weights than those that train by
    default. `module.save(path)` writes the model with its parameters' values.
    """
    if importlib.util.find_spec("torch") is None:
        raise Error("to_torch needs PyTorch: run `pip install torch`")
    from .modules import OnnxModule

    network = network_of(load(model), train, tie_embeddings, stop_gradient)
    settings = Settings(provider, tf32, threads, ties)
    return OnnxModule(network, chosen_outputs(network.model, outputs), settings)
