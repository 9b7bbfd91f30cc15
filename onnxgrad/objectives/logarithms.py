"""Logits and log-probabilities, taken from before the model's softmax or sigmoid.

A probability that has rounded to 0 or 1 has no gradient, and that is where a model is most wrong.
Each function gives the right value for any graph. Recognizing the nodes only makes it more
accurate.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import permutations
from typing import TypeAlias

import numpy as np

from ..graph.builder import Builder
from ..graph.schemas import attribute
from ..graph.values import OWN_DOMAIN, Node, Tensor
from ..model.tails import RESAMPLING, unrounded

Form: TypeAlias = Callable[[Builder, Tensor], Tensor]

_TINY = float(np.finfo(np.float32).tiny)
_SELECTING = frozenset(
    "Identity Reshape Flatten Squeeze Unsqueeze Expand Transpose Tile Slice Split"
    " Gather GatherElements GatherND DepthToSpace SpaceToDepth".split()
)
_AVERAGING = frozenset(["ReduceMean", "GlobalAveragePool", "Resize"])
_GROWING = {*_AVERAGING, *RESAMPLING, "ReduceSum", "ReduceMax", "ReduceMin", "GlobalMaxPool"}


def softplus(op: Builder, x: Tensor) -> Tensor:
    """It never overflows. The kinks of Max and Abs cancel at 0, as Max splits a tie."""
    return op.Max(x, 0) + op.Log(1 + op.Exp(-abs(x)))


def logarithm(op: Builder, p: Tensor) -> Tensor:
    if (moved := _before_moves(op, p, logarithm)) is not None:
        return moved
    if (exact := _of_positive(op, p)) is not None:
        return exact
    positive = op.Max(op.widened(p), _TINY)
    if (node := _maker(op, p)) and node.operator == "Sub" and _is_one(one := node.operands[0]):
        # `rest` is 0. It is added so that the stored 1 still gets its gradient, if that is asked
        # for.
        rest = op.widened(one - 1) / op.stop_gradient(positive, once=True)
        return log_complement(op, node.operands[1]) + rest
    return op.Log(positive)


def log_complement(op: Builder, p: Tensor) -> Tensor:
    """log(1 - p)"""
    if (moved := _before_moves(op, p, log_complement)) is not None:
        return moved
    node = _maker(op, p)
    if node and node.operator in _AVERAGING:
        return _log_of_pooled(op, node, log_complement(op, node.operands[0]))
    if (z := _before_sigmoid(op, p)) is not None:
        return -softplus(op, z)
    if (log_p := _of_positive(op, p)) is not None:
        return _log_one_minus_exp(op, log_p)
    return op.Log(op.Max(1 - op.widened(p), _TINY))


def log_odds(op: Builder, p: Tensor) -> Tensor:
    """The logit whose sigmoid is `p`."""
    if (moved := _before_moves(op, p, log_odds)) is not None:
        return moved
    z = _before_sigmoid(op, p)
    return logarithm(op, p) - log_complement(op, p) if z is None else z


def log_odds_of_logarithm(op: Builder, log_p: Tensor) -> Tensor:
    """The logit whose sigmoid has this logarithm."""
    return op.widened(log_p) - _log_one_minus_exp(op, op.widened(log_p))


def scores_of_classes(op: Builder, p: Tensor) -> Tensor:
    """For probabilities that do not add up to 1: a sigmoid's input, or else the logarithm."""
    if (moved := _before_moves(op, p, scores_of_classes)) is not None:
        return moved
    z = _before_sigmoid(op, p)
    return logarithm(op, p) if z is None else z


def scores_of_two_classes(op: Builder, p: Tensor) -> Tensor:
    """A binary model may store each score twice, as -z and z, and take the sigmoid of both.

    These logits give the same probabilities, and move both by opposite amounts.
    """
    if (moved := _before_moves(op, p, scores_of_two_classes)) is not None:
        return moved
    z = _before_sigmoid(op, p)
    return logarithm(op, p) if z is None else z / 2


def logits(op: Builder, p: Tensor) -> Tensor:
    """Numbers whose softmax is `p`, which adds up to 1 along one axis."""
    while (node := _maker(op, p)) and node.operator == "Identity":
        p = node.operands[0]
    if node and node.operator == "Softmax":
        return op.widened(node.operands[0])
    return logarithm(op, p)


FORMS: dict[str, Form] = {
    form.__name__: form
    for form in (
        logarithm,
        log_odds,
        log_odds_of_logarithm,
        scores_of_classes,
        scores_of_two_classes,
        logits,
    )
}


def _maker(op: Builder, x: Tensor) -> Node | None:
    """The node that makes `x`, or None if the gradient of `x` is wanted and so it must stay."""
    return None if x in op.pinned else x.node


def _is_one(x: Tensor) -> bool:
    return x.stored is not None and bool(np.all(x.stored.numpy() == 1))


