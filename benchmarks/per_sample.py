"""The time of per-sample gradients in onnxgrad, as a ratio to `torch.func.vmap` over `grad`."""

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from workloads import instantiate

import onnxgrad

ROUNDS = 7


def small_cnn():
    """26,000 weights: the size that private training on MNIST commonly uses."""
    torch.manual_seed(0)
    first = nn.Conv2d(1, 16, 8, 2, padding=3), nn.ReLU(), nn.MaxPool2d(2, 1)
    second = nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1)
    last = nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10)
    return nn.Sequential(*first, *second, *last), torch.randn(64, 1, 28, 28), torch.arange(64) % 10


def by_pytorch(module, x, labels):
    weights = {name: w.detach() for name, w in module.named_parameters()}

    def loss(weights, row, label):
        scores = torch.func.functional_call(module, weights, row[None])
        return nn.functional.cross_entropy(scores, label[None])

    each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))
    return lambda: each(weights, x, labels)


def by_onnxgrad(module, x, labels, folder, threads):
    settings = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "do_constant_folding": False}
    torch.onnx.export(module, (x,), folder / "model.onnx", dynamo=False, **settings)
    trainer = onnxgrad.Trainer(folder / "model.onnx", threads=threads)
    batch = {"x": x.numpy(), "target": labels.numpy()}
    return lambda: trainer.gradients(batch, per_sample=True)[1]


def seconds(function, calls=10):
    time.sleep(0.1)  # until the other system's threads have stopped spinning
    function()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    torch.set_num_threads(threads)
    warnings.simplefilter("ignore")
    for name, job in {
        "small cnn": small_cnn(),
        **{n: instantiate(n) for n in ("cnn", "mlp")},
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = by_onnxgrad(*job, Path(folder), threads), by_pytorch(*job)
            found, expected = ours(), theirs()
        gap = max(np.abs(found[key] - g.numpy()).max() for key, g in expected.items())
        del found, expected
        rounds = [(seconds(ours), seconds(theirs)) for _ in range(ROUNDS)]
        own, other = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
        print(
            f"{name:10} {own:7.1f} ms  PyTorch {other:7.1f} ms  ratio {own / other:.2f}  largest gap {gap:.0e}"
        )


if __name__ == "__main__":
    main()
