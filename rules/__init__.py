"""The standard gradient rules. They load as any other rule pack does."""

from onnxgrad.rulekit import RuleSet

from . import (
    activations,
    arithmetic,
    branches,
    convolution,
    core,
    dropout,
    flat,
    fusions,
    indexing,
    loops,
    movement,
    normalization,
    pooling,
    products,
    recurrent,
    reductions,
    sequences,
)

_FAMILIES = (
    core,
    activations,
    arithmetic,
    branches,
    convolution,
    dropout,
    flat,
    fusions,
    indexing,
    loops,
    movement,
    normalization,
    pooling,
    products,
    recurrent,
    reductions,
    sequences,
)

RULES = RuleSet().include(*(family.rules for family in _FAMILIES))
