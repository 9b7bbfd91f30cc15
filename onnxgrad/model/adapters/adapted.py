"""A user's model with a head and adapters added, and the way back to a file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ...errors import DataError, UsageError, notify
from ...files.model import Model
from ...graph.names import as_list, quoted
from ...graph.stored import Stored
from ...graph.types import Array
from ..weights.copies import with_copies_undone
from ..weights.own_parameters import with_own_parameters
from .head import Head, Headed, PlacedHead, add_head, placed, recipe_of
from .lora import (
    Adapter,
    LayerNames,
    LoRA,
    initial_values,
    layer_names,
    plan_adapters,
    select_layers,
    with_adapters,
)
from .new_last_layer import replace_head

# In a recipe: what was done to the user's file, besides adding a head and adapters.
RESTORED, COPIES_UNDONE = "restored", "copies_undone"
_IN_SUBGRAPHS, _ALSO_ADAPTED = "subgraphs", "also_adapted"


@dataclass(frozen=True)
class Adapted:
    base: Model  # with the head, but without adapters
    working: Model  # what is trained
    adapters: list[Adapter]
    new_weights: list[str]
    head_output: str | None
    recipe: dict[str, Any]  # what it takes to build this again from the user's file

    def with_values(self, values: Mapping[str, Array]) -> Adapted:
        """Other values for some of the stored tensors, each in the type that the file had."""

        def changed(model: Model) -> Model:
            own = {name: array for name, array in values.items() if name in model.stored}
            return model.with_values(
                {n: Stored.of(_in_type(n, x, model.stored[n])) for n, x in own.items()}
            )

        return (
            replace(self, base=changed(self.base), working=changed(self.working))
            if values
            else self
        )

    def without_data(self, names: list[str]) -> Adapted:
        """Let go of tensors whose values the trainer now holds."""
        held = {name: self.working.stored[name] for name in names if name in self.working.indices}
        return self.with_values(
            {n: np.broadcast_to(np.zeros((), s.dtype), s.shape) for n, s in held.items()}
        )

    def with_trained(self, trained: Mapping[str, Array]) -> Model:
        """The user's graph with these values, each in the type that the file had."""
        model, separate, values = self.merged(trained)
        return with_adapters(model, separate, values) if separate else model

    def merged(self, trained: Mapping[str, Array]) -> tuple[Model, list[Adapter], dict[str, Array]]:
        """Merge the adapters into their weights, where that is possible.

        Returns the merged model, the adapters that could not be merged, and all values.
        """
        stored = self.working.stored
        values = {name: stored[name].numpy() for name in self.new_weights} | dict(trained)
        for adapter in self.adapters:
            if adapter.mergeable:
                weight = values.get(adapter.weight, stored[adapter.weight].numpy())
                values[adapter.weight] = adapter.merged(weight, values)
        typed = {name: _in_type(name, array, stored[name]) for name, array in values.items()}
        model = self.base.with_values(
            {n: Stored.of(a) for n, a in typed.items() if n in self.base.stored}
        )
        return model, [adapter for adapter in self.adapters if not adapter.mergeable], typed


def _in_type(name: str, array: Array, like: Stored) -> Array:
    with np.errstate(over="ignore"):
        narrow = array.astype(like.dtype, copy=False)
    if narrow is not array and (np.isinf(narrow) & ~np.isinf(array)).any():
        raise DataError(f"the trained '{name}' is too large for {like.dtype}, the model's type")
    return narrow


def prepared(model: Model, stated: Mapping[str, Any] | None) -> tuple[Model, dict[str, bool]]:
    """With what the exporter merged or copied as in the source, and the recipe's marks for that."""
    marks: dict[str, bool] = {}
    for mark, change in ((RESTORED, with_own_parameters), (COPIES_UNDONE, with_copies_undone)):
        changed = change(model) if stated is None or stated.get(mark) else model
        marks |= {} if changed is model else {mark: True}
        model = changed
    return model, marks


def reaches_subgraphs(stated: Mapping[str, Any] | None) -> bool:
    return stated is None or bool(stated.get(_IN_SUBGRAPHS))


def adapt(
    model: Model, asked: Head | None, lora: LoRA | None, seed: int, stated: Mapping[str, Any] | None
) -> Adapted:
    """The adapters go where the `stated` recipe of a checkpoint or an export has them."""
    head, in_subgraphs = None if asked is None else placed(model, asked), reaches_subgraphs(stated)
    recipe: dict[str, Any] = {"head": head and recipe_of(head), "lora": lora and asdict(lora)}
    if lora and stated and (also := stated.get(_ALSO_ADAPTED)):
        recipe[_ALSO_ADAPTED], lora = also, replace(lora, targets=[*as_list(lora.targets), *also])
    if head is None and lora is None:
        return Adapted(model, model, [], [], None, recipe)
    adapters, arrays, headed = [], {}, None
    if head and head.replace:  # nodes go and come, so adapters are planned afterwards
        headed = replace_head(model, head, seed)
        lora = lora and _beside_head(lora, model, headed, in_subgraphs)
        model = headed.model
    if lora is not None:
        adapters = plan_adapters(model, lora, in_subgraphs)
        arrays = initial_values(adapters, lora.rank, seed)
    if any(p.last_node >= len(model.proto.graph.node) for a in adapters for p in a.products):
        recipe[_IN_SUBGRAPHS] = True
    if head and not head.replace:
        headed = add_head(model, head, seed)
    base = headed.model if headed else model
    working = with_adapters(base, adapters, arrays) if adapters else base
    new_weights = [*arrays, *(headed.weights if headed else ())]
    return Adapted(base, working, adapters, new_weights, headed.output if headed else None, recipe)


def _beside_head(lora: LoRA, old: Model, headed: Headed, in_subgraphs: bool) -> LoRA:
    """The same LoRA with its targets resolved to names, leaving out the new head's layer."""
    known = LayerNames(
        *(
            {text: name for text, name in kind.items() if name not in headed.weights}
            for kind in layer_names(headed.model, in_subgraphs)
        )
    )
    before = layer_names(old, in_subgraphs)
    replaced = {*before.matrices, *before.kernels} - {*known.matrices, *known.kernels}
    targets = as_list(lora.targets)
    if lost := [each for each in targets if each in replaced]:
        told = f"{quoted(lost)} takes no adapter, since the head replaces that layer"
        if len(lost) == len(targets):
            raise UsageError(told)
        notify(told)  # of a dict of models, a glob comes here as the names that it matched
    left = [each for each in targets if each not in replaced]
    return replace(lora, targets=select_layers(left, {"": known}))


def adapt_again(model: Model, recipe: Mapping[str, Any]) -> Adapted:
    head, lora = recipe.get("head"), recipe.get("lora")
    options = head and PlacedHead(**head), lora and LoRA(**lora)
    return adapt(prepared(model, recipe)[0], *options, 0, recipe)
