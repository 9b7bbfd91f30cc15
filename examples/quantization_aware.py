"""Round a digit classifier's weights to three levels, and train to win back what that loses."""

import tempfile
from importlib import resources
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import onnxgrad

bundled = resources.files("onnxgrad_models")
digits = dict(np.load(bundled / "digits.npz"))
digits["x"] = digits["x"].astype(np.float32)
training = {name: array[:1400] for name, array in digits.items()}


def report(what, path):
    (scores,) = onnxruntime.InferenceSession(path).run(["logits"], {"x": digits["x"][1400:]})
    print(f"held-out accuracy {what}: {np.mean(scores.argmax(1) == digits['target'][1400:]):.1%}")


def quantize(source, target):
    """Each kernel and matrix becomes -1, 0 or 1 and one scale, behind a DequantizeLinear."""
    model = onnx.load(source)
    for tensor in [each for each in model.graph.initializer if len(each.dims) > 1]:
        name, w = tensor.name, numpy_helper.to_array(tensor)
        scale = np.abs(w).max()
        tensor.CopyFrom(
            numpy_helper.from_array(np.rint(w / scale).astype(np.int8), f"{name}.levels")
        )
        model.graph.initializer.append(numpy_helper.from_array(np.array(scale), f"{name}.scale"))
        inputs = [f"{name}.levels", f"{name}.scale"]
        model.graph.node.insert(0, helper.make_node("DequantizeLinear", inputs, [name]))
    onnx.save(model, target)


with tempfile.TemporaryDirectory() as folder:
    floats, rounded, tuned = (Path(folder, f"{name}.onnx") for name in ("float", "int8", "tuned"))
    trainer = onnxgrad.Trainer(bundled / "digits.onnx", "cross_entropy", onnxgrad.AdamW(3e-3))
    trainer.fit(training, epochs=10)
    trainer.save(floats)
    report("in float32", floats)

    quantize(floats, rounded)
    report("after rounding", rounded)

    rate = onnxgrad.Schedule(2e-3, decay="cosine", total_steps=440)
    trainer = onnxgrad.Trainer(rounded, "cross_entropy", onnxgrad.Adam(rate), train="*.levels")
    trainer.fit(training, epochs=10)
    trainer.save(tuned)
    report("after quantization-aware training", tuned)
