"""The records that transformers and timm publish in a model's folder."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import DataError, UsageError
from .options import FILTERS, numbers_in
from .records import Record, names_in, sides_of

_CONFIG = "config.json"
_PREPROCESSOR, _PROCESSOR = "preprocessor_config.json", "processor_config.json"
_BILINEAR, _BICUBIC = FILTERS.index("bilinear"), FILTERS.index("bicubic")
_HALF = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_SQUARE = {"size": 224, "resample": _BICUBIC, "default_to_square": True}
_CROPPED = _SQUARE | {"default_to_square": False, "do_center_crop": True, "crop_size": 224}
# A file holds only the keys that existed when it was written. These are its class's defaults.
_DEFAULTS: dict[str, Mapping[str, Any]] = {
    "beit": _SQUARE | _HALF | {"crop_size": 224},
    "bit": _CROPPED | _OPENAI,
    "blip": _SQUARE | _OPENAI | {"size": 384},
    "chineseclip": _CROPPED | _OPENAI,
    "clip": _CROPPED | _OPENAI,
    "convnext": _CROPPED | _HALF | {"size": 384, "do_center_crop": False, "crop_pct": 0.875},
    "deit": _CROPPED | _HALF | {"size": 256, "default_to_square": True},
    "efficientnet": _SQUARE | _HALF | {"size": 346, "crop_size": 289, "include_top": True},
    "levit": _CROPPED | _IMAGENET,
    "mobilenetv1": _CROPPED | _HALF | {"size": 256, "resample": _BILINEAR},
    "mobilenetv2": _CROPPED | _HALF | {"size": 256, "resample": _BILINEAR},
    "mobilevit": _CROPPED | {"crop_size": 256, "do_flip_channel_order": True},
    "poolformer": _CROPPED | _IMAGENET | {"crop_pct": 0.9},
    "pvt": _SQUARE | _IMAGENET,
    "segformer": _SQUARE | _IMAGENET | {"size": 512, "resample": _BILINEAR},
    "siglip": _SQUARE | _HALF | {"default_to_square": False},
    "vit": _SQUARE | _HALF | {"resample": _BILINEAR},
}
# Steps that a class leaves out, whatever its file says.
_NEVER = {"mobilevit": {"do_normalize": False}, "segformer": {"do_center_crop": False}}
# A file that names no class has that of its model's type, which may be another model's.
_BORROWED = {
    "bit": "dinov2 focalnet hiera",
    "convnext": "convnextv2 cvt regnet resnet",
    "mobilevit": "mobilevitv2",
}
_UNDERSTOOD = """
    do_resize size resample default_to_square do_center_crop crop_size crop_pct do_rescale
    rescale_factor rescale_offset do_normalize image_mean image_std include_top do_convert_rgb
    do_flip_channel_order do_flip_channels image_processor_type feature_extractor_type
    processor_class transformers_version data_format input_data_format return_tensors device
    disable_grouping do_reduce_labels reduce_labels do_convert_annotations format
""".split()
_OF_GEOMETRY = re.compile("pad|size|crop|ratio|multiple|thumbnail|align|max_|min_")
_IS_A_STEP = re.compile("do_|apply_|use_|auto_map")
_CONVNEXT_STRETCHES_FROM = 384


def folder_record(model: Path) -> Record | None:
    """From the files beside a model, or one level up as for onnx/model.onnx."""
    records = (_record_in(folder) for folder in _folders_of(model))
    return next(filter(None, records), None)


def named_record(path: Path) -> Record:
    """From a file or a folder that the user names."""
    record = _record_in(path) if path.is_dir() else _record_of(path)
    if record is None:
        raise UsageError(f"{path} does not say how images are preprocessed")
    return record


def folder_classes(model: Path) -> tuple[list[str], Path] | None:
    for file in (folder / _CONFIG for folder in _folders_of(model)):
        config = _read(file) if file.is_file() else {}
        names = names_in(config.get("id2label") or config.get("label_names"))
        if names and names[0] != "LABEL_0":  # what transformers writes for want of names
            return names, file
    return None


def _folders_of(model: Path) -> list[Path]:
    """The file's own link is not followed first, since the Hugging Face cache is made of links."""
    folders = []
    for beside in dict.fromkeys([model.parent.resolve(), model.resolve().parent]):
        is_whole = (beside / _CONFIG).is_file() and "onnx" not in beside.name.lower()
        folders += [beside] if is_whole else [beside, beside.parent]
    return folders


