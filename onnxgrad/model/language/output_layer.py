"""What a language model's output layer holds: a bias that is a buffer, and tokens never trained."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import onnx

from ...files.graph_edits import keep_only, set_nodes
from ...files.model import Model
from ...files.wiring import wiring_of
from ...graph.types import FLOATS, Array, code_of
from ...runtime.session import Session
from ..weights.linear_layers import Product, find_products, is_output_layer

_PROBES = 32
# Of the usual distance from a row to the mean row. SmolLM2's <|im_end|> has a twin at 0.02 in the
# base model, and none within 0.2 in the instruct model.
_ALIKE = 0.1


def output_layer_of(model: Model) -> Product | None:
    """For a joined graph, where it lies in no branch."""
    wiring, main = wiring_of(model), len(model.proto.graph.node)
    last = [p for p in find_products(model) if p.last_node < main and is_output_layer(wiring, p)]
    return max(last, key=lambda product: product.columns, default=None)


def logit_buffers(model: Model) -> frozenset[str]:
    """BART's family adds the buffer `final_logits_bias` to its logits, and exporters may rename it.

    It has the shape [1, vocabulary], whereas a layer's own bias is a vector.
    """
    layer, wiring = output_layer_of(model), wiring_of(model)
    if layer is None or (adding := wiring.only_reader(layer.last_node, "Add")) is None:
        return frozenset()
    added = (wiring.route_to(adding, side, "Identity", "Cast")[-1][0] for side in (0, 1))
    stored = {name: model.stored[name] for name in added if name in model.stored}
    shape = (1, layer.columns)
    return frozenset(n for n, x in stored.items() if x.shape == shape and x.dtype in FLOATS)


def indistinct_tokens(model: Model, layer: Product, tokens: Collection[int]) -> list[int]:
    """Those that no hidden state can single out, so that only the layer itself can learn them.

    A token that was reserved or added has the row of another, a row of zeros, or the mean row.
    """
    if layer.x_quantization:
        return []
    states = np.random.default_rng(0).standard_normal((1, _PROBES, layer.rows)).astype(layer.dtype)
    logits = _run_alone(model, layer, states).astype(np.float32)
    logits -= logits.mean(0)  # takes out any bias
    mean = logits.mean(1, keepdims=True)
    near = _ALIKE * np.median(np.linalg.norm(logits - mean, axis=0))
    rivals = np.hstack([logits, mean, np.zeros_like(mean)])

    def has_twin(token: int) -> bool:
        distances = np.linalg.norm(rivals - logits[:, [token]], axis=0)
        return bool(np.count_nonzero(distances <= near) > 1)

    return [token for token in tokens if token < layer.columns and has_twin(token)]


def _run_alone(model: Model, layer: Product, states: Array) -> Array:
    """The layer's own nodes know how its weights are packed. The result has a row for each state."""
    proto = model.copy_of_proto()
    graph = proto.graph
    result = graph.node[layer.last_node].output[0]
    states = states[0] if "Gemm" in graph.node[layer.last_node].op_type else states
    set_nodes(graph, [node for node in graph.node if layer.x not in node.output])
    del graph.value_info[:]
    graph.input.append(onnx.helper.make_tensor_value_info(layer.x, code_of(layer.dtype), None))
    keep_only(graph, [onnx.ValueInfoProto(name=result)])
    found = Session(replace(model, proto=proto), threads=1).run({layer.x: states}, [result])
    logits: Array = found[result].reshape(_PROBES, -1)
    return logits
