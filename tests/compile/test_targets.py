"""A target owns its passes and its memory, so a new one needs no edit anywhere else."""

import re
from pathlib import Path

import numpy as np

import onnxgrad
from onnxgrad import SGD, Trainer
from onnxgrad.compile.common_passes import nodes_of
from onnxgrad.compile.target import Purpose, Target

from ..support import normal, parse


class WithoutTanh(Target):
    """A device that lacks one kernel, and counts its memory."""

    def __init__(self):
        super().__init__()
        self.replaced, self.values = set(), 0

    def passes(self, graph):
        return [self.write_out_tanh]

    def write_out_tanh(self, graph):
        for node in (node for node in nodes_of(graph) if node.operator == "Tanh"):
            graph.op.replace(node.outputs[0], 2 * graph.op.Sigmoid(2 * node.operands[0]) - 1)
            self.replaced.add(graph.purpose)

    def buffer(self, size, dtype, spots):
        self.values += size
        return super().buffer(size, dtype, spots)


def test_a_new_target_in_one_file():
    x, w, target = normal(5, 4), normal(4, 3), WithoutTanh()
    model = parse("g (float[n, 4] x) => (float[n, 3] y) { z = MatMul(x, w) y = Tanh(z) }", w=w)
    batch, y = {"x": x, "target": np.zeros((5, 3))}, np.tanh(x @ w)
    slope = x.T @ (2 * y * (1 - y**2)) / y.size
    trainer = Trainer(model, "mse", SGD(1.0), provider=target)
    np.testing.assert_allclose(trainer.predict(x)["y"], y, atol=1e-5)
    np.testing.assert_allclose(trainer.evaluate(batch)["loss"], (y**2).mean(), atol=1e-5)
    trainer.step(batch)
    np.testing.assert_allclose(trainer.weights["w"], w - slope, atol=1e-5)
    found = onnxgrad.value_and_grad(model, wrt="w", loss="mse", provider=target)(batch)[1]
    np.testing.assert_allclose(found["w"], slope, atol=1e-5)
    assert target.replaced == set(Purpose) - {Purpose.UPDATE} and target.values >= 2 * w.size


def test_nothing_outside_the_targets_asks_which_device_it_is_on():
    asks = re.compile(
        r"""device [!=]= |provider\.(name|memory)|library_for|import .*\b(CPU|CUDA|WEBGPU)\b"""
    )
    files = Path(onnxgrad.__file__).parent.glob("*/**/*.py")
    asking = [path for path in files if asks.search(path.read_text(encoding="utf-8"))]
    assert asking and all({"compile", "runtime"} & set(path.parts[-4:-1]) for path in asking), (
        asking
    )
