"""Reading a file with one JSON object of training text on each line."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from ...errors import DataError
from ...graph.names import quoted

Message: TypeAlias = dict[str, Any]

ASSISTANT = "assistant"
LANGUAGE_KEYS = ("src_lang", "tgt_lang")
_ROLES = ("system", "developer", "user", ASSISTANT, "tool")
_FORMS = (("messages",), ("prompt", "completion"), ("text",))
_FOR_THE_TEMPLATE = ("tools", "chat_template_kwargs")
_MOST_LINE_BYTES = 16 << 20


@dataclass(frozen=True)
class Record:
    """A chat, or plain text of which the completion is learnt."""

    place: str  # the file and the line, for messages
    messages: list[Message] = field(default_factory=list)
    learnt: list[int] = field(default_factory=list)  # the messages that the loss is on
    settings: dict[str, Any] = field(default_factory=dict)  # for the chat template
    prompt: str | None = None
    completion: str = ""
    others: dict[str, Any] = field(default_factory=dict)  # the line's keys beside those

    @property
    def languages(self) -> list[str | None]:
        return [str(self.others.get(key, "")) or None for key in LANGUAGE_KEYS]


def read_records(path: Path) -> list[Record]:
    records = []
    try:
        with path.open("rb") as file:
            lines = iter(lambda: file.readline(_MOST_LINE_BYTES + 1), b"")
            for number, line in enumerate(lines, 1):
                place = f"{path}, line {number}"
                if (given := _parsed(line, place)) is not None:
                    records.append(_record(given, place))
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    if not records:
        raise DataError(f"{path} holds no examples")
    return records


def _parsed(line: bytes, place: str) -> dict[str, Any] | None:
    if len(line) > _MOST_LINE_BYTES:
        raise DataError(f"{place} is longer than {_MOST_LINE_BYTES >> 20} MB")
    try:
        text = line.decode("utf-8-sig")
        if not text.strip():
            return None
        given = json.loads(text, object_pairs_hook=_with_each_key_once)
        json.dumps(given, ensure_ascii=False).encode()  # half an escaped emoji cannot be tokenized
    except UnicodeError:
        raise DataError(f"{place} is not UTF-8 text") from None
    except json.JSONDecodeError as error:
        raise DataError(
            f"{place} is not JSON ({error.msg}, at character {error.pos + 1}):"
            " each line must hold one whole object"
        ) from None
    except RecursionError:
        raise DataError(f"{place} is nested too deeply") from None
    except ValueError as error:
        raise DataError(f"{place}: {error}") from None
    if not isinstance(given, dict):
        raise DataError(f"{place} must hold one JSON object, in braces")
    # Tables that are saved as JSON lines have null in the columns that a row lacks.
    return {key: value for key, value in given.items() if value is not None}


def _with_each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key '{twice[0]}' is given twice")
    return dict(pairs)


def _record(given: dict[str, Any], place: str) -> Record:
    """Takes the keys that it uses out of `given`."""
    keys = tuple(key for form in _FORMS for key in form if key in given)
    if keys == ("messages", "prompt"):  # many sets of chats repeat the first message there
        keys = ("messages",)
    if keys not in _FORMS:
        raise DataError(
            f"{place} needs either 'messages', or 'prompt' and 'completion', or 'text',"
            f" but has {quoted(given) or 'no key'}"
        )
    values = [given.pop(key) for key in keys]
    if keys == ("messages",) or (len(keys) == 2 and all(isinstance(x, list) for x in values)):
        parts = [_messages(value, place, key) for key, value in zip(keys, values, strict=True)]
        messages = _after_system(given, [message for part in parts for message in part], place)
        learnt = [
            index
            for index in range(len(messages) - len(parts[-1]), len(messages))
            if messages[index]["role"] == ASSISTANT and messages[index].get("weight") != 0
        ]
        return Record(place, messages, learnt, _settings(given, place), others=given)
    if not all(isinstance(value, str) for value in values):
        raise DataError(f"{place}: {quoted(keys)} must be text")
    prompt = values[0] if len(values) == 2 else None
    return Record(place, prompt=prompt, completion=values[-1], others=given)


def _after_system(given: dict[str, Any], messages: list[Message], place: str) -> list[Message]:
    """Some formats keep the system message beside the chat."""
    if not (text := given.pop("system", None)):
        return messages
    first = _message({"role": "system", "content": text}, f"{place}, 'system'")
    if messages[0]["role"] != "system":
        return [first, *messages]
    if messages[0]["content"] != first["content"]:
        raise DataError(f"{place} has one system message in 'system' and another in its chat")
    return messages


def _settings(given: dict[str, Any], place: str) -> dict[str, Any]:
    tools, more = (given.pop(key, None) for key in _FOR_THE_TEMPLATE)
    if not (isinstance(tools or [], list) and isinstance(more or {}, dict)):
        raise DataError(f"{place}: 'tools' must be a list, and 'chat_template_kwargs' an object")
    return ({"tools": tools} if tools else {}) | (more or {})


def _messages(given: Any, place: str, key: str) -> list[Message]:
    if not (isinstance(given, list) and given and all(isinstance(x, dict) for x in given)):
        raise DataError(f"{place}: '{key}' must be a list of objects with 'role' and 'content'")
    return [_message(each, f"{place}, message {number}") for number, each in enumerate(given, 1)]


def _message(given: Message, place: str) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    if message.get("role") not in _ROLES:
        raise DataError(
            f"{place}: 'role' must be one of {quoted(_ROLES)}, not {given.get('role')!r}"
        )
    if message.get("weight", 1) not in (0, 1):
        raise DataError(f"{place}: 'weight' must be 0 or 1")
    if message.get("weight") == 1 and message["role"] != ASSISTANT:
        raise DataError(f"{place}: only an assistant's turn is learnt, so 'weight' cannot be 1")
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list) or not all(
        isinstance(call, dict) and isinstance(call.get("function") or {}, dict) for call in calls
    ):
        raise DataError(f"{place}: 'tool_calls' must be a list of objects")
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise DataError(f"{place}: 'content' must be text")
    return message | {"content": content}
