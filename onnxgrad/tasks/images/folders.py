"""Finding the classes and the image files of a folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import DataError, notify
from ...graph.names import quoted
from .files import format_of

_SUFFIXES = (
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm .pnm".split()
)
# Nobody takes these for images, so leaving them out needs no notice.
_NOTES = ".txt .md .json .jsonl .csv .xml .yaml .yml .db .ini .xmp .aae".split()
_MADE_BY_TOOLS = ("__MACOSX", "__pycache__", "@eaDir")
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


class Listing(NamedTuple):
    classes: list[str]
    files: list[Path]
    labels: list[int]


def is_image_folder(data: Any) -> bool:
    """Whether a plain path stands for images, rather than for arrays."""
    if not (isinstance(data, str | os.PathLike) and os.path.isdir(data)):
        return False
    folder = Path(data)
    if any(not file.name.startswith(".") for file in folder.glob("*.npy")):
        return False
    others = set()
    for file in _files_under(folder):
        if file.suffix.lower() in _SUFFIXES:
            return True
        others.add(file.suffix)
    return bool(others) and others.isdisjoint((".npy", ".npz", ".safetensors"))


def list_images(folder: Path, quiet: bool = False) -> Listing:
    """The subfolders in sorted order are the classes."""
    entries = _entries(folder)
    subfolders = [entry for entry in entries if entry.is_dir()]
    found = Listing([each.name for each in subfolders], [], [])
    _refuse_splits(folder, subfolders)
    skipped, empty = [entry for entry in entries if entry.suffix.lower() in _SUFFIXES], []
    for label, subfolder in enumerate(subfolders):
        files = list(_files_under(subfolder))
        images = [file for file in files if file.suffix.lower() in _SUFFIXES]
        others = [file for file in files if file.suffix.lower() not in (*_SUFFIXES, *_NOTES)]
        _refuse_unread_images(others, images)
        skipped += others
        empty += [] if images else [subfolder.name]
        found.files.extend(images)
        found.labels.extend([label] * len(images))
    if not found.files:
        raise DataError(
            f"{folder} has no images in subfolders. It needs a subfolder for each class,"
            f" with files that end in one of {' '.join(_SUFFIXES)}"
        )
    if skipped and not quiet:
        names = quoted(file.relative_to(folder).as_posix() for file in skipped)
        notify(f"{folder}: left out {names}, which are in no class's folder or of no known format")
    if empty and not quiet:
        notify(f"{folder} has no images of {quoted(empty)}, which still count as classes")
    return found


def _refuse_unread_images(others: list[Path], images: list[Path]) -> None:
    """Otherwise a part of a class would go missing. A raw file beside its JPEG adds nothing."""
    stems = {file.with_suffix("") for file in images} | set(images)
    for file in others:
        if file.with_suffix("") not in stems and (name := format_of(file)):
            raise DataError(
                f"{file} holds an image in the {name} format, and would be left out: convert or"
                f" rename it to one of {' '.join(_SUFFIXES)}, or move it away"
            )


def _refuse_splits(folder: Path, subfolders: list[Path]) -> None:
    """Otherwise the model would learn to tell `train` from `val`."""
    splits = [each for each in subfolders if each.name.lower() in _SPLITS]
    nested = [each for each in splits if any(entry.is_dir() for entry in _entries(each))]
    if len(nested) > 1 or (nested and len(splits) == len(subfolders)):
        raise DataError(
            f"the subfolders {quoted(each.name for each in splits)} of {folder} are not classes:"
            f" give one of them, such as {nested[0]}"
        )


def _entries(folder: Path) -> list[Path]:
    """Sorted as text, since paths compare without case on Windows."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise DataError(f"cannot read the folder {folder}: {error.strerror}") from None
    return [folder / name for name in names if name[0] != "." and name not in _MADE_BY_TOOLS]


def _files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed, but not back to a folder that they are in."""
    place = folder.resolve()
    for entry in () if place in above else _entries(folder):
        yield from _files_under(entry, (*above, place)) if entry.is_dir() else [entry]
