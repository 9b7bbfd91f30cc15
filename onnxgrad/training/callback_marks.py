"""Telling that a run was killed during `on_epoch`. Its checkpoint cannot, as that comes first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..errors import notify
from ..files.loading import PathLike


def _mark_beside(checkpoint: PathLike) -> Path:
    path = Path(checkpoint).absolute()  # the callback may change the working folder
    return path.with_name(f".{path.name}.on_epoch")


@contextlib.contextmanager
def marked_as_in_on_epoch(checkpoint: PathLike) -> Iterator[None]:
    """Only a kill leaves the mark behind."""
    mark = _mark_beside(checkpoint)
    mark.touch()
    try:
        yield
    finally:
        mark.unlink(missing_ok=True)


def report_a_killed_on_epoch(checkpoint: PathLike, epoch: int) -> None:
    """`epoch` is the checkpoint's, or 0 if it has been removed."""
    mark = _mark_beside(checkpoint)
    if mark.exists():
        if epoch:
            notify(
                f"the run was killed during on_epoch of epoch {epoch}, which is not called again: "
                "whatever it would have changed, such as what trains, may be missing"
            )
        mark.unlink()
