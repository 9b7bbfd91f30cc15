"""Cases where an exported file may train differently from the program that it came from."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...errors import ModelError, notify
from ...files.model import Model
from ...graph.names import quoted
from .aliases import is_anonymous
from .copies import copies_in
from .defaults import Weight
from .merged_calls import find_merges, parameters_of
from .own_parameters import still_merged
from .records import Records

_SUM = re.compile(r"(add|sub)(_\d+)?")


class Doubt(NamedTuple):
    text: str
    wrong_for: Sequence[
        str
    ] = ()  # the weights that would train wrongly. None: the file cannot tell


def doubts_about(model: Model, trained: Mapping[str, Weight]) -> Iterator[Doubt]:
    """`trained` has no tied copies."""
    records = Records(model)
    merged = {name: lost for name, lost in still_merged(model).items() if name in trained}
    missing = list(dict.fromkeys(x for lost in merged.values() for x in lost))
    if merged:
        yield Doubt(
            f"the exporter stored {quoted(missing, 3)} as copies of weights of equal value, and they"
            " would stay equal in training: export again after one step of training",
            list(merged),
        )
    twins, kept = _twins(records, trained)
    if twins := [name for name in twins if name not in missing]:
        yield Doubt(
            f"the exporter merged two calls of a layer, and the file lacks {quoted(twins, 3)}."
            " Unless the program leaves them unused, they are stored as copies of weights of equal"
            " value, and would stay equal in training: export with optimize=False",
            kept,
        )
    if pairs := list(_rearranged(records, trained)):
        yield Doubt(
            f"{quoted(pairs[0])} seem to be one parameter that the exporter stored twice"
            + (f", as do {len(pairs) - 1} more pairs" if pairs[1:] else "")
            + ". They would train apart: export with do_constant_folding=False, or with"
            " optimize=False where dynamo=True",
            [name for pair in pairs for name in pair],
        )
    if constrained := list(_constrained(records, trained)):
        named = [records.parameters(name)[0] for name in constrained]
        yield Doubt(
            f"the exporter stored {quoted(named, 3)} already masked or rounded, and the"
            " result would train free of that: export with optimize=False",
            constrained,
        )
    if shared := [copy for copy, of in copies_in(model).items() if of in trained]:
        yield Doubt(
            f"{quoted(shared, 3)} and the weights of other layers are one tensor in the file, and"
            " train as one. If they only start alike, export again after one step of training"
        )
    if padded := [] if records.calls else list(_padded(model, trained)):
        yield Doubt(
            f"{quoted(padded, 3)} has a row of zeros, like an embedding with padding_idx. The file"
            " does not record that, so the row trains wherever the loss depends on it: export"
            " with dynamo=True to keep it fixed"
        )


def settle_doubts(model: Model, trained: Mapping[str, Weight], named: Collection[str]) -> None:
    """Issue a notice or raise for each doubt. A weight that the user has `named` is exempt."""
    for text, wrong_for in doubts_about(model, trained):
        if not wrong_for:
            notify(text)
        elif unnamed := [name for name in dict.fromkeys(wrong_for) if name not in named]:
            raise ModelError(
                f"{text}. Or leave {quoted(unnamed)} as it is with `freeze` (--freeze), or name it"
                " exactly in `train` (--train), beside '*', to train it as it is stored"
            )


def _twins(records: Records, trained: Mapping[str, Weight]) -> tuple[list[str], list[str]]:
    """The parameters that were lost when the exporter merged two equal branches on one input.

    Returns those, and the weights that now serve for both branches.
    """
    named = {name for call in records.calls for name in call.arguments} | records.values.keys()
    missing = [
        name
        for argument, name in records.state.items()
        if records.kinds[name] == "PARAMETER" and argument not in named
    ]
    if not missing:
        return [], []
    merged = {name for merge in find_merges(records) for name in parameters_of(merge, records)}
    kept = {name: own for name in trained for own in records.parameters(name) if own in merged}
    roles = {name.rpartition(".")[2] for name in kept.values()}
    return [name for name in missing if name.rpartition(".")[2] in roles], list(kept)


def _constrained(records: Records, trained: Mapping[str, Weight]) -> Iterator[str]:
    """The weights that were folded from a parameter and a mask or a straight-through rounding."""
    for name in trained:
        if not records.parameters(name) or name not in records.folded:
            continue
        steps = records.folded[name]
        masked = any("mask" in x and records.kinds[x] != "PARAMETER" for x in records.sources(name))
        # One that is merely detached is stopped where it is read.
        rounded = any(x.startswith("detach") for x in steps) and any(map(_SUM.fullmatch, steps))
        if masked or rounded:
            yield name


def _rearranged(records: Records, trained: Mapping[str, Weight]) -> Iterator[tuple[str, str]]:
    """Pairs of weights that seem to be one parameter, stored twice in different orders."""
    groups: dict[object, list[str]] = {}
    for name, weight in trained.items():
        keys: list[object] = [*records.parameters(name)]
        if not records.kinds and records.model.proto.producer_name == "pytorch":
            values = weight.stored.numpy()
            if values.size > 3 and len(np.unique(values.flat[:64])) > 3:
                keys = [(values.size, float(values.min()), float(values.max()))]
        for key in keys:
            groups.setdefault(key, []).append(name)
    for key, names in groups.items():
        for a, b in itertools.combinations(names, 2):
            if key in (a, b):
                yield a, b
            elif isinstance(key, str) or is_anonymous(a) or is_anonymous(b):
                # Parts of one parameter, such as a packed projection's, may well train apart.
                x, y = (trained[name].stored.numpy() for name in (a, b))
                if not isinstance(key, str) and np.array_equal(x, y):
                    continue  # an exporter stores one parameter only once in one order
                x, y = np.unique(x), np.unique(y)
                fewest = min(x.size, y.size)
                same = x.dtype.itemsize > 2 or x.size == y.size  # half floats repeat by chance
                if same and fewest > 3 and np.intersect1d(x, y).size == fewest:
                    yield a, b


def _padded(model: Model, trained: Mapping[str, Weight]) -> Iterator[str]:
    for name, weight in trained.items() if model.proto.producer_name == "pytorch" else ():
        looked_up = any(
            node.op_type == "Gather" and position == 0 and node.operands[1].const is None
            for node, position in weight.uses
        )
        if looked_up and len(weight.stored.shape) == 2 and weight.stored.shape[0] > 2:
            table = weight.stored.numpy()
            if np.count_nonzero(~table[table[:, 0] == 0].any(axis=1)) == 1:
                yield name
