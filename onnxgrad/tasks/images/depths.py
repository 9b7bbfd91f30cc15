"""Which value is white in 16-bit, 32-bit and float images. Their formats do not say."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from ...errors import DataError
from .files import DEEP_COLOUR, value_range

_USUAL = {"integer": (255, 65535), "float": (1, 255, 65535), DEEP_COLOUR: (65535,)}
# The brightest pixel of a folder shows its scale if it reaches this share of it. That of 14-bit
# data falls just short of 65535's.
_SHOWS_THE_SCALE = 1 / 4
_BLACK = 1 / 256  # of white: an image that stays below it has nothing to see
_ASK = "give the value of white with Images(white_level=...) or --white-level"


def white_levels(
    kinds: Mapping[Path, str], given: float | None, recorded: Mapping[str, float]
) -> dict[str, float]:
    """One level for all files of a kind, so that a dark image stays darker than a bright one."""
    levels, present = dict(recorded), sorted(set(kinds.values()))
    if given and not present:  # it is then meant for images that come later
        return dict.fromkeys(("integer", "float"), float(given))
    for kind in present:
        peaks = {file: _peak(file) for file in kinds if kinds[file] == kind}
        if kind == DEEP_COLOUR:
            _check_colour(peaks, given)
            continue
        levels[kind] = float(given or recorded.get(kind) or _shown_by(peaks, kind))
        brightest = max(peaks, key=peaks.__getitem__)
        peak, white = peaks[brightest], levels[kind]
        # The user's level may clip, or leave a folder dark. It need not suit two kinds at once.
        is_trusted = given and len(present) == 1
        if not is_trusted and (peak > white or 0 < peak < white * _BLACK):
            raise DataError(
                f"{brightest} has values up to {peak:g}, which do not suit a white level of"
                f" {white:g}: {'convert the images to one kind' if given else _ASK}"
            )
    return levels


def _peak(file: Path) -> float:
    least, most = value_range(file)
    if not 0 <= least <= most < float("inf"):
        raise DataError(
            f"{file} has values from {least:g} to {most:g}, and pixels start at 0 for black:"
            " shift and clip them, or pass arrays"
        )
    return most


def _shown_by(peaks: Mapping[Path, float], kind: str) -> float:
    brightest = max(peaks, key=peaks.__getitem__)
    peak = peaks[brightest]
    white = next((x for x in _USUAL[kind] if x * _SHOWS_THE_SCALE <= peak <= x), None)
    if white is None:
        raise DataError(
            f"the {kind} images have values up to {peak:g}, in {brightest}, which does not show"
            f" their scale: {_ASK}"
        )
    if dark := next((file for file in peaks if 0 < peaks[file] < white * _BLACK), None):
        raise DataError(
            f"{dark} has values up to {peaks[dark]:g} and {brightest} up to {peak:g}, so they"
            f" seem to have different scales: convert them to one, or {_ASK}"
        )
    return white


def _check_colour(peaks: Mapping[Path, float], given: float | None) -> None:
    """Pillow keeps only the upper 8 of their 16 bits, so no other level can be honoured."""
    (white,) = _USUAL[DEEP_COLOUR]
    fills_the_range = max(peaks.values()) >= white * _SHOWS_THE_SCALE and min(peaks.values()) > 0
    if given != white and (given or not fills_the_range):
        raise DataError(
            f"{min(peaks, key=peaks.__getitem__)} is in 16-bit colour, which is read only with"
            f" {white} as white. Convert these images to 8 bits, or confirm that level with"
            f" Images(white_level={white}) or --white-level {white}"
        )
