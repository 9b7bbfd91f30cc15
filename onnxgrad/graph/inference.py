"""The types of one node's outputs: ONNX's own inference, sharpened with symbolic sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from .folding import known_entries
from .schemas import attribute, hashable, node_proto, schema_of
from .types import (
    BOOL,
    UNKNOWN,
    Dim,
    Shape,
    Symbol,
    Type,
    broadcast,
    join,
    product_of,
    quotient_of,
    type_from_proto,
    type_to_proto,
    unknown_shape,
)
from .values import Node, Tensor

_ARITHMETIC = frozenset("Add Sub Mul Div Max Min Sum Mean Mod".split())
_COMPARISONS = frozenset("Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor".split())
_POINTWISE = frozenset("Abs Erf Exp Identity Log Neg Reciprocal Relu Sigmoid Sqrt Tanh".split())
# onnx infers nothing for these, at least in some of its versions.
_LIKE_THE_INPUT = frozenset(["GroupNormalization", "MeanVarianceNormalization"])
_SAME_RANK = frozenset(
    "CenterCropPad Concat DFT MaxUnpool Pad Resize Slice Split Tile TopK AveragePool LpPool"
    " MaxPool ConvTranspose".split()
)
_MOST_ANSWERS = 4096
_InputForm = tuple[Any, ...]
_answers: dict[object, list[onnx.TypeProto]] = {}
FAILURES = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ValueError,
    IndexError,
    TypeError,
    RuntimeError,
)


def infer(node: Node, count: int, with_shapes: bool = True) -> list[Type]:
    """Raises one of FAILURES if the node is malformed."""
    operands, op_type = node.operands, node.op_type
    if node.operator in _TEXT_OPERATORS and operands:
        return [_TEXT_OPERATORS[node.operator](node, operands[0].shape)]
    if schema_of(node) is None or node.bodies:
        return [Type()] * count
    if any(x.dtype == UNKNOWN and x.type.opaque is None for x in operands):
        return [Type()] * count
    if with_shapes and not node.domain and count == 1 and operands and not node.attributes:
        # The commonest operators skip the round trip through protobuf.
        first, alike = operands[0], len({x.dtype for x in operands}) == 1
        if op_type in _POINTWISE and len(node.inputs) == 1:
            return [first.type]
        if alike and len(operands) == len(node.inputs) == 2:
            if op_type in _ARITHMETIC:
                return [Type(first.dtype, _broadcast(node))]
            if op_type in _COMPARISONS:
                return [Type(BOOL, _broadcast(node))]
    types = _ask_onnx(node, count, with_shapes)
    if node.domain or not with_shapes:
        return types
    if op_type in _SHARPER:
        types[0] = types[0].with_shape(_merge(_SHARPER[op_type](node), types[0].shape))
    elif op_type in _LIKE_THE_INPUT:
        types[0] = operands[0].type
    elif op_type == "Attention" and all(0 not in (x.shape or ()) for x in operands[:3]):
        types[0] = _without_zeros(types[0])
    elif op_type.startswith("Reduce") and types[0].shape is None:
        types[0] = types[0].with_shape(_reduced(node))
    elif op_type in ("SequenceEmpty", "SequenceInsert"):
        types[0] = _sequence_type(node, types[0])
    if op_type in _SAME_RANK and operands[0].shape is not None:
        rank = operands[0].rank
        types = [t.with_shape(unknown_shape(rank)) if t.shape is None else t for t in types]
    return types


def _ask_onnx(node: Node, count: int, with_shapes: bool) -> list[Type]:
    """Run onnx's shape inference on one node.

    Layers repeat, so results are cached by the node's form, with its symbols numbered.
    """
    labels: dict[Symbol, str] = {}
    forms: list[_InputForm | None] = []
    for x in node.inputs:
        if x is None:
            forms.append(None)
            continue
        known = x.type if with_shapes else x.type.with_shape(None)
        if known.sequence:  # elements differ, so a symbol says nothing of any one
            known = known.with_fresh_symbols()
        named = [
            d if isinstance(d, int) else labels.setdefault(d, f"s{len(labels)}")
            for d in known.shape or ()
        ]
        dims = None if known.shape is None else tuple(named)
        value = x.const.tobytes() if x.const is not None and with_shapes else None
        forms.append((known.dtype, dims, known.sequence, known.optional, known.opaque, value))
    key = node.operator, node.opset, count, tuple(forms), hashable(node.attributes)
    if key not in _answers:
        if len(_answers) >= _MOST_ANSWERS:
            _answers.clear()
        _answers[key] = _infer_with_onnx(node, count, forms)
    symbols = {label: symbol for symbol, label in labels.items()}
    return [type_from_proto(found, symbols) for found in _answers[key]]


def _infer_with_onnx(
    node: Node, count: int, forms: Sequence[_InputForm | None]
) -> list[onnx.TypeProto]:
    schema = schema_of(node)
    assert schema is not None
    inputs = ["" if x is None else f"x{i}" for i, x in enumerate(node.inputs)]
    outputs = [f"y{i}" for i in range(count)]
    types, data = {}, {}
    for name, x, form in zip(inputs, node.inputs, forms, strict=True):
        if x is not None and form is not None:
            types[name] = type_to_proto(x.type.with_shape(form[1]), str)
            if form[-1] is not None and x.const is not None:
                data[name] = onnx.numpy_helper.from_array(x.const, name)
    opsets = [onnx.helper.make_opsetid(node.domain, node.opset)]
    found = onnx.shape_inference.infer_node_outputs(
        schema, node_proto(node, inputs, outputs), types, data, opset_imports=opsets
    )
    return [found.get(name, onnx.TypeProto()) for name in outputs]


def _merge(ours: Shape | None, theirs: Shape | None) -> Shape | None:
    if ours is None or theirs is None or len(ours) != len(theirs):
        return theirs if ours is None else ours
    pairs = zip(ours, theirs, strict=True)
    return tuple(b if isinstance(b, int) and not isinstance(a, int) else a for a, b in pairs)


def _without_zeros(of: Type) -> Type:
    """Make sizes of 0 unknown: onnx infers 0 for a size that depends on a dynamic one."""
    return of.with_shape(of.shape and [size or Symbol.fresh() for size in of.shape])


def _broadcast(node: Node) -> Shape | None:
    return broadcast([x.shape for x in node.operands])


def _optional_input(node: Node, index: int) -> Tensor | None:
    return node.inputs[index] if index < len(node.inputs) else None


def _listed(x: Tensor | None) -> list[Any] | None:
    entries = known_entries(x)
    return None if entries is None else list(entries.flat)


def _as_shape(x: Tensor | None) -> Shape | None:
    entries = _listed(x)
    return None if entries is None else tuple(Symbol.fresh() if e is None else e for e in entries)


def _reshaped(node: Node) -> Shape | None:
    x, target = node.operands
    entries = _listed(target)
    if entries is None:
        return None
    if not attribute(node, "allowzero"):
        copied = x.shape or [None] * len(entries)
        entries = [copied[i] if entry == 0 else entry for i, entry in enumerate(entries)]
    if -1 in entries:
        others = [entry for entry in entries if entry != -1]
        solvable = x.shape is not None and None not in others
        entries[entries.index(-1)] = quotient_of(x.shape or (), others) if solvable else None
    return tuple(Symbol.fresh() if entry is None else entry for entry in entries)


def _flattened(node: Node) -> Shape | None:
    shape, axis = node.operands[0].shape, attribute(node, "axis")
    return None if shape is None else (product_of(shape[:axis]), product_of(shape[axis:]))


def _expanded(node: Node) -> Shape | None:
    return broadcast([node.operands[0].shape, _as_shape(node.inputs[1])])


def _range(node: Node) -> Shape | None:
    start, limit, step = (_listed(x) for x in node.inputs)
    counts_up = start == [0] and step == [1] and limit and isinstance(limit[0], Symbol)
    return tuple(limit or ()) if counts_up else None


def _sliced(node: Node) -> Shape | None:
    x, axes = node.operands[0], _optional_input(node, 3)
    if x.shape is None or axes is None or axes.const is None:
        return None
    # An empty axis stays empty. Older onnx gives it one element when going backwards.
    cut = {int(axis) % x.rank for axis in axes.const if x.shape[axis] != 0}
    return tuple(Symbol.fresh() if axis in cut else dim for axis, dim in enumerate(x.shape))


def _padded(node: Node) -> Shape | None:
    """One amount that is known only at run time makes onnx forget every size."""
    x, pads = node.operands[0], _listed(node.inputs[1])
    if (
        x.shape is None
        or pads is None
        or len(pads) != 2 * x.rank
        or _optional_input(node, 3) is not None
    ):
        return None
    sizes: list[Dim] = []
    for dim, before, after in zip(x.shape, pads, pads[x.rank :], strict=False):
        fixed = [n for n in (dim, before, after) if isinstance(n, int)]
        changed = sum(fixed) if len(fixed) == 3 else Symbol.fresh()
        sizes.append(dim if before == after == 0 else changed)
    return tuple(sizes)


def _resized(node: Node) -> Shape | None:
    x, scales, sizes = node.operands[0], _optional_input(node, 2), _optional_input(node, 3)
    if x.shape is None or attribute(node, "keep_aspect_ratio_policy") != "stretch":
        return None
    dims, axes = list(x.shape), attribute(node, "axes") or range(x.rank)
    if sizes is not None:
        for axis, size in zip(axes, _as_shape(sizes) or unknown_shape(len(axes)), strict=True):
            dims[axis] = size
    elif scales is None or scales.const is None:
        return None
    else:
        for axis, scale in zip(axes, scales.const, strict=True):
            if isinstance(dim := dims[axis], int):
                # The kernel multiplies in float32, where 10 x 0.7 is 7 and not 6.
                dims[axis] = int(np.float32(dim) * scale)
            elif scale != 1:
                dims[axis] = Symbol.fresh()
    return tuple(dims)


def _with_rank_change(node: Node, sign: int) -> Shape | None:
    """The shape when only the number of axes is known, not which they are."""
    x, axes = node.operands[0], _optional_input(node, 1)
    if x.shape is None or axes is None or axes.const is not None or axes.static_shape is None:
        return None
    count = math.prod(axes.static_shape)
    return unknown_shape(x.rank + sign * count) if count else None


def _reduced(node: Node) -> Shape | None:
    x, axes = node.operands[0], _optional_input(node, 1)
    everything = axes is None or axes.shape == (0,)
    if everything and attribute(node, "noop_with_empty_axes"):
        return x.shape
    if attribute(node, "keepdims"):
        return None if x.shape is None else unknown_shape(x.rank)
    return () if everything else _with_rank_change(node, -1)


def _convolved(node: Node) -> Shape | None:
    x, w = node.operands[:2]
    if w.shape is None:
        return None
    return x.shape[0] if x.shape else Symbol.fresh(), w.shape[0], *unknown_shape(w.rank - 2)


def _deconvolved(node: Node) -> Shape | None:
    """A ConvTranspose's shape. onnx infers none if `output_shape` is below the input's size."""
    x, w = (each.shape for each in node.operands[:2])
    if x is None or w is None or not (wanted := attribute(node, "output_shape")):
        return None
    filters = w[1] * attribute(node, "group") if isinstance(w[1], int) else Symbol.fresh()
    return x[0], filters, *wanted[2 - len(x) :]


def _multiplied(node: Node) -> Shape | None:
    a, b = (x.shape for x in node.operands)
    if a is None or b is None or min(len(a), len(b)) < 2:
        return None
    return *(broadcast([a[:-2], b[:-2]]) or ()), a[-2], b[-1]


def _sequence_type(node: Node, inferred: Type) -> Type:
    if node.op_type == "SequenceEmpty":
        return replace(inferred, vacant=True)
    sequence, element = node.operands[:2]
    return join(sequence.type, replace(element.type, sequence=True))


def _tokens(node: Node, shape: Shape | None) -> Type:
    return Type(np.dtype(object), None if shape is None else (*shape, Symbol.fresh()))


def _hashes(node: Node, shape: Shape | None) -> Type:
    return Type(np.dtype(np.uint32 if node.attributes.get("positive", 1) else np.int32), shape)


# onnxruntime's own, with which scikit-learn's vectorizers begin. onnx has no schemas for them.
_TEXT_OPERATORS = {"com.microsoft.Tokenizer": _tokens, "com.microsoft.MurmurHash3": _hashes}
_SHARPER: dict[str, Callable[[Node], Shape | None]] = {
    "ConstantOfShape": lambda node: _as_shape(node.inputs[0]),
    "Conv": _convolved,
    "ConvTranspose": _deconvolved,
    "Expand": _expanded,
    "Flatten": _flattened,
    "Gemm": lambda node: None if all(x.shape for x in node.operands[:2]) else unknown_shape(2),
    "MatMul": _multiplied,
    "Pad": _padded,
    "Pow": _broadcast,
    "Range": _range,
    "Reshape": _reshaped,
    "Resize": _resized,
    "Slice": _sliced,
    "Squeeze": lambda node: _with_rank_change(node, -1),
    "Unsqueeze": lambda node: _with_rank_change(node, 1),
    "Where": _broadcast,
}
