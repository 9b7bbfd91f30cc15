"""Telling a model's weights from its other float constants."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...convert.exporter import interface_of
from ...convert.importer import Importer
from ...files.model import Model, once_per_model
from ...graph.builder import Builder
from ...graph.names import CONSTANT_PREFIX, Names, quoted
from ...graph.readers import Readers, Use
from ...graph.stored import Stored
from ...graph.traits import traits_of
from ...graph.types import FLOATS, Array
from ...graph.values import Tensor, ancestors, with_nested
from .aliases import alias_for, is_anonymous
from .buffers import why_a_buffer
from .formulas import BAND_BANK, SINE_TABLE, SINUSOIDS, SYMMETRIC, formula_of, is_round
from .preprocessing import preprocessing_nodes
from .records import Records

# Quantized operators are told by their names, so that those without a rule are too.
_QUANTIZED_OPERATOR = re.compile(r"QLinear|^Q[A-Z]|NBits|Integer|DynamicQuantize|Quantized|Bnb4")
_PARAMETER_NAME = re.compile(
    r"weight|bias|kernel|gamma|beta|logit_scale|temperature|\.alpha$|^[wb]\d*$", re.I
)
_BUFFER_NAME = re.compile(
    r"inv_freq|freqs_c|running_(mean|var)|moving_(mean|variance)|_cached|(^|[./_])(mask|eps|epsilon)$",
    re.I,
)
_SAMPLED_VALUES = 1 << 16


@dataclass(frozen=True)
class Weight:
    """A stored float tensor. `frozen` says why it does not train by default."""

    name: str
    alias: str
    stored: Stored
    frozen: str | None
    uses: tuple[Use, ...]
    structural: bool  # its value is a setting that shapes or modes depend on
    reason: str  # why it is frozen, or why it trains
    looks_fixed: bool  # by its name, its readers and its values, whatever the exporter recorded
    parameters: tuple[str, ...]  # those that the exporter says it holds


@once_per_model
def find_weights(model: Model) -> dict[str, Weight]:
    """Every stored float tensor, in the file's order."""
    floats = {name: stored for name, stored in model.stored.items() if stored.dtype in FLOATS}
    op = Builder()
    inputs = interface_of(op, model).inputs
    # Scalar Constants are never weights, and left constant they help inference.
    open_ended = {
        n for n, stored in floats.items() if stored.shape or n not in model.constant_nodes
    }
    importer = Importer(op, model, variables=open_ended)
    values = importer.run(inputs)
    nodes = list(with_nested(ancestors(values.values(), op.scope)))
    readers, preprocessing = Readers(nodes), preprocessing_nodes(model, nodes)
    fed = set(inputs.values())
    constants_only = all(name in model.constant_nodes for name in floats)
    protos = {node.output[0]: node for graph in model.graphs for node in graph.node if node.output}
    records, weights = Records(model), {}
    for name, stored in floats.items():
        x = importer.tensor(name)
        uses = tuple(readers.of(x)) if name in open_ended else ()
        loose = name in model.constant_nodes and not constants_only
        in_attribute = name not in model.indices
        first = None if in_attribute else _why_frozen(name, stored, uses, readers, fed, loose)
        frozen, parameters = first, records.parameters(name)
        if parameters:
            frozen = first if _cannot_train(stored, uses) else None
        elif uses and not first:
            frozen = _why_recorded_as_fixed(name, uses, records)
            if all(use.node in preprocessing for use in uses):
                frozen = "a statistic of the pipeline's preprocessing"
            if not (frozen or _PARAMETER_NAME.search(name)):
                frozen = why_a_buffer(name, stored, uses, readers, fed, floats)
        if name in model.buffers and not parameters:
            frozen = "a buffer that is added to a language model's logits"
        structural = bool(uses) and all(_setting(u) and u.traits.structural for u in uses)
        reason = frozen or _why_trained(name, uses, parameters)
        weights[name] = Weight(
            name, name, stored, frozen, uses, structural, reason, bool(first), tuple(parameters)
        )
    weights |= _made_by_formulas(weights)
    aliases = Names(model.stored)
    # Checkpoints hold aliases, so what has always had one chooses first.
    for weight in sorted(weights.values(), key=lambda weight: weight.looks_fixed):
        if weight.uses and is_anonymous(weight.name) and not (weight.frozen and weight.looks_fixed):
            use = weight.uses[0]
            proto = protos.get(use.node.outputs[0].name or "")
            alias = aliases.claim(alias_for(*use, _bias_beside(use, readers), proto))
            weights[weight.name] = replace(weight, alias=alias)
    return weights


