"""Preprocessing that a model's records state, against transformers' processors and Pillow."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxgrad import SGD, DataError, Images, Notice, Trainer, UsageError, losses

from .image_support import (
    Image,
    classifier,
    fed,
    pixels,
    publish,
    recorded,
    trainer_of,
    write,
    write_photos,
)

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
NORMALIZED = {"image_mean": MEAN, "image_std": STD}
RESNET = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 16, **NORMALIZED}
RELEASED = Path(__file__).parents[2] / "formats/1/images"


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos")


def by_transformers(family, folder, photos, **overrides):
    transformers = pytest.importorskip("transformers")
    name = f"{family}ImageProcessor"  # from version 5 on, the one without torch ends in Pil
    kind = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
    processor = kind.from_pretrained(folder, **overrides)
    files = sorted(photos.glob("*/*"))
    return np.stack([processor(Image.open(file))["pixel_values"][0] for file in files])


@pytest.mark.parametrize(
    "family, config",
    [
        ("ViT", {"size": 16}),
        ("ViT", {"size": {"height": 12, "width": 20}, "resample": 1, "do_rescale": False}),
        ("ViT", {"size": 16, "do_normalize": False, "rescale_factor": 1 / 127.5}),
        ("ConvNext", {"size": 16, "crop_pct": 0.8, **NORMALIZED}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("Bit", {"size": {"shortest_edge": 19}, "crop_size": {"height": 16, "width": 14}}),
        ("CLIP", {"size": 16, "crop_size": 16}),
        ("CLIP", {"do_resize": False, "crop_size": 40}),
        ("DeiT", {"size": 19, "crop_size": 16}),
        ("Levit", {"size": 16, "crop_size": 16}),
        ("PoolFormer", {"size": 16, "crop_size": 16}),
        ("MobileViT", {"size": 18, "crop_size": 16, "resample": 2}),
        ("EfficientNet", {"size": 16, "resample": 0, "rescale_offset": True, **NORMALIZED}),
    ],
)
def test_pixels_equal_those_of_transformers(tmp_path, photos, family, config):
    config = config | {"image_processor_type": f"{family}ImageProcessor"}
    model = publish(tmp_path / "hub", preprocessor_config=config)
    expected = by_transformers(family, tmp_path / "hub", photos)
    np.testing.assert_allclose(fed(model, photos), expected, rtol=1e-5, atol=1e-4)


def test_a_record_without_a_class_has_that_of_the_model(tmp_path, photos):
    write(photos / "cat/large.jpg", pixels(0, (300, 400, 3)))  # must be decoded in full
    records = {"preprocessor_config": {"size": 16}, "config": {"model_type": "resnet"}}
    model = publish(tmp_path / "hub", **records)
    expected = by_transformers("ConvNext", tmp_path / "hub", photos)
    np.testing.assert_allclose(fed(model, photos), expected, atol=1e-5)


@pytest.mark.parametrize(
    "options, overrides",
    [
        ({"flip": True, "crop": True}, {}),
        ({"mean": 0.5}, {"image_mean": 0.5}),
        ({"size": 25}, {"size": {"shortest_edge": 25}}),
        ({"crop_pct": 0.6}, {"crop_pct": 0.6}),
        ({"resample": "nearest"}, {"resample": 0}),
    ],
)
def test_an_option_overrides_only_its_own_step(tmp_path, photos, options, overrides):
    model = publish(tmp_path / "hub", preprocessor_config=RESNET)
    expected = by_transformers("ConvNext", tmp_path / "hub", photos, **overrides)
    np.testing.assert_allclose(fed(model, Images(photos, **options)), expected, atol=1e-5)


def by_pillow(photos, size, box=None, resample=Image.Resampling.BILINEAR):
    image = Image.open(photos / "cat/0.png").resize(size, resample)
    return np.asarray(image.crop(box)) / 255


def first_fed(model, images):
    return fed(model, images)[0].transpose(1, 2, 0)


def test_timm_and_ultralytics_halve_a_margin_as_torchvision_does(tmp_path, photos):
    timm = {"input_size": [3, 16, 16], "crop_pct": 0.84, "mean": MEAN, "std": STD}
    model = publish(tmp_path / "hub", config={"pretrained_cfg": timm})
    expected = by_pillow(photos, (28, 19), (6, 2, 22, 18), Image.Resampling.BICUBIC)
    np.testing.assert_allclose(first_fed(model, photos), (expected - MEAN) / STD, atol=1e-5)
    model = classifier(task="classify", imgsz="[14, 14]")
    expected = by_pillow(photos, (21, 14), (4, 0, 18, 14))
    np.testing.assert_allclose(first_fed(model, photos), expected, atol=1e-6)


def test_the_image_keys_of_the_onnx_standard(photos):
    keys = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"}
    model, expected = classifier("N, 3, 8, 8", **keys), by_pillow(photos, (8, 8)) * 255
    np.testing.assert_allclose(first_fed(model, photos), expected[..., ::-1], atol=1e-3)
    in_rgb = Images(photos, channel_order="RGB")
    np.testing.assert_allclose(first_fed(model, in_rgb), expected, atol=1e-3)


def test_a_record_can_be_named_or_left_out(tmp_path, photos):
    model = publish(tmp_path / "hub", classifier("N, 3, 8, 8"), preprocessor_config=NORMALIZED)
    plain, named = by_pillow(photos, (8, 8)), Images(photos, preprocessor=tmp_path / "hub")
    np.testing.assert_allclose(first_fed(onnx.load(model), named), (plain - MEAN) / STD, atol=1e-5)
    (tmp_path / "hub/preprocessor_config.json").write_text("{")
    with pytest.raises(DataError, match=r"preprocessor_config\.json.*--preprocessor none"):
        fed(model, photos)
    without = Images(photos, preprocessor=False)
    np.testing.assert_allclose(first_fed(model, without), plain, atol=1e-6)


@pytest.mark.parametrize(
    "config, message, way_out",
    [
        ({"size": 8, "do_pad": True}, "'do_pad'.*--aspect", {"aspect": "stretch"}),
        ({"size": {"shortest_edge": 8}}, "'shortest_edge'.*--aspect", {"aspect": "stretch"}),
        ({"size": {"longest_edge": 8}}, "'longest_edge'.*--aspect", {"aspect": "stretch"}),
        ({"do_color_quantize": True}, "'do_color_quantize'.*--preproc", {"preprocessor": False}),
    ],
)
def test_a_step_that_we_lack_is_refused(tmp_path, photos, config, message, way_out):
    model = publish(tmp_path / "hub", classifier("N, 3, 8, 8"), preprocessor_config=config)
    with pytest.raises(UsageError, match=message):
        fed(model, photos)
    settled = first_fed(model, Images(photos, **way_out))
    np.testing.assert_allclose(settled, by_pillow(photos, (8, 8)), atol=1e-6)


def test_objectives_follow_a_record_only_where_it_is_clear(tmp_path, photos):
    first = publish(tmp_path / "a", preprocessor_config=RESNET)
    second = publish(tmp_path / "b", preprocessor_config=RESNET | {"resample": 0})

    def loss(models, objective, images=photos):
        return Trainer(models, objective=objective, threads=1).evaluate(images)["loss"]

    def plain(op, model, batch):
        return losses.cross_entropy(model(batch["image"])["y"], batch["target"])

    def halving(op, model, batch):
        return losses.cross_entropy(model(batch["image"] / 2)["y"], batch["target"])

    def both(op, models, batch):
        return plain(op, models["a"], batch) + plain(op, models["b"], batch)

    expected = trainer_of(first).evaluate(photos)["loss"]
    assert loss(first, plain) == pytest.approx(expected)
    with pytest.raises(UsageError, match=r"the objective changes.*--preprocessor"):
        loss(first, halving)
    with pytest.raises(UsageError, match=r"differ in 'resize'.*--preprocessor"):
        loss({"a": first, "b": second}, both)
    agreed = Images(photos, resample="bicubic")
    assert loss({"a": first, "b": second}, both, agreed) == pytest.approx(2 * expected)


@pytest.mark.filterwarnings("error::onnxgrad.Notice")
def test_later_images_are_read_as_the_training_images_were(tmp_path, photos):
    model = publish(tmp_path / "hub", preprocessor_config=RESNET)
    expected = by_transformers("ConvNext", tmp_path / "hub", photos, image_mean=0.5)
    trainer, checkpoint = trainer_of(model), tmp_path / "run.safetensors"
    trainer.fit(Images(photos, mean=0.5), 1, validation=Images(photos), checkpoint=checkpoint)
    trainer.save(model.with_name("tuned.onnx"))
    reopened, resumed = trainer_of(model.with_name("tuned.onnx")), trainer_of(model)
    reopened.fit(Images(photos, flip=True), 1)
    resumed.fit(photos, 2, checkpoint=checkpoint)
    for each in (trainer, reopened, resumed):
        np.testing.assert_allclose(fed(each, Images(photos, crop=True)), expected, atol=1e-5)
    with pytest.warns(Notice, match=r"get std \[1.0, 1.0, 1.0\] in place of"):
        trainer.evaluate(Images(photos, std=1))


@pytest.mark.filterwarnings("ignore:the first 1 epochs")
def test_a_program_that_changes_the_size_can_run_again(tmp_path, photos):
    model = publish(tmp_path / "hub", preprocessor_config=RESNET)

    def program():
        trainer = trainer_of(model)
        for images, epochs in ((photos, 1), (Images(photos, 24), 2)):
            trainer.fit(images, epochs, checkpoint=tmp_path / "run.safetensors")
        return trainer.weights["W"]

    weights = program()
    with pytest.warns(Notice, match="nothing is left to do"):
        np.testing.assert_array_equal(program(), weights)


def test_released_files_keep_their_preprocessing_beside_a_record(tmp_path):
    """The checkpoint is from the middle of the run that wrote saved.onnx."""
    photos, hub = tmp_path / "photos", shutil.copytree(RELEASED, tmp_path / "hub")
    for index in range(10):
        image = (np.arange(9 * 14 * 3) * (2 * index + 7) % 256).astype(np.uint8).reshape(9, 14, 3)
        write(photos / ("cat", "dog")[index // 5] / f"{index}.bmp", image)
    publish(hub, preprocessor_config=RESNET)
    saved, resumed = (
        Trainer(hub / name, optimizer=SGD(0.1), threads=1) for name in ("saved.onnx", "model.onnx")
    )
    images = Images(photos, flip=True, crop=True)
    resumed.fit(images, 2, 4, checkpoint=hub / "checkpoint.safetensors")
    np.testing.assert_allclose(resumed.weights["W"], saved.weights["W"], atol=1e-6)
    saved.fit(images, 1)
    saved.save(tmp_path / "again.onnx")
    assert recorded(tmp_path / "again.onnx").items() >= recorded(hub / "saved.onnx").items()
