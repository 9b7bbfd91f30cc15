"""Give the published ResNet-50 your own classes: train a new last layer, and then all layers.

pip install pillow torch transformers onnxscript
python transfer_images.py [FOLDER]

FOLDER holds train/ and val/, each with a subfolder of images for each class. The default is a
folder of 800 handwritten digits.
"""

import sys
import tempfile
from importlib import resources
from pathlib import Path

import numpy as np
from PIL import Image

import onnxgrad

REPOSITORY = "microsoft/resnet-50"


def export_classifier(path: Path, size: int) -> Path:
    """It is published for PyTorch, which only this function needs."""
    import torch
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForImageClassification

    # Beside the model, this file tells onnxgrad how the images are to be read.
    hf_hub_download(REPOSITORY, "preprocessor_config.json", local_dir=path.parent)
    network = AutoModelForImageClassification.from_pretrained(REPOSITORY).eval()
    options = {"output_names": ["logits"], "dynamic_shapes": [{0: "batch"}], "verbose": False}
    torch.onnx.export(
        network, (torch.zeros(2, 3, size, size),), path, external_data=False, **options
    )
    return path


def write_digits(folder: Path) -> Path:
    digits = np.load(resources.files("onnxgrad_models") / "digits.npz")
    for index, (x, label) in enumerate(zip(digits["x"][:800], digits["target"][:800], strict=True)):
        place = folder / ("train" if index < 600 else "val") / str(label)
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(x[0] * 15).save(place / f"{index}.png")
    return folder


def main(scratch: Path) -> None:
    folder, size = (Path(sys.argv[1]), 224) if sys.argv[1:] else (write_digits(scratch), 64)
    training = onnxgrad.Images(folder / "train", crop=True)
    held_out = folder / "val"
    classes = [each for each in (folder / "train").glob("[!.]*") if each.is_dir()]

    trainer = onnxgrad.Trainer(
        export_classifier(scratch / "resnet.onnx", size),
        loss="cross_entropy",
        optimizer=onnxgrad.AdamW(5e-5, groups=[{"weights": ["head.*"], "lr": 3e-3}]),
        head=onnxgrad.Head(len(classes), replace=True),
        train=["head.*"],
    )
    print(f"held-out accuracy at the start: {trainer.evaluate(held_out)['accuracy']:.1%}")
    trainer.fit(training, epochs=3)
    print(f"after training the last layer: {trainer.evaluate(held_out)['accuracy']:.1%}")

    trainer.set_trainable(train=["*"])
    trainer.fit(training, epochs=6, validation=held_out, patience=2, keep_best=True)
    print(f"after training all layers: {trainer.evaluate(held_out)['accuracy']:.1%}")
    trainer.save("resnet-tuned.onnx")
    print("wrote resnet-tuned.onnx")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
