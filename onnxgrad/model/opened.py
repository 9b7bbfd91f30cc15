"""What a trainer is given: one file, a language model's folder, or a dict of them. And the way back."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias, TypeVar

import onnx

from ..errors import UsageError
from ..files.model import Model
from ..files.outputs import fill_folder
from ..files.reader import ModelLike, PathLike, load
from ..files.tensor_files import fingerprint
from ..files.writer import Contents, check_model_paths, save, save_together
from ..graph.types import Array
from .adapters.adapted import Adapted
from .language.folders import Folder, is_folder, open_language_model
from .language.writer import OtherFiles, folder_contents
from .weights.grids import as_stored

ModelsLike: TypeAlias = ModelLike | Mapping[str, ModelLike]
Value = TypeVar("Value")

ALONE = ""  # the key of a model that is not in a dict
LANGUAGE = "language"  # in a recipe: the model was opened as a language model
_FILE_NAME = re.compile(r"\w[\w.+-]*")


@dataclass(frozen=True)
class Opened:
    model: Model
    folder: Folder | None = None  # for a language model, whose `model` is joined from its files

    @staticmethod
    def of(given: ModelLike, as_language_model: bool, by_values: bool) -> Opened:
        if as_language_model or is_folder(given):
            return Opened(*open_language_model(given, by_values))
        return Opened(load(given))

    @property
    def fingerprint(self) -> str:
        return self.folder.fingerprint if self.folder else fingerprint(self.model)


def by_key(given: ModelsLike) -> dict[str, ModelLike]:
    if not isinstance(given, Mapping):
        return {ALONE: given}
    if not given:
        raise UsageError("the dict of models is empty")
    if odd := [key for key in given if not (isinstance(key, str) and _FILE_NAME.fullmatch(key))]:
        raise UsageError(f"a model's key becomes its file's name, so it cannot be {odd[0]!r}")
    if len({key.casefold() for key in given}) < len(given):
        raise UsageError("the keys of models must differ in more than their case, as file names do")
    return dict(given)


def prefix_of(key: str) -> str:
    return key and f"{key}/"


def own_values(key: str, values: Mapping[str, Value]) -> dict[str, Value]:
    """One model's part of the values, by its file's names."""
    prefix = prefix_of(key)
    return {n.removeprefix(prefix): array for n, array in values.items() if n.startswith(prefix)}


@dataclass(frozen=True)
class Trained:
    """One model, ready to be written."""

    files: dict[str, Model]
    folder: Folder | None

    @staticmethod
    def of(adapted: Adapted, folder: Folder | None, values: Mapping[str, Array]) -> Trained:
        values = as_stored(adapted.working, values)
        if folder is None:
            return Trained({ALONE: adapted.with_trained(values)}, None)
        return Trained(folder.trained_files(*adapted.merged(values)), folder)

    def changed(self, change: Callable[[Model], Model]) -> Trained:
        return Trained({name: change(model) for name, model in self.files.items()}, self.folder)

    def described(self, metadata: Mapping[str, str]) -> Trained:
        """With these entries in each file's metadata, such as the names of its classes."""

        def noted(model: Model) -> Model:
            proto = model.copy_of_proto()
            entries = {entry.key: entry.value for entry in proto.metadata_props} | dict(metadata)
            onnx.helper.set_model_props(proto, entries)
            return replace(model, proto=proto)

        return self.changed(noted) if metadata else self

    @property
    def is_folder(self) -> bool:
        return bool(self.folder and self.folder.path)

    def contents(self, place: Path, others: OtherFiles | None = None) -> Contents:
        """What to write at `place`, inside a folder that the user named."""
        if self.folder and self.is_folder:
            return folder_contents(self.folder, self.files, place, others or {})
        (lone,) = self.files.values()
        return {place: lone}

    def save(self, path: PathLike, others: OtherFiles | None = None) -> None:
        if self.is_folder:
            fill_folder(path, lambda place: save_together(place, self.contents(place, others)))
        else:
            (lone,) = self.files.values()
            save(lone, path)


def save_all(
    models: Mapping[str, Trained], path: PathLike, others: OtherFiles | None = None
) -> None:
    """One model to `path`. Of a dict, a file goes to `<key>.onnx` in it and a folder to `<key>`."""
    if others and not (ALONE in models and models[ALONE].is_folder):
        raise UsageError("`files` can only be saved into the folder of one language model")
    if ALONE in models:
        models[ALONE].save(path, others)
        return
    inputs = {file for each in models.values() for m in each.files.values() for file in m.files}

    def write(place: Path) -> None:
        contents: Contents = {}
        for key, each in models.items():
            contents |= each.contents(place / (key if each.is_folder else f"{key}.onnx"))
        check_model_paths([p for p, each in contents.items() if isinstance(each, Model)], inputs)
        save_together(place, contents)

    fill_folder(path, write)
