"""Folders of images, and models that show the pixels that they are fed."""

import json

import numpy as np
import onnx
import pytest

from onnxgrad import SGD, Loss, Trainer

from ...support import normal, parse

Image = pytest.importorskip("PIL.Image")


def pixels(seed=0, shape=(6, 8, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def write(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def write_photos(folder, classes=("cat", "dog")):
    """A wide and a tall image for each class, whose margins are odd."""
    for label, name in enumerate(classes):
        for index, shape in enumerate([(31, 47, 3), (52, 33, 3)]):
            write(folder / name / f"{index}.png", pixels(2 * label + index, shape))
    return folder


def classifier(shape="N, 3, H, L", classes=2, dtype="float", **metadata):
    """Its output `fed` is its input."""
    model = parse(
        f"""g ({dtype}[{shape}] x) => (float[N, {classes}] y, float[{shape}] fed) {{
            fed = Cast<to=1>(x)  flat = Flatten(fed)  mean = ReduceMean(flat, last)
            y = MatMul(mean, W)
        }}""",
        W=normal(1, classes),
        last=np.array([1]),
    )
    onnx.helper.set_model_props(model, metadata)
    return model


def publish(folder, model=None, **records):
    """A model in the hub's layout, with a JSON file for each record."""
    (folder / "onnx").mkdir(parents=True)
    onnx.save(model or classifier(), folder / "onnx/model.onnx")
    for name, content in records.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder / "onnx/model.onnx"


def trainer_of(model, **options):
    return Trainer(model, Loss("cross_entropy", on="y"), SGD(0.1), threads=1, **options)


def fed(model, images):
    trainer = model if isinstance(model, Trainer) else trainer_of(model)
    return trainer.predict(images)["fed"]


def recorded(path, key="preprocessing"):
    return json.loads({each.key: each.value for each in onnx.load(path).metadata_props}[key])
