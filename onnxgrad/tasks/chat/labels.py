"""The tokens of one record, and the labels that teach its answers and the stop after each."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from ...graph.types import Array
from ...model.language.inputs import LABELS, MASK, TOKENS
from ...model.language.layouts import Config
from .chats import Chat, Turn
from .records import Record
from .tokenizer import Frame, Tokenizer
from .tool_calls import text_of

IGNORED = -100

Example = dict[str, Array]


@dataclass
class Labelled:
    """What one record gives."""

    examples: list[Example] = field(default_factory=list)
    is_cut: bool = False
    is_unwritable: bool = False  # the tokenizer cannot spell an answer, which is left out


class Labeller:
    def __init__(self, tokenizer: Tokenizer, config: Config, longest: int) -> None:
        self._tokenizer, self._config, self._longest = tokenizer, config, longest
        stops = [token for token in config.end_tokens if tokenizer.name_of(token) is not None]
        own = tokenizer.pretrained.eos_token_id
        self._stops = stops or ([] if own is None else [own])
        self._end = [own] if own in self._stops else self._stops[:1]
        self._markers: dict[int, int] = {}  # how often each occurs in one answer, at most

    @property
    def stops(self) -> list[int]:
        """The tokens that end an answer, whether or not the configuration knows of them."""
        return [*self._stops, *(token for token, most in self._markers.items() if most == 1)]

    def of_text(self, record: Record) -> Labelled:
        tokenizer, found = self._tokenizer, Labelled()
        if not record.completion.strip():
            return found
        text, before = record.completion, tokenizer.frame.before
        prompt, answer = tokenizer.encode_pair(record.prompt or "", text, self._longest)
        # A document teaches its known words all the same, while an answer must be whole.
        known = (tokenizer.name_of(token) or "" for token in answer if token != tokenizer.unknown)
        has_words = record.prompt is None and any(c.isalnum() for name in known for c in name)
        if has_words or self._can_write(text, found):
            prompt = prompt if [*prompt, *answer][: len(before)] == before else before + prompt
            self._add(found, *self._decoder_rows(prompt, self._ended(answer, answer[-1:])))
        return found

    def of_chat(self, chat: Chat) -> Labelled:
        """One example, unless a prompt does not start with the turns before it as they were learnt.

        Qwen3's does not, since it drops their reasoning.
        """
        found, text = Labelled(), ""
        tokens: list[int] = []
        labels: list[int] = []
        for turn in chat.turns():
            prompt, answer = self._tokenizer.encode_pair(turn.prompt, turn.answer, self._longest)
            if len(prompt) >= self._longest:
                found.is_cut = True
                break
            if not self._can_write(text_of(chat.record.messages[turn.place]), found):
                continue
            if set(answer).isdisjoint(self._stops):
                self._note_marker(chat, turn, answer)
            own_tokens, own_labels = self._decoder_rows(prompt, self._ended(answer, answer))
            # An example's last token is only a label, so the next prompt may have another there.
            read = tokens[:-1]
            if turn.prompt.startswith(text) and prompt[:-1][: len(read)] == read:
                own_labels[: len(labels)] = labels
            else:
                self._add(found, tokens, labels)
            tokens, labels, text = own_tokens, own_labels, turn.prompt + turn.answer
        self._add(found, tokens, labels)
        return found

    def of_pair(self, record: Record, around_source: Frame, around_target: Frame) -> Labelled:
        """For a model with an encoder."""
        found = Labelled()
        if not (record.completion.strip() and self._can_write(record.completion, found)):
            return found
        source = self._within(around_source, record.prompt or "", found, self._cuts_on_the_left)
        if self._config.starts_with_last_label:
            target = self._within(around_target, record.completion, found)
        else:  # a target that is cut has not ended, so it gets no end token
            target = self._tokenizer.encode(record.completion, self._longest)
            before, after = around_target.before, around_target.after
            target = target if target[: len(before)] == before else before + target
            target = target if target[len(target) - len(after) :] == after else target + after
            target = self._ended(target, [*after, *target[-1:]])
        if source:
            self._add(found, source, target, first_learnt=0)
        return found

    @property
    def _cuts_on_the_left(self) -> bool:
        return bool(self._tokenizer.pretrained.truncation_side == "left")

    def _within(self, frame: Frame, text: str, found: Labelled, left: bool = False) -> list[int]:
        """Cut as a tokenizer does, which keeps its special tokens."""
        room = max(self._longest - len(frame.before) - len(frame.after), 0)
        body = self._tokenizer.encode(text, room)
        if len(body) > room:
            found.is_cut = True
            body = self._tokenizer.encode_end(text, room) if left else body[:room]
        return [*frame.before, *body, *frame.after]

    def _can_write(self, answer: str, found: Labelled) -> bool:
        can = self._tokenizer.can_write(answer, self._longest)
        found.is_unwritable |= not can
        return can

    def _ended(self, answer: list[int], closing: Collection[int]) -> list[int]:
        return answer if any(token in self._stops for token in closing) else answer + self._end

    def _note_marker(self, chat: Chat, turn: Turn, answer: list[int]) -> None:
        """The template ends this turn with a token at which the runtime would not stop."""
        ending = self._tokenizer.encode(chat.ending(turn.place), self._longest)
        if (marker := next((x for x in ending if x in self._tokenizer.added), None)) is not None:
            count = 0 if marker == self._tokenizer.unknown else answer.count(marker)
            self._markers[marker] = max(self._markers.get(marker, 0), count)

    def _decoder_rows(self, prompt: list[int], answer: list[int]) -> tuple[list[int], list[int]]:
        unknown = None if self._tokenizer.unknown in self._stops else self._tokenizer.unknown
        labels = [IGNORED if token == unknown else token for token in answer]
        return prompt + answer, [IGNORED] * len(prompt) + labels

    def _add(
        self, found: Labelled, tokens: list[int], labels: list[int], first_learnt: int = 1
    ) -> None:
        """A lone decoder cannot predict its first token."""
        found.is_cut |= max(len(tokens), len(labels)) > self._longest
        own, learnt = (np.array(row[: self._longest], np.int32) for row in (tokens, labels))
        if (learnt[first_learnt:] != IGNORED).any():
            mask = np.broadcast_to(np.int8(1), len(own))
            found.examples.append({TOKENS: own, MASK: mask, LABELS: learnt})
