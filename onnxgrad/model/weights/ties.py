"""Tied weights: a matrix that the exporter stored a second time, transposed."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...errors import notify
from ...graph.stored import Stored
from ...graph.types import Array
from .aliases import is_anonymous
from .defaults import Weight


def find_tied_copies(weights: Mapping[str, Weight]) -> dict[str, str]:
    """Maps each transposed copy to the matrix that trains for both."""
    tied = {
        copy: table
        for copy, table in find_tied_embeddings(weights).items()
        if not _recorded_apart(weights[copy], weights[table])
    }
    earlier: dict[object, list[Weight]] = {}
    free = (w for w in weights.values() if len(w.stored.shape) == 2 and not w.frozen)
    # A named matrix is the original, so those come first.
    for weight in sorted(free, key=_is_folded):
        if weight.name in tied or not weight.stored.size:
            continue
        values = weight.stored.numpy()
        alike = earlier.get((values.shape[::-1], values[:8, 0].tobytes()), ())
        table = next((each for each in alike if _is_copy(weight, each)), None)
        if table is None or weight.name in tied.values():
            earlier.setdefault((values.shape, values[0, :8].tobytes()), []).append(weight)
        else:
            tied[weight.name] = table.name
            _notify_if_in_doubt(weight, table)
    return tied


def _recorded_apart(copy: Weight, table: Weight) -> bool:
    return bool(copy.parameters and table.parameters) and copy.parameters != table.parameters


def _notify_if_in_doubt(copy: Weight, table: Weight) -> None:
    """Issue a notice if two unnamed matrices of different modules are tied by value alone."""
    modules = {use.node.name.rpartition("/")[0] for use in (*copy.uses, *table.uses)}
    if not copy.parameters and is_anonymous(table.name) and len(modules) > 1 and all(modules):
        notify(
            f"'{copy.alias}' is the transpose of '{table.alias}', so they stay tied."
            " If they only start alike, pass tie_embeddings=False (--untie)"
        )


def _is_folded(weight: Weight) -> bool:
    return weight.parameters != (weight.name,) if weight.parameters else is_anonymous(weight.name)


def _is_copy(copy: Weight, table: Weight) -> bool:
    """Whether `copy` is an exporter's transpose of `table`, and not a parameter that equals it."""
    if not _is_folded(copy) or copy.parameters != table.parameters:
        return False
    if not copy.parameters and np.array_equal(copy.stored.numpy(), table.stored.numpy()):
        return False
    return _is_transpose(copy.stored, table.stored)


def find_tied_embeddings(weights: Mapping[str, Weight]) -> dict[str, str]:
    """Maps each transposed copy of an embedding table to the table."""
    matrices = [weight for weight in weights.values() if len(weight.stored.shape) == 2]
    tables = [w for w in matrices if any(use.node.op_type == "Gather" for use in w.uses)]
    return {
        copy.name: table.name
        for table in tables
        for copy in matrices
        if all(use.node.op_type != "Gather" for use in copy.uses)
        and _is_transpose(copy.stored, table.stored)
    }


def _is_transpose(copy: Stored, table: Stored) -> bool:
    if copy.shape != table.shape[::-1] or copy.dtype != table.dtype or not table.size:
        return False
    a, b = copy.numpy().T, table.numpy()
    return np.array_equal(a[-1], b[-1]) and np.array_equal(a, b) and bool((b != b.flat[0]).any())


def with_tied_copies(values: Mapping[str, Array], tied: Mapping[str, str]) -> dict[str, Array]:
    return {**values, **{copy: values[table].T for copy, table in tied.items() if table in values}}
