"""The resize and the centre crop that give an image the model's size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

Sides: TypeAlias = tuple[int, int]  # the height and the width

# A JPEG decodes much faster at a fraction of its size. With this margin it looks the same.
_DRAFT_MARGIN = 3


@dataclass(frozen=True)
class Geometry:
    size: Sides
    resize_to: Sides | None
    keep_aspect: bool = False  # whether the image covers `resize_to`, or is stretched to it
    crop_rounding: str = "down"  # transformers halves a margin "down", and torchvision to "even"
    resample: str = "bilinear"
    jpeg_draft: bool = False

    @property
    def draft_side(self) -> int | None:
        """The least side at which a JPEG is decoded. None decodes it in full."""
        return max(self.resize_to) * _DRAFT_MARGIN if self.jpeg_draft and self.resize_to else None

    def resized(self, height: float, width: float) -> Sides:
        if self.resize_to is None:
            return max(round(height), 1), max(round(width), 1)
        to_height, to_width = self.resize_to
        if not self.keep_aspect:
            return self.resize_to
        return (
            max(to_height, int(to_width * height / width)),
            max(to_width, int(to_height * width / height)),
        )

    def crop_box(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Left, top, right and bottom. What lies outside the image becomes black."""
        top, left = (
            round(margin / 2) if self.crop_rounding == "even" else margin // 2
            for margin in (height - self.size[0], width - self.size[1])
        )
        return left, top, left + self.size[1], top + self.size[0]
