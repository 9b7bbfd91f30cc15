"""Reading arrays from files."""

from __future__ import annotations

import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors

from ..errors import DataError
from ..graph.types import Array
from ..runtime.feeds import as_array

MOST_LOADED_BYTES = 16 << 30
_PICKLED = re.compile("Object arrays cannot be loaded|Python objects in dtype")  # NumPy's words
_UNREADABLE = (
    OSError,
    ValueError,
    EOFError,
    TypeError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
)


Chooser: TypeAlias = Callable[[list[str]], Iterable[str]]


def read_arrays(path: str | os.PathLike[str], choose: Chooser = list) -> dict[str, Array]:
    """The arrays of an .npz or .safetensors file, or of a folder of .npy files.

    `choose` sees the names that there are, and gives those to read.
    """
    path = Path(path)
    try:
        if path.is_dir():
            files = {f.relative_to(path).as_posix()[:-4]: f for f in sorted(path.rglob("*.npy"))}
            return {name: np.lib.format.open_memmap(files[name], "r") for name in choose([*files])}
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "numpy") as file:
                return {name: file.get_tensor(name) for name in choose(file.keys())}
        with path.open("rb") as handle:
            return _read_npz(handle, choose)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    except (*_UNREADABLE, safetensors.SafetensorError) as error:
        if isinstance(error, ValueError) and _PICKLED.search(str(error)):
            cause = "it holds pickled Python objects, which are unsafe to load. Save plain arrays"
            raise DataError(f"cannot read {path}: {cause}, padded to one length") from None
        raise DataError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None


def _read_npz(handle: Any, choose: Chooser) -> dict[str, Array]:
    if not zipfile.is_zipfile(handle):
        raise DataError(
            "it is not a whole .npz file, a .safetensors file or a folder of .npy files"
        )
    with zipfile.ZipFile(handle) as members:
        if sum(member.file_size for member in members.infolist()) > MOST_LOADED_BYTES:
            limit = f"{MOST_LOADED_BYTES >> 30} GiB"
            raise DataError(f"it unpacks past the limit of {limit}: use a folder of .npy files")
    with np.lib.npyio.NpzFile(handle, allow_pickle=False) as archive:
        return {name: as_array(name, archive[name]) for name in choose([*archive])}
