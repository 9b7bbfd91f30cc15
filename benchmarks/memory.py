"""Memory over a long run, and of `onnxgrad grad` on a model past 2 GB. Linux only."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

LAYERS, WIDTH = 33, 4096


def peak_megabytes():
    # getrusage would report the parent's peak if that was higher.
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def long_run():
    import onnxgrad

    models, rng = Path(__file__).parent.parent / "models", np.random.default_rng(0)
    digits = dict(np.load(models / "digits.npz"))
    for accumulate in (1, 2):  # one takes whole steps, and the other updates in pieces
        trainer, peaks = onnxgrad.Trainer(models / "digits.onnx", accumulate=accumulate), []
        for _ in range(1100):
            rows = rng.integers(1797, size=rng.integers(1, 65))
            trainer.step({name: array[rows] for name, array in digits.items()})
            peaks.append(peak_megabytes())
        print(f"peak after 1,100 steps of varying size / after 100: {peaks[-1] / peaks[99]:.3f}")


def write_large_model(path):
    import onnx

    layers = " ".join(f"m{k} = MatMul(h{k}, w{k}) h{k + 1} = Tanh(m{k})" for k in range(LAYERS))
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]>'
        f"large (float[n, {WIDTH}] h0) => (float[n, {WIDTH}] h{LAYERS}) {{ {layers} }}"
    )
    matrix = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
    with path.with_name("weights").open("wb") as file:
        for k in range(LAYERS):
            tensor = model.graph.initializer.add(name=f"w{k}", dims=matrix.shape, data_type=1)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="weights")
            tensor.external_data.add(key="offset", value=str(file.tell()))
            np.roll(matrix, k).tofile(file)
    path.write_bytes(model.SerializeToString())
    return LAYERS * matrix.nbytes / 2**20


def large_model():
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder) / "large.onnx", Path(folder) / "gradients.onnx"
        megabytes = write_large_model(source)
        report = "import atexit, memory; atexit.register(lambda: print(memory.peak_megabytes()))"
        program = f"{report}; from onnxgrad.cli import main; main()"
        command = [sys.executable, "-c", program, "grad", source, "-o", result, "--seed", "ones"]
        peak = float(subprocess.check_output(command, cwd=Path(__file__).parent).split()[-1])
        session = onnxruntime.InferenceSession(result)
        (gradient,) = session.run(["w0_grad"], {"h0": np.ones((1, WIDTH), np.float32)})
    assert np.isfinite(gradient).all() and gradient.any()
    print(f"grad: peak {peak:.0f} MB / weights {megabytes:.0f} MB: {peak / megabytes:.2f}")


if __name__ == "__main__":
    long_run()
    large_model()
