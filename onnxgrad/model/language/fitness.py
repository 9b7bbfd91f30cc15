"""Whether a graph is a decoder that can learn to predict the next token."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...errors import RunError
from ...files.model import Model
from ...graph.types import type_from_proto
from ...runtime.session import Session
from .inputs import DECODER_TOKENS, MASK, POSITIONS, TOKENS, Filling, cache_read_by

_TRIED_LENGTH = 4


def why_unfit(model: Model, output: str | None = None) -> str | None:
    """For a joined graph. `output` is the one that the user has named as the logits."""
    entries = {y.name: y for y in model.proto.graph.output}
    name = output or ("logits" if "logits" in entries else next(iter(entries)))
    if output is None and "hidden_state" in name:
        return f"the model gives '{name}' and no logits: export it with its output layer"
    if name not in entries:
        return None
    shape = type_from_proto(entries[name].type).shape
    if shape is not None and (len(shape) != 3 or shape[1] == 1):
        return f"'{name}' does not hold logits for each token: export a decoder that gives them all"
    if _looks_ahead(model, name):
        return "the model is not causal: each position sees the tokens after it, as in an encoder"
    return None


def _looks_ahead(model: Model, output: str) -> bool:
    """A cache shows that it does not. Without one, only trying tells."""
    filled = model.other_inputs.entries if isinstance(model.other_inputs, Filling) else []
    entries = [*model.inputs, *filled]
    if any(cache_read_by(x.name) or x.name == DECODER_TOKENS for x in entries):
        return False
    feeds = {}
    for entry in entries:
        of = type_from_proto(entry.type)
        sizes = zip(of.shape or (), (1, _TRIED_LENGTH), strict=False)
        shape = [own if isinstance(own, int) else tried for own, tried in sizes]
        counts = entry.name in (TOKENS, POSITIONS) and shape
        values = np.arange(shape[-1]) % _TRIED_LENGTH if counts else int(entry.name == MASK)
        feeds[entry.name] = np.broadcast_to(values, shape).astype(of.dtype)
    if TOKENS not in feeds or feeds[TOKENS].ndim != 2:
        return False
    changed = feeds[TOKENS].copy()
    changed[:, 1:] += _TRIED_LENGTH
    proto = model.copy_of_proto()
    proto.graph.input.extend(filled)
    try:
        session = Session(replace(model, proto=proto), threads=1)
        a, b = (session.run(each, [output])[output] for each in (feeds, feeds | {TOKENS: changed}))
    except RunError:
        return False
    moved = np.abs(a.astype(np.float64) - b)
    # Such layers round all tokens with one scale, through which a little leaks back.
    is_rounded = any(node.op_type.startswith("DynamicQuantize") for node in model.nodes)
    return bool(moved[:, 0].max() > (0.15 if is_rounded else 1e-3) * moved.max())
