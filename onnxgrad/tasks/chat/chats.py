"""Laying out a chat's answers, each after the text that the model is given when it must answer."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...errors import DataError
from .records import ASSISTANT, Record
from .tool_calls import functions_in, with_writable_arguments

_START_OF_REASONING, _END_OF_REASONING = "<think>", "</think>"
_PLACEHOLDER = "\ue000"  # a character for private use, which no template writes


class Turn(NamedTuple):
    place: int  # among the messages
    prompt: str
    answer: str  # with what the template ends it with


@dataclass(frozen=True)
class Chat:
    record: Record
    pretrained: Any  # the tokenizer that holds the template

    @staticmethod
    def of(record: Record, pretrained: Any) -> Chat:
        if not pretrained.chat_template:
            raise DataError(
                f"{record.place} holds messages, but the tokenizer has no chat template:"
                " use an instruct model, or 'prompt' and 'completion'"
            )

        def whole(each: Record) -> str:
            return Chat(each, pretrained)._rendered(len(each.messages))

        return Chat(with_writable_arguments(record, whole), pretrained)

    def turns(self) -> Iterator[Turn]:
        """One at a time, since each takes as long as the chat before it."""
        return map(self.turn, self.record.learnt)

    def turn(self, index: int) -> Turn:
        prompt = self._rendered(index, to_answer=True) if index else ""
        written = self._rendered(index + 1)
        follows = written.startswith(prompt)
        start = prompt if follows else self._around_answer(index)[0]
        answer = written[len(os.path.commonprefix([start, written])) :]  # noqa: RUF071
        answer = _with_reasoning(prompt, answer, self.record.messages[index]["content"])
        if not follows:
            answer = self._in_step_with(prompt, answer, index)
        self._check_shown(index, prompt + answer)
        return Turn(index, prompt, answer)

    def ending(self, index: int) -> str:
        """What the template writes after a plain answer in this place."""
        return self._around_answer(index)[1]

    def _around_answer(self, index: int) -> tuple[str, str]:
        messages = [*self.record.messages[:index], {"role": ASSISTANT, "content": _PLACEHOLDER}]
        written = replace(self, record=replace(self.record, messages=messages))._rendered(index + 1)
        before, _, after = written.rpartition(_PLACEHOLDER)
        return before, after

    def _in_step_with(self, prompt: str, answer: str, index: int) -> str:
        """A prompt may open the reasoning, or close it at once."""
        is_open, reasons = _opens_reasoning(prompt), _END_OF_REASONING in answer
        where = f"{self.record.place}, message {index + 1}"
        if is_open and not reasons:
            raise DataError(
                f"{where}: the chat template asks for reasoning, and the answer has none. Start it"
                " with <think>...</think>, or turn reasoning off with 'chat_template_kwargs'"
            )
        if reasons and prompt.rstrip().endswith(_END_OF_REASONING):
            raise DataError(
                f"{where}: the chat template asks for no reasoning, and the answer has some."
                " Remove it, or turn reasoning on with 'chat_template_kwargs'"
            )
        return _after_opening(answer) if is_open else answer

    def _rendered(self, messages: int, to_answer: bool = False) -> str:
        record = self.record
        try:
            text: str = self.pretrained.apply_chat_template(
                record.messages[:messages],
                tokenize=False,
                add_generation_prompt=to_answer,
                **record.settings,
            )
        except Exception as error:  # a template may raise anything
            raise DataError(f"{record.place} does not fit the chat template: {error}") from None
        return text

    def _check_shown(self, index: int, text: str) -> None:
        """A template passes over what it does not know, such as a role or a call of a tool."""
        for number, message in enumerate(self.record.messages[: index + 1], 1):
            content = message["content"]
            words = content.rsplit(maxsplit=1)[-1:]  # its start may be reasoning, which is dropped
            words += [str(function.get("name", "")) for function in functions_in(message)]
            # Some templates quote a tool's answer, and some drop an earlier turn's reasoning whole.
            is_rewritten = message["role"] == "tool" or _END_OF_REASONING in content
            if not is_rewritten and any(word not in text for word in words):
                raise DataError(
                    f"{self.record.place}: the chat template leaves out message {number}"
                    f" ('{message['role']}') or its tool calls, so the model would never see it"
                )


def _opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(_START_OF_REASONING)


def _after_opening(text: str) -> str:
    return text.lstrip().removeprefix(_START_OF_REASONING).lstrip()


def _with_reasoning(prompt: str, written: str, content: str) -> str:
    """Templates that are only meant for chatting drop the reasoning of the last turn too."""
    reasoning, closed, answer = content.rpartition(_END_OF_REASONING)
    thought, answer = _after_opening(reasoning).rstrip(), answer.strip()
    is_needed = bool(thought) or _opens_reasoning(prompt)
    if not (closed and is_needed) or (thought in written and closed in written):
        return written
    content = _after_opening(content) if _opens_reasoning(prompt) else content
    return content.rstrip() + (written.partition(answer)[2] if answer else written)
