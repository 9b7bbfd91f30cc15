"""The tags that name the languages of a source and its target, as in NLLB and mBART."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...errors import DataError, UsageError
from ...graph.names import quoted
from .records import LANGUAGE_KEYS, Record
from .tokenizer import Frame, Tokenizer, load_pretrained

_SIDES = ("text", "text_target")


class Languages(NamedTuple):
    source: str | None = None
    target: str | None = None


class Tagging:
    """Only the tokenizer's class knows where the tags go: tokenizer.json holds one fixed tag."""

    def __init__(self, tokenizer: Tokenizer, asked: Languages) -> None:
        self._tokenizer, self._asked = tokenizer, asked
        self._named = _named_class(tokenizer)
        self.is_needed = hasattr(self._named, "tgt_lang")
        if not (self.is_needed or self._named.is_fast):
            raise UsageError(
                f"the tokenizer in {tokenizer.folder} is a {type(self._named).__name__}, which may"
                " cut targets otherwise than tokenizer.json: give its labels to Trainer in Python"
            )
        # A class fills in English for a language that was not saved, so its own are not asked.
        self.saved = Languages(*map(tokenizer.pretrained.init_kwargs.get, LANGUAGE_KEYS))
        self.frames: dict[Languages, tuple[Frame, Frame]] = {}

    def frames_of(self, record: Record) -> tuple[Frame, Frame]:
        """Those of the source and of the target."""
        choices = list(zip(record.languages, self._asked, self.saved, strict=True))
        for own, asked, _ in choices:
            if own and asked and own != asked:
                raise DataError(
                    f"{record.place} names the language '{own}', and the command '{asked}'"
                )
        languages = Languages(*(own or asked or saved for own, asked, saved in choices))
        if not all(languages):
            raise DataError(
                f"{record.place}: this model must be told the languages. Give --source-language and"
                f" --target-language, or each line {quoted(LANGUAGE_KEYS)}, from {self._tags}"
            )
        if languages not in self.frames:
            self.frames[languages] = self._frames(languages, record.place)
        return self.frames[languages]

    def _frames(self, languages: Languages, place: str) -> tuple[Frame, Frame]:
        named = self._named
        unknown = DataError(
            f"{place}: the tokenizer does not have both of the languages {quoted(map(str, languages))}."
            f" Its tags are {self._tags}"
        )
        try:
            named.src_lang, named.tgt_lang = languages
            probes = [named(**{k: "a"}, return_special_tokens_mask=True) for k in _SIDES]
        except (KeyError, ValueError):
            raise unknown from None
        special = {*named.all_special_tokens, *named.get_added_vocab()} - {named.unk_token}

        def own(tokens: list[int]) -> list[int]:
            names = named.convert_ids_to_tokens(tokens)
            found = [self._tokenizer.id_of(name) for name in names if name in special]
            if len(known := [token for token in found if token is not None]) < len(tokens):
                raise unknown
            return known

        frames = (Frame.of(each["input_ids"], each["special_tokens_mask"]) for each in probes)
        source, target = (Frame(own(each.before), own(each.after)) for each in frames)
        return source, target

    @property
    def _tags(self) -> str:
        roles = self._named.special_tokens_map.values()
        return quoted([name for name in self._named.all_special_tokens if name not in roles], 4)


def _named_class(tokenizer: Tokenizer) -> Any:
    """It may need packages or files that are missing, which matters only if there are languages."""
    try:
        return load_pretrained(tokenizer.folder, as_named_class=True)
    except UsageError:
        if any("lang" in key for key in tokenizer.pretrained.init_kwargs):
            raise
        return tokenizer.pretrained
