"""Export the digits model and its data for the page and for train.js.

python prepare.py [FOLDER]
"""

import sys
from importlib import resources
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import onnxgrad

HELD_OUT = 360

folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "digits"
bundled = resources.files("onnxgrad_models")
trainer = onnxgrad.Trainer(bundled / "digits.onnx", "cross_entropy", onnxgrad.AdamW(3e-3))
trainer.export(folder)

digits = np.load(bundled / "digits.npz")
order = np.random.RandomState(0).permutation(len(digits["target"]))
for name, rows in (("test", order[:HELD_OUT]), ("train", order[HELD_OUT:])):
    x, target = digits["x"][rows].astype(np.float32), digits["target"][rows].astype(np.int64)
    save_file({"x": x, "target": target}, folder / f"{name}.safetensors")
