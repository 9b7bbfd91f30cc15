"""A file of text as the examples that `next_token` takes."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...data.sequences import Sequences
from ...errors import DataError, notify
from ...graph.types import Array
from ...model.language.inputs import LABELS, MASK, TOKENS
from ...model.language.layouts import Config
from .chats import Chat
from .labels import IGNORED, Example, Labelled, Labeller
from .records import LANGUAGE_KEYS, Record, read_records
from .tokenizer import Tokenizer
from .translation import Tagging
from .unused_keys import UnusedKeys

_LEAST_TO_HOLD_OUT_FROM = 200  # in a smaller file, each line may be the only one with its fact
_USUAL_SHARE, _MOST_HELD_OUT = 0.05, 200


@dataclass
class FileExamples:
    """Those of one file. A chat may give several, which stay together."""

    path: Path
    by_record: list[list[Example]] = field(default_factory=list)
    cut: list[str] = field(default_factory=list)  # the places of records
    empty: list[str] = field(default_factory=list)
    unwritable: list[str] = field(default_factory=list)
    stops: list[int] = field(default_factory=list)  # the tokens that end answers
    padding: dict[str, int] = field(default_factory=dict)
    mark: int = 0

    def split(self, share: float | None) -> tuple[Sequences, Sequences | None]:
        """Those to train on, and those held out for validation."""
        count = len(self.by_record)
        if share is None:
            usual = min(round(count * _USUAL_SHARE), _MOST_HELD_OUT)
            held = usual if count >= _LEAST_TO_HOLD_OUT_FROM else 0
        else:
            held = max(round(count * share), 1) if share else 0
        if held >= count:
            raise DataError(f"holding out {held} of {count} examples leaves none to train on")
        order = np.random.RandomState(0).permutation(count)
        return self._chosen(order[held:]), self._chosen(order[:held]) if held else None

    @property
    def shortest_answer(self) -> int:
        labels = (each[LABELS] for group in self.by_record for each in group)
        return min(int(np.count_nonzero(row != IGNORED)) for row in labels)

    def learnt_among(self, tokens: Iterable[int]) -> list[int]:
        labels = np.concatenate([each[LABELS] for group in self.by_record for each in group])
        found: list[int] = np.intersect1d(labels, list(tokens)).astype(int).tolist()
        return found

    def _chosen(self, indices: Array) -> Sequences:
        examples = [each for index in np.sort(indices) for each in self.by_record[index]]
        return Sequences(
            examples, self.padding, zlib.crc32(indices.astype("<i8").tobytes(), self.mark)
        )


@dataclass(frozen=True)
class LineReader:
    tokenizer: Tokenizer
    config: Config
    longest: int
    tagging: Tagging | None = None  # for a model with an encoder

    def read(self, path: Path) -> FileExamples:
        """Every line is checked before any is used."""
        records, pretrained = read_records(path), self.tokenizer.pretrained
        pads = (pretrained.pad_token_id, self.config.pad_token, 0)
        padding = {TOKENS: next(x for x in pads if x is not None), MASK: 0, LABELS: IGNORED}
        mark = zlib.crc32(str(pretrained.chat_template).encode(), self.longest)
        found = FileExamples(path, padding=padding, mark=mark)
        labeller = Labeller(self.tokenizer, self.config, self.longest)
        unused = UnusedKeys(LANGUAGE_KEYS if self.tagging and self.tagging.is_needed else ())
        for record in records:
            labelled = self._labelled(record, labeller, unused)
            self._check_vocabulary(record, labelled)
            if labelled.is_unwritable:
                found.unwritable.append(record.place)
            elif not labelled.examples:
                found.empty.append(record.place)
            if labelled.examples:
                found.cut += [record.place] * labelled.is_cut
                found.by_record.append(labelled.examples)
                found.mark = zlib.crc32(_said_in(record), found.mark)
        if self.tagging and (chosen := [x for x in self.tagging.frames if x != self.tagging.saved]):
            found.mark = zlib.crc32(json.dumps(chosen).encode(), found.mark)
        self._check_enough(found, len(records))
        unused.notify(path)
        is_plain = not self.tagging and any(each.prompt is not None for each in records)
        if is_plain and pretrained.chat_template:
            notify(
                "'prompt' and 'completion' are trained as they stand, without the chat template:"
                " write 'messages' if you will chat with the model"
            )
        found.stops = labeller.stops
        return found

    def _labelled(self, record: Record, labeller: Labeller, unused: UnusedKeys) -> Labelled:
        unused.check_line(record)
        if self.tagging:
            if record.prompt is None:
                raise DataError(
                    f"{record.place}: a model with an encoder needs 'prompt' and 'completion'"
                )
            plain = self.tokenizer.frame, self.tokenizer.frame
            frames = self.tagging.frames_of(record) if self.tagging.is_needed else plain
            return labeller.of_pair(record, *frames)
        if not record.messages:
            return labeller.of_text(record)
        chat = Chat.of(record, self.tokenizer.pretrained)
        labelled = labeller.of_chat(chat)
        unused.check_chat(chat)
        return labelled

    def _check_vocabulary(self, record: Record, labelled: Labelled) -> None:
        highest = max((x.max() for each in labelled.examples for x in each.values()), default=0)
        if (vocabulary := self.config.vocabulary) and highest >= vocabulary:
            raise DataError(
                f"{record.place} gives the token {highest}, but the model has only {vocabulary}:"
                " this is not its tokenizer"
            )

    def _check_enough(self, found: FileExamples, records: int) -> None:
        if found.unwritable and (2 * len(found.unwritable) > records or not found.by_record):
            raise DataError(
                f"{len(found.unwritable)} of the {records} examples have an answer with text that is"
                f" unknown to the tokenizer, first {found.unwritable[0]}. The model could never"
                " write those: spell them otherwise, or tune a model that has their characters"
            )
        if not found.by_record:
            raise DataError(
                f"no example in {found.path} has anything to learn within its first"
                f" {self.longest} tokens: each needs an assistant's turn, a completion or text"
            )


def _said_in(record: Record) -> bytes:
    """A checkpoint knows its data by this. The tokens may vary, as a template may write the date."""
    said = record.messages, record.learnt, record.settings, record.prompt, record.completion
    return json.dumps(said).encode()
