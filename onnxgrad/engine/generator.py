"""Greedy decoding with the trainer's current weights."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ..compile.target import Purpose
from ..convert.exporter import Interface
from ..errors import DataError, UsageError
from ..graph.builder import Builder
from ..graph.names import quoted
from ..graph.types import INT64, Array
from ..model.language.inputs import (
    DECODER_TOKENS,
    ENCODER_MASK,
    MASK,
    SWITCH,
    TOKENS,
    Filling,
    cache_read_by,
    cache_written_by,
)
from ..objectives.next_token import start_token_of
from ..runtime.feeds import conformed, require_keys
from .decoder_graphs import BEST, EARLIER, Decoding
from .prompts import by_length, rows_of_tokens
from .state import State


class _Graph:
    def __init__(
        self, op: Builder, interface: Interface, state: State, threads: int | None
    ) -> None:
        views = state.inputs()
        self.types = {name: x.type for name, x in interface.inputs.items() if name not in views}
        self._session = state.session(op, interface, Purpose.PREDICTION, threads)
        self._binding = self._session.bind(views, {})

    def run(self, given: Mapping[str, Any]) -> dict[str, Array]:
        return self._binding.run_on(conformed(given, self.types), self._session.outputs)


class Generator:
    def __init__(self, decoding: Decoding, state: State, threads: int | None) -> None:
        self._decoding, self._state, self._threads = decoding, state, threads
        self._folder, self._config = decoding.folder, decoding.folder.config
        self._first_file = self._folder.layout.decoders[0]
        self._first = _Graph(*decoding.decoder(self._first_file, False), state, threads)
        file = self._folder.layout.encoder
        self._encoder = _Graph(*decoding.encoder(file), state, threads) if file else None

    @cached_property
    def _next(self) -> _Graph | None:
        """The decoder that reads a cache, if the folder has one."""
        for file in self._folder.layout.decoders:
            names = [x.name for x in self._folder.files[file].inputs]
            if any(map(cache_read_by, names)):
                if file == self._first_file and SWITCH not in names:
                    return self._first
                return _Graph(*self._decoding.decoder(file, True), self._state, self._threads)
        return None

    def run(self, given: Mapping[str, Any], most: int) -> Array:
        prompts, others = self._prompts_and_others(given)
        longest, limit = max(map(len, prompts)), self._config.longest
        if limit and longest + most > limit:
            raise UsageError(
                f"{longest} tokens and max_new_tokens={most} are more than the {limit} that the model takes"
            )
        answers: dict[int, Array] = {}
        for rows in by_length(prompts).values():
            own = {name: array[rows] for name, array in others.items()}
            found = self._continued(np.stack([prompts[row] for row in rows]), own, most)
            answers |= zip(rows, found, strict=True)
        result = np.full((len(prompts), max(map(len, answers.values()))), self._padding, INT64)
        for row, answer in answers.items():
            result[row, : len(answer)] = answer
        return result

    @property
    def _padding(self) -> int:
        pad = self._config.pad_token
        return next(iter(self._config.end_tokens), 0) if pad is None else pad

    def _prompts_and_others(self, given: Mapping[str, Any]) -> tuple[list[Array], dict[str, Array]]:
        """The decoder's first tokens, and what else it reads for each row."""
        own = {x.name for x in self._decoding.network.model.inputs}
        own |= {MASK} if TOKENS in own else set()
        if unknown := [key for key in given if key not in own]:
            raise DataError(
                f"generate has no use for {quoted(unknown)}: it takes {quoted(sorted(own))}"
            )
        if DECODER_TOKENS not in own:
            require_keys(given, own - {MASK})
            others = {name: np.asarray(given[name]) for name in own - {TOKENS, MASK}}
            return rows_of_tokens(TOKENS, given[TOKENS], given.get(MASK)), others
        inputs = dict(given)
        if TOKENS in inputs and MASK not in inputs:
            rows = rows_of_tokens(TOKENS, inputs[TOKENS])
            lengths = np.array([len(row) for row in rows])
            inputs[MASK] = np.arange(lengths.max()) < lengths[:, None]
            inputs[TOKENS] = np.full(inputs[MASK].shape, self._padding)
            inputs[TOKENS][inputs[MASK]] = np.concatenate(rows)
        others = self._encoder.run(inputs) if self._encoder else {}
        others |= {
            n: np.asarray(x) for n, x in inputs.items() if n in self._first.types and n != TOKENS
        }
        others |= {ENCODER_MASK: np.asarray(inputs[MASK])} if MASK in inputs else {}
        count = len(next(iter(others.values())))
        start = inputs[DECODER_TOKENS] if DECODER_TOKENS in inputs else start_token_of(self._config)
        prompts = rows_of_tokens(DECODER_TOKENS, start)
        if len(prompts) not in (1, count):
            raise DataError(
                f"'{DECODER_TOKENS}' has {len(prompts)} rows, and the other inputs {count}"
            )
        return prompts * (count // len(prompts)), others

    def _continued(self, prompt: Array, others: Mapping[str, Array], most: int) -> Array:
        """The new tokens of rows that are all as long."""
        filling, (rows, length) = Filling((), self._config), prompt.shape
        caches = {
            cache: np.zeros(filling.empty_cache(x, rows), self._first.types[x.name].dtype)  # type: ignore[arg-type]
            for x in self._folder.files[self._first_file].inputs
            if (cache := cache_read_by(x.name))
        }
        tokens, ended, graph, earlier = prompt, np.zeros(rows, bool), self._first, 0
        while tokens.shape[1] < length + most and not ended.all():
            held = {name: caches[cache] for name in graph.types if (cache := cache_read_by(name))}
            found = graph.run({**others, **held, TOKENS: tokens[:, earlier:], EARLIER: [earlier]})
            for name, array in found.items():
                # What was made of the encoder's output never changes, and comes only once.
                if (cache := cache_written_by(name)) and not (earlier and "encoder" in cache):
                    caches[cache] = array
            if caches and self._next:
                graph, earlier = self._next, tokens.shape[1]
            forced = self._config.forced_token if self._encoder and tokens.shape[1] == 1 else None
            best = found[BEST] if forced is None else forced
            tokens = np.column_stack([tokens, np.where(ended, self._padding, best)])
            ended |= np.isin(tokens[:, -1], self._config.end_tokens)
        return tokens[:, length:]
