"""Telling that a run was killed during `on_epoch`. Its checkpoint cannot, as that comes first."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from ..files.outputs import real
from ..files.reader import PathLike


def _mark_beside(checkpoint: PathLike) -> Path:
    """Named by a checksum, since the checkpoint's name may be as long as a name can be."""
    path = real(checkpoint)
    return path.with_name(f".on_epoch-{zlib.crc32(os.fsencode(path.name)):08x}")


@contextlib.contextmanager
def marked_as_ending(checkpoint: PathLike, epoch: int) -> Iterator[None]:
    """Only a kill leaves the mark behind."""
    mark = _mark_beside(checkpoint)
    mark.write_bytes(b"%d" % epoch)
    try:
        yield
    finally:
        mark.unlink(missing_ok=True)


def was_killed_in_on_epoch(checkpoint: PathLike, saved_epoch: int) -> bool:
    """A mark of another epoch is stale, or its epoch was never saved and will be ended again."""
    mark = _mark_beside(checkpoint)
    if mark.exists() and mark.read_bytes() != b"%d" % saved_epoch:
        mark.unlink()
    return mark.exists()
