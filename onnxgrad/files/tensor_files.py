"""Versioned safetensors files, and the fingerprint that ties one to its model."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ..errors import DataError, WriteError
from ..graph.types import Array, code_of
from .migrations import upgraded
from .model import Model
from .staged_files import as_it_will_be
from .writer import written_aside

FORMAT, CHECKPOINT_FORMAT = 1, 2  # of an export, which clients read too, and of a checkpoint
_KEY = "onnxgrad"
_CHECKSUM, _CLIENT_CHECKSUM = "checksum", "crc32"


def as_json(value: Any) -> str:
    """Options may be NumPy's numbers and arrays."""
    return json.dumps(value, default=lambda other: np.asarray(other).tolist())


def _checksum(tensors: Mapping[str, Array], about: Mapping[str, Any]) -> int:
    total = zlib.crc32(as_json({key: x for key, x in about.items() if key != _CHECKSUM}).encode())
    for name in sorted(tensors):
        total = zlib.crc32(
            tensors[name].reshape(-1).view(np.uint8).data, zlib.crc32(name.encode(), total)
        )
    return total


def _client_checksum(tensors: Mapping[str, Array]) -> str:
    """A sum, so that it does not depend on how a language sorts names."""
    each = (zlib.crc32(x.tobytes(), zlib.crc32(name.encode())) for name, x in tensors.items())
    return str(sum(each) % 2**32)


def write_tensors(
    path: Path, tensors: Mapping[str, Array], about: Mapping[str, Any], sealed: bool = False
) -> None:
    """A `sealed` file has a checksum. An exported state has none, since clients change it."""
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    about = {"format": FORMAT, **about}
    about |= {_CHECKSUM: _checksum(arrays, about)} if sealed else {}
    metadata = {"format": str(about["format"]), _KEY: as_json(about)}
    with written_aside(path) as aside:
        try:
            safetensors.numpy.save_file(arrays, aside, metadata)
        except safetensors.SafetensorError as error:
            raise WriteError(f"cannot write {as_it_will_be(path)}: {error}") from None


def read_tensors(path: Path) -> tuple[dict[str, Array], dict[str, Any]]:
    """The tensors, and what the file says of itself: nothing, if a client wrote it."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            about = json.loads(metadata.get(_KEY, "{}"))
            check_format(about, path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, TypeError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise DataError(f"cannot read {path} as a safetensors file: {error}") from None
    if (_CHECKSUM in about and about[_CHECKSUM] != _checksum(tensors, about)) or (
        _CLIENT_CHECKSUM in metadata and metadata[_CLIENT_CHECKSUM] != _client_checksum(tensors)
    ):
        raise DataError(f"{path} is damaged: its contents do not match its checksum")
    try:
        return upgraded(tensors, about)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DataError(f"{path} is damaged: {error}") from None


def check_format(about: Any, path: Path) -> None:
    version = about.get("format", FORMAT) if isinstance(about, dict) else None
    latest = CHECKPOINT_FORMAT if version and about.get("kind") == "checkpoint" else FORMAT
    if version not in range(1, latest + 1):
        raise DataError(f"{path} has format {version}, not {latest}: upgrade onnxgrad to read it")


def fingerprint(model: Model) -> str:
    """A hash of the nodes and stored values. It is part of the format, so it must not change."""
    digest = hashlib.sha256()
    for node in (node for graph in model.graphs for node in graph.node):
        settings = sorted(
            (a.name, a.i, a.f, a.s.hex(), [*a.ints], [*a.floats], [s.hex() for s in a.strings])
            for a in node.attribute
        )
        digest.update(json.dumps([node.op_type, [*node.input], [*node.output], settings]).encode())
    for name in sorted(model.indices):
        stored = model.stored[name]
        digest.update(json.dumps([name, code_of(stored.dtype), stored.shape]).encode())
        for chunk in stored.chunks():
            digest.update(chunk)
    return digest.hexdigest()
