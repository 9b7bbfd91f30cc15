"""Giving a tuned folder the tokenizer and the stop tokens that it was trained with."""

from __future__ import annotations

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from ..files.outputs import write_errors
from ..files.saving import written_aside
from .layouts import GENAI_CONFIG, GENERATION_CONFIG, decides_the_tokens, read_settings

_STOPS = "eos_token_id"
_VOCABULARIES = (
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.spm",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.json",
)


def add_stop_tokens(folder: Path, tokens: Sequence[int]) -> bool:
    """Returns whether the folder has a configuration to hold them."""
    files = [folder / name for name in (GENAI_CONFIG, GENERATION_CONFIG)]
    # transformers reads config.json only where there is no generation_config.json.
    files += [] if files[1].exists() else [folder / "config.json"]
    files = [file for file in files if file.exists()]
    for file in files:
        settings = read_settings(file)
        own = settings["model"] if file.name == GENAI_CONFIG else settings
        old = own.get(_STOPS)
        old = old if isinstance(old, list) else [] if old is None else [old]
        own[_STOPS] = list(dict.fromkeys([*old, *tokens]))
        with written_aside(file) as aside:
            aside.write_text(json.dumps(settings, indent=2) + "\n", "utf-8")
    return bool(files)


def replace_tokenizer(folder: Path, source: Path) -> None:
    """The folder's own goes whole, since a runtime would read a mix of the two."""
    new = _tokenizer_files(source)
    for file in new:
        with written_aside(folder / file.name) as aside:
            shutil.copyfile(file, aside)
    for file in _tokenizer_files(folder):
        if source / file.name not in new:
            with write_errors(file):
                file.unlink()


def _tokenizer_files(folder: Path) -> list[Path]:
    files = (file for file in sorted(folder.iterdir()) if file.is_file())
    return [f for f in files if decides_the_tokens(f) or any(map(f.match, _VOCABULARIES))]
