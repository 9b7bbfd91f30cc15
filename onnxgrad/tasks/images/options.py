"""What a user says of a folder of images."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np

from ...errors import UsageError
from ...graph.names import quoted

FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
_CHOICES = {"aspect": ("stretch", "crop"), "resample": FILTERS, "channel_order": ("RGB", "BGR")}


@dataclass(frozen=True)
class Images:
    """A folder with a subfolder of images for each class. See docs/transfer.md.

    The images are preprocessed as the model's metadata or configuration files say. Each option
    overrides only its own step.

    Args:
        folder: The folder's path.
        size: One side, or `(height, width)`.
        mean: Subtracted from pixels in 0..1. One number, or one for each channel in RGB order.
        std: Divides the pixels after that. One number, or one for each channel.
        flip: Mirrors half of the images from left to right, in training only.
        crop: Keeps a random 70% to 100% of the width and of the height, in training only.
        aspect: `"stretch"` resizes the whole image. `"crop"` keeps its proportions and crops the
            centre.
        crop_pct: Resizes to `size / crop_pct`, and crops the centre.
        resample: The filter for resizing: `"bilinear"`, `"bicubic"`, `"lanczos"`, `"nearest"`,
            `"box"` or `"hamming"`.
        channel_order: `"RGB"` or `"BGR"`.
        white_level: The value of white in images of more than 8 bits. Higher values are clipped.
        classes: The class of each of the model's scores, in order.
        preprocessor: A preprocessing configuration to follow, as a file or its folder. False
            follows none.
    """

    folder: str | os.PathLike[str]
    size: int | Sequence[int] | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    flip: bool = False
    crop: bool = False
    _: KW_ONLY
    aspect: str | None = None
    crop_pct: float | None = None
    resample: str | None = None
    channel_order: str | None = None
    white_level: float | None = None
    classes: Sequence[str] | None = None
    preprocessor: str | os.PathLike[str] | Literal[False] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike):
            raise UsageError(f"Images takes the path of a folder, not {type(self.folder).__name__}")
        sides, mean, std = (numbers_in(getattr(self, name)) for name in ("size", "mean", "std"))
        whole = all(side >= 1 and side.is_integer() for side in sides)
        if self.size is not None and not (whole and len(sides) in (1, 2)):
            raise UsageError(
                f"an image size is a whole number above 0, or a height and a width, not {self.size}"
            )
        if self.mean is not None and not (mean and all(abs(each) <= 1 for each in mean)):
            raise UsageError(
                f"mean is subtracted from pixels in 0..1, so it cannot be {self.mean}."
                " Divide figures that are meant for 0..255 by 255"
            )
        if self.std is not None and not (std and all(0 < each <= 2 for each in std)):
            raise UsageError(
                f"std divides pixels in 0..1, and is above 0 and at most 2, not {self.std}."
                " Divide figures that are meant for 0..255 by 255"
            )
        for name in ("flip", "crop"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise UsageError(f"{name} is True or False, not {getattr(self, name)!r}")
        self._check_keywords()

    def _check_keywords(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise UsageError(f"{name} is one of {quoted(choices)}, not {getattr(self, name)!r}")
        if self.crop_pct is not None:
            if not (isinstance(self.crop_pct, Real) and 0 < self.crop_pct <= 1):
                raise UsageError(f"crop_pct is above 0 and at most 1, not {self.crop_pct!r}")
            if self.aspect == "stretch":
                raise UsageError("aspect='stretch' keeps the whole image, so it takes no crop_pct")
        white = self.white_level
        if white is not None and not (isinstance(white, Real) and 0 < white < np.inf):
            raise UsageError(f"white_level is a number above 0, not {white!r}")
        if self.classes is not None:
            is_list = isinstance(self.classes, list | tuple | np.ndarray)
            names = {name for name in self.classes if isinstance(name, str)} if is_list else ()
            if not names or len(names) < len(self.classes):
                raise UsageError(f"classes is a list of different names, not {self.classes!r}")
        path = self.preprocessor
        if not (path is None or path is False or isinstance(path, str | os.PathLike)):
            raise UsageError(f"preprocessor is a path or False, not {path!r}")


def numbers_in(option: Any) -> list[float]:
    """Empty unless the option is a number or a list of them."""
    try:
        array = np.atleast_1d(option)
    except ValueError:
        return []
    return [float(each) for each in array] if array.dtype.kind in "iuf" and array.ndim == 1 else []
