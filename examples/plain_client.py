"""Train an exported folder with only onnxruntime, NumPy and safetensors.

onnxgrad export digits.onnx --loss cross_entropy -o folder
python plain_client.py folder train.npz
onnxgrad apply digits.onnx folder/trained.safetensors -o trained.onnx
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
from safetensors.numpy import load_file, save_file

BATCH_SIZE = 32
TYPES = {"tensor(float)": "float32"}  # NumPy knows the others by their ONNX names


def train(folder: Path, data: dict[str, np.ndarray]) -> list[float]:
    """One pass over the data. Returns each batch's loss."""
    manifest = json.loads((folder / "manifest.json").read_bytes())
    state = load_file(folder / "state.safetensors")
    session = ort.InferenceSession(folder / "train.onnx")
    types = {x.name: TYPES.get(x.type, x.type[7:-1]) for x in session.get_inputs()}
    norm = manifest.get("gradient_norm", manifest["loss"])  # an early export has none
    outputs, losses = [output.name for output in session.get_outputs()], []
    for start in range(0, len(data[manifest["batch"][0]]), BATCH_SIZE):
        batch = {n: data[n][start : start + BATCH_SIZE].astype(types[n]) for n in manifest["batch"]}
        results = dict(zip(outputs, session.run(outputs, batch | state), strict=True))
        loss = results[manifest["loss"]]
        if not np.isfinite([loss, results[norm]]).all():
            sys.exit(f"the loss ({loss}) or its gradient is not finite")
        state.update({name: results[output] for name, output in manifest["state"].items()})
        losses.append(float(loss))
    save_file(state, folder / "trained.safetensors")
    return losses


if __name__ == "__main__":
    print(json.dumps(train(Path(sys.argv[1]), dict(np.load(sys.argv[2])))))
