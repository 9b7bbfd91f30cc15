"""The form in which a model takes images: their layout, size, channels and scale."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DataError, UsageError
from ...graph.types import FLOATS, Array, DType, Type
from .depths import white_levels
from .files import MODES, check_headers, upright_size
from .geometry import Geometry, Sides
from .options import Images, numbers_in
from .records import IMPLIED_WHITE, Record

# Photos all have their camera's size, at which a batch would not fit in memory.
_LONGEST_OWN_SIDE = 512
_ALWAYS_STATED = ("layout", "size", "mode", "resize", "divide_by", "mean", "std")
_WAYS_OUT = {
    "aspect": "choose 'stretch' or 'crop' in its place, with Images(aspect=...) or --aspect",
    "resample": "choose a filter with Images(resample=...) or --resample",
    "std": "give a mean and a std, with Images(mean=..., std=...) or --mean and --std",
    "preprocessor": "name an edited copy of the file with Images(preprocessor=...) or"
    " --preprocessor, or go without it with preprocessor=False or --preprocessor none",
}


@dataclass(frozen=True)
class ImageInput:
    layout: str  # NCHW or NHWC; for grey images also NHW, or N(HW) with the pixels in one row
    geometry: Geometry
    channels: int
    dtype: DType
    mean: list[float]
    std: list[float]
    channel_order: str
    white_level: dict[str, float]

    @staticmethod
    def of(
        name: str, wanted: Type, images: Images, record: Record, files: Sequence[Path]
    ) -> ImageInput:
        """Each step as the user's option says, or else as the record does."""
        deep_files = check_headers(files)  # fail now rather than an hour in
        _refuse_unsupported(record, images)
        described = f"the input '{name}', of shape {list(wanted.shape or ())},"
        shape = [dim if isinstance(dim, int) else None for dim in wanted.shape or [None] * 4]
        layout, channels, sides = _axes(described, shape, record.channels)
        geometry = _geometry(_size(described, sides, images, record, files), images, record)
        if record.size is None and record.resize_to and not (images.aspect or images.crop_pct):
            _refuse_other_shapes(geometry, record, files)
        height, width = geometry.size
        if layout == "N(HW)" and shape[1] not in (None, height * width):
            raise DataError(f"{described} does not take grey images of {height}x{width} pixels")
        if wanted.dtype not in FLOATS:
            if not np.can_cast(np.uint8, wanted.dtype) or wanted.dtype.kind not in "iu":
                raise DataError(f"'{name}' takes {wanted.dtype}, which cannot hold pixels")
            if images.mean is not None or images.std is not None:
                raise UsageError(
                    f"'{name}' takes pixels as {wanted.dtype} in 0..255, so it has no use for a"
                    " mean or a std"
                )
            record = replace(record, mean=[0.0], std=[1.0])  # such a graph normalizes by itself
        if channels == 1 and images.channel_order == "BGR":
            raise UsageError(f"{described} takes grey images, which have no channel order")
        return ImageInput(
            layout,
            geometry,
            channels,
            wanted.dtype,
            _by_channel("mean", images, record, channels),
            _by_channel("std", images, record, channels),
            images.channel_order or (record.channel_order if channels > 1 else "RGB"),
            white_levels(deep_files, images.white_level, record.white_level),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one row."""
        size = self.geometry.size
        return {
            "NCHW": (self.channels, *size),
            "NHWC": (*size, self.channels),
            "NHW": size,
            "N(HW)": (math.prod(size),),
        }[self.layout]

    @property
    def described(self) -> dict[str, Any]:
        """What it takes to feed the saved model the same."""
        geometry = self.geometry
        return {
            "layout": self.layout,
            "size": list(geometry.size),
            "mode": MODES[self.channels],
            "resize": geometry.resample,
            "divide_by": 255 if self.dtype in FLOATS else 1,
            "mean": self.mean,
            "std": self.std,
            "resize_to": geometry.resize_to and list(geometry.resize_to),
            "keep_aspect": geometry.keep_aspect,
            "crop_rounding": geometry.crop_rounding,
            "jpeg_draft": geometry.draft_side,
            "exif_transpose": True,
            "background": None if self.channels == 4 else "white",
            "channel_order": self.channel_order,
            "white_level": self.white_level,
        }

    @property
    def briefly_described(self) -> dict[str, Any]:
        """Without the keys that a record may leave out. Checkpoints hold a mark of this."""
        size, own = self.geometry.size, self.described
        implied = replace(
            self,
            geometry=Geometry(size, size, jpeg_draft=True),
            channel_order="RGB",
            white_level={kind: IMPLIED_WHITE[kind] for kind in self.white_level},
        ).described
        return {k: v for k, v in own.items() if k in _ALWAYS_STATED or v != implied[k]}

    def row(self, pixels: Array) -> Array:
        """From [height, width, channels] in 0..1."""
        if self.dtype not in FLOATS:
            pixels = np.rint(pixels * 255)
        mean, std = (np.array(each, np.float32)[:, None, None] for each in (self.mean, self.std))
        # NumPy is slow along an axis as short as the channels, so they go first.
        planes = (np.ascontiguousarray(pixels.transpose(2, 0, 1)) - mean) / std
        if self.channel_order == "BGR":
            planes[:3] = planes[2::-1]
        row: Array = planes.transpose(1, 2, 0) if self.layout == "NHWC" else planes
        return row.reshape(self.shape)


def _refuse_unsupported(record: Record, images: Images) -> None:
    for step, option in record.unsupported.items():
        if option == "preprocessor" or getattr(images, option) is None:
            raise UsageError(
                f"{record.source} asks for {step}, which onnxgrad cannot do: {_WAYS_OUT[option]}"
            )


def _axes(described: str, shape: list[int | None], usual: int) -> tuple[str, int, list[int | None]]:
    """The layout, the number of channels, and the sides that are stated."""
    if len(shape) == 2:
        return "N(HW)", 1, [None, None]
    if len(shape) == 3 and shape[0] in (None, 1) and shape[2] != 3:
        return "NHW", 1, shape[1:]
    if len(shape) == 4:
        _, first, middle, last = shape
        may_be_first, may_be_last = (size is None or size in MODES for size in (first, last))
        # In an image as small as its channels are few, the two equal sizes are the sides.
        rather_last = last is not None and first in (None, middle) and middle != last
        if may_be_last and (rather_last or not may_be_first):
            return "NHWC", last or usual, [first, middle]
        if may_be_first:
            return "NCHW", first or usual, [middle, last]
    raise DataError(f"{described} is not a batch of images with 1, 3 or 4 channels")


def _size(
    described: str, stated: list[int | None], images: Images, record: Record, files: Sequence[Path]
) -> Sides:
    def is_taken(size: Sides) -> bool:
        return all(own in (None, side) for own, side in zip(stated, size, strict=True))

    if given := [int(side) for side in numbers_in(images.size)]:
        size = given[0], given[-1]
        if not is_taken(size):
            raise UsageError(f"{described} cannot take images of the size {size[0]}x{size[1]}")
        return size
    if stated[0] and stated[1]:
        return stated[0], stated[1]
    recorded = record.size or record.resize_to
    if recorded and is_taken(recorded):
        return recorded
    size, ask = upright_size(files[0]), "give one with Images(size=...) or --image-size"
    if any(stated) or max(size) > _LONGEST_OWN_SIDE:
        raise UsageError(f"{described} does not state the size of an image: {ask}")
    if other := next((file for file in files if upright_size(file) != size), None):
        raise UsageError(
            f"{described} does not state a size, and {files[0]} and {other} differ in theirs: {ask}"
        )
    return size


def _geometry(size: Sides, images: Images, record: Record) -> Geometry:
    """At another size than the record's, the crop keeps the same share of the image."""
    resize_to: Sides | None
    if images.aspect == "stretch":
        resize_to = size
    elif not (record.resizes or images.aspect or images.crop_pct):
        resize_to = None
    elif record.size and record.resize_to and not images.crop_pct:
        (height, width), (cropped_height, cropped_width) = record.resize_to, record.size
        resize_to = round(size[0] * height / cropped_height), round(size[1] * width / cropped_width)
    else:
        share = images.crop_pct or record.crop_pct
        resize_to = int(size[0] / share), int(size[1] / share)
    # A margin that the user adds to a plain stretch is cut the usual way, with no distortion.
    only_stretches = record.crop_pct == 1 and record.resize_to in (None, record.size)
    keep_aspect = record.keep_aspect or bool(images.crop_pct and only_stretches)
    return Geometry(
        size,
        resize_to,
        images.aspect == "crop" if images.aspect else keep_aspect,
        record.crop_rounding,
        images.resample or record.resample,
        record.jpeg_draft,
    )


def _refuse_other_shapes(geometry: Geometry, record: Record, files: Sequence[Path]) -> None:
    """A record that neither crops nor stretches gives batches only of images of one shape."""
    for file in files:
        if geometry.resized(*upright_size(file)) != geometry.size:
            raise UsageError(
                f"{record.source} asks for 'shortest_edge' with no crop, so {file} would not get"
                f" the batch's size, {geometry.size[0]}x{geometry.size[1]}: {_WAYS_OUT['aspect']}"
            )


def _by_channel(option: str, images: Images, record: Record, channels: int) -> list[float]:
    given = numbers_in(getattr(images, option))
    numbers = given or list(getattr(record, option))
    if not given and len(set(numbers)) == 1:
        numbers = numbers[:1]
    if len(numbers) not in (1, channels):
        what = option if given else f"the {option} in {record.source}"
        raise UsageError(
            f"{what} has {len(numbers)} numbers, but the model takes {MODES[channels]} images:"
            f" give one{f', or {channels},' if channels > 1 else ''} with Images({option}=...) or"
            f" --{option}"
        )
    if option == "std" and not all(numbers):
        raise UsageError(f"the std in {record.source} is 0: {_WAYS_OUT['std']}")
    return numbers * (channels // len(numbers))
