"""ONNX operators in terms of the instructions that a Chain knows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from ....graph.schemas import attribute
from ....graph.values import Node, Tensor


@dataclass(frozen=True, eq=False)
class Term:
    """An instruction and its operands. A narrow term has one number for each row."""

    instruction: str
    operands: tuple[Term, ...] = ()
    is_narrow: bool = False
    # What a Load reads: a number, or one of a tensor's equal parts along its last axis.
    source: Tensor | float = 0.0
    part: int = 0
    parts: int = 1

    def __add__(self, other: Term | float) -> Term:
        return apply("Add", self, other)

    def __sub__(self, other: Term | float) -> Term:
        return apply("Sub", self, other)

    def __mul__(self, other: Term | float) -> Term:
        return apply("Mul", self, other)


def apply(instruction: str, *operands: Term | float) -> Term:
    is_narrow = all(x.is_narrow for x in operands if isinstance(x, Term))
    terms = (x if isinstance(x, Term) else Term("Load", (), is_narrow, x) for x in operands)
    return Term(instruction, tuple(x if is_narrow else widened(x) for x in terms), is_narrow)


def widened(x: Term) -> Term:
    return Term("Widen", (x,)) if x.is_narrow else x


def _along_row(instruction: str, x: Term) -> Term:
    return Term(instruction, (widened(x),), is_narrow=True)


def _clipped(node: Node, x: Term, *limits: Term) -> Term:
    sides = [
        side
        for side, limit in zip(("Max", "Min"), node.inputs[1:], strict=False)
        if limit is not None
    ]
    for side, limit in zip(sides, limits, strict=True):
        x = apply(side, x, limit)
    return x


def _hard_sigmoid(x: Term, alpha: float, beta: float) -> Term:
    return apply("Min", apply("Max", x * alpha + beta, 0), 1)


def _gelu(node: Node, x: Term) -> Term:
    if attribute(node, "approximate") == "tanh":  # (1 + tanh u) / 2 is sigmoid(2u)
        scale = 2 * math.sqrt(2 / math.pi)
        return x * apply("Sigmoid", x * (x * x * (0.044715 * scale) + scale))
    return x * (apply("Erf", x * math.sqrt(0.5)) * 0.5 + 0.5)


def _softmax(_: Node, x: Term) -> Term:
    powers = apply("Exp", x - _along_row("RowMax", x))
    return powers * apply("Div", 1, _along_row("RowSum", powers))


def _folded(instruction: str) -> Callable[..., Term]:
    return lambda _, *terms: functools.reduce(functools.partial(apply, instruction), terms)


def _as_is(_instruction: str) -> Callable[..., Term]:
    return lambda _, *terms: apply(_instruction, *terms)


# Each takes the node and a term for each of its operands.
ELEMENTWISE: dict[str, Callable[..., Term]] = {
    **{name: _as_is(name) for name in "Sub Div Neg Abs Sqrt Exp Sigmoid Tanh Erf".split()},
    **{name: _as_is(name) for name in "Less LessOrEqual Equal Where".split()},
    **{name: _folded(name) for name in "Add Mul Max Min".split()},
    "Sum": _folded("Add"),
    "And": _folded("Mul"),
    "Or": _folded("Max"),
    "Not": lambda _, x: apply("Sub", 1, x),
    "IsNaN": lambda _, x: apply("Sub", 1, apply("Equal", x, x)),
    "Cast": lambda _, x: x,  # only ever of a truth to a number
    "Greater": lambda _, a, b: apply("Less", b, a),
    "GreaterOrEqual": lambda _, a, b: apply("LessOrEqual", b, a),
    "Reciprocal": lambda _, x: apply("Div", 1, x),
    "Relu": lambda _, x: apply("Max", x, 0),
    "Clip": _clipped,
    "HardSigmoid": lambda node, x: _hard_sigmoid(
        x, attribute(node, "alpha"), attribute(node, "beta")
    ),
    "HardSwish": lambda _, x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "LeakyRelu": lambda node, x: apply(
        "Where", apply("Less", x, 0), x * attribute(node, "alpha"), x
    ),
    "Elu": lambda node, x: apply(
        "Where", apply("Less", x, 0), (apply("Exp", x) - 1) * attribute(node, "alpha"), x
    ),
    "Gelu": _gelu,
}
# These hold only along the last axis, and take the first operand alone.
ALONG_ROWS: dict[str, Callable[..., Term]] = {
    "ReduceSum": lambda _, x: _along_row("RowSum", x),
    "ReduceMean": lambda _, x: _along_row("RowMean", x),
    "Softmax": _softmax,
}
