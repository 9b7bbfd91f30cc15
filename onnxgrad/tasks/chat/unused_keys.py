"""Keys of the data that do not reach the model: refused if they were meant to, or else named."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...errors import DataError, notify
from ...graph.names import quoted
from .chats import Chat
from .records import Record

_OWN_KEYS = ("role", "content", "weight")
_MOST_TRIALS = 50  # for one key
_MISSPELT = 0.8  # how alike two keys are, as difflib measures it
_ONLY_IN_A_CHAT = "it goes with 'messages'"
_INTO_CONTENT = "the chat template does not read it. Put it into 'content', in <think>...</think>"
# Keys that bear on what is learnt, and what to do instead. Any other may be a mere note, as an id is.
_OF_A_LINE = {
    "system": _ONLY_IN_A_CHAT,
    "tools": _ONLY_IN_A_CHAT,
    "chat_template_kwargs": _ONLY_IN_A_CHAT,
    "functions": "write 'tools'",
    "weight": "it goes on an assistant's message",
    "sample_weight": "all lines weigh the same. Repeat or remove the line",
}
_OF_A_MESSAGE = {
    "function_call": "the chat template does not read it. Write 'tool_calls'",
    "reasoning_content": _INTO_CONTENT,
    "reasoning": _INTO_CONTENT,
    "thinking": _INTO_CONTENT,
    "weight": "it goes on an assistant's message",
    "tool_calls": "the chat template does not read it",
}


@dataclass
class UnusedKeys:
    taken: Collection[str]  # the keys of a line that are read beside its text
    _of_lines: dict[str, None] = field(default_factory=dict)
    _trials: Counter[str] = field(default_factory=Counter)
    _effective: set[str] = field(default_factory=set)

    def check_line(self, record: Record) -> None:
        for key, value in record.others.items():
            if key in self.taken:
                continue
            if value not in ("", [], {}, 1) and (why := _advice(key, _OF_A_LINE)):
                raise DataError(f"{record.place}: '{key}' would have no effect: {why}")
            self._of_lines[key] = None

    def check_chat(self, chat: Chat) -> None:
        """A key is tried by laying out a turn without it."""
        record, template = chat.record, str(chat.pretrained.chat_template)
        for key, index in _keys_and_turns(record):
            if key in self._effective or self._trials[key] >= _MOST_TRIALS:
                continue
            self._trials[key] += 1
            if _has_effect(chat, key, index):
                self._effective.add(key)
            elif not re.search(rf"\b{re.escape(key)}\b", template):  # or else it may be a default
                why = "the chat template does not read it" if key in record.settings else None
                if why := why or _advice(key, _OF_A_MESSAGE):
                    raise DataError(f"{record.place}: '{key}' would have no effect: {why}")

    def notify(self, path: Path) -> None:
        if self._of_lines:
            notify(f"{path} has keys that training does not use: {quoted(self._of_lines)}")
        if idle := [key for key in self._trials if key not in self._effective]:
            notify(f"{path} has keys that the chat template does not use: {quoted(idle)}")


def _advice(key: str, by_key: dict[str, str]) -> str | None:
    if key in by_key:
        return by_key[key]
    near = difflib.get_close_matches(key.lower(), by_key, 1, _MISSPELT)
    return f"if it stands for '{near[0]}', write that, or else remove it" if near else None


def _keys_and_turns(record: Record) -> Iterator[tuple[str, int]]:
    """Each key that has a value, and the first learnt turn that it could change."""
    first = dict.fromkeys(record.settings, 0)
    for index, message in enumerate(record.messages):
        for key, value in message.items():
            if key not in _OWN_KEYS and value not in ("", [], {}):
                first.setdefault(key, index)
    for key, index in first.items():
        if (turn := next((each for each in record.learnt if each >= index), None)) is not None:
            yield key, turn


def _has_effect(chat: Chat, key: str, index: int) -> bool:
    record, turn = chat.record, chat.turn(index)
    without = replace(
        record,
        messages=[{k: x for k, x in each.items() if k != key} for each in record.messages],
        settings={k: x for k, x in record.settings.items() if k != key},
    )
    try:
        return replace(chat, record=without).turn(index) != turn
    except DataError:
        return True
