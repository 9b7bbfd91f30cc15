"""Forms of a node that onnxruntime runs in one way, and infers or optimizes in another.

Its optimizer folds inferred sizes into the graph, so knowing the right size here is not enough.
Each node is changed, in place, to a form on which the kernel and the inference agree.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..graph.builder import Builder
from ..graph.schemas import attribute
from ..graph.types import FLOAT32
from ..graph.values import Node, Tensor
from .opsets import REDUCTIONS

_OPEN_ENDS = (2**31 - 1, 2**63 - 1)


def disambiguate(op: Builder, node: Node) -> None:
    if node.operator in _RESTATEMENTS and node.operands:
        _RESTATEMENTS[node.operator](op, node)


def _padded(node: Node, count: int) -> list[Tensor | None]:
    return [*node.inputs, *[None] * (count - len(node.inputs))]


def _slice(op: Builder, node: Node) -> None:
    """Going backwards, the kernel reads the largest end as "to the front", not as "nothing"."""
    x, starts, ends, axes, steps = _padded(node, 5)
    if ends is None or steps is None or (steps.const is not None and (steps.const > 0).all()):
        return
    if ends.const is None or np.isin(ends.const, _OPEN_ENDS).any():
        limits = np.iinfo(ends.dtype)
        is_open = op.Equal(ends, _OPEN_ENDS[0]) | op.Equal(ends, limits.max)
        node.inputs = x, starts, op.Where(is_open & (steps < 0), -limits.max, ends), axes, steps


def _squeeze(op: Builder, node: Node) -> None:
    """The kernel reads an empty list of axes as all that have size 1, and inference as none."""
    if node.operands[-1].shape == (0,):
        node.inputs = node.inputs[:1]


def _concat(op: Builder, node: Node) -> None:
    """The kernel skips an empty part, whose other sizes inference would believe."""
    axis = attribute(node, "axis")
    parts = [x for x in node.operands if not (x.shape and x.shape[axis] == 0)]
    node.inputs = tuple(parts) or node.inputs


def _reduce(op: Builder, node: Node) -> None:
    """The kernels take an axis that is named twice, and Unsqueeze does not."""
    x, axes = _padded(node, 2)
    if x is not None and x.shape and axes is not None and axes.const is not None:
        distinct = sorted({int(axis) % x.rank for axis in axes.const.flat})
        if len(distinct) < axes.const.size:
            node.inputs = x, op.constant(distinct)


def _prelu(op: Builder, node: Node) -> None:
    """The kernel also broadcasts x to the slope's shape."""
    x, slope = node.operands
    if x.shape is None or slope.shape is None:
        return
    pairs = zip(reversed(x.shape), reversed(slope.shape), strict=False)
    grows = any(own != size and size != 1 and not _above_one(own) for own, size in pairs)
    if grows or slope.rank > x.rank:
        node.inputs = op.Expand(x, op.Shape(slope)), slope


def _above_one(size: object) -> bool:
    return isinstance(size, int) and size > 1


def _pad(op: Builder, node: Node) -> None:
    """The optimizer overlooks `axes` when it moves a Transpose past the node."""
    x, pads, value, axes = _padded(node, 4)
    if x is None or pads is None or axes is None:
        return
    if pads.const is not None and axes.const is not None and x.shape is not None:
        everywhere = op.pads_for_all_axes(x, pads.const.tolist(), axes.const.tolist())
    else:
        everywhere = op.pads_for_all_axes(x, pads, axes)
    node.inputs = (x, everywhere) if value is None else (x, everywhere, value)


def _resize(op: Builder, node: Node) -> None:
    """The optimizer overlooks `axes` here too."""
    x, roi, scales, sizes = _padded(node, 4)
    if x is None or x.shape is None or not attribute(node, "axes"):
        return
    if attribute(node, "keep_aspect_ratio_policy") != "stretch" and sizes is not None:
        return  # the policy would then apply to every axis
    if any(s is not None and s.stored and s.const is None for s in (roi, scales)):
        return  # the search for weights must see that a Resize reads it
    axes = [axis % x.rank for axis in node.attributes.pop("axes")]

    def spread(given: Tensor, others: Tensor, places: list[int], count: int) -> Tensor:
        order = [places.index(i) if i in places else len(places) + i for i in range(count)]
        return op.Gather(op.Concat(given, others, axis=0), order)

    if attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize":
        roi = None
    if roi is not None:
        whole = op.constant([0] * x.rank + [1] * x.rank, roi.dtype)
        roi = spread(roi, whole, axes + [x.rank + axis for axis in axes], 2 * x.rank)
    if sizes is not None:
        node.inputs = x, roi, None, spread(sizes, op.Shape(x), axes, x.rank)
    elif scales is not None:
        node.inputs = x, roi, spread(scales, op.constant([1] * x.rank, FLOAT32), axes, x.rank)


def _short_time_transform(op: Builder, node: Node) -> None:
    """State `onesided`, for which older shape inference has another default than the kernel."""
    node.attributes.setdefault("onesided", 1)


_RESTATEMENTS: dict[str, Callable[[Builder, Node], None]] = {
    **{f"Reduce{kind}": _reduce for kind in ("Sum", *REDUCTIONS)},
    "Concat": _concat,
    "Pad": _pad,
    "PRelu": _prelu,
    "Resize": _resize,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "STFT": _short_time_transform,
}
