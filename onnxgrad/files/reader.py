"""Reading a model file, and refusing by name what is not one."""

from __future__ import annotations

import os
from pathlib import Path, PureWindowsPath
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError

from ..errors import ModelError, UsageError
from ..graph.data_files import DataFile
from ..graph.names import quoted
from ..graph.stored import FileSlice, Stored
from ..graph.types import UNKNOWN, dtype_of
from .model import Model, all_tensors, make_stub
from .staged_files import resolved
from .structure import MOST_NESTING, MOST_TENSOR_BYTES, check_structure

PathLike: TypeAlias = str | os.PathLike[str]
ModelLike: TypeAlias = PathLike | onnx.ModelProto

_MOST_FILE_BYTES = 2**31 - 1
_MOST_HELD_FILES = 64  # some exporters write a file for each tensor, more than can be open
_EXPORT_IT = "export the model to ONNX first"
_OTHER_FORMATS = (
    (0, b"version https://git-lfs", "a git-LFS pointer, not the model: run `git lfs pull`"),
    (4, b"ORTM", "in onnxruntime's .ort format: use the .onnx file that it was made from"),
    (0, b"PK\x03\x04", f"a zip archive, such as a PyTorch checkpoint: {_EXPORT_IT}"),
    (0, b"\x80\x02", f"a pickle, such as a PyTorch checkpoint: {_EXPORT_IT}"),
    (0, b"\x80\x04", f"a pickle, such as a PyTorch checkpoint: {_EXPORT_IT}"),
    (8, b'{"', f"a safetensors file, which has weights but no graph: {_EXPORT_IT}"),
    (4, b"TFL3", f"a TensorFlow Lite model: {_EXPORT_IT}"),
    (0, b"\x89HDF", f"an HDF5 file, such as a Keras model: {_EXPORT_IT}"),
    (0, b"\x1f\x8b", "compressed with gzip: unpack it first"),
    (0, b"<!", "a web page, not the model: download the raw file"),
)


def load(model: ModelLike | Model) -> Model:
    """Read and validate a model. The caller's ModelProto is left as it is."""
    if isinstance(model, Model):
        return model
    if isinstance(model, onnx.ModelProto):
        path, proto = None, onnx.ModelProto()
        proto.CopyFrom(model)
    elif isinstance(model, str | os.PathLike):
        path = Path(model)
        proto = _parse(path)
    else:
        raise UsageError(f"a model is a path or an onnx.ModelProto, not {type(model).__name__}")
    try:
        check_structure(proto)
        data = _take_data(proto, path)
    except ModelError as error:
        raise ModelError(f"{path or 'the model'}: {error}") from None
    data_files = {stored.data.file.path for stored in data if isinstance(stored.data, FileSlice)}
    files = data_files | ({resolved(path)} if path else set())
    # Only a fresh message gives back the memory that the tensors took.
    skeleton = onnx.ModelProto.FromString(proto.SerializeToString())
    return Model(skeleton, data, frozenset(files), external=bool(data_files))


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if path.is_dir():
            files = [str(file) for each in ("*.onnx", "onnx/*.onnx") for file in path.glob(each)]
            which = f"it holds {quoted(sorted(files)) or 'none'}"
            raise ModelError(f"{path} is a folder, and an .onnx file is needed: {which}")
        size = path.stat().st_size
        with path.open("rb") as file:
            head = file.read(32)
        for offset, mark, what in _OTHER_FORMATS:
            if head.startswith(mark, offset) and not _starts_like_onnx(head, offset):
                raise ModelError(f"{path} is {what}")
        if size == 0:
            raise ModelError(f"{path} is empty: download or export it again")
        if size > _MOST_FILE_BYTES:
            raise ModelError(f"{path} is past ONNX's 2 GB limit: save it with external data")
        return onnx.ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise ModelError(f"{path} nests graphs past the limit of {MOST_NESTING}") from None
        raise ModelError(
            f"{path} is truncated, damaged or not an ONNX model: download or export it again"
        ) from None


def _starts_like_onnx(head: bytes, mark_offset: int) -> bool:
    """A mark further in could be a producer's name, which follows the IR version."""
    return mark_offset > 0 and head[:1] == b"\x08" and head[2:3] in (b"\x12", b"\x3a")


def _take_data(proto: onnx.ModelProto, path: Path | None) -> list[Stored]:
    """Swap every tensor for a stub, and return their data."""
    data: list[Stored] = []
    opened: dict[Path, DataFile] = {}
    for tensor in all_tensors(proto):
        tensor.CopyFrom(make_stub(tensor.name, _read(tensor, path, opened), data))
    return data


def _read(tensor: onnx.TensorProto, path: Path | None, opened: dict[Path, DataFile]) -> Stored:
    declared = Stored(dtype_of(tensor.data_type), tuple(tensor.dims), b"")
    what = f"tensor '{tensor.name}' of shape {list(declared.shape)}"
    if declared.dtype == UNKNOWN:
        raise ModelError(f"{what} has the unknown element type {tensor.data_type}")
    if min(declared.shape, default=0) < 0 or declared.nbytes > MOST_TENSOR_BYTES:
        limit = f"{MOST_TENSOR_BYTES >> 30} GiB"
        raise ModelError(f"{what} declares a size that is negative or past the limit of {limit}")
    is_raw = tensor.HasField("raw_data") or tensor.data_location == onnx.TensorProto.EXTERNAL
    if declared.dtype == object and is_raw:
        raise ModelError(f"{what} is declared as text, but holds raw bytes")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        return Stored(
            declared.dtype, declared.shape, _locate(tensor, declared.nbytes, path, opened)
        )
    try:
        stored = Stored.from_proto(tensor)
    except (ValueError, TypeError) as error:
        raise ModelError(f"{what} holds the wrong amount or kind of data ({error})") from None
    if isinstance(stored.data, bytes) and len(stored.data) != stored.nbytes:
        raise ModelError(f"{what} holds {len(stored.data)} bytes, not {stored.nbytes}")
    return stored


def _locate(
    tensor: onnx.TensorProto, nbytes: int, model_path: Path | None, opened: dict[Path, DataFile]
) -> FileSlice:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    what = f"the data file '{location}' of tensor '{tensor.name}'"
    if model_path is None:
        raise ModelError(f"{what} is not loaded: pass the model's path instead of a ModelProto")
    # Judged by its text, not by where links lead: the Hugging Face cache is made of links.
    spelled = PureWindowsPath(location)  # reads both kinds of slash
    if spelled.anchor or ".." in spelled.parts:
        raise ModelError(f"{what} lies outside the model's folder: move it beside the model")
    path = model_path.parent.joinpath(*spelled.parts)
    if not os.path.isfile(path):  # the model may be a link to a folder that has both
        path = model_path.resolve().parent.joinpath(*spelled.parts)
    if not os.path.isfile(path):
        raise ModelError(f"{what} is missing: it must be in {model_path.parent.absolute()}")
    offset, length = entries.get("offset") or "0", entries.get("length") or str(nbytes)
    if not (offset.isdecimal() and length.isdecimal()) or int(length) not in (0, nbytes):
        raise ModelError(f"{what} is given offset {offset} and length {length} for {nbytes} bytes")
    if path not in opened:
        try:
            opened[path] = DataFile(resolved(path), hold=len(opened) < _MOST_HELD_FILES)
        except OSError as error:
            raise ModelError(f"{what} cannot be read: {error.strerror}") from None
    size, end = opened[path].size, int(offset) + nbytes
    if size < end:
        raise ModelError(f"{what} is too short ({size} bytes, not {end}): download it again")
    return FileSlice(opened[path], int(offset))