def _made_by_formulas(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Freeze the tensors that a formula made, and the zero biases of their layers."""
    free = {name: w for name, w in weights.items() if w.uses and not w.frozen}
    found = {name: f"{kind}, by its values" for name, w in free.items() if (kind := _formula_in(w))}
    layers = {use.node for name in found for use in free[name].uses if use.traits.product}
    for name, weight in free.items():
        if all(use.node in layers for use in weight.uses) and not weight.stored.numpy().any():
            found[name] = "a bias of zeros beside a fixed kernel"
    return {
        name: replace(free[name], frozen=reason, reason=reason) for name, reason in found.items()
    }


def _formula_in(weight: Weight) -> str | None:
    """Layers start their biases and gains from formulas too, so those are not judged."""
    stored, roles = weight.stored, {_role_of(use) for use in weight.uses}
    is_vector = stored.size == max(stored.shape, default=1)
    in_product = any(use.traits.product and use.position < 2 for use in weight.uses)
    if is_vector and not in_product and (weight.parameters or roles - {None, "weight"}):
        return None
    if kind := formula_of(stored):
        return kind if _could_be_fixed(weight, kind) else None
    # A kernel may hold quantized numbers as floats.
    least = 8 if _PARAMETER_NAME.search(weight.name) else 4
    could_be_sizes = roles == {None} and not weight.parameters and stored.size >= least
    return "a table of round numbers" if could_be_sizes and is_round(stored) else None


def _could_be_fixed(weight: Weight, kind: str) -> bool:
    """Code keeps fixed banks and tables as parameters too, and exporters do not record which learn.

    Any other formula in a parameter is how it starts, or something that the exporter folded in.
    """
    if weight.parameters == (weight.name,):
        return kind in (SINE_TABLE, BAND_BANK, SINUSOIDS)
    if weight.parameters:
        return kind in (SINE_TABLE, BAND_BANK)
    starts_as_resampling = all(use.node.op_type == "ConvTranspose" for use in weight.uses)
    return not (kind == SYMMETRIC and starts_as_resampling and weight.name.endswith(".weight"))


def _role_of(use: Use) -> str | None:
    if not _is_weight_input(use):
        return None
    return use.traits.weights.get(use.position, "bias")


def _cannot_train(stored: Stored, uses: tuple[Use, ...]) -> bool:
    """Whether a tensor is empty, holds infinity, or is used only as an operator's setting.

    Pow's exponent and Clip's bounds are settings that are sometimes learned, so they can train.
    """
    learnable = any(not _setting(use) or use.node.op_type in ("Pow", "Clip") for use in uses)
    sample = stored.numpy().reshape(-1)[:_SAMPLED_VALUES]
    return not (learnable and stored.size) or bool(np.isinf(sample).any())


def _why_recorded_as_fixed(name: str, uses: tuple[Use, ...], records: Records) -> str | None:
    if name in records.kinds:
        kind = "a buffer" if records.kinds[name] == "BUFFER" else "a constant"
        return f"{kind}, as the exporter recorded"
    if sources := records.sources(name):
        return f"computed from {quoted(sources, 2)}, which the exporter recorded as no parameter"
    # A fused layer's weight has lost its record, so a layer's input gets the benefit of the doubt.
    if records.kinds and name in records.folded and not any(map(_is_weight_input, uses)):
        return "computed from constants, as the exporter recorded"
    return None


def _why_trained(name: str, uses: tuple[Use, ...], parameters: list[str]) -> str:
    if parameters == [name]:
        return "a parameter, as the exporter recorded"
    if parameters:
        return f"computed by the exporter from the parameter {quoted(parameters, 2)}"
    if use := next(filter(_is_weight_input, uses), None):
        if use.node.operator == "Add":
            return "a bias, added to a layer's result"
        return f"a {use.traits.weights[use.position].replace('_', ' ')} of {use.node.op_type}"
    if not uses:
        return "a linear model's own numbers"
    if _PARAMETER_NAME.search(name):
        return "a parameter, by its name"
    return f"read by {uses[0].node.op_type}, and nothing marks it as fixed"


def aliases_of(weights: Mapping[str, Weight]) -> dict[str, str]:
    return {name: weight.alias for name, weight in weights.items()}


def _setting(use: Use) -> str | None:
    if _QUANTIZED_OPERATOR.search(use.node.op_type):
        return "a constant of a quantized operator"
    if use.node.op_type == "Mul" and any(map(_is_dynamic_scale, use.node.operands)):
        return "a quantization scale"
    if use.position in use.traits.weights:
        return None
    first, what = use.traits.settings or (None, None)
    return what if first is not None and use.position >= first else None


def _is_dynamic_scale(x: Tensor) -> bool:
    return x.made_by("DynamicQuantizeLinear") is not None


def _is_weight_input(use: Use) -> bool:
    node = use.node
    if node.operator == "Add":
        other = node.operands[1 - use.position].node
        is_product = other is not None and traits_of(other.operator).product
        return bool(is_product and other and any(map(_is_rearranged_data, other.operands)))
    return use.position in use.traits.weights


def _is_rearranged_data(x: Tensor) -> bool:
    while x.node and traits_of(x.node.operator).rearranges:
        x = x.node.operands[0]
    return x.stored is not None


def _why_frozen(
    name: str,
    stored: Stored,
    uses: tuple[Use, ...],
    readers: Readers,
    fed: set[Tensor],
    loose_constant: bool,
) -> str | None:
    named_as_weight = bool(_PARAMETER_NAME.search(name))
    in_weight_input = any(map(_is_weight_input, uses))
    if name.startswith(CONSTANT_PREFIX) or not stored.size:
        return "a constant"
    if uses and all(map(_setting, uses)):
        return _setting(uses[0])
    if stored.size == 1 and not (named_as_weight or (in_weight_input and stored.shape)):
        return "a single number, such as an epsilon or a scale"
    if not uses:
        return "not used by the model"
    if loose_constant and not (in_weight_input or named_as_weight):
        return "a constant"
    if _BUFFER_NAME.search(name):
        return "a buffer, by its name"
    if not named_as_weight:
        if all({"Sin", "Cos"} <= _next_operators(use, readers) for use in uses):
            return "a table of frequencies"
        if all(u.node.operator in ("Sub", "Div") and u.node.inputs[0] in fed for u in uses):
            return "a normalization of the input"
    sample = stored.numpy().reshape(-1)[:_SAMPLED_VALUES].astype(np.float64)
    return _why_values_are_fixed(sample, uses, is_anonymous(name), in_weight_input)


def _why_values_are_fixed(
    values: Array, uses: tuple[Use, ...], anonymous: bool, in_weight_input: bool
) -> str | None:
    low, high = values.min(), values.max()
    two_valued = bool(np.all((values == low) | (values == high)))
    if np.isinf(values).any() or (two_valued and low <= -1e4):
        return "a mask"
    if two_valued and (low, high) == (0, 1) and (anonymous or not in_weight_input):
        return "a mask or a fixed pattern of zeros and ones"
    if anonymous and low == high and low in (0, 1):
        if all(_is_plain_norm(use) for use in uses):
            return "a stand-in for the scale or bias that a normalization does not have"
        if all(_is_initial_state(use) for use in uses):
            return "an initial state of zeros"
    return None


def _is_plain_norm(use: Use) -> bool:
    return (
        use.node.op_type.endswith("Normalization")
        and bool(use.traits.weights)
        and not use.traits.statistics
    )


def _is_initial_state(use: Use) -> bool:
    return "recurrent_weight" in use.traits.weights.values() and use.position in (5, 6)


def _next_operators(use: Use, readers: Readers) -> set[str]:
    return {later.node.op_type for later in readers.of(use.node.outputs[0])}


def _bias_beside(use: Use, readers: Readers) -> str | None:
    """The name of the bias that goes with a weight. Exporters keep those names."""
    partners = use.node.operands
    for later in readers.direct[use.node.outputs[0]]:
        partners += later.node.operands if later.node.op_type == "Add" else []
    names = (x.name for x in partners if x.stored and x.name)
    return next((name for name in names if name.endswith("bias")), None)
