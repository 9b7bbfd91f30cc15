"""One data file for the frozen weights of several graphs."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ..files.model import Model, fill_stub, point_outside
from ..files.writer import ALIGNMENT, LEAST_EXTERNAL_BYTES
from ..graph.stored import Stored
from ..graph.types import INT64

_CACHE_LINE = 64
_LEAST_MAPPED_BYTES = 1 << 16  # a smaller tensor is not worth a gap of up to a page
_MOST_SETTINGS = 16  # elements of a vector that may be an operator's setting, such as Resize's


def _may_lie_outside(stored: Stored) -> bool:
    """Shape inference must be able to read sizes and settings, and cannot open a data file."""
    if stored.dtype == object or not stored.size:
        return False
    is_weight = len(stored.shape) > 1 or stored.size > _MOST_SETTINGS
    could_be_sizes = stored.dtype == INT64 or stored.dtype.name == "int32"
    return stored.nbytes >= LEAST_EXTERNAL_BYTES or (is_weight and not could_be_sizes)


def with_shared_data(
    models: Sequence[Model], name: str
) -> tuple[list[Model], Callable[[Path], None] | None]:
    """The models pointing into the file `name`, and what writes that. None if it would be empty."""
    places: dict[Stored, int] = {}
    by_content: dict[bytes, int] = {}
    written: list[tuple[int, Stored]] = []

    def place_of(stored: Stored) -> int:
        digest = hashlib.sha256()
        for chunk in stored.chunks():
            digest.update(chunk)
        if (key := digest.digest()) not in by_content:
            end = written[-1][0] + written[-1][1].nbytes if written else 0
            step = ALIGNMENT if stored.nbytes >= _LEAST_MAPPED_BYTES else _CACHE_LINE
            by_content[key] = end + -end % step
            written.append((by_content[key], stored))
        return by_content[key]

    def pointing(model: Model) -> Model:
        proto = model.copy_of_proto()
        for tensor, stored in model.stubs_in(proto):
            if not _may_lie_outside(stored):
                fill_stub(tensor, stored)
                continue
            if stored not in places:
                places[stored] = place_of(stored)
            point_outside(tensor, location=name, offset=places[stored], length=stored.nbytes)
        return replace(model, proto=proto, data=[])

    def write(path: Path) -> None:
        with path.open("wb") as file:
            for offset, stored in written:
                file.seek(offset)
                file.writelines(stored.chunks())

    return [pointing(model) for model in models], write if written else None
