"""What a trainer was asked to make of its models, and the head and adapters that each gets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..errors import UsageError
from ..files.model import Model
from ..graph.names import Patterns, quoted
from .adapters.adapted import Adapted, adapt, prepared, reaches_subgraphs
from .adapters.head import Head
from .adapters.lora import LoRA, layer_names, select_layers
from .opened import (
    ALONE,
    LANGUAGE,
    ModelsLike,
    Opened,
    own_values,
    prefix_of,
)
from .stated import Opening, Stated
from .weights.detaches import StopGradient


@dataclass(frozen=True)
class Request:
    """What the user asked for. It is kept, so that the models can be made again from the files."""

    given: ModelsLike
    head: Head | None
    lora: LoRA | None
    train: Patterns | None
    freeze: Patterns | None
    tie_embeddings: bool
    training_mode: bool | None
    seed: int
    stop_gradient: StopGradient
    as_language_model: bool
    stated: Stated | None = None  # by the checkpoint that the run goes on from

    @property
    def opening(self) -> Opening:
        return self.stated.opening if self.stated else Opening()

    def recipe(self, key: str) -> Mapping[str, Any] | None:
        return self.stated.recipes.get(key, {}) if self.stated else None


class Additions:
    """Each model with its share of the head and the adapters that were asked for."""

    def __init__(self, request: Request, opened: Mapping[str, Opened]) -> None:
        self._request, self._models, self._marks = request, dict[str, Model](), {}
        for key, each in opened.items():
            self._models[key], self._marks[key] = (
                (each.model, {LANGUAGE: True})
                if each.folder
                else prepared(each.model, request.recipe(key))
            )
        self._heads = _heads(self._models, request.head)
        if any(opened[key].folder for key in self._heads):
            raise UsageError(
                "a language model's runtime has no use for a head: to add one, give the decoder's"
                " file and a loss other than next_token"
            )
        self._loras = _loras(self._models, request)

    def __getitem__(self, key: str) -> Adapted:
        return self._adapted(key, self._loras.get(key))

    def without_adapters(self, key: str) -> Adapted:
        return self._adapted(key, None)

    def _adapted(self, key: str, lora: LoRA | None) -> Adapted:
        request, head = self._request, self._heads.get(key)
        head = request.stated.head(key, head) if head and request.stated else head
        own = adapt(self._models[key], head, lora, request.seed, request.recipe(key))
        return replace(own, recipe=own.recipe | self._marks[key])


def _heads(sources: Mapping[str, Model], head: Head | None) -> dict[str, Head]:
    if head is None or ALONE in sources:
        return {ALONE: head} if head else {}
    key, _, value = (head.on or "").partition("/")
    if key not in sources:
        raise UsageError(
            f"say which model gets the head, as in on='{next(iter(sources))}' or on='<key>/<value>':"
            f" the keys are {quoted(sources)}"
        )
    return {key: replace(head, on=value or None)}


def _loras(sources: Mapping[str, Model], request: Request) -> dict[str, LoRA]:
    lora = request.lora
    if lora is None or ALONE in sources:
        return {ALONE: lora} if lora else {}
    each = {
        prefix_of(key): layer_names(model, reaches_subgraphs(request.recipe(key)))
        for key, model in sources.items()
    }
    found = dict.fromkeys(select_layers(lora.targets, each))
    return {
        key: replace(lora, targets=list(own)) for key in sources if (own := own_values(key, found))
    }
