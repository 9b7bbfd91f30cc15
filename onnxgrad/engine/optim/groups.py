"""Which optimizer each weight gets from the groups, and which weights are updated alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ...errors import notify
from ...graph.names import quoted, select
from .optimizers import Optimizer
from .update import Update


class Cohort(NamedTuple):
    """Weights with the same options, that began to train at the same time."""

    update: Update
    weights: list[str]


def optimizers_by_weight(
    optimizer: Optimizer, known: Mapping[str, str], trained: Collection[str], quiet: bool
) -> dict[str, Optimizer]:
    """The optimizer of each trained weight. A later group overrides an earlier one.

    `known` maps every weight's name and alias to its name.
    """
    options: dict[str, dict[str, Any]] = defaultdict(dict)
    for patterns, own in optimizer.overrides:
        found = select(patterns, known, "weight")
        if not quiet and not any(name in trained for name in found):
            notify(f"the group {quoted(patterns)} has no effect until one of its weights trains")
        for name in found:
            options[name].update(own)
    # Those of frozen weights are made too, so that a bad mix is refused before any training.
    each = {name: optimizer.with_options(own) for name, own in options.items()}
    plain = optimizer.with_options({})
    return {name: each.get(name, plain) for name in trained}


def cohorts_of(
    update: Update, optimizers: Mapping[str, Optimizer], started: Mapping[str, int]
) -> list[Cohort]:
    cohorts: list[Cohort] = []
    for name, optimizer in optimizers.items():
        own = replace(update, optimizer=optimizer, start=started.get(name, 0))
        alike = next((cohort for cohort in cohorts if cohort.update == own), None)
        if alike:
            alike.weights.append(name)
        else:
            cohorts.append(Cohort(own, [name]))
    return cohorts
