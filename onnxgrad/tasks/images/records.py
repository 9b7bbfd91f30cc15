"""What a model's records say of its images, and the records that lie in its own metadata."""

from __future__ import annotations

import ast
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .files import MODES
from .geometry import Sides
from .options import FILTERS, numbers_in

CLASSES, PREPROCESSING = "classes", "preprocessing"  # in a saved model's metadata
OWN = "the training"  # the source of what onnxgrad has recorded
# The white level of deep images in a record that states none.
IMPLIED_WHITE = {"integer": 65535.0, "float": 1.0}
_ONNX_RANGES = {  # the mean and the std that give each Image.NominalPixelRange
    "nominalrange_0_255": (0.0, 1 / 255),
    "normalized_0_1": (0.0, 1.0),
    "normalized_1_1": (0.5, 0.5),
    "nominalrange_16_235": (-16 / 219, 1 / 219),
}


@dataclass(frozen=True)
class Record:
    """An image is resized, cropped in the centre to `size`, scaled to 0..1 and normalized."""

    source: str
    size: Sides | None = None  # None with `resize_to`: there is no crop
    resize_to: Sides | None = None  # by default `size` / `crop_pct`
    crop_pct: float = 1.0
    resizes: bool = True
    keep_aspect: bool = False  # whether the image covers `resize_to`, or is stretched to it
    crop_rounding: str = "down"  # where an odd margin is halved: "down", or to "even"
    resample: str = "bilinear"
    jpeg_draft: bool = False
    channels: int = 3
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    channel_order: str = "RGB"
    white_level: Mapping[str, float] = field(default_factory=dict)
    # Each step that we cannot do, and the option of Images that takes its place.
    unsupported: Mapping[str, str] = field(default_factory=dict)


NO_RECORD = Record("", jpeg_draft=True)


class ClassNames(NamedTuple):
    names: list[str]  # in the order of the scores
    source: str
    binding: bool  # whether a folder with other classes is refused


def sides_of(value: Any) -> Sides:
    """From one side, or a height and a width."""
    height, width = (value, value) if isinstance(value, int | float) else value
    if min(height, width) < 1:
        raise ValueError(f"{value} is not a size")
    return int(height), int(width)


def own_record(metadata: Mapping[str, str]) -> Record | None:
    try:
        form = json.loads(metadata[PREPROCESSING])
        size, resize_to = sides_of(form["size"]), form.get("resize_to", form["size"])
        scale = form["divide_by"] / 255
        return Record(
            OWN,
            size,
            resize_to and sides_of(resize_to),
            resizes=resize_to is not None,
            keep_aspect=form.get("keep_aspect", False),
            crop_rounding=form.get("crop_rounding", "down"),
            resample=FILTERS[FILTERS.index(form["resize"])],
            jpeg_draft=bool(form.get("jpeg_draft", True)),
            channels={mode: count for count, mode in MODES.items()}[form["mode"]],
            mean=[each * scale for each in form["mean"]],
            std=[each * scale for each in form["std"]],
            channel_order=form.get("channel_order", "RGB"),
            white_level=form.get("white_level", IMPLIED_WHITE),
        )
    except (KeyError, TypeError, ValueError):  # other tools may use this key for something else
        return None


def exporter_record(metadata: Mapping[str, str]) -> Record | None:
    """That of an Ultralytics classifier, or the image keys that the ONNX standard defines."""
    source = "the model's metadata"
    if metadata.get("task") == "classify" and (size := numbers_in(_literal(metadata.get("imgsz")))):
        return Record(source, (int(size[0]), int(size[-1])), keep_aspect=True, crop_rounding="even")
    entries = {key.lower(): value.lower() for key, value in metadata.items()}
    pixels = entries.get("image.bitmappixelformat", "")
    span = entries.get("image.nominalpixelrange", "")
    if not (pixels or span):
        return None
    mean, std = _ONNX_RANGES.get(span, (0.0, 1.0))
    return Record(
        source,
        mean=[mean],
        std=[std],
        channel_order="BGR" if pixels.startswith("bgr") else "RGB",
        unsupported={f"the pixel range {span}": "std"} if span and span not in _ONNX_RANGES else {},
    )


def own_classes(metadata: Mapping[str, str]) -> list[str] | None:
    return names_in(_literal(metadata.get(CLASSES))) if own_record(metadata) else None


def exporter_classes(metadata: Mapping[str, str]) -> list[str] | None:
    return names_in(_literal(metadata.get("names")))


def names_in(table: Any) -> list[str] | None:
    """From a list of names, or a dict from each index to its name."""
    if isinstance(table, dict):
        table = [table.get(index, table.get(str(index))) for index in range(len(table))]
    is_names = isinstance(table, list) and table and all(isinstance(x, str) for x in table)
    return list(table) if is_names else None


def _literal(text: str | None) -> Any:
    """Ultralytics writes Python's notation where others write JSON."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text or "")
        except (ValueError, SyntaxError):
            continue
    return None
