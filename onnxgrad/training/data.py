"""Data sets: files, dicts of arrays and iterables of batches."""

from __future__ import annotations

import itertools
import math
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from ..errors import DataError, UsageError
from ..graph.types import Array
from ..runtime.feeds import as_array, require_keys
from .batches import BatchSpec

MOST_LOADED_BYTES = 16 << 30
_UNREADABLE = (
    OSError,
    ValueError,
    EOFError,
    TypeError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_arrays(path: str | os.PathLike[str], names: Sequence[str]) -> dict[str, Array]:
    """The named arrays of an .npz or .safetensors file, or of a folder of .npy files."""
    path = Path(path)
    try:
        if path.is_dir():
            files = {f.relative_to(path).as_posix()[:-4]: f for f in path.rglob("*.npy")}
            require_keys(files, names)
            return {name: np.lib.format.open_memmap(files[name], "r") for name in names}
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "numpy") as file:
                require_keys(file.keys(), names)
                return {name: file.get_tensor(name) for name in names}
        with path.open("rb") as handle:
            return _read_npz(handle, names)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    except (*_UNREADABLE, safetensors.SafetensorError) as error:
        if "object" in str(error).lower():
            cause = "it holds pickled Python objects, which are unsafe to load. Save plain arrays"
            raise DataError(f"cannot read {path}: {cause}, padded to one length") from None
        raise DataError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None


def _read_npz(handle: Any, names: Sequence[str]) -> dict[str, Array]:
    if not zipfile.is_zipfile(handle):
        raise DataError(
            "it is not a whole .npz file, a .safetensors file or a folder of .npy files"
        )
    with zipfile.ZipFile(handle) as members:
        if sum(member.file_size for member in members.infolist()) > MOST_LOADED_BYTES:
            limit = f"{MOST_LOADED_BYTES >> 30} GiB"
            raise DataError(f"it unpacks past the limit of {limit}: use a folder of .npy files")
    with np.lib.npyio.NpzFile(handle, allow_pickle=False) as archive:
        require_keys(archive, names)
        return {name: as_array(name, archive[name]) for name in names}


class Dataset:
    """Gives the batches of an epoch. Their order depends only on the seed and the epoch."""

    def __init__(
        self, data: Any, spec: BatchSpec, batch_size: int, with_targets: bool = True
    ) -> None:
        if batch_size < 1:
            raise UsageError(f"batch_size must be at least 1, not {batch_size}")
        self._spec, self._batch_size = spec, batch_size
        self._arrays: dict[str, Array] | None = None
        self._given: Iterable[Any] = ()
        names = list(spec.types) if with_targets else spec.model_inputs
        if isinstance(data, str | os.PathLike):
            data = read_arrays(data, names)
        if isinstance(data, Mapping) or _is_arrays(data):
            data = spec.named(data, names)
            self._arrays = {name: as_array(name, data[name]) for name in names}
            self._check(self._arrays, with_targets)
        elif isinstance(data, Iterable):
            self._given = data
        else:
            raise DataError("data is a path, a dict of arrays or an iterable of batches")

    def _check(self, arrays: dict[str, Array], with_targets: bool) -> None:
        """Fail now rather than an hour in."""
        for name in self._spec.with_rows:
            if name in arrays and not (arrays[name].ndim and len(arrays[name])):
                raise DataError(f"'{name}' has no rows")
        self._spec.conformed(self._spec.take(arrays, slice(self._batch_size)), with_targets)
        if with_targets:
            self._spec.check_labels(arrays)

    @property
    def rows(self) -> int | None:
        return None if self._arrays is None else self._spec.rows(self._arrays)

    @property
    def length(self) -> int | None:
        """The batches in an epoch, if that is known."""
        if self.rows is not None:
            return math.ceil(self.rows / self._batch_size)
        return len(self._given) if isinstance(self._given, Sized) else None

    @property
    def repeatable(self) -> bool:
        return not isinstance(self._given, Iterator)

    def batches(self, shuffle: Sequence[int] | None = None, skip: int = 0) -> Iterator[Any]:
        if self._arrays is None or self.rows is None:
            yield from itertools.islice(self._given, skip, None)
            return
        # The legacy generator is the one whose streams NumPy promises never to change.
        order = (
            np.arange(self.rows)
            if shuffle is None
            else np.random.RandomState(shuffle).permutation(self.rows)
        )
        for start in range(skip * self._batch_size, self.rows, self._batch_size):
            yield self._spec.take(self._arrays, order[start : start + self._batch_size])


def _is_arrays(data: Any) -> bool:
    arrays = data if isinstance(data, tuple) else [data]
    return all(hasattr(each, "shape") for each in arrays)
