"""The objective `next_token`, with the meaning that transformers gives to `labels`."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from ..convert.exporter import Interface
from ..errors import ModelError, UsageError
from ..graph.builder import Builder
from ..graph.names import quoted
from ..graph.types import INT64, Array, Type, type_from_proto, unknown_shape
from ..graph.values import Tensor
from ..model.language.fitness import why_unfit
from ..model.language.inputs import DECODER_TOKENS, LABELS, MASK, POSITIONS, TOKENS, Filling
from ..model.language.layouts import Config
from ..model.networks import Network, master_dtype
from .attacher import Labels, share_right
from .batch import RowAxis
from .calls import CallableModel
from .losses import cross_entropy
from .named import NEXT_TOKEN, Loss
from .objective import LOSS, Objective, split_into_terms
from .recorder import Recorder
from .row_weights import FIRST, SAMPLE_WEIGHT, RowWeights


def trace_next_token(
    network: Network, config: Config, loss: Loss, weighed: Mapping[str, RowAxis] | None = None
) -> Objective:
    op, key = Recorder(master_dtype([network])), loss.target or LABELS
    if loss.class_axis not in (None, -1):
        raise UsageError(f"{NEXT_TOKEN} takes no class_axis")
    if reason := why_unfit(network.model, loss.on):
        raise ModelError(f"{NEXT_TOKEN} cannot train it, since {reason}")
    declared = {x.name: type_from_proto(x.type) for x in network.model.inputs}
    has_encoder = declared.pop(DECODER_TOKENS, None) is not None
    # Each batch is checked for sizes that the file fixes. Tokens may come as any integers.
    types = {name: of for name, of in declared.items() if has_encoder or name not in (TOKENS, MASK)}
    own = [key] if has_encoder else [TOKENS, MASK, key]
    types = types | dict.fromkeys(own, Type(INT64, unknown_shape(2)))
    batch = {name: op.placeholder(of.with_fresh_symbols(), name) for name, of in types.items()}
    with op.named("loss"):
        if has_encoder:
            targets = _without_a_start(op, batch[key], config, loss.ignore_index)
            given = batch | {DECODER_TOKENS: _after_a_start(op, targets, config, loss.ignore_index)}
        else:
            given, targets = _padded_on_the_right(op, batch, key, loss.ignore_index)
        called = CallableModel(op, "", network, None)
        result = called(**{x.name: given[x.name] for x in network.model.inputs})
        logits = result[loss.on or ("logits" if "logits" in result else next(iter(result)))]
        if logits.shape is None:
            logits = op.reshape(logits, op.Reshape(op.Shape(logits), [3]))
        if logits.rank != 3:
            raise ModelError(
                f"{NEXT_TOKEN} needs logits for each token, not of shape {logits.shape}"
            )
        if weighed is None:
            mean = cross_entropy(logits, targets, **loss.options, class_axis=-1)
        else:
            weights = RowWeights(op, batch, weighed, master_dtype([network]))
            each = cross_entropy(logits, targets, **loss.options, class_axis=-1, reduction="none")
            mean, batch[SAMPLE_WEIGHT] = (
                weights.of_labels(each, targets, loss, FIRST),
                weights.input,
            )
        mean *= loss.weight
        accuracy = share_right(op, logits, targets, loss.ignore_index)
    objective = split_into_terms(op, Interface(batch), {LOSS: mean})
    classes = (logits.shape or ())[-1]
    objective.labels = [
        Labels(key, classes if isinstance(classes, int) else None, loss.ignore_index)
    ]
    objective.evaluated_only = {"accuracy": [accuracy]}
    objective.built_in = objective.rows_are_sequences = True
    return objective


def _padded_on_the_right(
    op: Builder, batch: Mapping[str, Tensor], key: str, ignore_index: int
) -> tuple[dict[str, Tensor], Tensor]:
    """The inputs with each row's tokens first, and the label that each position must predict.

    Some decoders take no positions, or only count their mask, and would misread other padding.
    """
    tokens, shape = batch[TOKENS], op.Shape(batch[TOKENS])
    mask, labels = (
        op.assume(
            op.with_shape_checked(batch[n], shape, f"'{n}' does not have the shape of '{TOKENS}'"),
            tokens,
        )
        for n in (MASK, key)
    )
    mask = op.checked(mask, (mask >= 0) & (mask <= 1), f"'{MASK}' must hold only 0 and 1")
    places, length = op.arange(op.dim(tokens, 1)), op.vector([op.dim(tokens, 1)])
    order = op.emit("TopK", (1 - mask) * length + places, length, axis=1, largest=0, outputs=2)[1]

    def moved(x: Tensor) -> Tensor:
        return op.assume(op.GatherElements(x, order, axis=1), tokens)

    mask, labels = moved(mask), moved(labels)
    fair = op.Equal(labels, ignore_index) | (mask > 0) | op.Equal(order, places)
    complaint = f"'{key}' has a label on padding that comes before a token: make it {ignore_index}"
    labels = op.checked(labels, fair, complaint)
    given = {n: moved(x) if len(x.shape or ()) == 2 else x for n, x in batch.items() if n != key}
    given[TOKENS] = op.checked(given[TOKENS], given[TOKENS] >= 0, f"'{TOKENS}' cannot be negative")
    # A row that is all padding has nothing to attend to, so it gets one token.
    given[MASK] = op.Max(mask, op.cast(op.Equal(places, 0), INT64))
    given |= {name: op.assume(given[name], tokens) for name in (TOKENS, MASK)}
    targets = op.Pad(op.slice(labels, 1, 1), [0, 0, 0, 1], ignore_index)
    return given, op.assume(targets, tokens)


def _without_a_start(op: Builder, labels: Tensor, config: Config, ignore_index: int) -> Tensor:
    """Whisper's tokenizer begins a text with the start token, which the decoder is given anyway."""
    if config.starts_with_last_label or config.start_token in (None, config.forced_token):
        return labels
    later = op.assume(op.Pad(op.slice(labels, 1, 1), [0, 0, 0, 1], ignore_index), labels)
    # BART starts with its end token, and that alone is the label of an empty answer.
    starts = op.Equal(op.slice(labels, 1, 0, 1), start_token_of(config))
    starts &= ~op.Equal(op.slice(later, 1, 0, 1), ignore_index)
    return op.assume(op.Where(starts, later, labels), labels)


