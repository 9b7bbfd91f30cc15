"""Checking the values that a user gives for weights and their gradients."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import DataError, UsageError
from ..graph.names import nearest, quoted, spellings
from ..graph.types import Array, Type
from ..model.models import Models
from ..runtime.feeds import conform
from .state import BufferLayout


def checked_weights(
    given: Mapping[str, Any], models: Models, current: Mapping[str, Array]
) -> dict[str, Array]:
    """The values under the state's own names. A tied copy sets its table."""
    tied, values = models.tied, dict[str, Array]()
    known = spellings([*current, *tied], _aliases(models))
    for text, value in given.items():
        if text not in known:
            raise UsageError(
                f"'{text}' is not a weight that trains; nearest: {quoted(nearest(text, known))}"
            )
        name = tied.get(known[text], known[text])
        like = current[name].T if known[text] in tied else current[name]
        array = np.array(conform(text, value, Type(like.dtype, like.shape)))
        array = array.T if known[text] in tied else array
        if not np.isfinite(array).all():
            raise DataError(f"'{text}' holds NaN or infinity")
        if not np.array_equal(values.setdefault(name, array), array):
            raise DataError(
                f"'{text}' is one weight with '{name}', and they were given different values"
            )
    return values


def checked_gradients(given: Any, models: Models, layout: BufferLayout) -> dict[str, Array]:
    """One for each weight that trains. A missing one is no zero, since momentum would move it."""
    if not isinstance(given, Mapping):
        raise UsageError("apply_gradients takes a dict from names to arrays, as `gradients` gives")
    known, gradients = spellings(layout.shapes, _aliases(models)), {}
    for text, value in given.items():
        if text in models.tied:
            raise UsageError(
                f"'{text}' is tied to '{models.tied[text]}', whose gradient serves both"
            )
        if text not in known:
            near = quoted(nearest(str(text), known))
            raise UsageError(f"'{text}' is not a weight that trains; nearest: {near}")
        if (name := known[text]) in gradients:
            raise UsageError(f"the gradient of '{name}' was given twice")
        gradients[name] = conform(text, value, Type(layout.dtype, layout.shapes[name]))
    if missing := [name for name in layout.shapes if name not in gradients]:
        raise UsageError(
            f"there is no gradient for {quoted(missing)}: give zeros, or freeze with set_trainable"
        )
    return gradients


def _aliases(models: Models) -> dict[str, str]:
    networks = models.networks.values()
    return {n.prefix + a: n.prefix + b for n in networks for a, b in n.aliases.items()}
