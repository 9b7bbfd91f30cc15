"""The serving code in docs/transfer.md feeds the pixels that training fed."""

import re
from pathlib import Path

import numpy as np
import pytest

from onnxgrad import Images

from .image_support import Image, classifier, fed, pixels, publish, trainer_of, write

PAGE = (Path(__file__).parents[3] / "docs/transfer.md").read_text(encoding="utf-8")
SERVING = re.search(r"## Using the saved model.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]
TIMM = {"input_size": [3, 12, 12], "crop_pct": 0.8, "mean": [0.1, 0.2, 0.3], "std": [1, 2, 3]}
CROP_ALONE = {"do_resize": False, "do_center_crop": True, "crop_size": 36}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, grey = tmp_path_factory.mktemp("photos"), pixels(1, (33, 22))
    exif = Image.Exif()
    exif[0x0112] = 6
    write(folder / "a/clear.png", pixels(0, (31, 47, 4)))
    write(folder / "a/clear.gif", Image.fromarray(grey).convert("P"), transparency=int(grey[9, 9]))
    write(folder / "a/large.jpg", pixels(2, (210, 301, 3)), exif=exif)
    write(folder / "a/turned.tif", pixels(3, (20, 35, 3)), exif=exif)
    write(folder / "b/cmyk.tif", Image.fromarray(pixels(4, (9, 9, 3))).convert("CMYK"))
    write(folder / "b/deep.png", grey.astype(np.uint16) * 250)
    write(folder / "b/float.tif", grey.astype(np.float32) / 255)
    return folder


@pytest.mark.parametrize(
    "model, records, options",
    [
        (classifier("N, 3, 8, 10"), {}, {"mean": [0.4, 0.5, 0.6], "std": 0.3}),
        (classifier(), {"config": {"pretrained_cfg": TIMM}}, {"channel_order": "BGR"}),
        (classifier(), {"preprocessor_config": CROP_ALONE}, {}),
        (classifier("N, 8, 10, 4"), {}, {"crop_pct": 0.7, "resample": "lanczos"}),
        (classifier("N, 8, 10, 3", dtype="uint8"), {}, {"aspect": "crop"}),
        (classifier("N, 8, 10"), {}, {}),
        (classifier("N, 80"), {}, {"size": (8, 10)}),
    ],
)
def test_serving_equals_training(tmp_path, photos, model, records, options):
    trainer = trainer_of(publish(tmp_path / "hub", model, **records))
    images = Images(photos, flip=True, crop=True, **options)
    expected = fed(trainer, images)
    trainer.fit(images, 1)
    trainer.save(tmp_path / "pets.onnx")
    np.testing.assert_array_equal(fed(tmp_path / "pets.onnx", photos), expected)
    for file, row in zip(sorted(photos.glob("*/*")), expected, strict=True):
        code = SERVING.replace('"pets.onnx"', "str(saved)").replace('"new.jpg"', "file")
        names = {"saved": tmp_path / "pets.onnx", "file": file}
        exec(code, names)
        np.testing.assert_allclose(names["batch"][0], row, atol=1e-5, err_msg=file.name)
