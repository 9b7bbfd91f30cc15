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
    outputs, losses = [manifest["loss"], *manifest["state"].values()], []
    for start in range(0, len(data[manifest["batch"][0]]), BATCH_SIZE):
        batch = {n: data[n][start : start + BATCH_SIZE].astype(types[n]) for n in manifest["batch"]}
        loss, *successors = session.run(outputs, batch | state)
        if not np.isfinite(loss):
            sys.exit(f"the loss became {loss}")
        state.update(zip(manifest["state"], successors, strict=True))
        losses.append(float(loss))
    save_file(state, folder / "trained.safetensors")
    return losses


if __name__ == "__main__":
    print(json.dumps(train(Path(sys.argv[1]), dict(np.load(sys.argv[2])))))
