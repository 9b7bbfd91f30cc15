"""What gradient rules import. Names that docs/writing-rules.md does not show are internal."""

from .autodiff.backward import Site
from .autodiff.modes import Mode
from .autodiff.registry import register_rules
from .autodiff.rules import Cotangents, Outputs, RuleSet
from .errors import UnsupportedError
from .graph import row_rules
from .graph.builder import Builder, Size
from .graph.control import Trip, runs_to_its_limit
from .graph.schemas import attribute
from .graph.tracer import ROUNDED
from .graph.traits import Traits, is_random
from .graph.types import Symbol
from .graph.values import Body, Node, Tensor

__all__ = [
    "ROUNDED",
    "Body",
    "Builder",
    "Cotangents",
    "Mode",
    "Node",
    "Outputs",
    "RuleSet",
    "Site",
    "Size",
    "Symbol",
    "Tensor",
    "Traits",
    "Trip",
    "UnsupportedError",
    "attribute",
    "is_random",
    "register_rules",
    "row_rules",
    "runs_to_its_limit",
]
