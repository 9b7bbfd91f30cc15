"""Giving a tuned folder the tokenizer that it was trained with, and settings that suit its answers."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...model.language.layouts import (
    GENAI_CONFIG,
    GENAI_SECTIONS,
    GENERATION_CONFIG,
    LEAST_LENGTHS,
    decides_the_tokens,
    read_settings,
)
from .examples import FileExamples, LineReader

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


def needed_settings(reader: LineReader, examples: FileExamples) -> dict[str, Any]:
    """The settings for generation without which the runtime could not give these answers."""
    config, needed = reader.config, dict[str, Any]()
    if not set(examples.stops) <= set(config.end_tokens):
        needed[_STOPS] = list(dict.fromkeys([*config.end_tokens, *examples.stops]))
    if config.shortest > examples.shortest_answer:
        needed |= dict.fromkeys(LEAST_LENGTHS, 0)
    targets = [target for _, target in reader.tagging.frames.values()] if reader.tagging else []
    tags = {tag for target in targets for tag in target.before[:1]}
    if tags and config.forced_token is not None and tags != {config.forced_token}:
        needed["forced_bos_token_id"] = tags.pop() if len(tags) == 1 else None
    return needed


def changed_settings(
    folder: Path, needed: Mapping[str, Any]
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """The folder's files with the needed settings, and those settings that had a place there."""
    files = [folder / name for name in (GENAI_CONFIG, GENERATION_CONFIG)]
    # transformers reads config.json only where there is no generation_config.json.
    files += [] if files[1].exists() else [folder / "config.json"]
    changed, placed = dict[str, bytes](), dict[str, Any]()
    for file in filter(Path.exists, files):
        settings, is_genai = read_settings(file), file.name == GENAI_CONFIG
        sections = [settings.get(key, {}) for key in GENAI_SECTIONS] if is_genai else [settings]
        before = json.dumps(settings)
        for key, value in needed.items():
            for section in sections[:1] if key == _STOPS else (x for x in sections if key in x):
                section[key] = placed[key] = value
        if json.dumps(settings) != before:
            changed[file.name] = (json.dumps(settings, indent=2) + "\n").encode()
    return changed, placed


def replaced_tokenizer(old: Path, new: Path) -> dict[str, bytes | None]:
    """The files of the `old` folder's tokenizer all go, since a runtime would read a mix of both."""
    if old.samefile(new):
        return {}
    given = {name: (new / name).read_bytes() for name in _tokenizer_files(new)}
    return {**dict.fromkeys(_tokenizer_files(old)), **given}


def _tokenizer_files(folder: Path) -> set[str]:
    files = (file for file in folder.iterdir() if file.is_file())
    return {f.name for f in files if decides_the_tokens(f) or any(map(f.match, _VOCABULARIES))}
