"""The form in which a model takes images: their layout, size, channels and scale."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError, UsageError
from ..graph.types import FLOATS, Array, DType, Type
from .image_files import MODES, upright_size
from .images import Images, numbers_in

# Photos all have their camera's size, at which a batch would not fit in memory.
_LONGEST_OWN_SIDE = 512


@dataclass(frozen=True)
class ImageInput:
    layout: str  # NCHW or NHWC; for grey images also NHW, or N(HW) with the pixels in one row
    size: tuple[int, int]
    channels: int
    dtype: DType
    mean: list[float]
    std: list[float]

    @staticmethod
    def of(name: str, wanted: Type, images: Images, files: Sequence[Path]) -> ImageInput:
        described = f"the input '{name}', of shape {list(wanted.shape or ())},"
        shape = [dim if isinstance(dim, int) else None for dim in wanted.shape or [None] * 4]
        layout, channels, sides = _axes(described, shape)
        size = _size(described, sides, images, files)
        if layout == "N(HW)" and shape[1] not in (None, math.prod(size)):
            raise DataError(f"{described} does not take grey images of {size[0]}x{size[1]} pixels")
        if wanted.dtype not in FLOATS:
            if not np.can_cast(np.uint8, wanted.dtype) or wanted.dtype.kind not in "iu":
                raise DataError(f"'{name}' takes {wanted.dtype}, which cannot hold pixels")
            if images.mean is not None or images.std is not None:
                raise UsageError(
                    f"'{name}' takes pixels as {wanted.dtype} in 0..255, so it has no use for a"
                    " mean or a std"
                )
        mean, std = (
            _by_channel(option, numbers_in(getattr(images, option)) or [usual], channels)
            for option, usual in (("mean", 0.0), ("std", 1.0))
        )
        return ImageInput(layout, size, channels, wanted.dtype, mean, std)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one row."""
        return {
            "NCHW": (self.channels, *self.size),
            "NHWC": (*self.size, self.channels),
            "NHW": self.size,
            "N(HW)": (math.prod(self.size),),
        }[self.layout]

    @property
    def described(self) -> dict[str, Any]:
        """What it takes to feed the saved model the same."""
        return {
            "layout": self.layout,
            "size": list(self.size),
            "mode": MODES[self.channels],
            "resize": "bilinear",
            "divide_by": 255 if self.dtype in FLOATS else 1,
            "mean": self.mean,
            "std": self.std,
        }

    def row(self, pixels: Array) -> Array:
        """From [height, width, channels] in 0..1."""
        if self.dtype not in FLOATS:
            pixels = np.rint(pixels * 255)
        mean, std = (np.array(each, np.float32)[:, None, None] for each in (self.mean, self.std))
        # NumPy is slow along an axis as short as the channels, so they go first.
        planes = (np.ascontiguousarray(pixels.transpose(2, 0, 1)) - mean) / std
        row: Array = planes.transpose(1, 2, 0) if self.layout == "NHWC" else planes
        return row.reshape(self.shape)


def _axes(described: str, shape: list[int | None]) -> tuple[str, int, list[int | None]]:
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
            return "NHWC", last or 3, [first, middle]
        if may_be_first:
            return "NCHW", first or 3, [middle, last]
    raise DataError(f"{described} is not a batch of images with 1, 3 or 4 channels")


def _size(
    described: str, stated: list[int | None], images: Images, files: Sequence[Path]
) -> tuple[int, int]:
    if given := [int(side) for side in numbers_in(images.size)]:
        size = given[0], given[-1]
        if any(own not in (None, side) for own, side in zip(stated, size, strict=True)):
            raise UsageError(f"{described} cannot take images of the size {size[0]}x{size[1]}")
        return size
    if stated[0] and stated[1]:
        return stated[0], stated[1]
    size, ask = upright_size(files[0]), "give one with Images(size=...) or --image-size"
    if any(stated) or max(size) > _LONGEST_OWN_SIDE:
        raise UsageError(f"{described} does not state the size of an image: {ask}")
    if other := next((file for file in files if upright_size(file) != size), None):
        raise UsageError(
            f"{described} does not state a size, and {files[0]} and {other} differ in theirs: {ask}"
        )
    return size


def _by_channel(option: str, numbers: list[float], channels: int) -> list[float]:
    if len(numbers) not in (1, channels):
        raise UsageError(
            f"{option} has {len(numbers)} numbers, but the model takes {MODES[channels]} images:"
            f" give one{f', or {channels}' if channels > 1 else ''}"
        )
    return numbers * (channels // len(numbers))
