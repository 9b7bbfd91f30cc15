"""Decoding one image file. The only importer of Pillow."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..errors import DataError, UsageError
from ..graph.types import Array

if TYPE_CHECKING:
    from PIL.Image import Image

MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
WHOLE = (0.0, 0.0, 1.0, 1.0)
# Pillow goes by a file's content, and would hand a PostScript file to another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)  # in EXIF
# A JPEG decodes much faster at a fraction of its size. With this margin it looks the same.
_DRAFT_MARGIN = 3


@functools.cache
def _formats() -> list[str]:
    try:
        from PIL import Image
    except ImportError:
        raise UsageError("reading images needs Pillow: pip install pillow") from None
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Image]:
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
        raise DataError(f"cannot read the image {file}: it is damaged, or not an image") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"cannot read the image {file}: {reason}") from None


def check_headers(files: Sequence[Path]) -> None:
    with warnings.catch_warnings(action="ignore"):  # Pillow warns of a size that is then refused
        for file in files:
            with _opened(file):
                pass


def upright_size(file: Path) -> tuple[int, int]:
    """The height and the width."""
    with _opened(file) as image:
        turned = image.format != "TIFF" and image.getexif().get(_ORIENTATION) in _ON_ITS_SIDE
        return image.size if turned else (image.height, image.width)


def read_pixels(
    file: Path, size: tuple[int, int], channels: int, part: Sequence[float] = WHOLE
) -> Array:
    """[height, width, channels] in 0..1. `part` is the left, top, right and bottom, as shares."""
    with _opened(file) as image:
        from PIL import Image, ImageOps

        image.draft(None, (max(size) * _DRAFT_MARGIN,) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        deep = image.mode == "F" or image.mode.startswith("I")
        plain = Image.fromarray(_deep_grey(image)) if deep else _in_mode(image, MODES[channels])
        left, top, right, bottom = np.multiply(part, plain.size * 2)
        resized = plain.resize(size[::-1], Image.Resampling.BILINEAR, (left, top, right, bottom))
    pixels = np.atleast_3d(np.asarray(resized, np.float32))
    if deep:
        return np.dstack([pixels] * min(channels, 3) + [np.ones_like(pixels)] * (channels == 4))
    return pixels / np.float32(255)


def _deep_grey(image: Image) -> Array:
    """Pillow's own conversion would clip these at 255."""
    values, most = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= most):
        raise ValueError(f"its pixels are outside 0..{most}, so their scale is unknown")
    return values / np.float32(most)


def _in_mode(image: Image, mode: str) -> Image:
    from PIL import Image

    if image.has_transparency_data and mode != "RGBA":
        # Dropping the alpha would turn a black drawing on a clear ground all black.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
