"""What a user says of a folder of images."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import UsageError


@dataclass(frozen=True)
class Images:
    """A folder with a subfolder of images for each class. See docs/transfer.md.

    `size` is one side or (height, width), for a model that does not state it. Pixels are scaled
    to 0..1 before `mean` and `std`, which are one number or one for each channel. `flip` and
    `crop` change the images at random, in training only.
    """

    folder: str | os.PathLike[str]
    size: int | Sequence[int] | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    flip: bool = False
    crop: bool = False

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


def numbers_in(option: Any) -> list[float]:
    """Empty unless the option is a number or a list of them."""
    try:
        array = np.atleast_1d(option)
    except ValueError:
        return []
    return [float(each) for each in array] if array.dtype.kind in "iuf" and array.ndim == 1 else []