def _read(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise _unreadable(file, getattr(error, "strerror", None) or error) from None
    return content if isinstance(content, dict) else {}


def _unreadable(file: Path, reason: object) -> DataError:
    return DataError(
        f"cannot read {file}, which may say how the model takes images: {reason}. Mend it, or go"
        " without it with Images(preprocessor=False) or --preprocessor none"
    )


def _record_in(folder: Path) -> Record | None:
    files = (folder / name for name in (_PREPROCESSOR, _PROCESSOR, _CONFIG))
    return next(filter(None, (_record_of(file) for file in files if file.is_file())), None)


def _record_of(file: Path) -> Record | None:
    content = _read(file)
    try:
        timm = content.get("pretrained_cfg") or content.get("data_config") or content
        if isinstance(timm, dict) and {"input_size", "mean", "std"} <= timm.keys():
            return _of_timm(str(file), timm)
        if file.name in (_CONFIG, _PROCESSOR):
            content = content.get("image_processor", {})
        return _of_transformers(str(file), content, _family(file, content)) if content else None
    except KeyError as error:
        raise _unreadable(file, f"it lacks the key {error}") from None
    except (TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError) as error:
        raise _unreadable(file, f"a value makes no sense ({error})") from None


def _of_timm(source: str, config: Mapping[str, Any]) -> Record:
    channels, *sides = config["input_size"]
    mode, share = config.get("crop_mode") or "center", config.get("crop_pct") or 0.875
    resample, unsupported = config.get("interpolation") or "bicubic", {}
    if mode not in ("center", "squash"):
        unsupported[f"crop_mode '{mode}'"] = "aspect"
    elif mode == "center" and sides[0] != sides[1]:  # timm rounds that resize in a way of its own
        unsupported[f"a centre crop to {sides[0]}x{sides[1]}"] = "aspect"
    if share > 1:
        unsupported[f"crop_pct {share}, which pads"] = "aspect"
    if resample not in FILTERS:
        unsupported[f"interpolation '{resample}'"] = "resample"
    return Record(
        source,
        sides_of(sides),
        crop_pct=min(share, 1),
        keep_aspect=mode != "squash",
        crop_rounding="even",
        resample=resample,
        channels=channels,
        mean=_numbers(config["mean"]),
        std=_numbers(config["std"]),
        unsupported=unsupported,
    )


def _family(file: Path, content: Mapping[str, Any]) -> str:
    """The name of the processor's class, such as `convnext` for ConvNextImageProcessorFast."""
    if name := content.get("image_processor_type") or content.get("feature_extractor_type"):
        return re.sub("(ImageProcessor|FeatureExtractor).*", "", name).lower()
    config = file.with_name(_CONFIG)
    model_type: str = _read(config).get("model_type", "") if config.is_file() else ""
    lenders = (family for family, types in _BORROWED.items() if model_type in types.split())
    return next(lenders, model_type.replace("_", ""))


def _of_transformers(source: str, content: Mapping[str, Any], family: str) -> Record:
    config = {**_DEFAULTS.get(family, {})} | {k: v for k, v in content.items() if v is not None}
    config |= _NEVER.get(family, {})
    unsupported = {
        f"'{key}'": "aspect" if _OF_GEOMETRY.search(key) else "preprocessor"
        for key, value in config.items()
        if value and key not in _UNDERSTOOD and key[0] != "_"
        # A class that we know passes over keys that it has no use for.
        if family not in _DEFAULTS or _IS_A_STEP.match(key) or _OF_GEOMETRY.search(key)
    }
    resample = config.get("resample", _BILINEAR)
    mean, std = _normalization(config)
    is_flipped = content.get("do_flip_channels", config.get("do_flip_channel_order"))
    geometry = _geometry(source, config, family)
    return replace(
        geometry,
        resample=FILTERS[FILTERS.index(resample) if isinstance(resample, str) else resample],
        channels=len(config["image_mean"]) if isinstance(config.get("image_mean"), list) else 3,
        mean=mean,
        std=std,
        channel_order="BGR" if is_flipped else "RGB",
        unsupported=unsupported | dict(geometry.unsupported),
    )


def _geometry(source: str, config: Mapping[str, Any], family: str) -> Record:
    crops = config.get("do_center_crop")
    crop = sides_of(_unpacked(config["crop_size"])) if crops else None
    if not config.get("do_resize", True) or "size" not in config:
        return Record(source, crop, resizes=not crops)
    size, share = config["size"], config.get("crop_pct")
    if isinstance(size, dict):
        size = {key: side for key, side in size.items() if side is not None}
        if size.keys() not in ({"shortest_edge"}, {"height", "width"}):
            return Record(source, crop, unsupported={f"the size {size}": "aspect"})
        by_edge = "shortest_edge" in size
    else:
        is_square = config.get("default_to_square", not (crops or share))
        by_edge = not (is_square or isinstance(size, list))
    sides = sides_of(_unpacked(size))
    if family == "perceiver" and crops:
        return Record(source, sides, unsupported={"a crop before the resize": "aspect"})
    if family == "levit" and by_edge:
        sides = sides_of(int(256 / 224 * sides[0]))
    elif family == "poolformer" and share:
        by_edge, sides = sides[0] == sides[1], sides_of([int(side / share) for side in sides])
    elif share and (family == "convnext" or family not in _DEFAULTS):
        if crop not in (None, sides):
            return Record(source, crop, unsupported={"both 'crop_pct' and 'crop_size'": "aspect"})
        if sides[0] >= _CONVNEXT_STRETCHES_FROM:
            return Record(source, sides)
        return Record(source, sides, crop_pct=share, keep_aspect=True)
    return Record(source, crop or (None if by_edge else sides), sides, keep_aspect=by_edge)


def _unpacked(size: Any) -> Any:
    if not isinstance(size, dict):
        return size
    return size.get("shortest_edge") or (size["height"], size["width"])


def _normalization(config: Mapping[str, Any]) -> tuple[list[float], list[float]]:
    """The mean and the std that have the same effect on pixels in 0..1."""
    rescales = config.get("do_rescale", True)
    scale = 255 * config.get("rescale_factor", 1 / 255) if rescales else 255
    scale = 1 if math.isclose(scale, 1, rel_tol=1e-7) else scale
    offset = 1 if rescales and config.get("rescale_offset") else 0
    mean, std = [0.0], [1.0]
    if config.get("do_normalize", "image_mean" in config):
        mean, std = _numbers(config["image_mean"]), _numbers(config["image_std"])
    if config.get("include_top"):  # EfficientNet then divides by the std once more
        again = _numbers(config["image_std"])
        pairs = zip(std * (len(again) // len(std)), again, strict=True)
        std = [first * second for first, second in pairs]
    return [(each + offset) / scale for each in mean], [each / scale for each in std]


def _numbers(value: Any) -> list[float]:
    if not (numbers := numbers_in(value)):
        raise ValueError(f"{value!r} is not a list of numbers")
    return numbers
