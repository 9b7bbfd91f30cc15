"""An AdamW step's time and peak memory in onnxgrad, as ratios to eager PyTorch."""

import argparse
import multiprocessing
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from memory import peak_megabytes

NAMES = ["mlp", "cnn", "resnet18", "mobilenet", "minilm", "distilgpt2", "lstm"]
RATE = 1e-4


def write_files(name, folder, _):
    import torch
    from workloads import instantiate

    warnings.simplefilter("ignore")
    module, x, labels = instantiate(name)
    np.savez(folder / "batch.npz", x=x, target=labels)
    settings = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "opset_version": 17}
    torch.onnx.export(module, (x,), folder / "model.onnx", dynamo=False, **settings)


def time_pytorch(name, _, options):
    import torch
    from workloads import instantiate

    torch.set_num_threads(options.threads)
    torch.backends.cudnn.allow_tf32 = False
    module, x, labels = instantiate(name)
    module.to(options.provider).train(name == "lstm")  # cuDNN's LSTM needs it; there is no dropout
    optimizer = torch.optim.AdamW(module.parameters(), lr=RATE, fused=True)

    def step():
        scores = module(x.to(options.provider))
        loss = torch.nn.functional.cross_entropy(scores, labels.to(options.provider))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return timed(step, options.seconds)


def trainer_and_batch(folder, options):
    import onnxgrad

    settings = {"provider": options.provider, "threads": options.threads}
    trainer = onnxgrad.Trainer(folder / "model.onnx", optimizer=onnxgrad.AdamW(RATE), **settings)
    return trainer, dict(np.load(folder / "batch.npz"))


def time_onnxgrad(_, folder, options):
    trainer, batch = trainer_and_batch(folder, options)
    result = timed(lambda: trainer.step(batch), options.seconds)
    if options.profile:
        timings = trainer.profile(batch)
        total = sum(timing.milliseconds for timing in timings)
        print("   ", *(f"{t.operator} {t.milliseconds / total:.0%}" for t in timings[:7]), sep="  ")
    return result


def timed(step, seconds):
    warm_up = [step(), step(), step()]
    marks = [time.perf_counter()]
    while len(marks) < 4 or marks[-1] - marks[0] < seconds:
        step()
        marks.append(time.perf_counter())
    return 1e3 * np.median(np.diff(marks)), peak_megabytes(), warm_up


def isolated(function, *arguments):
    """A fresh process, so that neither side's threads or memory count against the other."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="WORKLOAD")
    parser.add_argument("--provider", default="cpu", help="cpu or cuda; memory is the host's")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--profile", action="store_true", help="show the slowest operators")
    options = parser.parse_args()
    ratios = []
    print(f"{'':11}{'PyTorch ms':>11}{'onnxgrad ms':>12}{'ratio':>7}{'MB':>7}{'MB':>7}{'ratio':>7}")
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            arguments = name, Path(folder), options
            isolated(write_files, *arguments)
            rounds = [
                (isolated(time_pytorch, *arguments), isolated(time_onnxgrad, *arguments))
                for _ in range(options.rounds)
            ]
        theirs, ours = sorted(rounds, key=lambda pair: pair[1][0] / pair[0][0])[len(rounds) // 2]
        np.testing.assert_allclose(ours[2], theirs[2], rtol=1e-2, err_msg="the losses differ")
        ratios.append(ours[0] / theirs[0])
        times = f"{theirs[0]:11.2f}{ours[0]:12.2f}{ratios[-1]:7.2f}"
        print(
            f"{name:11}{times}{theirs[1]:7.0f}{ours[1]:7.0f}{ours[1] / theirs[1]:7.2f}", flush=True
        )
    print(f"geometric mean of the time ratios: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