def _before_moves(op: Builder, p: Tensor, form: Form) -> Tensor | None:
    """Apply an elementwise function before the nodes that only gather, slice or join `p`."""
    if (node := _maker(op, p)) is None:
        return None
    first = node.operands[0] if node.operands else p
    if (same := unrounded(p)) is not p:
        return form(op, same)
    if node.domain == OWN_DOMAIN and node.inputs[1] is None:
        return op.stop_gradient(form(op, first), **node.attributes)
    if node.attributes.get("once") or (node.operator == "Cast" and first.is_float):
        return op.cast(form(op, first), op.widened(p).dtype)
    if node.operator in ("If", "Loop"):
        return op.computed_inside(p, lambda inner: form(op, inner))
    if node.operator == "Concat":
        inputs: list[Tensor | None] = [form(op, part) for part in node.operands]
    elif node.operator in _SELECTING:
        inputs = [form(op, first), *node.inputs[1:]]
    else:
        return None
    results = zip(node.outputs, op.repeat(node, inputs), strict=True)
    return op.assume(next(new for old, new in results if old is p), p)


def _before_sigmoid(op: Builder, p: Tensor) -> Tensor | None:
    if (node := _maker(op, p)) and node.operator == "Sigmoid":
        return op.widened(node.operands[0])
    if node and node.operator in ("Div", "Reciprocal"):  # a / (a + b) has the odds a / b
        whole = _maker(op, node.operands[-1])
        share = node.operands[0] if node.operator == "Div" else None
        is_one = share is None or _is_one(share)
        for a, b in permutations(whole.operands) if whole and whole.operator == "Add" else ():
            if a is share or (is_one and _is_one(a)):
                log_a, log_b = _of_positive(op, a), _of_positive(op, b)
                return None if log_a is None or log_b is None else log_a - log_b
    return _before_quantized(op, p, "QLinearSigmoid")


def _before_quantized(op: Builder, p: Tensor, op_type: str) -> Tensor | None:
    node = _maker(op, p)
    inner = node.operands[0].node if node and node.op_type == "DequantizeLinear" else None
    return op.DequantizeLinear(*inner.inputs[:3]) if inner and inner.op_type == op_type else None


def _of_positive(op: Builder, x: Tensor, depth: int = 12) -> Tensor | None:
    """The logarithm of a formula over exponentials and positive numbers, or None for any other."""
    if x.const is not None or (x.stored is not None and x.stored.size == 1):
        assert x.stored is not None
        return op.Log(op.widened(x)) if (x.stored.numpy() > 0).all() else None
    if (node := _maker(op, x)) is None or not depth or not x.is_float:
        return None
    if (z := _before_sigmoid(op, x)) is not None:
        return -softplus(op, -z)
    if (z := _before_quantized(op, x, "QLinearSoftmax")) is not None:
        rounded = node.operands[0].node
        return op.LogSoftmax(z, axis=rounded and rounded.attributes.get("axis", -1))
    if node.operator == "Softmax":
        return op.LogSoftmax(op.widened(node.operands[0]), axis=attribute(node, "axis"))
    if node.operator == "Exp":
        return op.widened(node.operands[0])
    if node.op_type == "Normalizer" and attribute(node, "norm") == "L1":
        inner = _of_positive(op, node.operands[0], depth - 1)
        return None if inner is None else op.LogSoftmax(inner, axis=-1)
    takes_all = node.operator in ("Mul", "Div", "Add")
    is_copy = node.attributes.get("once") or node.operator == "Cast"
    if not (takes_all or is_copy or node.operator in {*_SELECTING, *_GROWING, "Reciprocal"}):
        return None
    found = [_of_positive(op, each, depth - 1) for each in node.operands[: 2 if takes_all else 1]]
    logs = [each for each in found if each is not None]
    if len(logs) < len(found) or len(node.outputs) > 1:
        return None
    a, b = logs[0], logs[-1]
    match node.operator:
        case "Mul":
            return a + b
        case "Div":
            return a - b
        case "Reciprocal":
            return -a
        case "Add":
            return a + softplus(op, b - a)
        case "ReduceSum" if not attribute(node, "noop_with_empty_axes"):
            return op.ReduceLogSumExp(a, *node.operands[1:], keepdims=attribute(node, "keepdims"))
    if node.operator in _GROWING:
        return _log_of_pooled(op, node, a)
    if is_copy:
        return op.cast(a, op.widened(x).dtype)
    return op.assume(op.repeat(node, [a, *node.inputs[1:]])[0], x)


def _log_of_pooled(op: Builder, node: Node, log_p: Tensor) -> Tensor:
    """Exp is accurate down to -87, where onnxruntime's Sigmoid is 0 at -20."""
    pooled = op.repeat(node, [op.Exp(log_p), *node.inputs[1:]])[0]
    return op.assume(op.Log(op.Max(pooled, _TINY)), node.outputs[0])


def _log_one_minus_exp(op: Builder, x: Tensor) -> Tensor:
    """Near 0, 1 - exp(x) cancels, and -x is as good."""
    rest = op.Where(x > -1e-3, -x * (1 + x / 2), 1 - op.Exp(x))
    return op.Log(op.Max(rest, _TINY))
