"""The arguments of tool calls, in the form that a chat template writes as JSON."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ...errors import DataError
from .records import Message, Record


def functions_in(message: Message) -> Iterator[dict[str, Any]]:
    return (call.get("function") or call for call in message.get("tool_calls", ()))


def with_writable_arguments(record: Record, render: Callable[[Record], str]) -> Record:
    """OpenAI's files hold arguments as JSON text, and other files as objects.

    Most templates want the object, and would escape the text. The others print the object in
    Python's notation, or fail on it.
    """
    functions = (function for message in record.messages for function in functions_in(message))
    given = [function["arguments"] for function in functions if "arguments" in function]
    if not given:
        return record
    as_objects, as_text = (_converted(record, form) for form in (_as_object, _as_text))
    try:
        written = render(as_objects)
    except DataError:
        return as_text
    for arguments in map(_as_object, given):
        if isinstance(arguments, str) and arguments not in written:
            raise DataError(f"{record.place}: a tool call's 'arguments' is not a JSON object")
    in_json = written
    for arguments in given:
        in_json = in_json.replace(str(_as_object(arguments)), _as_text(arguments))
    return as_text if in_json != written and _writes(render, as_text, in_json) else as_objects


def _writes(render: Callable[[Record], str], record: Record, text: str) -> bool:
    try:
        return render(record) == text
    except DataError:
        return False


def _as_object(arguments: Any) -> Any:
    """Text that holds no object stays text, as the input of a code interpreter does."""
    if not isinstance(arguments, str):
        return arguments
    try:
        parsed = json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return arguments
    return _as_object(parsed) if isinstance(parsed, dict | str) else arguments


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _converted(record: Record, form: Callable[[Any], Any]) -> Record:
    def of_call(call: dict[str, Any]) -> dict[str, Any]:
        if call.get("function"):
            return call | {"function": of_call(call["function"])}
        return call | {"arguments": form(call["arguments"])} if "arguments" in call else call

    messages = [
        each | {"tool_calls": [*map(of_call, each["tool_calls"])]} if "tool_calls" in each else each
        for each in record.messages
    ]
    return replace(record, messages=messages)


def text_of(message: Message) -> str:
    """What a message says, with the arguments of its calls."""
    calls = (_as_object(function.get("arguments", "")) for function in functions_in(message))
    return "".join([message["content"], *map(_as_text, filter(None, calls))])
