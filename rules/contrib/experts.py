"""Mixtures of experts. Tokens are sorted by expert, and each expert multiplies only its own."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from onnxgrad.rulekit import Builder, RuleSet, Site, Size, Tensor, UnsupportedError, row_rules

from .missing_kernels import only_if

rules = RuleSet()

_GATED = ("swiglu", "geglu")
_ON_THE_CPU = ("relu", "gelu", "silu", "identity", "swiglu")
_INTERLEAVED = 1


class Layer(NamedTuple):
    """One linear layer of every expert. Each matrix lies in memory as (outputs, inputs)."""

    matrices: Tensor
    biases: Tensor | None


@dataclass(frozen=True)
class Activation:
    kind: str
    alpha: float
    beta: float
    limit: float | None
    fusion: int
    limit_last: int

    def __call__(self, op: Builder, x: Tensor, linear: Tensor | None) -> Tensor:
        """`linear` comes from a third layer, if there is one."""
        if self.kind not in _GATED:
            return self._plain(op, x) if linear is None else self._plain(op, x) * linear
        if (linear is None) != bool(self.fusion):
            raise UnsupportedError(f"{self.kind} needs either a swiglu_fusion or fc3, and not both")
        gate, linear = self._halves(op, x) if linear is None else (x, linear)
        if self.kind == "geglu":
            return op.Gelu(gate, approximate="tanh") * linear
        limit = self.limit
        if limit is not None:
            gate = gate if self.limit_last else op.Clip(gate, None, limit)
            linear = op.Clip(linear, -limit, limit)
        gate = gate * op.Sigmoid(gate * self.alpha)
        if limit is not None and self.limit_last:
            gate = op.Clip(gate, None, limit)
        return gate * (linear + self.beta)

    def _plain(self, op: Builder, x: Tensor) -> Tensor:
        match self.kind:
            case "identity":
                return x
            case "relu":
                return op.Relu(x)
            case "relu2":
                return op.Relu(x) * x
            case "gelu":
                return op.Gelu(x, approximate="tanh")
            case "silu":
                return x * op.Sigmoid(x)
        raise UnsupportedError(f"its activation {self.kind} is not supported")

    def _halves(self, op: Builder, x: Tensor) -> list[Tensor]:
        rows, half = op.dim(x, 0), op.dim(x, 1) // 2
        if self.fusion == _INTERLEAVED:
            parts = op.split(op.reshape(x, [rows, half, 2]), 2, [1, 1])
        else:
            parts = op.split(x, 1, [half, half])
        return [op.reshape(part, [rows, half]) for part in parts]


def chosen_experts(op: Builder, logits: Tensor, k: int, sparse_mixer: int) -> Tensor:
    """Of equally good experts the kernels take the last, and TopK would take the first."""
    if sparse_mixer:
        raise UnsupportedError(
            "use_sparse_mixer is not supported: the CPU kernel ignores it, and GPUs do not"
        )
    _, from_the_end = op.emit("TopK", op.flip(op.widened(logits), [1]), [k], outputs=2)
    return op.dim(logits, 1) - 1 - from_the_end


def shares_of(op: Builder, logits: Tensor, chosen: Tensor, normalize: int) -> Tensor:
    wide = op.widened(logits)
    if normalize:
        return op.Softmax(op.GatherElements(wide, chosen, axis=1), axis=1)
    return op.GatherElements(op.Softmax(wide, axis=1), chosen, axis=1)


def mixture(
    op: Builder,
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    first: Layer,
    second: Layer,
    third: Layer | None,
    activation: Activation,
) -> Tensor:
    """`chosen` and `shares` are (tokens, k)."""
    experts = op.dim(first.matrices, 0)
    if not isinstance(experts, int):
        raise UnsupportedError("the number of its experts must be fixed")
    (tokens, k), width = op.dims(chosen), op.dim(x, -1)
    pairs = tokens * k
    flat = op.reshape(chosen, [pairs])
    owners, order = op.emit("TopK", flat, op.vector([pairs]), largest=0, outputs=2)
    owners, order = op.assume(owners, flat), op.assume(order, flat)
    counts = op.scatter_add(op.full([experts], 0, np.int64), flat, op.full_like(flat, 1), 0)

    def through(layer: Layer, rows: Tensor) -> Tensor:
        inputs = op.dim(rows, 1)
        outputs: Size = op.count(layer.matrices, [1, 2]) // inputs
        stacked = op.reshape(op.widened(layer.matrices), [outputs * experts, inputs])
        own_rows = op.emit("Split", rows, counts, axis=0, outputs=experts)
        matrices = op.split(stacked, 0, [outputs] * experts)
        products = (op.Gemm(a, b, transB=1) for a, b in zip(own_rows, matrices, strict=True))
        y = op.reshape(op.Concat(*products, axis=0), [pairs, outputs])
        if layer.biases is None:
            return y
        return y + op.assume(op.Gather(op.widened(layer.biases), owners), y)

    rows = op.Gather(op.reshape(op.widened(x), [tokens, width]), order // k)
    hidden = activation(op, through(first, rows), third and through(third, rows))
    places = op.ScatterElements(order, order, op.arange(pairs))
    results = op.reshape(op.Gather(through(second, hidden), places), [tokens, k, width])
    y = op.sum(results * op.reshape(shares, [tokens, k, 1]), [1])
    return op.cast(op.reshape_like(y, x), x.dtype)


@rules.rewrite("com.microsoft.MoE", "com.microsoft.QMoE")
def with_tokens_on_one_axis(
    op: Builder, x: Tensor, *others: Tensor | None, site: Site, **_: Any
) -> Tensor | None:
    """Flatten the input to [tokens, width], as the router's scores are.

    Only then can it be proved that the two have the same rows.
    """
    if x.shape is None or x.rank != 3:
        return None
    batch, length, width = op.dims(x)
    flat = op.reshape(x, [batch * length, width])
    (y,) = op.add(replace(site.node, inputs=(flat, *others)), [flat.type])
    return op.reshape_like(y, x)


rules.declare(
    "com.microsoft.MoE",
    weights={2: "fc1_weight", 3: "fc1_bias", 4: "fc2_weight", 5: "fc2_bias"}
    | {6: "fc3_weight", 7: "fc3_bias"},
    rows=row_rules.first_axis(0, 1),
)


@rules.decomposition("com.microsoft.MoE", note="the choice of experts has a zero derivative")
def mixture_of_experts(
    op: Builder,
    x: Tensor,
    logits: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None = None,
    w3: Tensor | None = None,
    b3: Tensor | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_limit: float | None = None,
    swiglu_fusion: int = 0,
    swiglu_limit_after_activation: int = 0,
) -> Tensor:
    activation = Activation(
        activation_type,
        activation_alpha,
        activation_beta,
        swiglu_limit,
        swiglu_fusion,
        swiglu_limit_after_activation,
    )
    chosen = chosen_experts(op, logits, k, use_sparse_mixer)
    shares = shares_of(op, logits, chosen, normalize_routing_weights)
    third = None if w3 is None else Layer(w3, b3)
    return mixture(op, x, chosen, shares, Layer(w1, b1), Layer(w2, b2), third, activation)


def only_on_gpus(
    third: Tensor | None,
    *,
    activation_type: str,
    swiglu_fusion: int,
    swiglu_limit_after_activation: int,
    **_: Any,
) -> bool:
    return bool(
        third is not None
        or activation_type not in _ON_THE_CPU
        or (activation_type == "swiglu" and swiglu_fusion != _INTERLEAVED)
        or swiglu_limit_after_activation
    )


def _kernel_refuses(*inputs: Tensor | None, **attributes: Any) -> bool:
    return only_on_gpus(inputs[6] if len(inputs) > 6 else None, **attributes)


rules.rewrite("com.microsoft.MoE")(only_if(_kernel_refuses, mixture_of_experts))
