"""Decoding one image file. The only importer of Pillow."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...errors import DataError, UsageError
from ...graph.types import Array
from .geometry import Geometry

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
DEEP_COLOUR = "16-bit colour"  # the other kinds of deep image are grey: "integer" and "float"
WHOLE = (0.0, 0.0, 1.0, 1.0)
# Pillow goes by a file's content, and would hand a PostScript file to another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)  # in EXIF
_MARKS = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "BMP": rb"BM.{4}\0{4}",
    "GIF": rb"GIF8[79]a",
    "TIFF": rb"II[*+]\0|MM\0[*+]",  # most cameras' raw files too
    "WEBP": rb"RIFF....WEBP",
    "AVIF": rb"....ftypavi[fs]",
    "HEIC": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "JPEG XL": rb"\0\0\0\x0cJXL |\xff\x0a",
    "camera raw": rb"....ftypcrx|FUJIFILM|IIR[OS]|IIU\0",
    "PPM": rb"P[1-6]\s",
    "Photoshop": rb"8BPS",
    "QOI": rb"qoif",
    "SVG": rb"(<\?xml.*)?<svg",
    "OpenEXR": rb"v/1\x01",
    "DICOM": rb".{128}DICM",
}


@functools.cache
def _formats() -> list[str]:
    try:
        from PIL import Image
    except ImportError:
        raise UsageError("reading images needs Pillow: pip install pillow") from None
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[ImageFile]:
    formats = _formats()
    from PIL import Image, UnidentifiedImageError

    try:
        if not file.is_file():  # opening a pipe would wait for ever
            raise ValueError("it is a broken link, or not a plain file")
        with Image.open(file, formats=formats) as image:
            if image.width * image.height > (Image.MAX_IMAGE_PIXELS or np.inf):
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise DataError(
            f"the image {file} unpacks past the limit of {Image.MAX_IMAGE_PIXELS:,} pixels:"
            " make it smaller, or raise PIL.Image.MAX_IMAGE_PIXELS"
        ) from None
    except UnidentifiedImageError:
        raise DataError(f"cannot read the image {file}: {_why_unreadable(file)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"cannot read the image {file}: {reason}") from None


def _why_unreadable(file: Path) -> str:
    if (name := format_of(file)) is None:
        return "it is damaged, or not an image"
    if name in _formats():
        return f"it is damaged, or a kind of {name} that Pillow cannot decode"
    return f"it is in the {name} format, so convert it to PNG or JPEG"


def format_of(file: Path) -> str | None:
    """By the first bytes, whatever the file is called. None for what is not an image."""
    if not (file.is_file() and os.access(file, os.R_OK)):
        return None
    with file.open("rb") as stream:
        head = stream.read(132)
    return next((name for name, mark in _MARKS.items() if re.match(mark, head, re.DOTALL)), None)


def check_headers(files: Sequence[Path]) -> dict[Path, str]:
    """Returns the kind of each file that has more than 8 bits a channel."""
    kinds = {}
    with warnings.catch_warnings(action="ignore"):  # Pillow warns of a size that is then refused
        for file in files:
            with _opened(file) as image:
                if kind := _grey_kind(image):
                    kinds[file] = kind
                elif _is_deep_colour(image):
                    kinds[file] = DEEP_COLOUR
    return kinds


def _grey_kind(image: Image) -> str | None:
    return {"I": "integer", "F": "float"}.get(image.mode[0])


def _is_deep_colour(image: ImageFile) -> bool:
    """Pillow gives these an 8-bit mode, so only the decoder's arguments tell."""
    arguments = str([tile[3] for tile in image.tile])
    return bool(re.search("65535" if image.format == "PPM" else ";16[BLN]", arguments))


def value_range(file: Path) -> tuple[float, float]:
    """The least and the greatest value of a deep image."""
    with _opened(file) as image:
        # Of 16-bit colour, Pillow keeps only the upper byte.
        values = np.asarray(image) if _grey_kind(image) else np.asarray(image)[..., :3] * 257.0
        return float(values.min()), float(values.max())


def upright_size(file: Path) -> tuple[int, int]:
    """The height and the width."""
    with _opened(file) as image:
        turned = image.format != "TIFF" and image.getexif().get(_ORIENTATION) in _ON_ITS_SIDE
        return image.size if turned else (image.height, image.width)


def read_pixels(
    file: Path,
    geometry: Geometry,
    channels: int,
    white_level: Mapping[str, float],
    part: Sequence[float] = WHOLE,
) -> Array:
    """[height, width, channels] in 0..1. `part` is the left, top, right and bottom, as shares."""
    with _opened(file) as image:
        from PIL import Image, ImageOps

        if side := geometry.draft_side:
            image.draft(None, (side, side))
        ImageOps.exif_transpose(image, in_place=True)
        kind = _grey_kind(image)
        if kind is None or (kind, white_level[kind]) == ("integer", 255):
            plain = _in_mode(image, MODES[channels])
            return np.atleast_3d(np.asarray(_sized(plain, geometry, part), np.float32)) / 255
        # Pillow's own conversion would clip these at 255.
        plain = Image.fromarray(np.asarray(image, np.float32) / np.float32(white_level[kind]))
        grey = np.asarray(_sized(plain, geometry, part)).clip(0, 1)
        return np.dstack([grey] * min(channels, 3) + [np.ones_like(grey)] * (channels == 4))


def _sized(image: Image, geometry: Geometry, part: Sequence[float]) -> Image:
    from PIL import Image

    left, top, right, bottom = np.multiply(part, image.size * 2).tolist()
    height, width = geometry.resized(bottom - top, right - left)
    if height * width > (Image.MAX_IMAGE_PIXELS or np.inf):  # a thin strip, by its shorter side
        raise Image.DecompressionBombError
    resample = Image.Resampling[geometry.resample.upper()]
    resized = image.resize((width, height), resample, (left, top, right, bottom))
    return resized.crop(geometry.crop_box(height, width))


def _in_mode(image: Image, mode: str) -> Image:
    from PIL import Image

    if image.has_transparency_data and mode != "RGBA":
        # Dropping the alpha would turn a black drawing on a clear ground all black.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
