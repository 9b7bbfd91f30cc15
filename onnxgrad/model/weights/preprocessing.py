"""The statistics that a scikit-learn pipeline applies to its columns before its model."""

from __future__ import annotations

from collections.abc import Sequence

from ...files.model import Model
from ...graph.traits import traits_of
from ...graph.values import Node

_LINEAR_MODELS = ("LinearClassifier", "LinearRegressor")


def preprocessing_nodes(model: Model, nodes: Sequence[Node]) -> set[Node]:
    """Those of the ordered `nodes` that feed a layer, and are not layers or after one."""
    if model.proto.producer_name != "skl2onnx":
        return set()
    learned: set[Node] = set()
    for node in nodes:
        if _is_layer(node) or any(x.node in learned for x in node.sources):
            learned.add(node)
    feeding: set[Node] = set()
    for node in reversed(nodes):
        if node in feeding or _is_layer(node):
            feeding.update(x.node for x in node.sources if x.node)
    return feeding - learned


def _is_layer(node: Node) -> bool:
    """PCA and TruncatedSVD are products too, whose matrix skl2onnx gives this name."""
    projects = any("transform_matrix" in (x.name or "") for x in node.operands if x.stored)
    return node.op_type in _LINEAR_MODELS or (traits_of(node.operator).product and not projects)
