"""Readable aliases for the weights that exporters leave anonymous."""

from __future__ import annotations

import re

import onnx

from ...graph.traits import traits_of
from ...graph.values import Node

_ANONYMOUS = re.compile(r"onnx::.*|.*_output_\d+|_\w+|[A-Za-z_]*_\d+|\d+|.*const_fold_opt.*")


def is_anonymous(name: str) -> bool:
    return bool(_ANONYMOUS.fullmatch(name)) and not re.search("weight|bias|kernel", name)


def alias_for(node: Node, position: int, bias: str | None, proto: onnx.NodeProto | None) -> str:
    """A name like PyTorch's, such as `layer.0.query.weight`, from the node that uses a weight."""
    roles = traits_of(node.operator).weights
    role = "bias" if node.operator == "Add" else roles.get(position, "weight")
    if bias and role == "weight":
        return bias.removesuffix("bias") + role
    return f"{_module_path(node, proto)}.{role}"


def _module_path(node: Node, proto: onnx.NodeProto | None) -> str:
    for entry in proto.metadata_props if proto else ():
        # The dynamo exporter lists the enclosing modules, and last the call itself.
        scopes = re.findall(r"'([^']+)'", entry.value)
        if entry.key == "pkg.torch.onnx.name_scopes" and len(scopes) > 1:
            return str(scopes[-2])
    *modules, own = node.name.strip("/").split("/")
    # The TorchScript exporter repeats the container's name: /layers/layers.0/Conv.
    kept = [
        m
        for m, inner in zip(modules, [*modules[1:], ""], strict=False)
        if not inner.startswith(f"{m}.")
    ]
    return ".".join(kept) or own.removeprefix("node_")
