"""Functions that exporters write out as a formula, whose parts fail where the whole does not.

Each keeps the file's value and takes the derivative of an equal form that does not fail. Being
equal, that form is right to every order.
"""

import math
from collections.abc import Callable

import numpy as np

from onnxgrad.rulekit import ROUNDED, Builder, Node, RuleSet, Site, Tensor, attribute

from .ranges import is_magnitude, is_positive_constant, number

rules = RuleSet()

_MOVES = "Cast Reshape Flatten Squeeze Unsqueeze Transpose Slice Gather GatherElements".split()


def _with_slope_of(op: Builder, site: Site, stand_in: Tensor) -> Tensor:
    value = op.emit(site.node.op_type, *site.node.inputs)[0]
    return op.straight_through(value, op.assume(stand_in, value), once=True)


def _is_cut_at_zero(x: Tensor) -> bool:
    """Whether `x` is clipped at 0, as a squared distance is that rounding can make negative."""
    node = x.made_by("Max", "Clip")
    floors = () if node is None else node.inputs if node.op_type == "Max" else node.inputs[1:2]
    return any(floor is not None and number(floor) == 0 for floor in floors)


@rules.rewrite("Sqrt", "Pow")
def norm(op: Builder, x: Tensor, exponent: Tensor | None = None, *, site: Site) -> Tensor | None:
    """A norm, distance or standard deviation takes the subgradient 0 at 0, as in PyTorch."""
    power = 0.5 if exponent is None else number(exponent)
    if power is None or power >= 1 or not x.is_float:
        return None
    if not (is_magnitude(x) or (power > 0 and _is_cut_at_zero(x))):
        return None
    # A negative power of one magnitude is a true pole, but not that of a term of a p-norm.
    if power <= 0 and not x.made_by("Abs"):
        return None
    away = op.assume(op.Where(op.Equal(x, 0), 1, x), x)
    return _with_slope_of(op, site, op.Sqrt(away) if exponent is None else op.Pow(away, exponent))


@rules.rewrite("Atan")
def atan2(op: Builder, ratio: Tensor, *, site: Site) -> Tensor | None:
    """atan(a / b) and atan(-b / a) differ by a constant, so divide by the larger."""
    division = ratio.made_by("Div")
    if division is None or division.operands[1].const is not None:
        return None
    a, b = division.operands
    steep = op.Abs(a) > op.Abs(b)
    smaller, larger = op.Where(steep, -b, a), op.Where(steep, a, b)
    origin = op.Equal(larger, 0)  # where PyTorch's slopes are 0
    return _with_slope_of(
        op, site, op.Atan(op.Where(origin, 0, smaller) / op.Where(origin, 1, larger))
    )


def _log_add_exp(op: Builder, a: Tensor, b: Tensor) -> Tensor:
    # Where follows one operand at a tie. Max and Abs would lose the second derivative there.
    dtype, a, b = a.dtype, op.widened(a), op.widened(b)
    first = a > b
    high, low = op.Where(first, a, b), op.Where(first, b, a)
    largest = float(np.finfo(a.dtype).max)  # infinity minus infinity would be NaN
    return op.cast(high + op.Log(1 + op.Exp(low - op.Clip(high, -largest, largest))), dtype)


def _softplus(op: Builder, x: Tensor) -> Tensor:
    return _log_add_exp(op, x, op.constant(0, x.dtype))


def _exponent_of(op: Builder, x: Tensor) -> Tensor | None:
    """The logarithm of an exponential or of a positive constant."""
    if node := x.made_by("Exp"):
        return node.operands[0]
    if not is_positive_constant(base := _base_of(x)):
        return None
    logarithm = op.Log(op.Where(base > 0, base, 1))
    node = x.made_by("Pow")
    return op.cast(node.operands[1], x.dtype) * logarithm if node else logarithm


def _base_of(x: Tensor) -> Tensor:
    return node.operands[0] if (node := x.made_by("Pow")) else x


def _log_of_sum(op: Builder, x: Tensor) -> Tensor | None:
    """log(exp(a) + exp(b)), which covers softplus."""
    node = x.made_by("Add")
    if node is None or not any(term.made_by("Exp", "Pow") for term in node.operands):
        return None
    a, b = (_exponent_of(op, term) for term in node.operands)
    return None if a is None or b is None else _log_add_exp(op, a, b)


def _while_positive(op: Builder, total: Tensor, stable: Tensor, op_type: str) -> Tensor:
    """Use the stable form only while the sum's stored constant is positive, since it may change."""
    for base in map(_base_of, total.node.operands if total.node else ()):
        if base.const is None and base.stored is not None:
            stable = op.Where(base > 0, stable, op.emit(op_type, total)[0])
    return stable


def _difference(x: Tensor) -> list[Tensor] | None:
    """a and b, if `x` is a - b."""
    if node := x.made_by("Sub"):
        return node.operands
    node = x.made_by("Add")
    for a, other in (node.operands, node.operands[::-1]) if node else ():
        if negation := other.made_by("Neg"):
            return [a, negation.operands[0]]
    return None


