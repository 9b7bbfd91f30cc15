"""What each float output of a model holds, and the loss that fits it."""

from __future__ import annotations

import re
from typing import Any

from ...errors import UsageError
from ...files.model import Model
from ...graph.values import Tensor
from ...model.adapters.head import values_of
from ...model.adapters.last_layer import Classifier
from ...model.meanings import Kind, Meaning, meaning_of, row_axis_of

_SCORES = re.compile(r"logit|score|class|label|prob", re.I)
_FEATURES = re.compile(r"embed|hidden|feature|pool|state|latent", re.I)
_ALPHABET = re.compile(r"char(acter)?s?|charset|alphabet", re.I)


def what_outputs_hold(model: Model) -> dict[str, dict[str, Any]]:
    values = values_of(model)
    inputs, classifier = [values[entry.name] for entry in model.inputs], Classifier(model, values)
    has_alphabet = any(_ALPHABET.fullmatch(entry.key) for entry in model.proto.metadata_props)
    found = {}
    for name in model.scores:
        if not (y := values[name]).is_float or y.type.sequence or y.type.optional:
            continue
        meaning, rows = meaning_of(y), row_axis_of(y, inputs)
        has_classes = meaning.kind is not Kind.LOGITS or _are_logits(name, y, meaning, classifier)
        axis = meaning.class_axis if has_classes and y.shape else None
        # Time steps that the model derives from an image or a sound have no labels of their own,
        # which suggests CTC.
        reads_signal = all(x.is_float for x in inputs) and y.shape is not None and y.rank == 3
        is_transcript = reads_signal and (has_alphabet or bool(rows) or _has_own_steps(y, inputs))
        found[name] = {
            "holds": meaning.kind.value if has_classes else "any numbers",
            "class_axis": None if axis is None else axis % y.rank,
            "row_axis": rows,
            "loss": _loss_for(meaning, y, is_transcript) if has_classes else "mse",
        }
    return found


def _are_logits(name: str, y: Tensor, meaning: Meaning, classifier: Classifier) -> bool:
    """Guess whether an unbounded output holds class scores, by its name or its last layer.

    A regressor ends in a linear layer too, but a layer with several outputs is more often a
    classifier.
    """
    if _SCORES.search(name) or _FEATURES.search(name):
        return bool(_SCORES.search(name))
    try:
        layer = classifier.layer_of(name)
    except UsageError:
        return False
    return layer.classes > 1 and meaning.class_axis is not None and y.shape is not None


def _has_own_steps(y: Tensor, inputs: list[Tensor]) -> bool:
    steps = (y.shape or ())[1]
    return not isinstance(steps, int) and all(steps not in (x.shape or ()) for x in inputs)


def _loss_for(meaning: Meaning, y: Tensor, is_transcript: bool) -> str:
    if meaning.kind is Kind.MIXED:
        return "mse"
    is_one_score = y.shape is not None and (y.rank < 2 or y.shape[meaning.class_axis or -1] == 1)
    if is_one_score or (meaning.kind is not Kind.LOGITS and not meaning.adds_up):
        return "bce"
    return "ctc" if is_transcript else "cross_entropy"
