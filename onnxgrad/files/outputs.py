"""Where an output goes, and refusing one before any work is spent on it."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from ..errors import UsageError, WriteError
from .reader import PathLike
from .staged_files import as_it_will_be, resolved, sole_writer, staged


def real(path: PathLike) -> Path:
    """Writing goes to where a link leads, so that it stays a link."""
    return resolved(path)


@contextlib.contextmanager
def write_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"cannot write {as_it_will_be(path)}: {error.strerror or error}") from None


def check_writable(path: PathLike, inputs: Collection[Path] = ()) -> Path:
    path, place = Path(path), real(path)
    try:
        if not place.parent.is_dir():
            folder = place.parent if path.is_symlink() else path.parent
            raise UsageError(f"cannot write {path}: the folder {folder} does not exist")
        with sole_writer(place.parent):
            if os.path.lexists(place):
                _check_replaceable(path, inputs)
        with staged(place.parent) as stage:  # only trying tells, as on a read-only mount
            stage.aside(place).touch()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}. Choose another path") from None
    return path


def _check_replaceable(path: Path, inputs: Collection[Path]) -> None:
    mode = path.stat().st_mode
    if not stat.S_ISREG(mode):
        what = "a folder" if stat.S_ISDIR(mode) else "a device or a pipe, not a file"
        raise UsageError(f"cannot write {path}: it is {what}")
    if any(other.exists() and path.samefile(other) for other in inputs):
        raise UsageError(f"the output {path} is one of the input files: choose another path")
    if not os.access(path, os.W_OK):
        raise UsageError(f"cannot write {path}: it is read-only. Choose another path")


def fill_folder(folder: PathLike, write: Callable[[Path], object]) -> None:
    """Have `write` fill the folder. If that is new, it appears only once all has gone well."""
    place = real(folder)
    with write_errors(folder):
        if not os.path.lexists(place):
            place.parent.mkdir(parents=True, exist_ok=True)
            with staged(place.parent) as stage:
                (stage.new / place.name).mkdir()
                write(stage.new / place.name)
                with sole_writer(place.parent):
                    if not os.path.lexists(place):  # or else another writer has made it meanwhile
                        (stage.new / place.name).rename(place)
                        return
        if not place.is_dir():
            raise UsageError(f"cannot write {folder}: it is a file, and a folder is needed")
        clear_up(place)
        write(place)


def clear_up(folder: Path) -> None:
    """Finish or undo what a killed writer left in the folder."""
    with sole_writer(folder):
        pass
