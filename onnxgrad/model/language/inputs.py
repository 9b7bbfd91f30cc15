"""The inputs of a decoder that no user should have to give: caches, positions and switches."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from ...errors import ModelError
from ...graph.builder import Builder, Size
from ...graph.types import INT64, type_from_proto
from ...graph.values import Tensor
from .layouts import Config

TOKENS, MASK, LABELS = "input_ids", "attention_mask", "labels"
DECODER_TOKENS, DECODER_MASK = "decoder_input_ids", "decoder_attention_mask"
ENCODED, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
SWITCH, POSITIONS = "use_cache_branch", "position_ids"
_OTHERS = (SWITCH, POSITIONS, "cache_position", "num_logits_to_keep")
_PAST, _PRESENT = (re.compile(rf"{word}(_key_values)?[._](.+)") for word in ("past", "present"))


def cache_read_by(name: str) -> str | None:
    """Which cache an input is, in words that are the same for the output that renews it."""
    return found[2] if (found := _PAST.fullmatch(name)) else None


def cache_written_by(name: str) -> str | None:
    return found[2] if (found := _PRESENT.fullmatch(name)) else None


def is_filled_in(name: str) -> bool:
    return name in _OTHERS or cache_read_by(name) is not None


@dataclass(frozen=True)
class Filling:
    """Makes the inputs in `entries` for a sequence that starts here, from its tokens and mask."""

    entries: Sequence[onnx.ValueInfoProto]
    config: Config
    tokens: str = TOKENS
    mask: str = MASK
    counts_its_mask: bool = False  # it takes the mask's sum for a length, wherever the zeros are

    def __call__(self, op: Builder, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        tokens, mask = given[self.tokens], given.get(self.mask)
        made = {x.name: self.value_of(op, x, tokens, mask) for x in self.entries}
        if mask is not None and self.counts_its_mask:
            complaint = (
                f"this model takes padding only on the right, and '{self.mask}' has it elsewhere"
            )
            falls = op.slice(mask, 1, 1) <= op.slice(mask, 1, 0, -1)
            made[self.mask] = op.assume(op.checked(mask, falls, complaint), mask)
        return made

    def value_of(
        self,
        op: Builder,
        entry: onnx.ValueInfoProto,
        tokens: Tensor,
        mask: Tensor | None,
        earlier: Size = 0,
    ) -> Tensor:
        """`earlier` tokens are in the cache."""
        of, (rows, length) = type_from_proto(entry.type), op.dims(tokens)
        rank = len(of.shape or ())
        if cache_read_by(entry.name):
            return op.full(self.empty_cache(entry, rows), 0, of.dtype)
        if entry.name in (SWITCH, "num_logits_to_keep"):  # 0 keeps all
            return op.full([1] * rank, 0, of.dtype)
        if entry.name in (MASK, DECODER_MASK):
            return op.full([rows, length + earlier], 1, of.dtype)
        places = op.arange(length) + earlier
        if entry.name == POSITIONS and mask is not None:
            places = op.Max(op.CumSum(op.cast(mask, INT64), op.scalar(1)) - 1, 0)
        if entry.name == POSITIONS:  # a model for images too has three positions for each token
            leading = [size if isinstance(size, int) else 3 for size in (of.shape or ())[:-2]]
            places = op.Expand(places, op.vector([*leading, rows, length]))
        return op.cast(places, of.dtype)

    def empty_cache(self, entry: onnx.ValueInfoProto, rows: Size) -> list[Size]:
        """Its shape."""
        sizes: list[Size | None] = []
        for axis, dim in enumerate(entry.type.tensor_type.shape.dim):
            label = dim.dim_param.lower()
            if dim.dim_value > 0:
                sizes.append(dim.dim_value)
            elif "batch" in label or (axis == 0 and not label):
                heads = self.config.heads if "head" in label else 1  # as in "batch x num_heads"
                sizes.append(heads and rows * heads)
            else:
                sizes.append(self.config.head_size if re.search("dim|head", label) else 0)
        known = [size for size in sizes if size is not None]
        if not known or len(known) < len(sizes):
            raise ModelError(
                f"the file does not give all sizes of the cache '{entry.name}':"
                " keep the exporter's configuration beside it"
            )
        return known
