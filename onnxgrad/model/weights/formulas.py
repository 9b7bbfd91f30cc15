"""Telling from its values that a formula made a tensor.

Training and random initialization both leave noise in every value. A formula leaves none, so its
values follow exactly from each other. Constants, and patterns of 0 and ±1, prove nothing: layers
start that way.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator

import numpy as np

from ...graph.stored import Stored
from ...graph.types import HALVES, Array

SINE_TABLE, BAND_BANK = "a table of sines and cosines", "a bank of band filters"
SINUSOIDS, SYMMETRIC = "a window, a curve or a bank of sinusoids", "a symmetric filter or window"

_LEAST_VALUES = 8
_MOST_VALUES = 1 << 14  # that are looked at, where a sample will do
_MOST_FILTERS = 1024
_LINES = 12  # along each axis
_STRETCH = 128
_LONGEST_RECURRENCE = 24  # a window of four cosines times a sinusoid needs 14
_LONGEST_PERIOD = 18  # such as the boxes of one cell of a grid
_FORMULA_ERROR = 1e-4  # a sine of a large angle is only so exact in float32

_found: weakref.WeakKeyDictionary[Stored, str | None] = weakref.WeakKeyDictionary()


def formula_of(stored: Stored) -> str | None:
    """What kind of formula the values show, if any."""
    if stored not in _found:
        with np.errstate(all="ignore"):
            _found[stored] = _formula(stored.numpy().squeeze()) if stored.size > 4 else None
    return _found[stored]


def is_round(stored: Stored) -> bool:
    """Whole or half numbers, as sizes, strides and anchors are, or the roots of whole numbers."""
    values = _sample(stored.numpy())
    if np.ptp(values) == 0 or not 2 <= np.abs(values).max() < 1e4:
        return False
    coarse = stored.dtype in HALVES and np.abs(values).min() > 64  # it has no other numbers there
    if (values * 2 % 1 == 0).all():
        return not coarse
    squares = values**2
    error = np.abs(squares - np.rint(squares))
    exact = (error <= 4e-7 * squares).all() and squares.max() < 1e5
    return bool(
        exact and stored.dtype not in HALVES and len(np.unique(values)) >= 2 * _LEAST_VALUES
    )


def _formula(values: Array) -> str | None:
    sample = _sample(values)
    if (
        not np.isfinite(sample).all()
        or len(np.unique(sample[:256])) + len(np.unique(sample[::61])) < 3
    ):
        return None
    if np.isin(sample, (-1, 0, 1)).all():
        return None
    rounding = _rounding_of(sample)
    if _is_sine_table(values):
        return SINE_TABLE
    for axis in range(values.ndim):
        lines = np.moveaxis(values, axis, -1)
        if _is_grid(lines, rounding):
            return "a grid or a ramp"
        if _is_predictable(lines, rounding):
            return SINUSOIDS
        if _is_symmetric(lines):
            return SYMMETRIC
        if _is_band_bank(lines):
            return BAND_BANK
    return SYMMETRIC if _is_mirrored_bank(np.atleast_2d(values)) else None


def _sample(values: Array) -> Array:
    """From the start and from the middle, since a table may begin with rows of zeros."""
    half = _MOST_VALUES // 2
    if values.size <= _MOST_VALUES:
        return values.astype(np.float64).ravel()
    middle = values.size // 2
    return np.concatenate([values.flat[:half], values.flat[middle : middle + half]]).astype(float)


def _rounding_of(sample: Array) -> float:
    """The relative error of the narrowest type that holds these values, whatever theirs is."""
    for half, error in zip(HALVES[::-1], (2**-8, 2**-11), strict=True):
        if (sample.astype(half).astype(float) == sample).all():
            return error
    return 2**-23


def _some_lines(lines: Array, most: int = _LINES) -> Iterator[Array]:
    """Spread over the tensor, at places that no power of two favours."""
    count = lines.size // lines.shape[-1]
    golden = (np.arange(most) * 0.618034 % 1 * count).astype(int)
    for index in range(count) if count <= most else [*golden[1:], count - 1]:
        yield lines[np.unravel_index(index, lines.shape[:-1])]


def _stretches(line: Array) -> Iterator[Array]:
    """Of a long line, two parts. The first entries of a table may be set apart for padding."""
    if len(line) <= _STRETCH + 4:
        yield line
    else:
        middle = min((len(line) - _STRETCH) // 2, 8 * _STRETCH)
        yield from (line[start : start + _STRETCH] for start in (4, middle))


def _is_grid(lines: Array, rounding: float) -> bool:
    """Whether most steps repeat the step before, and every line is that regular or is flat."""
    own = np.array([line[: 4 * _STRETCH] for line in _some_lines(lines)], float)
    error = 4 * rounding * np.abs(own).max()
    for lag in range(1, min(_LONGEST_PERIOD, (own.shape[1] - 1) // 2) + 1):
        steps = own[:, lag:] - own[:, :-lag]
        before, after = steps[:, :-lag], steps[:, lag:]
        repeats = np.abs(after - before) <= np.minimum(error, np.abs(after) / 8)
        moving = (repeats & (after != 0)).sum()
        if (
            moving >= _LEAST_VALUES - 2
            and moving >= (~repeats).sum()
            and repeats.mean(1).min() >= 0.5
        ):
            return True
        if lag == 1 and len(np.unique(steps)) > 0.9 * steps.size > _STRETCH:
            break  # noise
    return False


def _is_predictable(lines: Array, rounding: float) -> bool:
    """Whether each value is a fixed combination of those before it, in every line that can tell.

    That holds for sums and products of sinusoids, exponentials and polynomials, and to rounding
    for any smooth curve.
    """
    proved = False
    for line in _some_lines(lines) if lines.shape[-1] >= _LEAST_VALUES else ():
        for stretch in _stretches(_without_padding(line[:_MOST_VALUES].astype(float))):
            order = min(max(len(stretch) // 2 - 1, 3), _LONGEST_RECURRENCE)
            if not len(stretch):
                continue
            if len(stretch) < _LEAST_VALUES:
                return False
            if _repeats_itself(stretch, order) or len(np.unique(stretch)) <= 4:
                continue  # so does a learned vector that was tiled or coarsely rounded
            if not _follows_a_recurrence(stretch, order, rounding):
                return False
            proved = True
    return proved


def _without_padding(line: Array) -> Array:
    """Trim runs of zeros from both ends. A single zero stays, as the formula may have made it."""
    filled = np.flatnonzero(np.abs(line) > 1e-10)
    if not len(filled):
        return line[:0]
    start, end = filled[0], filled[-1] + 1
    return line[start if start > 1 else 0 : end if end < len(line) - 1 else None]


def _repeats_itself(line: Array, longest: int) -> bool:
    error = 1e-6 * np.abs(line).max()
    periods = range(1, longest + 1)
    return any(
        abs(line[k] - line[0]) <= error and np.ptp(line[k:] - line[:-k]) <= error for k in periods
    )


def _follows_a_recurrence(line: Array, order: int, rounding: float) -> bool:
    windows = np.lib.stride_tricks.sliding_window_view(line, order)
    # For noise of deviation 1, the least singular value is about this root.
    noise = np.linalg.svd(windows, compute_uv=False)[-1] / (len(windows) ** 0.5 - order**0.5)
    low, high = np.quantile(line, [0.15, 0.85])
    size = np.quantile(np.abs(line), 0.9)
    return bool(
        noise <= max(_FORMULA_ERROR, 2 * rounding) * size
        and noise < max(10 * _FORMULA_ERROR, 4 * rounding) * (high - low)
    )


def _is_symmetric(lines: Array) -> bool:
    """Whether every line is its own mirror image, or minus that, and some line is not flat."""
    levels = 0
    for line in _some_lines(lines, 4 * _LINES) if lines.shape[-1] > 2 else ():
        own = line.astype(float)
        error = 1e-6 * np.abs(own).max()
        if min(np.abs(own - own[::-1]).max(), np.abs(own + own[::-1]).max()) > error:
            return False
        if np.ptp(own) > 100 * error:
            # The middle of a kernel alone is how a layer starts as the identity.
            levels = max(levels, int(np.count_nonzero(own)))
    # Along a short axis, a learned layer may hold a row twice. A filter has few values.
    is_filter = lines.shape[-1] > 4 or len(np.unique(_sample(lines))) <= 9
    return levels > 1 and is_filter and len(np.unique(_sample(lines))) > 2


def _is_mirrored_bank(values: Array) -> bool:
    """Whether each filter, but for its signs and padding, is the mirror image of some filter.

    So are the phases of a resampler, the two halves of a wavelet, and Gabor filters.
    """
    if len(values) > _MOST_FILTERS or values[0].size > _MOST_VALUES:
        return False
    bank = values.reshape(len(values), -1)

    def taps(line: Array) -> Array:
        sizes: Array = np.abs(line.astype(float))
        filled = np.flatnonzero(sizes > max(_FORMULA_ERROR * sizes.max(), 1e-6))
        return sizes[filled[0] : filled[-1] + 1] if len(filled) else sizes[:0]

    # Mirror images have the same peak, which rules out nearly every pair at once.
    peaks, levels = np.abs(bank).max(1).astype(float), 0
    for line in _some_lines(bank):
        own = taps(line)[::-1]
        error = _FORMULA_ERROR * own.max(initial=0)
        others = map(taps, bank[np.abs(peaks - own.max(initial=0)) <= error][: _LINES * 4])
        if len(own) and not any(
            len(x) == len(own) and np.abs(x - own).max() <= error for x in others
        ):
            return False
        # A constant or an identity that has barely trained is mirrored too, but has few levels.
        levels = max(levels, 1 + int((np.diff(np.sort(own)) > 100 * error).sum()))
    return levels >= 4


def _is_band_bank(lines: Array) -> bool:
    """Whether each line is one bump, and the bumps move along, as in a mel bank."""
    if lines.ndim != 2 or len(lines) < 4 or (lines[0] < 0).any() or lines.size > 1 << 22:
        return False
    bank = lines.astype(float)
    bank = bank[bank.any(1)]
    peaks, slopes = bank.argmax(1), np.sign(np.diff(bank))
    rising = np.arange(slopes.shape[1]) < peaks[:, None]
    return bool(
        (bank >= 0).all()
        and np.where(rising, slopes >= 0, slopes <= 0).all()
        and (np.diff(peaks) >= 0).all()
        and len(np.unique(peaks)) >= 4
        and (bank > 0).sum(1).max() > 1
        and (bank > 0).mean() < 0.5
    )


def _is_sine_table(values: Array) -> bool:
    """Whether each row pairs up into sines and cosines, in any order, as a table of positions."""
    width = values.shape[-1]
    if values.ndim < 2 or width < 4 or width % 2:
        return False
    levels = set[float]()
    for line in _some_lines(values):
        squares = np.sort(line.astype(float) ** 2)
        if squares.any() and not np.allclose(squares + squares[::-1], 1, atol=1e-2):
            return False
        levels.update(squares)
    return len(levels) > 4
