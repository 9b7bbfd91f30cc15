"""Solve u'' = -pi² sin(pi x) with u(0) = u(1) = 0, by training through a second derivative.

The network never sees the solution, sin(pi x).
"""

import numpy as np
import onnx

import onnxgrad

# The factor x (1 - x) makes the boundary conditions hold whatever the weights are.
NETWORK = """
<ir_version: 10, opset_import: ["": 21]>
network (float[n, 1] x) => (float[n, 1] u) {
    mixed = Gemm(x, w1, b1)
    hidden = Tanh(mixed)
    free = MatMul(hidden, w2)
    square = Mul(x, x)
    envelope = Sub(x, square)
    u = Mul(envelope, free)
}
"""

rng = np.random.default_rng(0)
network = onnx.parser.parse_model(NETWORK)
for name, shape, scale in (("w1", (1, 32), 2), ("b1", (32,), 1), ("w2", (32, 1), 0.1)):
    values = rng.normal(0, scale, shape).astype(np.float32)
    network.graph.initializer.append(onnx.numpy_helper.from_array(values, name))

# Each row of u depends on its own x alone, so the gradient of the sum is the derivative.
first = onnxgrad.add_gradients(network, of="u", wrt="x", seed="ones")
second = onnxgrad.add_gradients(first, of="x_grad", wrt="x", seed="ones")

steps = 2000
optimizer = onnxgrad.Adam(onnxgrad.Schedule(2e-2, decay="cosine", total_steps=steps))
trainer = onnxgrad.Trainer(second, onnxgrad.Loss("mse", on="x_grad2"), optimizer)
for _ in range(steps):
    x = rng.uniform(0, 1, (64, 1))
    residual = trainer.step({"x": x, "target": -(np.pi**2) * np.sin(np.pi * x)})

x = np.linspace(0, 1, 101)[:, None]
error = np.abs(trainer.predict({"x": x})["u"] - np.sin(np.pi * x)).max()
print(f"mean squared residual {residual:.1e}; largest error in u {error:.1e}")
