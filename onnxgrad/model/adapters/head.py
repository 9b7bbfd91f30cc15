"""A new linear layer on top of a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import onnx

from ...autodiff.backward import Engine
from ...autodiff.rewrites import rewrites_of
from ...convert.exporter import interface_of
from ...convert.importer import Importer
from ...errors import UsageError
from ...files.model import Model, once_per_model
from ...files.surgery import Surgery
from ...graph.builder import Builder, builder_of
from ...graph.names import matches, quoted, spellings
from ...graph.types import code_of
from ...graph.values import Tensor
from ..meanings import Kind, meaning_of, row_axis_of

_POOLINGS = ("mean", "max", "first", "none")


@dataclass(frozen=True)
class Head:
    """A new linear layer on a model, with the weights `head.weight` and `head.bias`.

    It reads the features on the axis where the model's last layer put them. See docs/weights.md and
    docs/transfer.md.

    Args:
        outputs: The number of outputs, such as classes.
        on: The output or inner value that it reads. By default the first float output.
        pooling: How the axes other than the rows and the features are reduced: `"mean"`, `"max"` or
            `"first"`. With `"none"`, each position gets its own outputs.
        mask: An input that is 0 at the tokens that pooling skips. By default `attention_mask`, if
            there is one.
        replace: Puts the head in place of the linear layer that makes the output, whose name stays.
            A classifier's last layer is replaced in any case, unless `on` names its scores.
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
class PlacedHead(Head):
    """A head with all that was worked out from the model, as a checkpoint or an export states it."""

    # The order to put the value's axes in: [rows, tokens, features] at rank 3, [rows, features,
    # ...] above, and the features last without pooling. None: it has that order.
    order: Sequence[int] | None = None


@dataclass(frozen=True)
class Headed:
    model: Model
    output: str
    weights: list[str]


def recipe_of(head: Head) -> dict[str, Any]:
    """What is not in use is left out, so that a checkpoint from before it existed matches."""
    return {key: x for key, x in asdict(head).items() if x or key not in ("replace", "order")}


def placed(model: Model, head: Head) -> PlacedHead:
    if isinstance(head, PlacedHead):
        return head
    own = PlacedHead(**asdict(head))
    if head.replace:
        return own
    values = values_of(model)
    on = source_of(model, head, values)
    x, meaning = values[on], meaning_of(values[on])
    if head.on is None and (meaning.kind is not Kind.LOGITS or "logits" in on.lower()):
        is_per_row = x.shape is not None and set(x.shape[2:]) <= {1}
        if head.mask is None and head.pooling == ("mean" if is_per_row else "none"):
            return replace(own, replace=True, pooling="mean")
        raise UsageError(
            f"'{on}' holds the model's own scores, and a head on those would learn little. Put it in"
            " the place of the last layer with replace=True (--replace-head), or name the features"
            " that it should read with `on` (--head-on)"
        )
    if x.shape is None or x.rank < 3:
        return own
    rows = row_axis_of(x, [values[entry.name] for entry in model.inputs])
    last = head.pooling == "none" or x.rank == 3
    features = (meaning.class_axis or (-1 if last else 1 - x.rank)) + x.rank
    rows = 0 if rows == features or head.pooling == "none" else rows
    others = [axis for axis in range(x.rank) if axis not in (rows, features)]
    order = [rows, *others, features] if last else [rows, features, *others]
    return own if order == sorted(order) else replace(own, order=order)


@once_per_model
def values_of(model: Model) -> Mapping[str, Tensor]:
    op = Builder()
    importer = Importer(op, model, rewrites=[rewrites_of(Engine(op))])
    return importer.run(interface_of(op, model).inputs)


def add_head(model: Model, head: PlacedHead, seed: int) -> Headed:
    values = values_of(model)
    on = source_of(model, head, values)
    x, surgery = values[on], Surgery(model)
    if x.shape is None or x.rank < 2 or (head.pooling == "first" and x.rank > 3):
        raise UsageError(
            f"a head with {head.pooling} pooling cannot go on '{on}', of shape {x.shape}"
        )
    if head.order:
        x = builder_of(x).Transpose(x, perm=head.order)
    pools = head.pooling != "none" and x.rank > 2
    shape = x.shape or ()
    width = shape[1 if pools and x.rank > 3 else -1]
    if not isinstance(width, int):
        raise UsageError(f"a head cannot go on '{on}': the number of its features is not fixed")
    on = surgery.node("head", "Transpose", on, perm=head.order) if head.order else on
    features = _pooled(surgery, on, x, head, _mask(model, head, values)) if pools else on

    rng, bound = np.random.default_rng([seed, 1]), width**-0.5
    weight, bias = (
        surgery.store(f"head.{name}", rng.uniform(-bound, bound, sizes).astype(x.dtype))
        for name, sizes in (("weight", (width, head.outputs)), ("bias", (head.outputs,)))
    )
    output = surgery.names.claim("head_logits" if "logits" in surgery.names else "logits")
    surgery.node(
        "head", "Add", surgery.node("head", "MatMul", features, weight), bias, output=output
    )
    leading = [dim if isinstance(dim, int) else None for dim in shape[: 1 if pools else -1]]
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
