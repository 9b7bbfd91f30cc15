"""Turning onnxruntime's errors into ours, which name the inputs, the node and the cause."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ..errors import Error, RefusedByGraphError, RunError
from ..files.model import graphs_within
from ..graph.names import CONSTANT_PREFIX
from ..graph.tracer import COMPLAINT

_COMPLAINT = re.compile(rf"Name:'{COMPLAINT}(.*?)\.\d*' Status Message")
_FAILED_NODE = re.compile(r"running (\S+) node\. Name:'(.*?)' Status Message: ")
_SOURCE_LOCATION = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|\S+\.(cc|h):\d+ (\S+ )?\S+::\S*\(.*?\)( const)?( \[with.*?\])? "
)
_NO_MEMORY = re.compile(r"Failed to allocate|bad_alloc|out of memory")
_INDEX = re.compile(r"idx=(-?\d+) must be within the inclusive range \[-(\d+),")
_MISFIT = "the sizes of its inputs do not fit together"
# The first pattern that a kernel's message holds gives the cause.
_CAUSES = {
    r"other than 1\. (\d+) by (\d+)": "the sizes {0} and {1} cannot be broadcast together",
    r"(?i)broadcast": "the sizes of its inputs cannot be broadcast together",
    r"GEMM: Dimension mismatch.* K: (\d+)": "its input has the wrong number of features, {0}",
    r"MatMul dimension|be multiplied": "its input has the wrong width, and cannot be multiplied",
    r"C: (\d+) kernel channels": "its input has the wrong number of channels, {0}",
    r"Invalid input shape: \{(.*?)\}": "its input is only [{0}], smaller than its window",
    r"Input shape:\{(.*?)\}, requested shape:\{(.*?)\}": "[{0}] cannot be reshaped to [{1}]",
    r"Axis (\d+) has mismatched dimensions of (\d+) and (\d+)": "axis {0} has both {1} and {2} entries",
    r"cos_cache|position_ids": "the sequence is longer than the model's context",
    r"(?i)(ind[ie]|idx).*(bounds|range)|out of range|invalid ind": "an index is out of bounds",
    r"(?i)shape|\bdim|\brank|size|length|\baxis": _MISFIT,
}
# These give on the values of their first input, or some of them.
_MOVING = frozenset(
    "Cast Compress Concat Expand Flatten Gather GatherND Identity Pad Reshape Slice Squeeze"
    " Transpose Unsqueeze".split()
)
_COUNTING = ("CumSum", "NonZero", "Range", "Shape", "Size")  # these make positions, not ids
_UNUSED_POSITIONS = 2  # RoBERTa and BART leave out the first rows of their tables
_LOOKUPS = ("Gather", "GatherBlockQuantized")


@contextlib.contextmanager
def runtime_errors(
    action: str, graph: onnx.GraphProto | None = None, feeds: Mapping[str, Any] | None = None
) -> Iterator[None]:
    """With the `graph` that ran and its `feeds`, an error says which of those it cannot take."""
    try:
        yield
    except Error:
        raise
    except Exception as error:  # onnxruntime's exceptions have no base class of their own
        text = " ".join(_SOURCE_LOCATION.sub("", str(error)).split())
        if complaint := _COMPLAINT.search(str(error)):
            raise RefusedByGraphError(complaint[1]) from None
        if _NO_MEMORY.search(text):
            raise RunError(f"there is not enough memory to {action}: try a smaller batch") from None
        if nodes := _FAILED_NODE.findall(text):  # the last is the innermost
            (operator, name), text = nodes[-1], text.rpartition("Status Message: ")[2]
            if graph and feeds and (why := _Run(graph, feeds).explained(operator, name, text)):
                raise RefusedByGraphError(why) from None
            text = f"at {operator} node '{name}', {text}"
        raise RunError(f"onnxruntime could not {action}: {text}") from error


def _table(tensors: list[str], operator: str, node: str) -> str:
    """Small constants have lost the names that the file gave them."""
    if tensors and not tensors[0].startswith(CONSTANT_PREFIX):
        return f"the table '{tensors[0]}'"
    return f"the table of {operator} node '{node}'"


def _moved(node: onnx.NodeProto) -> Sequence[str]:
    return node.input[:1] if node.op_type in _MOVING else []


def _not_counted(node: onnx.NodeProto) -> Sequence[str]:
    return [] if node.op_type in _COUNTING else _moved(node) or node.input


class _Run:
    """A run that failed, in which a node is followed back to the feeds and weights that it reads."""

    def __init__(self, graph: onnx.GraphProto, feeds: Mapping[str, Any]) -> None:
        graphs = [graph, *graphs_within(graph.node)]
        self._nodes = {node.name: node for each in graphs for node in each.node}
        self._makers = {y: node for each in graphs for node in each.node for y in node.output}
        self._feeds = {name: x for name, x in feeds.items() if isinstance(x, np.ndarray)}
        shapes = {x.name: [d.dim_value for d in x.type.tensor_type.shape.dim] for x in graph.input}
        shapes |= {x.name: list(x.dims) for each in graphs for x in each.initializer}
        self._stored = {name: x for name, x in shapes.items() if len(x) > 1 and name not in feeds}

    def explained(self, operator: str, name: str, text: str) -> str | None:
        """None if the kernel's message is not about sizes or indices."""
        matches = ((re.search(pattern, text), words) for pattern, words in _CAUSES.items())
        cause = next((words.format(*found.groups()) for found, words in matches if found), None)
        if cause is None:
            return None
        forward, is_backward, _ = name.partition("/grad/")
        # A node of the backward pass can run before the node whose inputs do not fit.
        if is_backward and forward in self._nodes and not _INDEX.search(text):
            operator, name, cause = self._nodes[forward].op_type, forward, _MISFIT
        operands = list(self._nodes[name].input) if name in self._nodes else []
        near = [x for x in self._stored_behind(operands) if not x.startswith(CONSTANT_PREFIX)]
        weights = " and ".join(f"'{each}' of shape {self._stored[each]}" for each in near)
        if (index := _INDEX.search(text)) and operator in _LOOKUPS:
            value, rows = map(int, index.groups())
            table = _table(near, operator, name)
            for each in self._behind(operands[1:2], _not_counted):
                if each in self._feeds and value in self._feeds[each]:
                    return f"'{each}' holds {value}, but {table} has only the ids 0 to {rows - 1}"
            if too_long := self._longer_than(rows, rows - _UNUSED_POSITIONS, operands[1:2], table):
                return too_long
            cause = f"the index {value} is out of bounds for {rows} entries"
        elif too_long := self._cut_short(operands):
            return too_long
        given = (f"'{n}' of shape {list(x.shape)}" for n, x in self._fed(operands).items())
        where = f"{operator} node '{name}'" + (weights and f", which reads {weights}")
        return f"the model cannot take {' with '.join(given) or 'this batch'}: at {where}, {cause}"

    def _cut_short(self, values: list[str]) -> str | None:
        """A slice of a table of positions ends with the table, and only a later node fails."""
        for node in filter(None, map(self._makers.get, self._behind(values))):
            tables, bounds = self._stored_behind(node.input[:1]), list(node.input[1:])
            makers = filter(None, map(self._makers.get, self._behind(bounds, _moved)))
            # onnxruntime turns a Gather of a Range into a Slice.
            is_range = node.op_type == "Gather" and any(x.op_type == "Range" for x in makers)
            if tables and (is_range or node.op_type == "Slice"):
                rows = next((size for size in self._stored[tables[0]] if size > 1), 1)
                is_dynamic = not self._feeds.keys().isdisjoint(self._behind(bounds))
                table = _table(tables, node.op_type, node.name)
                if is_dynamic and (too_long := self._longer_than(rows, rows, bounds, table)):
                    return too_long
        return None

    def _longer_than(self, rows: int, most: int, values: list[str], table: str) -> str | None:
        for name, x in self._fed(values).items():
            if x.ndim > 1 and x.shape[1] > most:
                return (
                    f"'{name}' is {x.shape[1]} long, which is beyond the model's context:"
                    f" {table} has only {rows} positions. Cut the sequences shorter"
                )
        return None

    def _fed(self, values: list[str]) -> dict[str, Any]:
        """The feeds behind these values. All may be, if shapes were folded or nodes fused."""
        behind = set(self._behind(values))
        own = {name: x for name, x in self._feeds.items() if name in behind} or self._feeds
        # A trainer also feeds counters and weights for the loss, which no user has heard of.
        return {name: x for name, x in own.items() if x.ndim > 1} or own

    def _stored_behind(self, values: Iterable[str]) -> list[str]:
        return [x for x in self._behind(values, _moved) if x in self._stored]

    def _behind(
        self,
        values: Iterable[str],
        followed: Callable[[onnx.NodeProto], Sequence[str]] = lambda node: node.input,
    ) -> list[str]:
        """These values and all that they are made from, by the `followed` inputs of each node."""
        found = list(values)
        seen = set(found)
        for value in found:
            if node := self._makers.get(value):
                new = [x for x in followed(node) if x not in seen]
                seen.update(new)
                found += new
        return list(dict.fromkeys(found))
