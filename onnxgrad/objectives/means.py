"""A loss as sums and counts, which is what lets the parts of a batch be put together exactly."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ..graph.builder import Builder, builder_of
from ..graph.values import Tensor, ancestors

_MEAN = "Mean"


@dataclass(frozen=True)
class Term:
    """One addend of a loss or a metric: `total / (max(count, least) + extra)`, or just `total`."""

    total: Tensor
    count_of: Tensor | None = None
    least: float = 0.0  # like `extra`, it keeps a count of 0 from the division
    extra: float = 0.0

    @property
    def tensors(self) -> list[Tensor]:
        return [self.total] if self.count_of is None else [self.total, self.count_of]

    @property
    def is_plain_mean(self) -> bool:
        return self.count_of is not None and not (self.least or self.extra)

    def mapped(self, copy: Callable[[Tensor], Tensor]) -> Term:
        count = None if self.count_of is None else copy(self.count_of)
        return replace(self, total=copy(self.total), count_of=count)


def divided(term: Term) -> Tensor:
    """The one place in a graph where a loss is divided. A mean of nothing is 0."""
    if term.count_of is None:
        return term.total
    op = builder_of(term.total)
    count = op.cast(term.count_of, term.total.dtype)
    count = (op.Max(count, term.least) if term.least else count) + term.extra
    inverse = op.Where(op.Equal(count, 0), 0, op.Reciprocal(count))
    inverse.unbounded = False
    return term.total * inverse


def mean_of(total: Tensor, count: Tensor) -> Tensor:
    """Their quotient, from which `terms_of` gets the two back."""
    return builder_of(total).known_as(_MEAN, divided(Term(total, count)), total, count)


def terms_of(y: Tensor, from_batch: set[Tensor], from_weights: set[Tensor]) -> list[Term]:
    """Split a scalar into the means that it is a weighted sum of, and what is left.

    The sets hold the values that depend on the batch and on weights.
    """
    op = builder_of(y)
    totals: dict[object, Term] = {}  # terms with one divisor are added up
    constant: list[Tensor] = []
    pending = [(y, op.constant(1, y.dtype))]
    while pending:
        x, factor = pending.pop()
        term = _as_mean(op, x, from_batch, from_weights) if x in from_batch else None
        if term is None and x in from_batch and (addends := _addends(op, x, from_batch)):
            pending += [(addend, factor * _number(op, own, y)) for addend, own in reversed(addends)]
            continue
        term = term or Term(x)
        total, key = (
            _number(op, term.total, y) * factor,
            (id(term.count_of), term.least, term.extra),
        )
        if x not in from_batch:
            constant.append(total)
        else:
            totals[key] = replace(term, total=totals[key].total + total if key in totals else total)
    terms = [term.mapped(lambda x: op.reshape(x, [])) for term in totals.values()]
    return [*terms, Term(op.Sum(*constant))] if constant else terms


def _number(op: Builder, x: Tensor, like: Tensor) -> Tensor:
    return op.cast(op.reshape(x, []), like.dtype)


def _is_number(x: Tensor) -> bool:
    return x.shape is not None and all(size == 1 for size in x.shape)


def _as_mean(
    op: Builder, x: Tensor, from_batch: set[Tensor], from_weights: set[Tensor]
) -> Term | None:
    if x.meaning and x.meaning.op_type == _MEAN:
        return Term(x.meaning.operands[0], x.meaning.operands[1])
    if (node := x.made_by("ReduceMean")) and not _is_number(node.operands[0]):
        return Term(op.sum(node.operands[0]), op.Size(node.operands[0]))
    if not (node := x.made_by("Div")):
        return None
    total, divisor = node.operands  # as in (losses * mask).sum() / mask.sum()
    if divisor not in from_batch or divisor in from_weights:
        return None
    count, least, extra = _unguarded(divisor)
    if _is_sum(op, total, from_batch):
        return Term(total, count, least, extra)
    above, below = (_unmoved(each).made_by("ReduceMean") for each in (total, count))
    if above and below and not least:  # as in (losses * mask).mean() / mask.mean()
        (a, *_), (b, *_) = above.operands, below.operands
        ratio = op.scalar(op.Size(b), a.dtype) / op.scalar(op.Size(a), a.dtype)
        return Term(op.sum(a) * ratio, op.sum(b + extra))
    return None


def _unmoved(x: Tensor) -> Tensor:
    while (node := x.made_by("Identity", "Cast", "Reshape", "Squeeze")) and x.is_float:
        if not _is_number(node.operands[0]):
            break
        x = node.operands[0]
    return x


def _unguarded(divisor: Tensor) -> tuple[Tensor, float, float]:
    """The count, least and extra for which this is max(count, least) + extra."""
    guards = []
    for op_types in (("Add",), ("Max", "Clip")):
        node, guard = _unmoved(divisor).made_by(*op_types), 0.0
        if node and len(node.inputs) == len(node.operands) == 2:
            number, other = sorted(node.operands, key=lambda x: x.const is None)
            if number.const is not None and number.const.size == 1 and number.const.item() > 0:
                divisor, guard = other, float(number.const.item())
        guards.append(guard)
    return divisor, guards[1], guards[0]


def _is_sum(op: Builder, x: Tensor, from_batch: set[Tensor]) -> bool:
    """Whether `x` adds up sums, as in `-(a.sum() + 0.5 * b.sum())`."""
    pending = [x]
    while pending:
        if not (x := pending.pop()).made_by("ReduceSum", "ReduceSumSquare", "ReduceL1"):
            if not (addends := _addends(op, x, from_batch)):
                return False
            pending += [addend for addend, _ in addends]
    return True


def _addends(op: Builder, x: Tensor, from_batch: set[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """The numbers that `x` is a weighted sum of, with their weights."""
    plus, minus = op.constant(1), op.constant(-1)
    if node := x.made_by("Identity", "Cast", "Reshape", "Squeeze", "ReduceMean", "Neg"):
        first = node.operands[0]
        whole = _is_number(first) and (first.is_float or bool(first.made_by("ReduceSum")))
        return [(first, minus if node.op_type == "Neg" else plus)] if whole else []
    if not x.is_float:
        return []
    if node := x.made_by("Add", "Sum", "Sub"):
        signs = [plus, minus] if node.op_type == "Sub" else [plus] * len(node.operands)
        return list(zip(node.operands, signs, strict=True))
    if node := x.made_by("Mul", "Div"):
        a, b = node.operands
        if b not in from_batch:
            return [(a, b if node.op_type == "Mul" else 1 / b)]
        if a not in from_batch and node.op_type == "Mul":
            return [(b, a)]
    return []


def values_read_from(
    op: Builder, sources: Iterable[Tensor], outputs: Iterable[Tensor], sizes_too: bool
) -> set[Tensor]:
    """What changes with the numbers in `sources`, or also with their sizes, up to `outputs`."""
    reached = set(sources)
    for node in ancestors(outputs, op.scope):
        if not reached.isdisjoint(node.sources) and (
            sizes_too or node.op_type not in ("Shape", "Size")
        ):
            reached.update(node.outputs)
    return reached