def _after_a_start(op: Builder, labels: Tensor, config: Config, ignore_index: int) -> Tensor:
    """The decoder's inputs: a start token, and then each label but the last."""
    pad = config.pad_token or 0
    tokens = op.Where(op.Equal(labels, ignore_index), pad, labels)
    if config.starts_with_last_label:
        last = op.sum(op.cast(~op.Equal(tokens, pad), INT64), [1], keepdims=True) - 1
        start = op.GatherElements(tokens, last, axis=1)
    else:
        start = op.full([op.dim(labels, 0), 1], start_token_of(config), INT64)
    return op.assume(op.Concat(start, op.slice(tokens, 1, 0, -1), axis=1), labels)


def start_token_of(config: Config) -> int:
    if config.start_token is None:
        raise ModelError(
            "a decoder with an encoder needs decoder_start_token_id: it is not in config.json,"
            f" or that file is missing. `generate` also takes '{DECODER_TOKENS}' to start from"
        )
    return config.start_token


def default_arrays(
    network: Network, loss: Loss
) -> dict[str, Callable[[Mapping[str, Array]], Array]]:
    """What stands in for each key that a batch may lack, in the order to make them in."""
    inputs = [x.name for x in network.model.inputs]
    made: dict[str, Callable[[Mapping[str, Array]], Array]] = {}
    if TOKENS in inputs and (MASK in inputs or DECODER_TOKENS not in inputs):
        made[MASK] = lambda given: np.ones(given[TOKENS].shape, INT64)
    if DECODER_TOKENS not in inputs:
        made[loss.target or LABELS] = lambda given: _own_tokens(given, loss.ignore_index)
    return made


def _own_tokens(given: Mapping[str, Array], ignore_index: int) -> Array:
    tokens, mask = given[TOKENS], given[MASK]
    if tokens.shape != mask.shape or tokens.dtype.kind not in "iuf":
        return tokens  # the batch is refused for that
    return np.where(mask != 0, tokens, np.int64(ignore_index))


def count_tokens(batch: Mapping[str, Array]) -> int:
    """Those that are not padding. Where the input is sound or pictures, the labels."""
    labels = [array for name, array in batch.items() if name != SAMPLE_WEIGHT][-1]
    return int(np.count_nonzero(batch.get(MASK, labels >= 0)))


def refused_keys(network: Network) -> dict[str, str]:
    """The inputs of a language model's file that are filled in, and so cannot be given."""
    filling = network.model.other_inputs
    if not isinstance(filling, Filling):
        return {}
    own = [x.name for x in filling.entries]
    why = f"that input is made from {quoted([TOKENS, MASK, LABELS])}"
    return dict.fromkeys([*own, DECODER_TOKENS, POSITIONS], why)
