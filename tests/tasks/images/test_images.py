"""Folders of images, against NumPy on pixels that the tests choose."""

import json
import subprocess
import sys

import numpy as np
import pytest

from onnxgrad import SGD, DataError, Head, Loss, Notice, Trainer, UsageError, losses
from onnxgrad.data.datasets import Dataset
from onnxgrad.data.readers import Reading
from onnxgrad.files.reader import load
from onnxgrad.graph.types import INT64, Symbol, Type
from onnxgrad.objectives.attacher import Labels
from onnxgrad.rows.batches import BatchSpec, RowOrder
from onnxgrad.tasks.images.files import _formats
from onnxgrad.tasks.images.options import Images
from onnxgrad.tasks.images.task import ImageReader

from ...support import normal, parse
from .image_support import Image, pixels, write


@pytest.fixture
def folder(tmp_path):
    """Image i has the class i // 5."""
    for index in range(10):
        write(tmp_path / "photos" / ("cat", "dog")[index // 5] / f"{index}.png", pixels(index))
    return tmp_path / "photos"


ALL = np.stack([pixels(index) for index in range(10)])
PLANES = ALL.transpose(0, 3, 1, 2) / 255


def dataset(data, shape=(3, 6, 8), dtype="float32", classes=None, batch_size=16):
    rows, sizes = Symbol.fresh(), (size or Symbol.fresh() for size in shape)
    types = {"x": Type(np.dtype(dtype), (rows, *sizes)), "target": Type(INT64, (rows,))}
    spec = BatchSpec.of_model(types, ["target"], labels=[Labels("target", classes, -100)])
    source = ImageReader().source(data, Reading(spec, {}, {}, False, False))
    return Dataset.of(source, spec, batch_size, lambda _: RowOrder())


def read(data, *arguments, **options):
    return next(dataset(data, *arguments, **options).batches())["x"]


def model(classes=2, rows="N"):
    return parse(
        f"g (float[{rows}, 3, 6, 8] x) => (float[{rows}, {classes}] y)"
        " { f = Flatten(x) y = MatMul(f, W) }",
        W=normal(144, classes) / 10,
    )


def test_classes_pixels_and_metadata(folder):
    mean, std = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
    data = dataset(Images(folder, mean=mean, std=std), batch_size=3)
    batches = list(data.batches())
    x, target = (np.concatenate([each[key] for each in batches]) for key in ("x", "target"))
    np.testing.assert_allclose(x, ((ALL / 255 - mean) / std).transpose(0, 3, 1, 2), atol=1e-6)
    assert target.tolist() == [0] * 5 + [1] * 5 and (data.rows, data.length) == (10, 4)
    assert data.source.classes == json.loads(data.metadata["classes"]) == ["cat", "dog"]
    described = json.loads(data.metadata["preprocessing"])
    assert (described["size"], described["mean"], described["std"]) == ([6, 8], mean, std)


def test_the_model_gives_layout_size_channels_and_type(folder):
    np.testing.assert_allclose(read(folder, (6, 8, 3)), ALL / 255, atol=1e-6)
    np.testing.assert_array_equal(read(folder, (None, None, 3), "uint8"), ALL)
    np.testing.assert_allclose(read(folder, (None, None, None)), PLANES, atol=1e-6)
    grey = ALL @ [0.299, 0.587, 0.114] / 255
    for shape in ((1, 6, 8), (6, 8, 1), (6, 8), (48,)):
        np.testing.assert_allclose(read(folder, shape), grey.reshape(10, *shape), atol=0.003)
    small = np.asarray(Image.fromarray(ALL[0]).resize((4, 4), Image.Resampling.BILINEAR)) / 255
    np.testing.assert_allclose(read(folder, (4, 4, 3))[0], small, atol=1e-6)
    np.testing.assert_allclose(read(folder, (3, 4, 4))[0], small.transpose(2, 0, 1), atol=1e-6)
    assert read(Images(folder, (5, 9)), (3, None, None)).shape == (10, 3, 5, 9)


def test_every_kind_of_image(tmp_path):
    rgb, grey = pixels(), pixels(1, (6, 8))
    deep, as_grey = grey.astype(np.uint16) * 257, np.dstack([grey] * 3)
    palette = Image.fromarray(grey).convert("P")
    palette.putpalette(pixels(2, (768,)).tolist())
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it clockwise
    cases = {
        "0.PNG": (grey, as_grey),
        "1.Png": (palette, pixels(2, (768,)).reshape(256, 3)[grey]),
        "2.png": (np.dstack([rgb, grey]), 255 - (255 - rgb) * (as_grey / 255)),
        "3.png": (deep, as_grey),
        "4.pgm": (deep, as_grey),
        "5.TIFF": (Image.fromarray(rgb).convert("CMYK"), rgb),
        "6.bmp": (grey > 99, (as_grey > 99) * 255),
        "7.turned.png": (np.rot90(rgb), rgb),
        "8.turned.tif": (np.rot90(rgb), rgb),
        "nested/9.JPEG": (np.full((60, 80, 3), 77, np.uint8), np.full((6, 8, 3), 77)),
    }
    for name, (image, _) in cases.items():
        write(tmp_path / "a" / name, image, **({"exif": exif} if "turned" in name else {}))
    for got, (name, (_, expected)) in zip(read(tmp_path, (6, 8, 3)), cases.items(), strict=True):
        np.testing.assert_allclose(got * 255, expected, atol=1, err_msg=name)
    (tmp_path / "a/nested/9.JPEG").unlink()
    assert read(tmp_path, (None, None, 3)).shape == (9, 6, 8, 3)


@pytest.mark.filterwarnings("error")
def test_hidden_and_stray_files(folder):
    for name in (".DS_Store", "cat/._0.png", ".git/a.png", "cat/Thumbs.db", "README", "__MACOSX/a"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("no image")
    np.testing.assert_allclose(read(folder), PLANES, atol=1e-6)
    (folder / "dog/new.heic").touch()
    (folder / "bird").mkdir()
    with pytest.warns(Notice, match="left out 'dog/new.heic'|no images of 'bird'") as notices:
        assert dataset(folder).source.classes == ["bird", "cat", "dog"]
    assert len(notices) == 2


def test_an_image_that_cannot_be_read_is_not_left_out(folder):
    heic = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(500)
    (folder / "dog/7.heic").write_bytes(heic)  # beside its converted copy
    with pytest.warns(Notice, match="left out"):
        assert dataset(folder).rows == 10
    (folder / "dog/7.heic").rename(folder / "dog/phone.heic")
    with pytest.raises(DataError, match=r"phone\.heic holds an image in the HEIC"):
        dataset(folder)
    (folder / "dog/phone.heic").rename(folder / "dog/phone.jpg")
    with pytest.raises(DataError, match=r"phone\.jpg: it is in the HEIC format"):
        dataset(folder)


def test_a_bad_image_is_named(folder, monkeypatch):
    file = folder / "dog/7.png"
    file.write_bytes(file.read_bytes()[:90])
    lazy = dataset(folder)
    with pytest.raises(DataError, match=r"cannot read the image .*7\.png"):
        list(lazy.batches())
    file.write_text("<html>")
    with pytest.raises(DataError, match=r"7\.png: it is damaged, or not an image"):
        dataset(folder)
    for limit in (47, 10):  # Pillow itself refuses only twice its limit
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
        with pytest.raises(DataError, match=rf"0\.png unpacks past the limit of {limit} pixels"):
            dataset(folder)


@pytest.mark.parametrize(
    "options, settings, message",
    [
        ({"size": 5}, {}, "cannot take images of the size 5x5"),
        ({"size": 2.5}, {}, "a whole number"),
        ({"mean": [0.5, 0.5]}, {}, "mean has 2 numbers"),
        ({"mean": 127}, {}, "by 255"),
        ({"std": 0}, {}, "above 0"),
        ({"crop": 224}, {}, "True or False"),
        ({"aspect": "pad"}, {}, "one of 'stretch', 'crop'"),
        ({"aspect": "stretch", "crop_pct": 0.9}, {}, "takes no crop_pct"),
        ({"crop_pct": 87.5}, {}, "at most 1"),
        ({"classes": "cat"}, {}, "list of different names"),
        ({"channel_order": "BGR"}, {"shape": (1, 6, 8)}, "no channel order"),
        ({"std": 0.5}, {"dtype": "uint8"}, "no use for a mean or a std"),
        ({}, {"dtype": "int8"}, "cannot hold pixels"),
        ({}, {"shape": (5, 6, 8)}, "not a batch of images"),
        ({}, {"shape": (50,)}, "grey images of 6x8"),
        ({}, {"classes": 1}, r"has 2 classes.*Head\(2, replace=True\)"),
    ],
)
def test_what_does_not_fit_is_refused(folder, options, settings, message):
    with pytest.raises((UsageError, DataError), match=message):
        dataset(Images(folder, **options), **settings)


def test_folders_that_are_not_classes_of_one_size(folder, tmp_path):
    with pytest.raises(DataError, match="needs a subfolder for each class"):
        dataset(folder / "cat")
    write(folder / "cat/wide.png", pixels(0, (6, 9, 3)))
    with pytest.raises(UsageError, match=r"wide\.png differ.*--image-size"):
        dataset(folder, (3, None, None))
    folder.rename(tmp_path / "train")
    with pytest.raises(DataError, match=r"'train'.*are not classes"):
        dataset(tmp_path)


def test_flips_and_crops_depend_on_the_noise_and_the_image_alone(folder):
    def epoch(data, **options):
        return np.concatenate([batch["x"] for batch in data.batches(**options)])

    flipped = epoch(dataset(Images(folder, flip=True)), noise=[0, 0])
    kept, mirrored = (np.isclose(flipped, x).all((1, 2, 3)) for x in (PLANES, PLANES[..., ::-1]))
    assert (kept ^ mirrored).all() and kept.any() and mirrored.any()

    data = dataset(Images(folder, flip=True, crop=True), batch_size=3)
    np.testing.assert_allclose(epoch(data), PLANES, atol=1e-6)
    first, order = epoch(data, noise=[0, 0]), np.random.RandomState([5]).permutation(10)
    np.testing.assert_array_equal(epoch(data, noise=[0, 0], shuffle=[5], skip=1), first[order[3:]])
    for other in ([0, 1], [1, 0]):
        assert (epoch(data, noise=other) != first).any((1, 2, 3)).all()


def test_a_crop_keeps_most_of_each_side(tmp_path):
    ramps = np.dstack([*np.mgrid[:256, :256], np.zeros((256, 256))]).astype(np.uint8)
    write(tmp_path / "a/0.png", ramps)
    data = dataset(Images(tmp_path, crop=True), (64, 64, 3))
    crops = np.concatenate([next(data.batches(noise=[0, epoch]))["x"] for epoch in range(20)])
    kept, corners = (crops[:, -1, -1] - crops[:, 0, 0])[:, :2], crops[:, 0, 0, :2]
    assert 0.68 < kept.min() < 0.75 and kept.max() > 0.93 and (corners.max(0) > 0.1).all()


def test_an_objective_sees_the_type_and_rank_that_the_model_takes(folder):
    file = load(parse("g (uint8[N, 6, 8] x) => (float[N, 6, 8] y) { y = Cast<to=1>(x) }"))
    image = ImageReader().example(folder, [file])["image"]
    assert (image.dtype, image.ndim) == (np.uint8, 3)


def test_a_split_takes_its_share_of_each_class(folder):
    write(folder / "rare/0.png", pixels(10))
    with_rare = np.concatenate([PLANES, [pixels(10).transpose(2, 0, 1) / 255]])
    data = dataset(folder)
    training, held_out = (next(each.batches()) for each in data.split(0.4, 1))
    assert held_out["target"].tolist() == [0, 0, 1, 1]
    sums = np.concatenate([training["x"], held_out["x"]]).sum((1, 2, 3))
    np.testing.assert_allclose(np.sort(sums), np.sort(with_rare.sum((1, 2, 3))), rtol=1e-5)
    assert (
        data.split(0.4, 1)[0].fingerprint
        == data.split(0.4, 1)[0].fingerprint
        != data.split(0.4, 2)[0].fingerprint
    )


@pytest.mark.parametrize(
    "file, goal",
    [
        (model(), {}),
        (model(rows=1), {}),
        (model(), {"loss": Loss("cross_entropy", labels=False)}),
        (
            model(),
            {"objective": lambda op, m, b: losses.cross_entropy(m(b["image"])["y"], b["target"])},
        ),
    ],
)
def test_a_trainer_takes_a_folder_as_it_takes_arrays(folder, file, goal):
    on_arrays = Trainer(model(), None, SGD(0.1))
    on_images = Trainer(file, optimizer=SGD(0.1), **goal)
    arrays = {"x": PLANES, "target": np.arange(10) // 5}
    on_images.fit(folder, 2, 4), on_arrays.fit(arrays, 2, 4)
    np.testing.assert_allclose(on_images.weights["W"], on_arrays.weights["W"], atol=1e-5)
    expected = on_arrays.evaluate(arrays)["loss"]
    assert on_images.evaluate(str(folder))["loss"] == pytest.approx(expected, abs=1e-4)


def test_a_plain_path_is_read_as_the_training_images_were(folder, tmp_path):
    trainer = Trainer(model(), optimizer=SGD(0.1))
    trainer.fit(Images(folder, mean=0.5, std=0.25, flip=True), 1)
    trainer.save(tmp_path / "pets.onnx")
    expected = ((PLANES - 0.5) / 0.25).reshape(10, -1) @ trainer.weights["W"]
    reopened = Trainer(tmp_path / "pets.onnx")
    for each in (trainer, reopened):
        np.testing.assert_allclose(each.predict(folder)["y"], expected, atol=1e-4)
    (folder / "cat").rename(folder / "fox")
    for refused in (trainer.fit, trainer.evaluate, reopened.evaluate):
        with pytest.raises(DataError, match="those of the training had"):
            refused(folder)
    with pytest.warns(Notice, match="classes .* become"):
        reopened.fit(folder, 1)


def test_two_folders_are_no_and_yes_for_one_logit(folder):
    trainer = Trainer(model(7), "bce_with_logits", head=Head(1, replace=True))
    z = trainer.predict(folder, 4)["y"].ravel()
    expected = np.logaddexp(0, z * np.repeat([1, -1], 5)).mean()
    assert trainer.evaluate(folder)["loss"] == pytest.approx(expected, rel=1e-5)
    assert trainer.profile(folder, 4)


def test_pillow_is_imported_only_when_needed(folder, monkeypatch):
    code = "import sys, onnxgrad.cli, onnxgrad._public; sys.exit('PIL' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    monkeypatch.setitem(sys.modules, "PIL", None)
    _formats.cache_clear()
    with pytest.raises(UsageError, match="pip install pillow"):
        dataset(folder)
