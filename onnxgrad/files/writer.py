"""Writing files so that a failure, a crash or a second writer never damages one that exists."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError

from ..errors import UsageError, notify
from .model import Model, all_tensors, fill_stub, point_outside
from .outputs import check_writable, real, write_errors
from .reader import PathLike
from .staged_files import Stage, sole_writer, staged

_MOST_EDITED_BYTES = 1 << 20

MOST_INLINE_BYTES = 1800 << 20  # leaves the graph room under protobuf's 2 GB
LEAST_EXTERNAL_BYTES = 4096  # shape inference must be able to read the small ones
ALIGNMENT = 4096  # lets onnxruntime map the data instead of reading it

# What each path is to hold: a model, what a function writes, or nothing any more.
Contents: TypeAlias = dict[Path, Model | Callable[[Path], object] | None]


@contextlib.contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` only if all goes well."""
    place = real(path)
    with write_errors(path), staged(place.parent) as stage:
        yield stage.aside(place)
        with sole_writer(place.parent):
            stage.commit_one(place.name)


def save(model: Model, path: PathLike) -> list[Path]:
    """Write the model, with a data file if it came with one or needs one. Returns the files."""
    path = check_writable(path, model.files)
    with write_errors(path):
        data = [
            file for file in save_together(real(path).parent, {path: model}) if file != real(path)
        ]
    return [path, *(path.with_name(f.name) if _stays_in_folder(path) else f for f in data)]


def check_model_paths(paths: list[Path], inputs: Collection[Path]) -> list[Path]:
    """The user named only the folder, so nothing in it but a model may be replaced."""
    for path in paths:
        if check_writable(path, inputs).exists() and not _parsed(path).graph.output:
            raise UsageError(f"{path} is in the way, and not a model: move it or save elsewhere")
    return paths


def save_together(folder: Path, contents: Contents) -> list[Path]:
    """Give files in or below `folder` these contents, all at once. Returns the files written."""
    files = {path: content for path, content in contents.items() if content is not None}
    if len(set(map(real, files))) < len(files):
        raise UsageError(f"some of {', '.join(map(str, files))} are links to one file")
    inputs = {file for each in files.values() if isinstance(each, Model) for file in each.files}
    top = real(folder)

    def root_of(place: Path) -> Path:
        """A link can lead out of the folder, to where a rename from it does not reach."""
        return top if place.is_relative_to(top) else place.parent

    obsolete = [real(path.parent) / path.name for path in contents if path not in files]
    shares = Counter(map(root_of, [*map(real, files), *obsolete]))
    with contextlib.ExitStack() as stack:
        # All writers lock the folders in the same order.
        stages = {root: stack.enter_context(staged(root)) for root in sorted(shares)}
        models = {}
        for path, content in files.items():
            stage = stages[root_of(real(path))]
            if isinstance(content, Model):
                models[path] = _StagedModel(content, path, stage)
            else:
                content(stage.aside(real(path)))
        for root in stages:
            stack.enter_context(sole_writer(root))
        written = []
        for path in files:
            if path in models:
                own = [old for old in _data_files_of(real(path)) if real(old) not in inputs]
                # A lone model is replaced by one rename, so its old data must stay until then.
                written += models[path].finish(own if shares[root_of(real(path))] > 1 else [])
                obsolete += [old for old in own if old not in written]
            written.append(real(path))
        for root, stage in stages.items():
            new, old = (
                [file.relative_to(root).as_posix() for file in each if root_of(file) == root]
                for each in (written, obsolete)
            )
            if shares[root] == 1 and new:
                stage.commit_one(new[-1], new[:-1], old)
            else:
                stage.commit_all(new, old)
    return written


class _StagedModel:
    """A model whose data is written, and whose data file has no name yet."""

    def __init__(self, model: Model, path: Path, stage: Stage) -> None:
        self._place, self._stage, self._proto = real(path), stage, model.copy_of_proto()
        stubs, self._suffix = model.stubs_in(self._proto), model.data_suffix
        large = sum(stored.nbytes for _, stored in stubs) > MOST_INLINE_BYTES
        # Runtimes look for data beside the path that they are given, be it a link or its target.
        external = large or (model.external and _stays_in_folder(path))
        if large and not _stays_in_folder(path):
            notify(f"{path} is a link: open {self._place}, beside which the data file is written")
        self._outside: list[tuple[onnx.TensorProto, int, int]] = []
        self._data = stage.aside(self._place)
        with self._data.open("wb") as file:
            for tensor, stored in stubs:
                if external and stored.nbytes >= LEAST_EXTERNAL_BYTES and stored.dtype != object:
                    file.write(bytes(-file.tell() % ALIGNMENT))
                    self._outside.append((tensor, file.tell(), stored.nbytes))
                    file.writelines(stored.chunks())
                else:
                    fill_stub(tensor, stored)

    def finish(self, reusable: Collection[Path]) -> list[Path]:
        """Write the graph. Returns the place of the data file, if there is one."""
        names = _data_names(self._place, self._suffix)
        data = next(name for name in names if name in reusable or not os.path.lexists(name))
        if self._outside:
            self._data.replace(self._stage.aside(data))
        for tensor, offset, length in self._outside:
            point_outside(tensor, location=data.name, offset=offset, length=length)
        self._stage.aside(self._place).write_bytes(self._proto.SerializeToString())
        return [data] if self._outside else []


def _stays_in_folder(path: Path) -> bool:
    return real(path).parent == real(path.parent)


def _data_names(path: Path, suffix: str) -> Iterator[Path]:
    yield path.with_name(path.name + suffix)
    yield from (path.with_name(f"{path.name}.{number}.data") for number in itertools.count(2))


def _data_files_of(path: Path) -> list[Path]:
    """The data files that are named after the model now at `path` and that only it uses."""
    ours = re.compile(re.escape(path.name) + r"((\.\d+)?\.|_)data")
    others = [other for other in path.parent.iterdir() if other != path]
    candidates = [other for other in others if ours.fullmatch(other.name)]
    if not candidates:
        return []
    used = _data_named_by(path)
    for other in others:  # as after `cp tuned.onnx best.onnx`
        if used and _may_be_a_copy(other, path):
            used -= _data_named_by(other)
    return [candidate for candidate in candidates if candidate.name in used]


def _data_named_by(path: Path) -> set[str]:
    tensors = all_tensors(_parsed(path))
    return {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}


def _may_be_a_copy(other: Path, path: Path) -> bool:
    """It may have been edited since. A far larger file holds its own weights, and is not read."""
    try:
        size, own = other.stat().st_size, path.stat().st_size
    except OSError:
        return False
    alike = size == own or (other.suffix == ".onnx" and size <= 2 * own + _MOST_EDITED_BYTES)
    return alike and real(other) != path


def _parsed(path: Path) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(path.read_bytes())
    except (OSError, DecodeError):
        return onnx.ModelProto()
