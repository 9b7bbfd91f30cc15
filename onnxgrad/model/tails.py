"""The nodes between a model's last layers and one value, as a small graph that can run alone."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from ..convert.exporter import Interface, export
from ..errors import Error
from ..graph.builder import Builder
from ..graph.schemas import attribute
from ..graph.traits import is_random, traits_of
from ..graph.types import FLOAT32, Array, Dim, Product, Type
from ..graph.values import OWN_DOMAIN, Node, Tensor, ancestors
from ..runtime.session import Session

Filler: TypeAlias = Callable[[Array], Array]

_FREE_SIZE = 3  # stands for every size that varies
_DEPTHS = (40, 8, 2)  # a tail that cannot run at these sizes is tried again, shorter
_MOST_CHOICES = 3  # of Ifs whose branches are tried in all combinations
_CONTESTING_LAYERS = 3
_MOST_ENLARGED = 1 << 22
# Their results lie between their first input's values, on the same axes.
RESAMPLING = ("Resize", "Upsample", "AveragePool", "MaxPool", "GridSample")
_UNBOUNDING = frozenset(
    "Add Sub Sum Mean Mul Neg Gather GatherElements ReduceMean ReduceSum GlobalAveragePool"
    " Relu LeakyRelu Gelu Shape ConstantOfShape".split()
)
_CHANNELS_SECOND = ("Conv", "BatchNorm", "InstanceNorm", "GroupNorm")
_LAYER_NAMES = ("Conv", "MatMul", "Gemm", "LSTM", "Attention", "LayerNormalization")


@dataclass(frozen=True)
class Limits:
    """Where a tail ends, besides at the layers."""

    hidden: Collection[Tensor] = ()  # values that are not looked behind
    is_mixture: Callable[[Node], bool] = lambda _: (
        False
    )  # a product that is looked behind after all


def tails_of(y: Tensor, limits: Limits) -> Iterator[Tail]:
    """One for each way through the Ifs."""
    first = _runnable(y, limits, ())
    count = min(first.branchings, _MOST_CHOICES) if first else 0
    others = itertools.islice(itertools.product((0, 1), repeat=count), 1, None)
    yield from filter(None, (first, *(_runnable(y, limits, choices) for choices in others)))


def _runnable(y: Tensor, limits: Limits, choices: tuple[int, ...]) -> Tail | None:
    for depth in _DEPTHS:
        try:
            return Tail(y, limits, choices, depth)
        except Error:
            continue
    return None


class Tail:
    """Its inputs stand for the results of layers, and for the data that it reads itself."""

    def __init__(self, y: Tensor, limits: Limits, choices: tuple[int, ...], depth: int) -> None:
        self._op, self._limits, self._choices = Builder(), limits, choices
        self._copies: dict[Tensor, Tensor] = {}
        self._branches: dict[Node, int] = {}
        self._stand_ins: dict[Tensor, Tensor] = {}
        self._result = self._op.distinct(self._op.widened(self._copy(y, depth)))
        nodes = ancestors([self._result], self._op.scope)
        read = {x for node in nodes for x in node.sources}
        self.sources = {x: own for x, own in self._stand_ins.items() if own in read}
        self.rank = len(self._result.static_shape or ())
        self.branchings = len(self._branches)
        self.may_bound = not all(
            node.operator in _UNBOUNDING or traits_of(node.operator).rearranges for node in nodes
        )
        self._session: Session | None = None
        if self.may_bound:
            self._run(lambda x, shape: np.zeros(shape))

    def samples(self, fillers: Mapping[Tensor, Filler]) -> list[Array]:
        """The value, for layers' results that are all large, all small, and of mixed signs."""
        rng = np.random.default_rng(0)
        has_layers = any(x.node for x in self.sources)

        def sample(least: float, most: float, signs: tuple[int, ...]) -> Array:
            def draw(x: Tensor, shape: tuple[int, ...]) -> Array:
                if (
                    has_layers and x.node is None and x.stored is None
                ):  # beside a layer, data is mostly a mask
                    return rng.random(shape)
                z = rng.uniform(least, most, shape) * rng.choice(signs, shape)
                return fillers[x](z) if x in fillers else z

            return self._run(draw)

        wide = [sample(10, 30, signs) for signs in ((1,), (-1,), (1, -1))]
        return [*wide, sample(0, 4, (1, -1)), sample(1e3, 1e4, (1, -1))]

    def feature_axis(self, axes: Mapping[Tensor, int | None]) -> int | None:
        """Where the last layers' features end up, counted from the end. Never the first axis."""
        shape = self._result.static_shape or ()
        if len(shape) < 3:
            return -1 if len(shape) == 2 else None

        def numbered(x: Tensor, sizes: tuple[int, ...]) -> Array:
            axis = axes[x] if x in axes else _feature_axis_of(x)
            if axis is None or len(sizes) < 2:
                return np.full(sizes, 0.5)
            steps = np.linspace(0.1, 0.9, sizes[axis]).reshape(-1, *[1] * (-1 - axis))
            return np.broadcast_to(steps * (1 if x.is_float else 100), sizes)

        try:
            y = self._run(numbered)
        except Error:
            return None
        varying = [
            axis
            for axis in range(1 - y.ndim, 0)
            if (np.ptp(y, axis) > 1e-5 * np.abs(y).max(initial=0)).any()
        ]
        if len(varying) > 1:  # as after padding, or a table of positions
            widths = {x.shape[k] for x in self.sources if x.shape and (k := _feature_axis_of(x))}
            varying = [axis for axis in varying if y.shape[axis] in widths]
        return varying[0] if len(varying) == 1 else None

    def is_contested(self, steps_back: int = _CONTESTING_LAYERS) -> bool:
        """Whether the last layers may work across positions, and so show no axis of features.

        So it is where each place on the last axis has a layer of its own, or where the layers
        before have their features on another axis than these read theirs from.
        """
        layers = {
            x: x.node
            for x in self.sources
            if x.node and len(x.shape or ()) == 3 and _is_layer(x.node)
        }
        shape = self._result.static_shape or ()
        if len(self.sources) >= shape[-1] > 1 and self._differs_by_source_along_the_last_axis():
            return True
        for x, node in layers.items() if steps_back else ():
            data = next((each for each in node.operands if not is_stored(each)), None)
            before = (
                _runnable(data, self._limits, ())
                if data is not None and len(data.shape or ()) == 3
                else None
            )
            if before and (
                before.feature_axis({}) not in (None, _feature_axis_of(x))
                or before.is_contested(steps_back - 1)
            ):
                return True
        return False

    def _differs_by_source_along_the_last_axis(self) -> bool:
        levels = dict(zip(self.sources, np.linspace(0.1, 0.9, len(self.sources)), strict=True))
        y = self._run(lambda x, shape: np.full(shape, levels[x]))
        line = y.reshape(-1, y.shape[-1])[0]
        return len(np.unique(line)) == len(line)

    def _run(self, draw: Callable[[Tensor, tuple[int, ...]], Array]) -> Array:
        inputs = {f"x{index}": own for index, own in enumerate(self.sources.values())}
        if self._session is None:
            model = export(self._op, Interface(inputs, {"y": self._result}))
            self._session = Session(model, threads=1)
        feeds = {}
        for name, (x, own) in zip(inputs, self.sources.items(), strict=True):
            shape = own.static_shape or ()
            if own.is_float or (x.node and _is_layer(x.node)):
                values = draw(x, shape)
            else:  # an index that is in range, and a mask that keeps something
                values = np.ones(shape)
                values.flat[1::2] = own.dtype.kind != "b"
            with np.errstate(all="ignore"):
                feeds[name] = np.array(values, order="C").astype(own.dtype)
        return np.asarray(self._session.run(feeds)["y"], FLOAT32)

    def _copy(self, x: Tensor, depth: int) -> Tensor:
        if x not in self._copies:
            self._copies[x] = self._made(x, depth)
        return self._copies[x]

    def _made(self, x: Tensor, depth: int) -> Tensor:
        op, node = self._op, x.node
        if x in self._limits.hidden:
            return self._stand_in(x)
        if x.const is not None:
            return op.constant(x.const)
        if x.stored is not None:
            return op.variable(x.stored)
        if node is None or not depth or is_random(node):
            return self._stand_in(x)
        if _is_layer(node) and not self._limits.is_mixture(node):
            return self._stand_in(x)
        if (same := unrounded(x)) is not x:
            return self._copy(same, depth - 1)
        if node.domain == OWN_DOMAIN or (node.complaint and node.op_type == "Reshape"):
            first = self._copy(node.operands[0], depth - 1)
            return first if node.domain else op.Unsqueeze(first, [0])
        if node.operator == "If":
            count = len(self._branches)
            choice = self._choices[min(count, len(self._choices) - 1)] if self._choices else 0
            body = node.bodies[self._branches.setdefault(node, choice)]
            return self._copy(body.outputs[_place_of(x)], depth - 1)
        if node.operator == "Loop":
            each = self._copy(node.bodies[0].outputs[1 + _place_of(x)], depth - 1)
            return each if _place_of(x) < len(node.inputs) - 2 else op.Unsqueeze(each, [0])
        if node.bodies or any(each.type.sequence or each.type.optional for each in node.operands):
            return self._stand_in(x)
        if node.operator in RESAMPLING:
            return self._refilled(self._copy(node.operands[0], depth - 1), x)
        inputs = [None if each is None else self._copy(each, depth - 1) for each in node.inputs]
        if node.operator == "Concat" and x.is_float:
            inputs = [*self._fitting([each for each in inputs if each is not None], node)]
        y = op.repeat(replace(node, complaint=None), inputs)[_place_of(x)]
        if node.domain and y.static_shape is None:  # onnx infers few shapes outside its own domain
            like = self._copies[node.operands[0]] if x.shape is None else x
            y.type = x.type.with_shape(_made_up_shape(like))
        if _is_sound(y):
            return y
        if traits_of(node.operator).rearranges or node.op_type.startswith("Gather"):
            return self._refilled(self._copies[node.operands[0]], x)
        return self._stand_in(x)

    def _fitting(self, parts: list[Tensor], concat: Node) -> list[Tensor]:
        """Parts that were made up apart, with the first one's sizes on the other axes."""
        wanted = parts[0].static_shape or ()
        joined = attribute(concat, "axis") % max(len(wanted), 1)
        others = {axis: size for axis, size in enumerate(wanted) if axis != joined}
        return [self._resized(x, others) if x.rank == len(wanted) else x for x in parts]

    def _resized(self, x: Tensor, sizes: Mapping[int, int]) -> Tensor:
        for axis, before in enumerate(x.static_shape or ()):
            if sizes.get(axis, before) != before:
                x = self._op.Gather(
                    x, self._op.constant(np.arange(sizes[axis]) % before), axis=axis
                )
        return x

    def _stand_in(self, x: Tensor) -> Tensor:
        dtype = FLOAT32 if x.dtype.kind not in "biuf" else x.dtype
        own = self._stand_ins[x] = self._op.placeholder(Type(dtype, _made_up_shape(x)))
        return own

    def _refilled(self, values: Tensor, like: Tensor) -> Tensor:
        """These values, repeated or cut to the shape that `like` has here."""
        op, old, new = self._op, values.static_shape or (), _made_up_shape(like)
        if like.shape is None or math.prod(new) > max(math.prod(old), _MOST_ENLARGED):
            return values
        if len(old) != len(new):
            places = np.arange(math.prod(new)).reshape(new) % math.prod(old)
            return op.Gather(op.reshape(values, [math.prod(old)]), op.constant(places))
        fixed = [isinstance(dim, int) for dim in like.shape]
        sizes = {k: size for k, size in enumerate(new) if fixed[k] or old[k] <= _FREE_SIZE}
        return self._resized(values, sizes)


