"""A model's external data file, whose contents must not change while the model is in use."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import threading
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..errors import ModelError
from .types import Array

_CHUNK_BYTES = 16 << 20


class DataFile:
    """The file is held open, so replacing or deleting it does no harm. Overwriting is detected."""

    def __init__(self, path: Path, hold: bool) -> None:
        self.path, self._lock = path, threading.Lock()
        self._checksums: dict[tuple[int, int], int] = {}
        self._maps = weakref.WeakValueDictionary[tuple[int, int, int], mmap.mmap]()
        self._held: BinaryIO | None = None
        file = path.open("rb")
        self._stamp = _stamp_of(file)
        self.size = self._stamp[0]
        if hold:
            self._held = file
            weakref.finalize(self, file.close)
        else:
            file.close()

    def mapped(self, offset: int, length: int) -> Array:
        # With a file for each tensor, there may be more files than the process can have open.
        if self._held is None:
            return np.frombuffer(b"".join(self.chunks(offset, length)), np.uint8)
        if self._was_touched():
            for _ in self.chunks(offset, length):  # compares them with what they were
                pass
        # Each map keeps a descriptor open, so the tensors that are in use share one.
        with self._opened() as file:
            whole = self._maps.get(stamp := _stamp_of(file))
            if whole is None:
                whole = self._maps[stamp] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        view = np.frombuffer(whole, np.uint8, length, offset)
        if sys.platform != "win32":  # or its pages would count as used until the whole map goes
            gap = offset % mmap.PAGESIZE
            weakref.finalize(view, whole.madvise, mmap.MADV_DONTNEED, offset - gap, length + gap)
        return view

    def chunks(self, offset: int, length: int) -> Iterator[bytes]:
        checksum = 0
        for start in range(0, length, _CHUNK_BYTES):
            wanted = min(_CHUNK_BYTES, length - start)
            with self._opened() as file:
                file.seek(offset + start)
                chunk = file.read(wanted)
            if len(chunk) < wanted:
                raise self._changed()
            checksum = zlib.crc32(chunk, checksum)
            yield chunk
        if not self._was_touched():
            self._checksums.setdefault((offset, length), checksum)
        if length and self._checksums.get((offset, length)) != checksum:
            raise self._changed()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with self._lock, contextlib.ExitStack() as stack:
                # A fresh reader each time, since a buffer would hide what has changed.
                source = self._held.fileno() if self._held else self.path
                yield stack.enter_context(open(source, "rb", closefd=not self._held))
        except OSError as error:
            raise ModelError(f"cannot read the data file {self.path}: {error.strerror}") from None

    def _was_touched(self) -> bool:
        with self._opened() as file:
            return _stamp_of(file) != self._stamp

    def _changed(self) -> ModelError:
        return ModelError(
            f"the data file {self.path} was written over while its model was in use: copy the"
            " original back. Until then, save_checkpoint keeps what a trainer has learned"
        )


def _stamp_of(file: BinaryIO) -> tuple[int, int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns, status.st_ino
