"""Low-rank adapters beside the matrix products and convolutions of a model."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...errors import UsageError
from ...files.model import Model
from ...files.surgery import Surgery
from ...files.wiring import wiring_of
from ...graph.names import Patterns, as_list, matches, spellings
from ...graph.types import FLOATS, Array
from ..weights.convolutions import find_convolutions, integer_kernels
from ..weights.defaults import aliases_of, find_weights
from ..weights.linear_layers import Product, find_products, is_output_layer
from ..weights.records import CALL_KEY, note_of

ALL_LINEAR = "all-linear"
_EARLIER_ADAPTER = re.compile(r"\.lora_[AB]\b")


@dataclass(frozen=True)
class LoRA:
    """Low-rank adapters: each targeted weight gains `alpha / rank` times a product A·B.

    See docs/weights.md.

    Args:
        targets: Names or globs of MatMul or Gemm weights. One that matches none of those is tried
            on the kernels of convolutions. `"all-linear"` stands for every linear layer but the
            output layer.
        rank: The inner size of A·B.
        alpha: Sets the adapters' scale. By default it equals `rank`, for a scale of 1.
    """

    targets: str | Sequence[str] = "*"
    rank: int = 8
    alpha: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.targets, int):
            raise UsageError(f"a LoRA's first argument is its targets: write rank={self.targets}")
        if self.rank < 1:
            raise UsageError(f"a LoRA's rank must be at least 1, not {self.rank}")

    @property
    def scale(self) -> float:
        """Internal. The factor of A·B."""
        return 1.0 if self.alpha is None else self.alpha / self.rank


@dataclass(frozen=True)
class Adapter:
    weight: str
    products: list[Product]
    down: str
    up: str
    scale: float
    mergeable: bool  # otherwise its nodes stay in the saved graph

    def merged(self, weight: Array, values: Mapping[str, Array]) -> Array:
        change = values[self.down] @ values[self.up] * self.scale
        change = change.T if self.products[0].transposed else change
        total: Array = weight.astype(change.dtype) + change.reshape(weight.shape)
        return total


class LayerNames(NamedTuple):
    """Each way to name a weight, by its kind."""

    matrices: dict[str, str]
    kernels: dict[str, str]
    integer_kernels: dict[str, str]
    in_blocks: dict[str, str]  # the matrices, but for the output layer's


def _layers(
    model: Model, in_subgraphs: bool
) -> tuple[dict[str, list[Product]], dict[str, str], LayerNames]:
    """Where each weight is multiplied by, and its readable name."""
    aliases = aliases_of(find_weights(model))
    by_weight: dict[str, list[Product]] = defaultdict(list)
    for product in (*find_products(model), *find_convolutions(model)):
        if in_subgraphs or product.last_node < len(model.proto.graph.node):
            by_weight[product.weight].append(product)
    readable = {name: aliases.get(name, found[0].alias) for name, found in by_weight.items()}
    kernels = {name: None for name, found in by_weight.items() if found[0].kernel_shape}
    integers = {name: name.removesuffix("_quantized") for name in integer_kernels(model)}
    matrices, wiring = [name for name in by_weight if name not in kernels], wiring_of(model)
    names = LayerNames(
        spellings(matrices, readable),
        spellings(kernels, readable),
        spellings(integers, integers),
        spellings(
            name
            for name in matrices
            if not (is_output_layer(wiring, by_weight[name][0]) or _EARLIER_ADAPTER.search(name))
        ),
    )
    return by_weight, readable, names


def layer_names(model: Model, in_subgraphs: bool) -> LayerNames:
    return _layers(model, in_subgraphs)[2]


def select_layers(targets: Patterns, by_prefix: Mapping[str, LayerNames]) -> list[str]:
    """Checkpoints hold the patterns, so one that matches a matrix never matches a kernel too."""
    matrices, kernels, integers, in_blocks = (
        {p + text: p + name for p, each in by_prefix.items() for text, name in each[kind].items()}
        for kind in range(4)
    )
    found = []
    for pattern in as_list(targets):
        if pattern == ALL_LINEAR and not in_blocks:
            raise UsageError(f"'{pattern}' finds no linear layer before the model's output layer")
        own = [*in_blocks] if pattern == ALL_LINEAR else []
        own = own or _matches_if_any(pattern, matrices) or _matches_if_any(pattern, kernels)
        if not own and _matches_if_any(pattern, integers):
            raise UsageError(
                f"'{pattern}' is the kernel of a convolution that computes in integers, which takes"
                " no adapter: quantize in the QDQ format, or leave convolutions as floats"
            )
        found += own or matches(pattern, matrices | kernels, "MatMul or Gemm weight, and no kernel")
    return list(dict.fromkeys(found))


def _matches_if_any(pattern: str, known: Mapping[str, str]) -> list[str]:
    """The names that match. An earlier run's adapter matches only by its exact name."""
    try:
        found = matches(pattern, known, "")
        return [name for name in found if pattern in known or not _EARLIER_ADAPTER.search(name)]
    except UsageError:
        return []


