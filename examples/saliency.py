"""Draw what a digit classifier looks at: the input gradient, and Grad-CAM on an inner value.

pip install matplotlib
python saliency.py [PICTURE]
"""

import sys
import tempfile
from importlib import resources
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import onnxgrad

bundled = resources.files("onnxgrad_models")
digits = dict(np.load(bundled / "digits.npz"))
images, labels = digits["x"][:10], digits["target"][:10]

trainer = onnxgrad.Trainer(bundled / "digits.onnx", "cross_entropy", onnxgrad.AdamW(3e-3))
trainer.fit(digits, epochs=3)
with tempfile.TemporaryDirectory() as folder:
    trainer.save(Path(folder) / "trained.onnx")
    explain = onnxgrad.value_and_grad(
        Path(folder) / "trained.onnx",
        of=["logits", "features"],
        wrt=["x", "features"],
    )

# The seed of `logits` picks each image's own class. `features` is listed only for its value.
no_pull = np.zeros((len(images), 32, 8, 8))
values, gradients = explain(
    {"x": images, "logits_seed": np.eye(10)[labels], "features_seed": no_pull}
)
importance = gradients["features"].mean(axis=(2, 3), keepdims=True)
pictures = {
    "digit": (images[:, 0], "gray_r"),
    "saliency": (np.abs(gradients["x"][:, 0]), "inferno"),
    "Grad-CAM": (np.maximum((importance * values["features"]).sum(axis=1), 0), "inferno"),
}

figure = Figure(figsize=(10, 3.2), layout="constrained")
for row, (title, (maps, colours)) in zip(figure.subplots(3, 10), pictures.items(), strict=True):
    row[0].set_ylabel(title)
    for axes, picture in zip(row, maps, strict=True):
        axes.imshow(picture, cmap=colours)
        axes.set(xticks=[], yticks=[])
path = sys.argv[1] if len(sys.argv) > 1 else "saliency.png"
figure.savefig(path)
print(f"wrote {path}")
