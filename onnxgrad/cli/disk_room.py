"""Keeping a run from being lost to a full disk."""

import contextlib
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rich.filesize import decimal

from ..errors import Error, NonFiniteError, UsageError
from . import output

if TYPE_CHECKING:
    from ..loop.trainer import Trainer

_BLOCK_BYTES = 1 << 20


@contextlib.contextmanager
def room_held(path: Path, sizes: list[int]) -> Iterator[None]:
    """Take the room for files of these sizes at `path`, so that no other program fills it.

    Only writing tells, since the free space shows neither a quota nor a limit on a file's size.
    """
    from ..files.outputs import real

    folder = next(each for each in (real(path), *real(path).parents) if each.is_dir())
    block = os.urandom(_BLOCK_BYTES)  # a file system may compress zeros away
    with contextlib.ExitStack() as stack:
        try:
            for size in sizes:
                file = stack.enter_context(tempfile.TemporaryFile(buffering=0, dir=folder))
                while file.tell() < size:
                    file.write(block[: size - file.tell()])
        except OSError as error:
            raise UsageError(
                f"there is no room for {path}, which needs {decimal(sum(sizes))}: {error.strerror}."
                " Free some space, or choose another path"
            ) from None
        yield


@contextlib.contextmanager
def room_for_run(
    trainer: "Trainer",
    model: Path | dict[str, Path],
    outputs: list[Path | None],
    checkpoint: Path | None,
    copies: int,
) -> Iterator[None]:
    """Hold the room for the model in each of `outputs`, and try that for the checkpoint.

    The checkpoint holds so many `copies` of the trained weights.
    """
    from ..model.language.writer import saved_sizes

    sources = model.values() if isinstance(model, dict) else [model]
    with contextlib.ExitStack() as stack:
        for out in () if output.silent else filter(None, outputs):
            sizes = [size for source in sources for size in saved_sizes(source, out)]
            stack.enter_context(room_held(out, sizes))
        if checkpoint and not output.silent:
            size = 4 * copies * sum(map(math.prod, trainer.weight_shapes.values()))
            # Each checkpoint is written beside the one before it.
            with room_held(checkpoint, [size] * (1 if checkpoint.exists() else 2)):
                pass
        yield


@contextlib.contextmanager
def rescued(trainer: "Trainer", failure: type[Error]) -> Iterator[None]:
    """After such a failure, save a checkpoint wherever there is room, and say how to go on."""
    try:
        yield
    except NonFiniteError:
        raise
    except failure as error:
        if output.silent:
            raise
        for folder in (os.curdir, None, os.path.expanduser("~")):  # None is the temporary folder
            if path := _checkpoint_in(folder, trainer):
                raise error.followed_by(
                    f"The run is kept in {path}. To finish it, run the same command with"
                    f" --checkpoint {path}"
                ) from None
        raise


def _checkpoint_in(folder: str | None, trainer: "Trainer") -> Path | None:
    try:
        handle, name = tempfile.mkstemp(".checkpoint", "onnxgrad-", folder)
    except OSError:
        return None
    os.close(handle)
    try:
        trainer.save_checkpoint(name)
    except Error:
        os.unlink(name)
        return None
    return Path(name)
