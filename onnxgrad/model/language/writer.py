"""Writing a language model's folder in the layout that it came in."""

from __future__ import annotations

import filecmp
import functools
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from ...errors import UsageError, notify
from ...files.model import Model
from ...files.outputs import check_writable, clear_up, real, write_errors
from ...files.reader import load
from ...files.staged_files import as_it_will_be
from ...files.writer import Contents, check_model_paths
from ...graph.names import quoted
from .folders import Folder, open_language_model
from .layouts import Config, FolderLayout, decides_the_model, decides_the_tokens

# Copied beside the tuned model, these would answer as the old one does.
_WEIGHTS = ".onnx .onnx_data .data .onnx_adapter .ort .safetensors .bin .pt .pth .gguf .h5 .msgpack"
_MODEL_FILES = (".onnx", ".onnx_data", ".data", ".json", ".jinja", ".model", ".txt")

# Files that a tuned folder gets in place of the source's, by their paths in it. None leaves one out.
OtherFiles: TypeAlias = Mapping[str, bytes | None]


def folder_contents(
    folder: Folder, files: Mapping[str, Model], place: Path, others: OtherFiles
) -> Contents:
    """The tuned models and copies of the source's other files, if `place` can take them."""
    source = folder.path
    assert source is not None
    if place.exists() and not place.is_dir():
        raise UsageError(f"cannot write {place}: it is a file, and a folder is needed")
    inputs = {file for model in files.values() for file in model.files}
    names = [name for name in _files_in(source, real(place)) if real(source / name) not in inputs]
    copied = [name for name in names if not _holds_weights(name)]
    for name in (*files, *copied, *others):
        (place / name).parent.mkdir(parents=True, exist_ok=True)
    check_folder(folder, place, others)
    if stale := [name for name in names if _holds_weights(name)]:
        shown = as_it_will_be(place)
        notify(f"{quoted(stale, 4)} would hold the old weights, and {shown} is without them")
    contents: Contents = {place / n: functools.partial(shutil.copyfile, source / n) for n in copied}
    for name, data in others.items():
        contents[place / name] = None if data is None else functools.partial(_write, data)
    for name, model in files.items():
        underscored = real(source / f"{name}_data") in model.files  # as Optimum names it
        contents[place / name] = replace(model, data_suffix="_data") if underscored else model
    return contents


def saved_sizes(source: Path, place: Path) -> list[int]:
    """The bytes that saving a model's file or folder takes: for each model, and for all else."""
    if not source.is_dir():
        model = load(source)
        return [model.proto.ByteSize() + sum(stored.nbytes for stored in model.data)]
    graphs = FolderLayout.of(source).files
    copied = [source / name for name in _files_in(source, real(place)) if not _holds_weights(name)]
    sizes = [size for name in graphs for size in saved_sizes(source / name, place)]
    return [*sizes, sum(file.stat().st_size for file in copied)]


def check_destination(source: Path, place: Path, others: OtherFiles) -> list[Path]:
    """Refuse now what `folder_contents` would. Returns the files that must not be written."""
    if place.is_dir():
        clear_up(real(place))
        check_folder(open_language_model(source)[1], place, others)
    elif place.exists():
        raise UsageError(f"cannot write {place}: it is a file, and a folder is needed")
    else:
        with write_errors(place):
            real(place).parent.mkdir(parents=True, exist_ok=True)
        check_writable(place)
    own = [name for name in _files_in(source, real(place)) if Path(name).suffix in _MODEL_FILES]
    return [source / name for name in own]


def check_folder(folder: Folder, place: Path, others: OtherFiles) -> None:
    """Only an earlier model's folder may have its files replaced."""
    assert folder.path is not None
    inputs = {file for model in folder.files.values() for file in model.files}
    models = [place / name for name in folder.files if (place / name).parent.is_dir()]
    replaces_a_model = any(path.exists() for path in check_model_paths(models, inputs))
    names = [*_files_in(folder.path, real(place))]
    written = {*folder.files, *others, *(name for name in names if not _holds_weights(name))}
    # `finetune --tokenizer` adds a tokenizer to the tuned copy of a model that has none.
    lacks_tokenizer = not any(decides_the_tokens(Path(name)) for name in names)
    keeps_tokenizer = lacks_tokenizer and replaces_a_model and _is_alike(folder.config, place)
    for old in (*place.glob("*"), *place.glob("onnx/*")):
        if keeps_tokenizer and decides_the_tokens(old):
            continue
        if decides_the_model(old) and old.relative_to(place).as_posix() not in written:
            raise UsageError(f"{old} is left from another model: remove it or save elsewhere")
    for name in dict.fromkeys([*names, *others]):
        if (place / name).exists() and name not in folder.files:
            old = check_writable(place / name, inputs)
            is_copy = name in names and filecmp.cmp(folder.path / name, old, False)
            is_given = name in others and old.read_bytes() == others[name]
            if not (replaces_a_model or is_copy or is_given):
                raise UsageError(f"{old} is in the way: move it or save elsewhere")


def _holds_weights(name: str) -> bool:
    return Path(name).suffix.lower() in _WEIGHTS.split()


def _write(data: bytes, path: Path) -> None:
    path.write_bytes(data)


def _is_alike(config: Config, place: Path) -> bool:
    other = Config.of(place)
    return (config.kind, config.vocabulary) == (other.kind, other.vocabulary)


def _files_in(source: Path, output: Path, within: Path = Path()) -> Iterator[str]:
    """But for hidden ones, and for the folders of other models, such as earlier outputs."""
    for path in sorted((source / within).iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_file():
            yield (within / path.name).as_posix()
        elif path.is_dir() and not path.is_symlink() and real(path) != output:
            is_ours = path.name == "onnx" or not any(path.rglob("*.onnx"))
            if is_ours:
                yield from _files_in(source, output, within / path.name)