def plan_adapters(model: Model, lora: LoRA, in_subgraphs: bool) -> list[Adapter]:
    by_weight, readable, known = _layers(model, in_subgraphs)
    readers = wiring_of(model).readers
    names, adapters = model.taken_names(), []
    for weight in select_layers(lora.targets, {"": known}):
        first = by_weight[weight][0]
        # A matrix used both ways round, as in a tied autoencoder, is adapted the first way only.
        products = [
            p for p in by_weight[weight] if p.kernel_shape or p.transposed == first.transposed
        ]
        steps = {step for product in products for step in product.route}
        read_only_here = all(
            len(readers[name]) == count for name, count in Counter(n for n, _ in steps).items()
        )
        plain = model.stored[weight].dtype in FLOATS and not any(p.quantized for p in products)
        stem = readable[weight].removesuffix(".weight")
        down, up = (names.claim(f"{stem}.lora_{part}") for part in "AB")
        adapters.append(Adapter(weight, products, down, up, lora.scale, plain and read_only_here))
    return adapters


def initial_values(adapters: Sequence[Adapter], rank: int, seed: int) -> dict[str, Array]:
    """B starts at zero, so that the adapted model starts as the original."""
    rng, arrays = np.random.default_rng([seed, 2]), {}
    for adapter in adapters:
        product = adapter.products[0]
        dtype, bound = product.dtype, product.rows**-0.5
        arrays[adapter.down] = rng.uniform(-bound, bound, (product.rows, rank)).astype(dtype)
        arrays[adapter.up] = np.zeros((rank, product.columns), dtype)
    return arrays


class _Insertion(Surgery):
    """New nodes count as part of the layer's recorded call, so that a detach holds for them."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.call = ""
        self.calls: dict[str, str] = {}

    def node(self, prefix: str, op_type: str, *inputs: str, **settings: Any) -> str:
        output = super().node(prefix, op_type, *inputs, **settings)
        self.calls[output] = self.call
        return output


def with_adapters(model: Model, adapters: Sequence[Adapter], arrays: Mapping[str, Array]) -> Model:
    surgery = _Insertion(model)
    for adapter in adapters:
        down, up = (surgery.store(name, arrays[name]) for name in (adapter.down, adapter.up))
        for product in adapter.products:
            surgery.call = note_of(model.nodes[product.last_node], CALL_KEY)
            factor = np.array(adapter.scale * product.alpha, arrays[down].dtype)
            if product.kernel_shape:
                _add_to_kernel(surgery, product, down, up, factor, adapter.products[0].transposed)
            else:
                _insert(surgery, product, down, up, factor)
    adapted = surgery.finish()
    for node in adapted.nodes:
        if node.output and (call := surgery.calls.get(node.output[0])):
            node.metadata_props.add(key=CALL_KEY, value=call)
    return adapted


def _add_to_kernel(
    surgery: Surgery, product: Product, down: str, up: str, factor: Array, transposed: bool
) -> None:
    """The change goes into the kernel itself, so it suits any stride, dilation and grouping."""
    prefix, convolution = down.removesuffix("_A"), surgery.nodes[product.last_node]
    if factor != 1:
        down = surgery.node(prefix, "Mul", down, surgery.store(f"{prefix}/scale", factor))
    change = surgery.node(prefix, "MatMul", down, up)
    if transposed:
        change = surgery.node(prefix, "Transpose", change, perm=[1, 0])
    shape = surgery.store(f"{prefix}/shape", np.array(product.kernel_shape, np.int64))
    change = surgery.node(prefix, "Reshape", change, shape)
    convolution.input[1] = surgery.node(prefix, "Add", convolution.input[1], change)
    surgery.place_after(product.last_node)


def _insert(surgery: Surgery, product: Product, down: str, up: str, factor: Array) -> None:
    prefix, last = down.removesuffix("_A"), surgery.nodes[product.last_node]
    result = last.output[0]
    base = last.output[0] = surgery.names.claim(f"{prefix}/base")
    x = product.x
    if product.x_quantization:
        x = surgery.node(prefix, "DequantizeLinear", x, *product.x_quantization)
    if product.flips_x:
        x = surgery.node(prefix, "Transpose", x, perm=[1, 0])
    narrow = surgery.node(prefix, "MatMul", x, down)
    if factor != 1:
        narrow = surgery.node(prefix, "Mul", narrow, surgery.store(f"{prefix}/scale", factor))
    change = surgery.node(prefix, "MatMul", narrow, up)
    if product.y_quantization:
        base = surgery.node(prefix, "DequantizeLinear", base, *product.y_quantization)
        total = surgery.node(prefix, "Add", base, change)
        surgery.node(prefix, "QuantizeLinear", total, *product.y_quantization, output=result)
    else:
        surgery.node(prefix, "Add", base, change, output=result)
    surgery.place_after(product.last_node)
