"""Writing a language model's folder in the layout that it came in."""

from __future__ import annotations

import filecmp
import functools
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ...errors import UsageError, notify
from ...files.model import Model
from ...files.outputs import check_writable, fill_folder, real, write_errors
from ...files.reader import PathLike
from ...files.writer import check_model_paths, save_together
from ...graph.names import quoted
from .folders import Folder, open_language_model
from .layouts import Config, decides_the_model, decides_the_tokens

# Copied beside the tuned model, these would answer as the old one does.
_WEIGHTS = ".onnx .onnx_data .data .onnx_adapter .ort .safetensors .bin .pt .pth .gguf .h5 .msgpack"
_MODEL_FILES = (".onnx", ".onnx_data", ".data", ".json", ".jinja", ".model", ".txt")


def save_language_model(folder: Folder, files: Mapping[str, Model], path: PathLike) -> None:
    """All of it or nothing."""
    source = folder.path
    assert source is not None
    inputs = {file for model in files.values() for file in model.files}
    others = [name for name in _files_in(source, real(path)) if real(source / name) not in inputs]
    stale = [name for name in others if Path(name).suffix.lower() in _WEIGHTS.split()]
    copied = [name for name in others if name not in stale]

    def write(place: Path) -> None:
        for name in (*files, *copied):
            (place / name).parent.mkdir(parents=True, exist_ok=True)
        check_folder(folder, place)
        contents: dict[Path, Model | Callable[[Path], object]] = {
            place / name: functools.partial(shutil.copyfile, source / name) for name in copied
        }
        for name, model in files.items():
            underscored = real(source / f"{name}_data") in model.files  # as Optimum names it
            contents[place / name] = replace(model, data_suffix="_data") if underscored else model
        save_together(contents)

    fill_folder(path, write)
    if stale:
        notify(f"{quoted(stale, 4)} would hold the old weights, and {path} is without them")


def check_destination(source: Path, place: Path) -> list[Path]:
    """Refuse now what `save_language_model` would. Returns the files that must not be written."""
    if place.is_dir():
        check_folder(open_language_model(source)[1], place)
    elif place.exists():
        raise UsageError(f"cannot write {place}: it is a file, and a folder is needed")
    else:
        with write_errors(place):
            real(place).parent.mkdir(parents=True, exist_ok=True)
        check_writable(place)
    own = [name for name in _files_in(source, real(place)) if Path(name).suffix in _MODEL_FILES]
    return [source / name for name in own]


def check_folder(folder: Folder, place: Path) -> None:
    """Only an earlier model's folder may have its files replaced."""
    assert folder.path is not None
    inputs = {file for model in folder.files.values() for file in model.files}
    models = [place / name for name in folder.files if (place / name).parent.is_dir()]
    replaces_a_model = any(path.exists() for path in check_model_paths(models, inputs))
    names = [*_files_in(folder.path, real(place))]
    written = {*folder.files, *(n for n in names if Path(n).suffix.lower() not in _WEIGHTS.split())}
    # `finetune --tokenizer` adds a tokenizer to the tuned copy of a model that has none.
    lacks_tokenizer = not any(decides_the_tokens(Path(name)) for name in names)
    keeps_tokenizer = lacks_tokenizer and replaces_a_model and _is_alike(folder.config, place)
    for old in (*place.glob("*"), *place.glob("onnx/*")):
        if keeps_tokenizer and decides_the_tokens(old):
            continue
        if decides_the_model(old) and old.relative_to(place).as_posix() not in written:
            raise UsageError(f"{old} is left from another model: remove it or save elsewhere")
    for name in names:
        if (place / name).exists() and name not in folder.files:
            check_writable(place / name)
            if not (replaces_a_model or filecmp.cmp(folder.path / name, place / name, False)):
                raise UsageError(f"{place / name} is in the way: move it or save elsewhere")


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