def unrounded(x: Tensor) -> Tensor:
    """What was quantized and dequantized to give `x`, or else `x`."""
    node = x.node if x.node and x.node.op_type == "DequantizeLinear" else None
    inner = node and node.operands[0].node
    return inner.operands[0] if inner and inner.op_type == "QuantizeLinear" else x


def is_stored(x: Tensor) -> bool:
    """Whether it is a weight or a constant, perhaps rearranged or dequantized."""
    while (
        x.node
        and x.const is None
        and (
            traits_of(x.node.operator).rearranges or x.node.op_type in ("Cast", "DequantizeLinear")
        )
    ):
        x = x.node.operands[0]
    return x.const is not None or x.stored is not None


def _place_of(x: Tensor) -> int:
    assert x.node is not None
    return next(index for index, y in enumerate(x.node.outputs) if y is x)


def _is_sound(y: Tensor) -> bool:
    """The made-up sizes need not fit each other."""
    shape, reshape = y.static_shape, y.made_by("Reshape")
    if shape is None or min(shape, default=1) < 1:
        return False
    return not reshape or math.prod(shape) == math.prod(reshape.operands[0].static_shape or ())


def _made_up_shape(x: Tensor) -> tuple[int, ...]:
    return (_FREE_SIZE,) * 2 if x.shape is None else tuple(map(_made_up_size, x.shape))


