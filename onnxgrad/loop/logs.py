"""The file that `fit` adds a line of JSON to, for each step and each epoch."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..files.outputs import write_errors

_MOST_LINE_BYTES = 1 << 20


class Log:
    def __init__(self, path: Path) -> None:
        self._path = path
        if self.size:
            with path.open("rb") as file:
                if "epoch" not in _parsed(file.readline(_MOST_LINE_BYTES)):
                    raise UsageError(f"{path} is not a log of `fit`: choose another path")

    @property
    def size(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def add(self, entry: Mapping[str, float]) -> int:
        """Returns the file's new size. JSON has no NaN or infinity, so those are written as null."""
        line = json.dumps({key: x if math.isfinite(x) else None for key, x in entry.items()})
        with write_errors(self._path), self._path.open("ab+") as file:
            file.seek(max(file.tell() - 1, 0))
            is_cut_short = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * is_cut_short + line.encode() + b"\n")
            return file.tell()

    def go_back_to(self, size: int, step: int, epoch: int) -> None:
        """Drop what a killed run wrote after its checkpoint, since that will be written again.

        The lines stay unless they go on, one by one, from the checkpoint's step and epoch.
        """
        if not self._path.exists():
            return
        with write_errors(self._path), self._path.open("rb+") as file:
            file.seek(max(size - 1, 0))
            if size and file.read(1) != b"\n":
                return
            for line in file:
                entry = _parsed(line)
                step, epoch = step + ("step" in entry), epoch + ("step" not in entry)
                follows = entry["step"] == step if "step" in entry else entry.get("epoch") == epoch
                if not follows and line.endswith(b"\n"):
                    return
            file.truncate(size)


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    fits = isinstance(entry, dict) and all(
        isinstance(entry.get(k, 0), int) for k in ("step", "epoch")
    )
    return entry if fits else {}
