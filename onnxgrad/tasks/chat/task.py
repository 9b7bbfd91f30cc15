"""Tuning a language model on chats or text: what to read, what to adapt and what to save."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from ...errors import UsageError
from ...graph.types import FLOATS
from ...model.language.folders import open_language_model
from ...model.language.layouts import Config, FolderLayout, home_of
from ...model.language.output_layer import indistinct_tokens, output_layer_of
from ...model.language.writer import check_destination
from .examples import FileExamples, LineReader
from .runtime_files import changed_settings, needed_settings, replaced_tokenizer
from .tokenizer import Tokenizer
from .translation import Languages, Tagging


class Indistinct(NamedTuple):
    """Special tokens of the answers that the output layer cannot tell from other tokens."""

    tokens: list[str]
    weight: str  # the output layer's, which has to train or take an adapter
    is_float: bool


class ChatTask:
    def __init__(
        self,
        model: Path,
        tokenizer: Path | None,
        longest: int | None,
        usual_length: int,
        languages: Languages,
    ) -> None:
        """Examples are cut to `longest` tokens, or else to the `usual_length` if the model has room."""
        if not model.exists():
            raise UsageError(f"{model} does not exist")
        self._model, self._layout = model, FolderLayout.of(model) if model.is_dir() else None
        self._home = home_of(model / self._layout.decoders[0] if self._layout else model)
        config = Config.of(self._home)
        if longest and config.longest and longest > config.longest:
            raise UsageError(
                f"--max-length is {longest}, but the model takes at most {config.longest} tokens"
            )
        own = Tokenizer(tokenizer or self._home)
        tagging = Tagging(own, languages) if self._layout and self._layout.encoder else None
        if any(languages) and not (tagging and tagging.is_needed):
            raise UsageError(
                "this model takes no language tags, so --source-language and --target-language would"
                " have no effect: if it needs to be told, write that into each prompt"
            )
        longest = longest or min(usual_length, config.longest or usual_length)
        self.reader = LineReader(own, config, longest, tagging)

    def indistinct(self, examples: FileExamples) -> Indistinct | None:
        joined, tokenizer = open_language_model(self._model)[0], self.reader.tokenizer
        if (layer := output_layer_of(joined)) is None:
            return None
        special = examples.learnt_among([*tokenizer.added, *examples.stops])
        names = [str(tokenizer.name_of(k)) for k in indistinct_tokens(joined, layer, special)]
        is_float = joined.stored[layer.weight].dtype in FLOATS
        return Indistinct(names, layer.weight, is_float) if names else None

    def changed_files(
        self, examples: FileExamples, out: Path
    ) -> tuple[dict[str, bytes | None], dict[str, Any]]:
        """The files in which the tuned folder differs from its source, and the settings in those."""
        if self._layout is None:
            return {}, {}
        home, model = self._home, self._model.absolute()
        changed, settings = changed_settings(home, needed_settings(self.reader, examples))
        own = {**replaced_tokenizer(home, self.reader.tokenizer.folder), **changed}
        within = home.relative_to(model) if home.is_relative_to(model) else Path()
        files = {(within / name).as_posix(): data for name, data in own.items()}
        if files:
            check_destination(self._model, out, files)
        return files, settings
