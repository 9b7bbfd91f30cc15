"""Reductions and cumulative operators. ReduceMax and ReduceMin are in rules/core.py."""

import math
from collections.abc import Callable

from onnxgrad.rulekit import Builder, Cotangents, RuleSet, Tensor, Trip, row_rules

rules = RuleSet()


def restore_axes(op: Builder, reduced: Tensor, axes: Tensor | None, keepdims: int) -> Tensor:
    """Make a reduction's result broadcast against its input."""
    # With no axes the result is a scalar, or under noop_with_empty_axes has the input's shape.
    if keepdims or axes is None or axes.shape == (0,):
        return reduced
    return op.Unsqueeze(reduced, axes)


def _mean(op: Builder, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    count = op.scalar(op.count(x) // op.maximum(op.count(y), 1), op.widened(g).dtype)
    return op.expand_like(op.cast(op.widened(g) * op.Reciprocal(count), g.dtype), x)


def _norm(op: Builder, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    at_origin = op.Equal(y, 0)  # where PyTorch takes the subgradient 0
    return x * op.Where(at_origin, 0, g / op.Where(at_origin, 1, y))


def _log_sum_exp(op: Builder, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    # A row that is masked wholly has y = x = -infinity, whose difference is NaN.
    return g * op.Exp(x - op.Where(op.Equal(y, -math.inf), 0, y))


_FORMULAS: dict[str, Callable[[Builder, Tensor, Tensor, Tensor], Tensor]] = {
    "ReduceSum": lambda op, g, y, x: op.expand_like(g, x),
    "ReduceMean": _mean,
    "ReduceSumSquare": lambda op, g, y, x: x * (g + g),
    "ReduceL1": lambda op, g, y, x: g * op.Sign(x),
    "ReduceL2": _norm,
    "ReduceLogSum": lambda op, g, y, x: op.expand_like(g * op.Exp(-y), x),
    "ReduceLogSumExp": _log_sum_exp,
}


def _register(operator: str, formula: Callable[[Builder, Tensor, Tensor, Tensor], Tensor]) -> None:
    @rules.vjp(operator, ignores=["noop_with_empty_axes"])
    def reduction(
        op: Builder, g: Tensor, y: Tensor, x: Tensor, axes: Tensor | None = None, *, keepdims: int
    ) -> Cotangents:
        g, y = (restore_axes(op, reduced, axes, keepdims) for reduced in (g, y))
        return formula(op, g, y, x)


for _operator, _formula in _FORMULAS.items():
    _register(_operator, _formula)


class Factors:
    """A tensor's elements taken apart, so that products of all but one survive zeros."""

    def __init__(self, op: Builder, x: Tensor) -> None:
        is_zero = op.Equal(x, 0)
        self.nonzero = op.Where(is_zero, 1, x)
        self.zero_count = op.cast(is_zero, x.dtype)
        self.zero_value = x * self.zero_count  # always 0, but it carries second derivatives

    def others(self, op: Builder, product: Tensor, zero_count: Tensor, zero_sum: Tensor) -> Tensor:
        """For each element, the product of the others in its group, given the group's totals."""
        zeros = zero_count - self.zero_count
        lone_zero = op.Where(op.Equal(zeros, 1), zero_sum - self.zero_value, 0)
        return product / self.nonzero * op.Where(op.Equal(zeros, 0), 1, lone_zero)


@rules.vjp("ReduceProd")
def reduce_prod(
    op: Builder,
    g: Tensor,
    y: Tensor,
    x: Tensor,
    axes: Tensor | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int,
) -> Cotangents:
    factors, style = Factors(op, x), {"noop_with_empty_axes": noop_with_empty_axes}
    others = factors.others(
        op,
        op.ReduceProd(factors.nonzero, axes, **style),
        op.ReduceSum(factors.zero_count, axes, **style),
        op.ReduceSum(factors.zero_value, axes, **style),
    )
    return restore_axes(op, g, axes, keepdims) * others


@rules.vjp("CumSum")
def cum_sum(
    op: Builder, g: Tensor, y: Tensor, x: Tensor, axis: Tensor, *, exclusive: int, reverse: int
) -> Cotangents:
    return op.CumSum(g, axis, exclusive=exclusive, reverse=1 - reverse)


@rules.decomposition("CumProd", note="a Loop, which is exact at zeros")
def cum_prod(op: Builder, x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    before, length, after = op.around(x, axis)
    steps = op.move_axis(op.reshape(x, [before, length, after]), 1, 0)
    steps = op.flip(steps, [0]) if reverse else steps

    def multiply(index: Tensor, state: list[Tensor]) -> Trip:
        product = op.assume(state[0] * op.Gather(steps, index), state[0])
        return Trip([product], state if exclusive else [product])

    ones = op.full([before, after], 1, x.dtype)
    products = op.reshape_like(op.loop(op.scalar(length), [ones], multiply)[1], steps)
    products = op.flip(products, [0]) if reverse else products
    return op.reshape_like(op.move_axis(products, 0, 1), x)


_OVER_ROWS = dict.fromkeys(("ReduceSum", "ReduceSumSquare", "ReduceL1"), row_rules.Effect.SUMMED)
_OVER_ROWS["ReduceMean"] = row_rules.Effect.AVERAGED
for _operator in (*_FORMULAS, "ReduceProd"):
    _effect = _OVER_ROWS.get(_operator, row_rules.Effect.POOLED)
    rules.declare(_operator, rows=row_rules.along(row_rules.listed_in(1), _effect))
rules.declare(
    "CumSum", "CumProd", rows=row_rules.along(row_rules.listed_in(1), row_rules.Effect.ORDERED)
)
