"""Putting a new linear layer in the place of a classifier's last one."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from ...errors import ModelError, UsageError
from ...files.graph_edits import set_nodes
from ...files.model import Model
from ...files.structure import in_running_order, names_read_by
from ...files.surgery import Surgery
from ...graph.types import Array, DType
from ...graph.values import Tensor
from .head import Head, Headed, source_of, values_of
from .last_layer import Classifier, Layer, Tail

# Keys of metadata that describe the old classes.
_OF_CLASSES = re.compile(
    r"(num_|n_)?(names|class(es|_?names|_?labels)|labels|label_?names|categories)|id2label|label2id"
    r"|char(acter)?s?|charset|alphabet",
    re.IGNORECASE,
)
_MOST_UNNAMED = 4


def replace_head(model: Model, head: Head, seed: int) -> Headed:
    values = values_of(model)
    classifier = Classifier(model, values)
    output = classifier.usual_output() if head.on is None else source_of(model, head, values)
    layer = classifier.layer_of(output)
    tail, count = classifier.tail_of(layer), int(head.outputs)
    if output not in tail.scores:
        raise UsageError(f"'{output}' has no score for each class: name another value with `on`")
    for name, size in tail.rankings.items():
        if size > count:
            raise UsageError(
                f"TopK lists {size} classes in '{name}', and the head has only {count}"
            )
    changed = classifier.made_from(layer.node.output)

    # The old tensors go first, since they may have the names that the new ones want.
    surgery = Surgery(_without_layer(model, layer, tail, values, changed))
    surgery.names.claim(layer.node.output[0])
    dtype = values[layer.x_quantization[0] if layer.x_quantization else layer.x].dtype
    arrays = _initial_values(layer, count, tail.rectified, dtype, seed)
    weights = [surgery.store(f"head.{name}", array) for name, array in arrays.items()]
    _add_layer(surgery, layer, *weights)
    for node in surgery.proto.graph.node:
        if (axis := tail.reshapes.get(node.output[0])) is not None:
            _set_size(surgery, node, values, axis, count)
    headed = _with_new_sizes(surgery.finish(), changed, layer.classes, count)
    return Headed(headed, output, weights)


def _without_layer(
    model: Model, layer: Layer, tail: Tail, values: Mapping[str, Tensor], changed: set[str]
) -> Model:
    """The model without the old layer and the stored shapes that hold its number of classes.

    It is not valid until the caller adds nodes that make those values.
    """
    proto = model.copy_of_proto()
    graph, loose = proto.graph, set(layer.node.input)
    nodes = [node for node in in_running_order(graph.node) if node.output != layer.node.output]
    fixed = set()
    for node in nodes:
        if (y := node.output[0]) in tail.dropped:
            loose.update(node.input)
            node.CopyFrom(onnx.helper.make_node("Identity", [tail.dropped[y]], [y], node.name))
        elif y in tail.reshapes and values[node.input[1]].stored is not None:
            loose.add(node.input[1])
            fixed.add(y)
    needed, kept = {*model.outputs, layer.x, *layer.x_quantization}, []
    for node in reversed(nodes):
        if needed.isdisjoint(node.output) and not loose.isdisjoint(node.output):
            loose.update(names_read_by(node))
            continue
        kept.append(node)
        needed.update(node.input[:1] if node.output[0] in fixed else names_read_by(node))
    set_nodes(graph, reversed(kept))
    gone = loose - needed - {entry.name for entry in model.inputs}
    _remove(graph.initializer, gone)
    _remove(graph.input, gone)
    _remove(graph.value_info, gone | changed)
    for sparse in [each for each in graph.sparse_initializer if each.values.name in gone]:
        graph.sparse_initializer.remove(sparse)
    for entry in list(proto.metadata_props):
        if _OF_CLASSES.fullmatch(entry.key) or _lists_classes(entry.value, layer.classes):
            proto.metadata_props.remove(entry)
    return replace(model, proto=proto)


def _lists_classes(text: str, classes: int) -> bool:
    """Whether it has a name for each class. An alphabet may lack the blank, a space or the like."""
    try:
        literal = ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        literal = None
    if isinstance(literal, dict):
        numbered = (all(str(x).isdigit() for x in side) for side in (literal, literal.values()))
        ways = [[*literal]] if any(numbered) else []
    elif isinstance(literal, list | tuple):
        ways = [list(literal)] if any(isinstance(each, str) for each in literal) else []
    elif literal is None or isinstance(literal, int):
        ways = [text.strip("\r\n").split(mark) for mark in "\n,;|"]
        ways += [list(text)] if len(set(text)) == len(text) >= 10 else []
    else:
        ways = []
    lacking = _MOST_UNNAMED if classes >= 10 else 0
    return any(max(classes - lacking, 2) <= len(names) <= classes for names in ways)


def _remove(entries: Any, names: Collection[str]) -> None:
    for index in reversed(range(len(entries))):
        if entries[index].name in names:
            del entries[index]


def _initial_values(
    layer: Layer, count: int, rectified: bool, dtype: DType, seed: int
) -> dict[str, Array]:
    shape = (layer.width, count)
    rng, bound = np.random.default_rng([seed, 1]), layer.width**-0.5
    weight, bias = (rng.uniform(-bound, bound, each) for each in (shape, (count,)))
    if rectified:  # a class whose score starts below zero would never get a gradient
        weight, bias = weight / 100, np.ones(count)
    if layer.node.op_type == "Conv":
        weight = weight.T.reshape(count, layer.width, *[1] * layer.spatial_axes)
    return {"weight": weight.astype(dtype, order="C"), "bias": bias.astype(dtype)}


def _add_layer(surgery: Surgery, layer: Layer, weight: str, bias: str) -> None:
    x, y = layer.x, layer.node.output[0]
    if layer.node.op_type == "Conv":  # its strides and padding stay
        settings = {a.name: onnx.helper.get_attribute_value(a) for a in layer.node.attribute}
        surgery.node("head", "Conv", x, weight, bias, output=y, **settings)
        return
    if layer.x_quantization:
        x = surgery.node("head", "DequantizeLinear", x, *layer.x_quantization)
    if layer.flips_x:
        x = surgery.node("head", "Transpose", x, perm=[1, 0])
    surgery.node("head", "Add", surgery.node("head", "MatMul", x, weight), bias, output=y)


def _set_size(
    surgery: Surgery, reshape: onnx.NodeProto, values: Mapping[str, Tensor], axis: int, size: int
) -> None:
    target = values[reshape.input[1]].stored
    is_axis = np.arange(values[reshape.output[0]].rank) == axis
    if target is not None:
        reshape.input[1] = surgery.store("head/shape", np.where(is_axis, size, target.numpy()))
        return
    others = surgery.store("head/other_axes", (~is_axis).astype(np.int64))
    classes = surgery.store("head/classes", is_axis.astype(np.int64) * size)
    kept = surgery.node("head", "Mul", reshape.input[1], others)
    reshape.input[1] = surgery.node("head", "Add", kept, classes)


def _with_new_sizes(headed: Model, changed: set[str], was: int, count: int) -> Model:
    """In what the outputs declare. The graph is traced without that, which also checks it."""
    bare = headed.copy_of_proto()
    for entry in (each for each in bare.graph.output if each.name in changed):
        entry.type.tensor_type.ClearField("shape")
    try:
        values = values_of(replace(headed, proto=bare))
    except ModelError as error:
        raise UsageError(
            f"what follows the last layer cannot take {count} classes: {error}"
        ) from None
    proto = headed.copy_of_proto()
    for entry in (each for each in proto.graph.output if each.name in changed):
        dims, found = entry.type.tensor_type.shape.dim, values[entry.name].shape
        for axis, dim in enumerate(dims):
            size = found[axis] if found and len(found) == len(dims) else None
            if dim.dim_value == was and isinstance(size, int):
                dim.dim_value = size
            elif dim.dim_value == was and (axis or len(dims) == 1):
                dim.dim_value = count
    return replace(headed, proto=proto)
