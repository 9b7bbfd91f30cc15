"""Refusing the nodes that an older onnxruntime computes wrongly, where the gradient would not fit."""

from __future__ import annotations

from collections.abc import Callable

from ..errors import ModelError
from ..graph.builder import Builder
from ..graph.schemas import attribute
from ..graph.values import Node, Tensor
from ..runtime.versions import is_older_than


def refuse_if_miscomputed(node: Node) -> None:
    if node.operator not in _FAULTS:
        return
    mended_in, form, applies = _FAULTS[node.operator]
    if is_older_than(mended_in) and applies(node):
        raise ModelError(
            f"the installed onnxruntime gives wrong values for {node.op_type} node '{node.name}',"
            f" which {form}: install onnxruntime {mended_in} or later"
        )


def with_lengths_checked(op: Builder, node: Node) -> tuple[Tensor | None, ...]:
    """The node's inputs. An older recurrent kernel leaves a row of length 0 unwritten."""
    is_recurrent = node.operator in ("RNN", "GRU", "LSTM") and len(node.inputs) > 4
    if not is_recurrent or (lengths := node.inputs[4]) is None or not is_older_than("1.28"):
        return node.inputs
    complaint = "a sequence has length 0: drop its row, or install onnxruntime 1.28 or later"
    return (*node.inputs[:4], op.checked(lengths, lengths > 0, complaint), *node.inputs[5:])


def _counts_uneven_pads(pool: Node) -> bool:
    """The kernel takes each second entry of `pads` for the padding at the end of an axis."""
    kernel, pads = attribute(pool, "kernel_shape"), attribute(pool, "pads") or []
    if len(kernel) == 1 or max(kernel) == 1 or not attribute(pool, "count_include_pad"):
        return False
    if attribute(pool, "auto_pad").startswith("SAME"):
        return True
    pairs = zip(pads[1::2], pads[len(kernel) :], strict=True)
    return any(a != b if attribute(pool, "ceil_mode") else a < b for a, b in pairs)


def _may_reduce_nothing(node: Node) -> bool:
    has_axes = len(node.operands) > 1 and node.operands[1].static_shape not in (None, (0,))
    return bool(attribute(node, "noop_with_empty_axes")) and not has_axes


def _is_complex(node: Node) -> bool:
    return (node.operands[0].shape or ())[2:] == (2,)


_FAULTS: dict[str, tuple[str, str, Callable[[Node], bool]]] = {
    "AveragePool": ("1.25", "counts uneven padding", _counts_uneven_pads),
    "STFT": ("1.31.1", "takes a complex signal", _is_complex),
    **{
        f"Reduce{kind}": ("1.24", "reduces no axis", _may_reduce_nothing)
        for kind in ("L1", "L2", "LogSum", "SumSquare")
    },
}
