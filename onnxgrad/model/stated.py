"""What a checkpoint states of its models, so that no rule has to work it out again."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from .adapters.head import Head, PlacedHead
from .opened import ALONE, own_values, prefix_of
from .selection import Candidates


@dataclass(frozen=True)
class Opening:
    """How the models' files are read. A run keeps to the way that it began with."""

    is_earlier: bool = False  # whether it began in an earlier release
    reads_records: bool = True  # whether gradients stop where the exporter recorded a detach
    infers_stops: bool = True
    joins_by_values: bool = False  # see `open_language_model`


@dataclass(frozen=True)
class Stated:
    opening: Opening
    recipes: Mapping[str, Mapping[str, Any]]  # by each model's key
    tied: Mapping[str, str]
    weights: Collection[str]
    unreached: Collection[str]
    is_binding: bool  # whether the weights hold whatever the program asked for, as after unfreezing
    is_superseded: bool = False  # whether the program has chosen its weights anew since

    @staticmethod
    def of(about: Mapping[str, Any], weights: Collection[str], is_binding: bool) -> Stated:
        is_dict = isinstance(about["model"], dict)
        recipes = about["adaptation"] if is_dict else {ALONE: about["adaptation"]}
        opening, unreached = Opening(**about["rules"]), about["unreached"]
        return Stated(opening, recipes, about["tied"], weights, unreached, is_binding)

    def head(self, key: str, asked: Head) -> Head:
        """The head where the run had it, if it is the one that is asked for."""
        recipe = self.recipes.get(key, {}).get("head")
        if asked.replace or not recipe:
            return asked
        head = PlacedHead(**recipe)
        reads_the_same = head.pooling == asked.pooling and head.on in (None, asked.on)
        is_same = (head.outputs, head.mask) == (asked.outputs, asked.mask)
        return head if is_same and (head.replace or reads_the_same) else asked

    def ties(self, key: str, found: Mapping[str, str]) -> dict[str, str]:
        """Of the pairs that are `found`, those that trained apart stay apart."""
        trained = own_values(key, dict.fromkeys(self.weights)) if self.opening.is_earlier else {}
        own = {a: b.removeprefix(prefix_of(key)) for a, b in own_values(key, self.tied).items()}
        return {a: b for a, b in found.items() if a not in trained and b not in trained} | own

    def are_asked_for(
        self, asked: Collection[str], widest: Collection[str], models: Mapping[str, Candidates]
    ) -> bool:
        """Whether the program's options may have chosen these weights when the run began.

        Today they choose `asked`, and if no tensor were taken for a constant, `widest`.
        """
        later = {*self.unreached, *(p + name for p, each in models.items() for name in each.grids)}
        if not self.opening.reads_records:
            later.update(
                p + n
                for p, each in models.items()
                for n, w in each.weights.items()
                if w.looks_fixed
            )
        return set(asked) - later <= set(self.weights) <= set(widest)