def _before_moves(op: Builder, x: Tensor, form: Callable[[Tensor], Tensor | None]) -> Tensor | None:
    """An elementwise function of `x`, by a form that fits what `x` was picked or reshaped from."""
    node = x.made_by(*_MOVES)
    if node is None or not node.operands[0].is_float:
        return form(x)
    inner = _before_moves(op, node.operands[0], form)
    if inner is None:
        return None
    return op.assume(op.emit(node.op_type, inner, *node.inputs[1:], **node.attributes)[0], x)


def _log_of_complement(op: Builder, x: Tensor, one: Tensor, p: Tensor) -> Tensor | None:
    """log(1 - sigmoid(u)), as in a binary cross entropy."""

    def form(source: Tensor) -> Tensor | None:
        node = source.made_by("Sigmoid")
        return -_softplus(op, node.operands[0]) if node else None

    stable = _before_moves(op, p, form) if number(one) == 1 else None
    if stable is None:
        return None
    if one.const is not None:
        return stable * one  # which may add axes
    # This 1 is a stored tensor, which may get a gradient or another value.
    with_both_slopes = stable + op.Log(one - op.stop_gradient(p, once=True))
    stable = op.straight_through(
        stable * op.stop_gradient(one, once=True), with_both_slopes, once=True
    )
    return op.Where(op.Equal(one, 1), stable, op.Log(x))


def _stable_log(op: Builder, x: Tensor) -> Tensor | None:
    """The logarithm of `x`, from before the exponential that makes `x` leave the float range."""

    def form(source: Tensor) -> Tensor | None:
        if node := source.made_by("Sigmoid"):
            return -_softplus(op, -node.operands[0])
        if terms := _difference(source):
            return _log_of_complement(op, source, *terms)
        if node := source.made_by("Softmax"):
            return op.LogSoftmax(node.operands[0], axis=attribute(node, "axis"))
        if (node := source.made_by("ReduceSum")) and (exp := node.operands[0].made_by("Exp")):
            return _log_sum_exp(op, exp.operands[0], node)
        stable = _log_of_sum(op, source)
        return None if stable is None else _while_positive(op, source, stable, "Log")

    return _before_moves(op, x, form)


def _log_sum_exp(op: Builder, x: Tensor, total: Node) -> Tensor | None:
    if attribute(total, "noop_with_empty_axes"):
        return None
    return op.ReduceLogSumExp(x, *total.operands[1:], keepdims=attribute(total, "keepdims"))


@rules.rewrite("Log")
def log_of_exponentials(op: Builder, x: Tensor, *, site: Site) -> Tensor | None:
    stable = _stable_log(op, x)
    if stable is None:
        return None
    return op.known_as(ROUNDED, _with_slope_of(op, site, stable), stable)


def accurate(x: Tensor) -> Tensor:
    """`x`, or its finite value if it is a logarithm that the file rounds to infinity."""
    return x.meaning.operands[0] if x.meaning and x.meaning.op_type == ROUNDED else x


# A training graph takes the value too, or a confident mistake would make the loss infinite.
rules.fusion("Log")(_stable_log)


@rules.rewrite("Reciprocal", "Div")
def logistic(op: Builder, *operands: Tensor, site: Site) -> Tensor | None:
    """1 / (1 + exp(x)) is 0 once the exponential overflows, and its slope 0 times infinity."""
    logarithm = _log_of_sum(op, operands[-1]) if operands[-1].is_float else None
    if logarithm is None:
        return None
    inverse = _while_positive(op, operands[-1], op.Exp(-logarithm), "Reciprocal")
    return _with_slope_of(op, site, inverse if len(operands) == 1 else operands[0] * inverse)


def _is_logarithm(x: Tensor) -> bool:
    marker = x.node if x.node and x.node.op_type == "StraightThrough" else None
    return (marker.operands[0] if marker else x).made_by("Log") is not None


@rules.rewrite("Where")
def xlogy(op: Builder, mask: Tensor, at_zero: Tensor, rest: Tensor, *, site: Site) -> Tensor | None:
    """x log(y) is set apart at x = 0 for the sake of y = 0. For other y its slope is log(y)."""
    test = mask.made_by("Equal")
    if test is None or number(test.operands[1]) != 0:
        return None
    x, inner = test.operands[0], rest.made_by("Where")
    passes_nan = inner and inner.operands[0].made_by("IsNaN")
    product = (inner.operands[2] if inner and passes_nan else rest).made_by("Mul")
    if product is None or not rest.is_float or not (at_zero is x or number(at_zero) == 0):
        return None
    for factor, logarithm in (product.operands, product.operands[::-1]):
        if factor is x and _is_logarithm(logarithm):
            regular = ~mask | (op.Abs(logarithm) < math.inf)
            stand_in = op.Where(regular, rest, 0)
            return _with_slope_of(
                op, site, stand_in if at_zero is x else stand_in + op.Where(mask, at_zero, 0)
            )
    return None
