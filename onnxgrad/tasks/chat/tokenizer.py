"""A folder's tokenizer, which cuts text as the runtime will."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ...errors import UsageError
from ...model.language.layouts import TOKENIZER_FILE, has_tokenizer

EXTRA = "pip install 'onnxgrad[language]'"
_CHARACTERS_IN_A_TOKEN = 8  # a first guess at how much of a long text to read
_SPARE_TOKENS = 256  # those near a cut in the text may differ from the whole text's
_PROBED_TOKENS = 300
# What normalizers and pre-tokenizers do only because a text starts here, switched off.
_WITHOUT_A_START = {"prepend_scheme": "never", "add_prefix_space": False, "strip_left": False}


@dataclass(frozen=True)
class Frame:
    """The special tokens that a tokenizer puts around a text."""

    before: list[int]
    after: list[int]

    @staticmethod
    def of(ids: list[int], is_special: list[int]) -> Frame:
        start, end = is_special.index(0), len(ids) - is_special[::-1].index(0)
        return Frame(ids[:start], ids[end:])


def load_pretrained(folder: Path, as_named_class: bool) -> Any:
    """The class that a folder names builds its own pipeline, in place of tokenizer.json's."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it would warn that torch is missing
    try:
        import jinja2  # noqa: F401  (transformers would miss it only at the first chat)
        import transformers
    except ImportError:
        raise UsageError(f"reading text needs transformers and jinja2: {EXTRA}") from None
    kind = transformers.AutoTokenizer if as_named_class else transformers.PreTrainedTokenizerFast
    try:
        return kind.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # its errors have no common class
        what = "tokenizer's class, which knows its languages," if as_named_class else "tokenizer"
        raise UsageError(f"cannot load the {what} from {folder}: {error}") from None


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        if not has_tokenizer(folder):  # transformers may make up an empty one from config.json
            raise UsageError(
                f"{folder} holds no {TOKENIZER_FILE}: name a folder that does with --tokenizer"
            )
        self.folder = folder
        self.pretrained = load_pretrained(folder, not (folder / TOKENIZER_FILE).exists())
        if not self.pretrained.is_fast:
            raise UsageError(f"the tokenizer in {folder} needs its {TOKENIZER_FILE}")
        self._pipeline = self.pretrained.backend_tokenizer
        self._pipeline.no_truncation()
        self._pipeline.no_padding()
        added = self._pipeline.get_added_tokens_decoder()
        self.added: dict[int, str] = {token: each.content for token, each in added.items()}
        self._dropped: dict[str, bool] = {}

    def name_of(self, token: int) -> str | None:
        name: str | None = self._pipeline.id_to_token(token)
        return name

    def id_of(self, name: str) -> int | None:
        token: int | None = self._pipeline.token_to_id(name)
        return token

    @cached_property
    def frame(self) -> Frame:
        encoded = self._pipeline.encode(self._pipeline.decode(range(_PROBED_TOKENS), False))
        return Frame.of(encoded.ids, encoded.special_tokens_mask)

    def encode(self, text: str, enough: int) -> list[int]:
        """Without the frame. It may leave out the end of a text with over `enough` tokens."""
        return _start_of(self._pipeline, text, enough)

    def encode_end(self, text: str, count: int) -> list[int]:
        ids: list[int] = self._pipeline.encode(text, add_special_tokens=False).ids
        return ids[max(len(ids) - count, 0) :]

    def encode_pair(self, prompt: str, answer: str, enough: int) -> tuple[list[int], list[int]]:
        """The prompt's tokens are those that it has alone, since the runtime sees it alone."""
        given, both = (self.encode(text, enough) for text in (prompt, prompt + answer))
        if both[: len(given)] == given:
            return given, both[len(given) :]
        return given, _start_of(self._continuing, answer, enough)

    def can_write(self, text: str, enough: int) -> bool:
        """Whether no part of the text becomes the unknown token, or is dropped for lack of one."""
        if self.unknown is not None:
            spelled_out = text.count(self.name_of(self.unknown) or "")
            return self.encode(text, enough)[:enough].count(self.unknown) <= spelled_out
        if any(map(self._is_dropped, set(text))):
            for name in self.added.values():
                text = text.replace(name, "")
        return not any(map(self._is_dropped, set(text)))

    @cached_property
    def unknown(self) -> int | None:
        """Not the configuration's `unk_token`, which is the end token in GPT-2's family."""
        model = self._pipeline.model
        if hasattr(model, "unk_token"):
            return self.id_of(model.unk_token) if model.unk_token else None
        token: int | None = json.loads(self._pipeline.to_str())["model"]["unk_id"]
        return token

    def _is_dropped(self, character: str) -> bool:
        if character not in self._dropped:
            normalizer, splitter = self._pipeline.normalizer, self._pipeline.pre_tokenizer
            text = normalizer.normalize_str(character) if normalizer else character
            words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
            self._dropped[character] = not all(map(self._pipeline.model.tokenize, "".join(words)))
        return self._dropped[character]

    @cached_property
    def _continuing(self) -> Any:
        """The same pipeline for the middle of a text, where no space is put in front."""
        settings = json.loads(self._pipeline.to_str())
        for stage in ("normalizer", "pre_tokenizer"):
            settings[stage] = _without_a_start(settings[stage])
        return self._pipeline.from_str(json.dumps(settings))


def _without_a_start(stage: Any) -> Any:
    if isinstance(stage, list):
        return [_without_a_start(each) for each in stage]
    if not isinstance(stage, dict):
        return stage
    if stage.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    return {key: _WITHOUT_A_START.get(key, _without_a_start(x)) for key, x in stage.items()}


def _start_of(pipeline: Any, text: str, enough: int) -> list[int]:
    """Each token takes hundreds of bytes to make, so a long text is not read to its end."""
    wanted = enough + _SPARE_TOKENS
    size = wanted * _CHARACTERS_IN_A_TOKEN
    while True:
        ids: list[int] = pipeline.encode(text[:size], add_special_tokens=False).ids
        if size >= len(text):
            return ids
        if len(ids) > wanted:
            return ids[: enough + 1]
        size *= 4