def _made_up_size(dim: Dim) -> int:
    if isinstance(dim, int):
        return dim
    return max(
        part.number * math.prod(map(_made_up_size, part.symbols))
        if isinstance(part, Product)
        else _FREE_SIZE
        for part in dim.parts
    )


def _is_layer(node: Node) -> bool:
    """Whether training could make its results any numbers."""
    traits = traits_of(node.operator)
    if node.operator == "Gather":
        return node.operands[0].is_float and node.operands[0].node is None
    if node.operator == "MatMul" and (table := node.operands[1].const) is not None:
        return not np.isin(table, (0, 1)).all()  # such a table only adds up or picks
    return bool(traits.product or traits.weights) or any(n in node.op_type for n in _LAYER_NAMES)


def _feature_axis_of(x: Tensor) -> int | None:
    node = x.node
    if node is None or x.shape is None or x.rank < 2 or not _is_layer(node):
        return None
    if node.op_type == "Einsum" or node.op_type == "PRelu":
        return None
    channels_last = node.op_type.startswith("Nhwc") or node.attributes.get("channels_last")
    if any(name in node.op_type for name in _CHANNELS_SECOND) and not channels_last:
        return 1 - x.rank
    on_the_left = node.op_type == "MatMul" and len(node.operands[0].shape or ()) == 2 < x.rank
    return -2 if on_the_left and is_stored(node.operands[0]) else -1
