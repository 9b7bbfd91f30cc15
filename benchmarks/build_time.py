"""How the time of add_gradients grows with the number of nodes."""

import time

import numpy as np
import onnx

import onnxgrad


def chain(nodes):
    layers = " ".join(
        f"a{k} = MatMul(h{k}, w{k}) b{k} = Add(a{k}, h{k}) c{k} = Tanh(b{k}) h{k + 1} = Mul(c{k}, h0)"
        for k in range(nodes // 4)
    )
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]>'
        f"chain (float[n, 4] h0) => (float[n, 4] h{nodes // 4}) {{ {layers} }}"
    )
    weights = np.random.default_rng(0).standard_normal((nodes // 4, 4, 4), np.float32)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(w, f"w{k}") for k, w in enumerate(weights)
    )
    return model


def seconds_for(nodes):
    model, start = chain(nodes), time.perf_counter()
    onnxgrad.add_gradients(model)
    return time.perf_counter() - start


if __name__ == "__main__":
    seconds_for(4)  # imports
    small, large = (min(seconds_for(nodes) for _ in range(3)) for nodes in (2_000, 20_000))
    print(f"2,000 nodes: {small:.2f} s; 20,000 nodes: {large:.2f} s; ratio {large / small:.1f}")
