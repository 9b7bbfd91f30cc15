"""A new linear layer on top of a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import onnx

from ..autodiff.backward import Engine
from ..autodiff.rewriting import rewrites_of
from ..convert.exporting import interface_of
from ..convert.importing import Importer
from ..errors import UsageError
from ..files.editing import Surgery
from ..files.model import Model
from ..graph.builder import Builder
from ..graph.names import matches, quoted, spellings
from ..graph.types import code_of
from ..graph.values import Tensor

_POOLINGS = ("mean", "max", "first", "none")


@dataclass(frozen=True)
class Head:
    """A linear layer with `outputs` outputs, on the first float output or the value `on`.

    Rank 3 is read as [batch, tokens, features], and higher ranks as [batch, features, ...].
    `pooling` reduces the other axes, skipping the tokens where the input `mask` is zero
    (default: `attention_mask`, if there is one). With `none`, the layer acts on the last axis.

    With `replace`, it takes the place of the linear layer that makes the output, whose name stays.
    See docs/transfer.md.
    """

    outputs: int
    on: str | None = None
    pooling: str = "mean"
    mask: str | None = None
    replace: bool = False

    def __post_init__(self) -> None:
        if self.outputs < 1 or self.pooling not in _POOLINGS:
            raise UsageError(f"a head has at least one output, and a pooling from {_POOLINGS}")
        if self.replace and (self.pooling != "mean" or self.mask is not None):
            raise UsageError(
                "a head that replaces the last layer reads what that layer read, so it has no use"
                " for a pooling or a mask"
            )


@dataclass(frozen=True)
class Headed:
    model: Model
    output: str
    weights: list[str]


def recipe_of(head: Head) -> dict[str, Any]:
    """Checkpoints from before there was `replace` have to match."""
    recipe = asdict(head)
    return recipe | {"replace": True} if recipe.pop("replace") else recipe


def values_of(model: Model) -> Mapping[str, Tensor]:
    op = Builder()
    importer = Importer(op, model, rewrites=[rewrites_of(Engine(op))])
    return importer.run(interface_of(op, model).inputs)


def add_head(model: Model, head: Head, seed: int) -> Headed:
    values = values_of(model)
    on = source_of(model, head, values)
    x, surgery = values[on], Surgery(model)
    if x.shape is None or x.rank < 2 or (head.pooling == "first" and x.rank > 3):
        raise UsageError(
            f"a head with {head.pooling} pooling cannot go on '{on}', of shape {x.shape}"
        )
    pools = head.pooling != "none" and x.rank > 2
    width = x.shape[1 if pools and x.rank > 3 else -1]
    if not isinstance(width, int):
        raise UsageError(f"a head cannot go on '{on}': the number of its features is not fixed")
    features = _pooled(surgery, on, x, head, _mask(model, head, values)) if pools else on

    rng, bound = np.random.default_rng([seed, 1]), width**-0.5
    weight, bias = (
        surgery.store(f"head.{name}", rng.uniform(-bound, bound, shape).astype(x.dtype))
        for name, shape in (("weight", (width, head.outputs)), ("bias", (head.outputs,)))
    )
    output = surgery.names.claim("head_logits" if "logits" in surgery.names else "logits")
    surgery.node(
        "head", "Add", surgery.node("head", "MatMul", features, weight), bias, output=output
    )
    leading = [dim if isinstance(dim, int) else None for dim in x.shape[: 1 if pools else -1]]
    described = onnx.helper.make_tensor_value_info(
        output, code_of(x.dtype), [*leading, int(head.outputs)]
    )
    surgery.proto.graph.output.append(described)
    return Headed(surgery.finish(), output, [weight, bias])


def source_of(model: Model, head: Head, values: Mapping[str, Tensor]) -> str:
    if head.on is None:
        found = [name for name in model.outputs if values[name].is_float][:1]
    else:
        known = spellings([*model.outputs, *model.inner_values])
        found = matches(head.on, known, "output or inner value")
    if len(found) != 1 or not values[found[0]].is_float:
        raise UsageError(f"a head goes on one float value, not on {quoted(found) or 'none'}")
    return found[0]


def _mask(model: Model, head: Head, values: Mapping[str, Tensor]) -> str | None:
    masks = [x.name for x in model.inputs if len(values[x.name].shape or ()) == 2]
    if head.mask is not None and head.mask not in masks:
        raise UsageError(f"the mask '{head.mask}' is not an input of shape [batch, tokens]")
    return head.mask or ("attention_mask" if "attention_mask" in masks else None)


def _pooled(surgery: Surgery, on: str, x: Tensor, head: Head, mask: str | None) -> str:
    if head.pooling == "first":
        first = surgery.store("head/first", np.array(0, np.int64))
        return surgery.node("head", "Gather", on, first, axis=1)
    reduction = "ReduceMean" if head.pooling == "mean" else "ReduceMax"
    if x.rank > 3 or mask is None:
        return surgery.along(
            "head", reduction, on, range(2, x.rank) if x.rank > 3 else [1], keepdims=0
        )
    kept = surgery.along("head", "Unsqueeze", mask, [2])
    if head.pooling == "max":
        lowest = surgery.store("head/lowest", np.array(-6e4, x.dtype))  # float16 holds it
        real = surgery.node("head", "Cast", kept, to=onnx.TensorProto.BOOL)
        masked = surgery.node("head", "Where", real, on, lowest)
        return surgery.along("head", reduction, masked, [1], keepdims=0)
    kept = surgery.node("head", "Cast", kept, to=code_of(x.dtype))
    total, count = (
        surgery.along("head", "ReduceSum", each, [1], keepdims=0)
        for each in (surgery.node("head", "Mul", on, kept), kept)
    )
    one = surgery.store("head/one", np.array(1, x.dtype))
    return surgery.node("head", "Div", total, surgery.node("head", "Max", count, one))
