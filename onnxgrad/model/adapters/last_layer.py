"""Finding a classifier's last linear layer, and what the file does with its scores."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx

from ...errors import UsageError
from ...files.model import Model
from ...files.structure import in_running_order, names_read_by
from ...files.wiring import operator_of, wiring_of
from ...graph.names import quoted
from ...graph.values import Tensor
from ..weights.linear_layers import find_products

_RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
MOVING = (*_RESHAPING, "Transpose", "Identity", "Cast", "Dropout")
_ROUNDING = ("QuantizeLinear", "DequantizeLinear")
_RECTIFYING = ("Relu", "Clip")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_REDUCING = ("ReduceMean", "ReduceMax", "ReduceSum")
_CHOOSING = ("ArgMax", "ArgMin", "TopK")
# These work for any number of classes.
_ON_SCORES = (
    *MOVING,
    *_ROUNDING,
    *_RECTIFYING,
    *_ARITHMETIC,
    *_REDUCING,
    *"Softmax LogSoftmax Log Sigmoid Tanh LeakyRelu Resize Upsample".split(),
    *"GlobalAveragePool GlobalMaxPool AveragePool MaxPool".split(),
)


class Layer(NamedTuple):
    node: onnx.NodeProto  # whose output is the product
    x: str
    width: int
    classes: int
    spatial_axes: int = 0  # of a convolution
    flips_x: bool = False
    x_quantization: tuple[str, ...] = ()
    gives_integers: bool = False


@dataclass
class Tail:
    """The nodes after the layer. Each goes by its first output."""

    scores: set[str]  # the values that have an axis of classes
    dropped: dict[str, str] = field(default_factory=dict)  # with the input to pass on instead
    reshapes: dict[str, int] = field(default_factory=dict)  # with the axis of the classes
    rankings: dict[str, int] = field(default_factory=dict)  # with how many classes each lists
    rectified: bool = False


def _refusal(node: onnx.NodeProto, reason: str) -> UsageError:
    return UsageError(
        f"cannot replace the last layer: {node.op_type} node '{node.name or node.output[0]}'"
        f" {reason}. Without `replace`, a head is added on the value that `on` names"
    )


class Classifier:
    def __init__(self, model: Model, values: Mapping[str, Tensor]) -> None:
        self._model, self._values = model, values
        self._nodes = in_running_order(model.proto.graph.node)
        self._wiring = wiring_of(model)
        self._varying = self.made_from(entry.name for entry in model.inputs)
        self._products = {model.nodes[p.last_node].output[0]: p for p in find_products(model)}

    def _maker(self, name: str) -> onnx.NodeProto:
        return self._wiring.nodes[self._wiring.makers[name]]

    def made_from(self, names: Iterable[str]) -> set[str]:
        found = set(names)
        for node in self._nodes:
            if not found.isdisjoint(names_read_by(node)):
                found.update(filter(None, node.output))
        return found

    def usual_output(self) -> str:
        """The output whose layer is replaced by default.

        It is `logits`, or else the first output, provided that all but the features come from one
        layer.
        """
        floats = [name for name in self._model.scores if self._values[name].is_float]
        if not floats:
            raise UsageError("the model has no float output, so it has no last layer to replace")
        if "logits" in floats:
            return "logits"
        layers = {node.output[0] for node in self._nodes if self._is_layer(node)}
        last = [name for name in floats if layers.isdisjoint(self.made_from([name]) - {name})]
        if len({self._start_of(name) for name in last}) != 1:
            raise UsageError(
                f"say whose last layer to replace, with `on` or --head-on: one of {quoted(floats)}"
            )
        return next((name for name in last if self._keeps_width(name)), last[0])

    def _keeps_width(self, name: str) -> bool:
        """Whether the output has a score for each class, unlike a single confidence."""
        layer = self.layer_of(name)
        return name in self.tail_of(layer).scores

    def _is_layer(self, node: onnx.NodeProto) -> bool:
        return _kind_of(node) in ("Gemm", "MatMul", "Conv") or node.output[0] in self._products

    def _start_of(self, name: str) -> str:
        """Walk back from an output, through the nodes that may follow a last layer, to their input."""
        while (node := self._wiring.node_making(name)) and not self._is_layer(node):
            operands = node.input[: 2 if node.op_type in _ARITHMETIC else 1]
            sources = [x for x in operands if x in self._varying]
            if _kind_of(node) not in (*_ON_SCORES, *_CHOOSING) or len(sources) != 1:
                break
            name = sources[0]
        return name

    def layer_of(self, output: str) -> Layer:
        node = self._wiring.node_making(self._start_of(output))
        if node is None:
            raise UsageError(f"no linear layer makes '{output}', so there is none to replace")
        if not self._is_layer(node):
            raise _refusal(node, f"makes '{output}', and is not a Gemm, a MatMul or a 1x1 Conv")
        if _kind_of(node) not in ("Gemm", "MatMul", "Conv"):
            own = self._products[node.output[0]]
            more = own.flips_x, own.x_quantization, bool(own.y_quantization)
            return Layer(node, own.x, own.rows, own.columns, 0, *more)
        x, weight, *bias = node.input
        sizes = self._sizes(weight)
        if sizes is None or not self._varying.isdisjoint([weight, *bias]):
            raise _refusal(node, "does not multiply by a stored weight and add a stored bias")
        settings = {a.name: a.i for a in node.attribute}
        if node.op_type == "Conv":
            if math.prod(sizes[2:]) != 1 or settings.get("group", 1) != 1:
                raise _refusal(node, "is not a 1x1 convolution over all channels")
            return Layer(node, x, sizes[1], sizes[0], len(sizes) - 2)
        if len(sizes) != 2:
            raise _refusal(node, f"has a weight of shape {sizes}, which is not a matrix")
        width, classes = sizes[::-1] if settings.get("transB") else sizes
        return Layer(node, x, width, classes, flips_x=bool(settings.get("transA")))

    def _sizes(self, name: str) -> list[int] | None:
        shape = self._values[name].shape
        sizes = [dim for dim in shape or () if isinstance(dim, int)]
        return sizes if shape is not None and len(sizes) == len(shape) else None

    def tail_of(self, layer: Layer) -> Tail:
        """The nodes after the layer. One that is tied to the old classes and must stay is refused."""
        start = layer.node.output[0]
        tail, unbiased, probabilities = Tail({start}), {start}, set[str]()
        choices, integers = set[str](), {start} if layer.gives_integers else set()
        for node in self._nodes:
            kind, read = _kind_of(node), set(names_read_by(node))
            own = read & (tail.scores | choices)
            if not own or kind in ("Shape", "Size"):
                continue
            x, y = min(own), node.output[0]
            allowed = MOVING if x in choices else (*_ON_SCORES, *_CHOOSING)
            if (
                kind not in allowed
                or len(own) > 1
                or (kind not in _ARITHMETIC and x != node.input[0])
            ):
                raise _refusal(node, "comes after it, and may be made for the old classes")
            if kind == "TopK" and (size := self._ranked(node)):
                tail.rankings[y] = size
            if x in choices or kind in _CHOOSING or self._loses_classes(node, x, layer.classes):
                choices.update(filter(None, node.output))
                continue
            tail.scores.add(y)
            tail.rectified |= kind in _RECTIFYING
            if x in probabilities and kind not in (*MOVING, *_ROUNDING, "Log"):
                raise _refusal(node, "changes the probabilities, so no logits stand for them")
            if kind == "Softmax" or (x in probabilities and kind != "Log"):
                probabilities.add(y)
            if kind == "QuantizeLinear" or (x in integers and kind != "DequantizeLinear"):
                integers.add(y)
            # The range that the old scores were rounded in would clip the new ones.
            if kind in _ROUNDING or (
                kind in _ARITHMETIC and self._is_bias(node, x, x in unbiased, layer.classes)
            ):
                tail.dropped[y] = x
            if x in unbiased and kind in (*MOVING, *_ROUNDING):
                unbiased.add(y)
            if kind == "Reshape" and (axis := self._class_axis(x, y, layer)) is not None:
                tail.reshapes[y] = axis
        if rounded := [name for name in self._model.outputs if name in integers]:
            raise _refusal(self._maker(rounded[0]), "gives out scores as integers")
        return tail

    def _ranked(self, top: onnx.NodeProto) -> int | None:
        if len(top.input) == 1:
            return next((a.i for a in top.attribute if a.name == "k"), None)
        stored = self._values[top.input[1]].stored
        return None if stored is None else int(stored.numpy().flat[0])

    def _loses_classes(self, node: onnx.NodeProto, x: str, classes: int) -> bool:
        before, after = (self._values[name].shape or () for name in (x, node.output[0]))
        if node.op_type in _REDUCING:
            return classes in before and (classes not in after or len(after) < min(len(before), 2))
        fixed = all(isinstance(dim, int) for dim in after[1:])
        if after and fixed and classes not in after[len(after) > 1 :]:
            raise _refusal(node, f"does not keep the {classes} classes on an axis of their own")
        return False

    def _is_bias(self, node: onnx.NodeProto, x: str, is_first: bool, classes: int) -> bool:
        """Whether the node adds the layer's bias. A scalar such as a temperature is not one."""
        other = node.input[node.input[0] == x]
        sizes = self._sizes(other)
        if sizes is not None and other not in self._varying:
            if is_first and node.op_type == "Add" and math.prod(sizes) in (1, classes):
                return True
            if math.prod(sizes) == 1:
                return False
        raise _refusal(node, f"combines its scores with '{other}', which is not a bias")

    def _class_axis(self, x: str, y: str, layer: Layer) -> int | None:
        """In a Reshape's result. None where the Reshape works that size out by itself."""
        shape = self._values[y].shape or ()
        axes = [axis for axis, dim in enumerate(shape) if dim == layer.classes]
        # A fixed batch may be as long by chance.
        axes = axes[1:] if len(axes) > 1 and axes[0] == 0 else axes
        if len(axes) < 2:
            return axes[0] if axes else None
        if not layer.spatial_axes and (self._values[x].shape or ())[-1:] == shape[-1:]:
            return axes[-1]
        raise _refusal(self._maker(y), "has several axes as long as that of the classes")


def _kind_of(node: onnx.NodeProto) -> str:
    """onnxruntime's quantizer writes its own versions of these two for types that an opset lacks."""
    return node.op_type if node.op_type in _ROUNDING else operator_of(node)
