"""What PyTorch's dynamo exporter wrote into a file about the program that it came from."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import onnx

from ...files.model import Model

CALL_KEY = "pkg.torch.onnx.fx_node"
FOLDED_KEY = "pkg.onnxscript.optimizer.folded_from"
TRACE_KEY = "pkg.torch.onnx.stack_trace"
_SIGNATURE_KEY = "pkg.torch.export.ExportedProgram.graph_signature"
_FIRST_NAME_KEY = "pkg.torch.onnx.original_node_name"
_STATE = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'", re.M)
_RESULT = re.compile(r"^(\w+): USER_OUTPUT", re.M)
_USERS = re.compile(r"\[num_users=(\d{1,9})\]")
_CALL = re.compile(r"%(\w+) : .*?call_function\[target=([^\]]*)\]\(args = (.*)", re.S)


def is_detach(name: str) -> bool:
    return bool(re.fullmatch(r"detach_*\d*", name))


class Read(NamedTuple):
    node: onnx.NodeProto
    position: int

    @property
    def name(self) -> str:
        return str(self.node.input[self.position])


@dataclass
class Call:
    """One call of the program, and the nodes that it became."""

    name: str
    target: str
    text: str  # of its arguments
    nodes: list[onnx.NodeProto]
    users: int  # how many calls took its result, before the optimizer ran

    @property
    def arguments(self) -> list[str]:
        """Its tensors, in order."""
        return [name for name in re.findall(r"%(\w+)", self.text) if not name.startswith("sym_")]

    @property
    def reads(self) -> list[Read]:
        """Where its nodes compute with a value from outside."""
        own = {"", *(name for node in self.nodes for name in node.output)}
        return [
            Read(node, position)
            for node in self.nodes
            for position, name in enumerate(node.input)
            if name not in own
            and node.op_type not in ("Shape", "Size")
            and (node.op_type, position) != ("CastLike", 1)
        ]


def note_of(owner: onnx.NodeProto | onnx.GraphProto | onnx.ValueInfoProto, key: str) -> str:
    return next((entry.value for entry in owner.metadata_props if entry.key == key), "")


class Records:
    """Empty for a file from any other exporter. State is a parameter, a buffer or a constant."""

    def __init__(self, model: Model) -> None:
        self.model = model
        signature = note_of(model.proto.graph, _SIGNATURE_KEY)
        state = _STATE.findall(signature)
        self.results: list[str] = _RESULT.findall(signature)
        self.state: dict[str, str] = {argument: name for argument, _, name in state}
        self.kinds: dict[str, str] = {name: kind for _, kind, name in state}
        # The optimizer computes what it can, and stores the result in place of its sources.
        self.folded: dict[str, list[str]] = {
            entry.name: re.findall(r"'([^']+)'", text)
            for entry in model.proto.graph.value_info
            if (text := note_of(entry, FOLDED_KEY))
        }

    def sources(self, name: str) -> list[str]:
        """The state that a stored tensor is, or was computed from."""
        names = [name] if name in self.kinds else self.folded.get(name, ())
        return [source for source in names if source in self.kinds]

    def parameters(self, name: str) -> list[str]:
        return [source for source in self.sources(name) if self.kinds[source] == "PARAMETER"]

    @cached_property
    def calls(self) -> list[Call]:
        found: dict[tuple[int, str], Call] = {}
        for index, graph in enumerate(self.model.graphs):
            for node in graph.node:
                if node.output and (match := _CALL.match(note_of(node, CALL_KEY))):
                    users = _USERS.search(match[0])
                    call = Call(match[1], match[2], match[3], [], int(users[1]) if users else 1)
                    found.setdefault((index, call.name), call).nodes.append(node)
        return list(found.values())

    @cached_property
    def makers(self) -> dict[str, Call]:
        return {name: call for call in self.calls for node in call.nodes for name in node.output}

    @cached_property
    def values(self) -> dict[str, set[str]]:
        """For each tensor of the program that is still in the file, the values that hold it."""
        graph = self.model.proto.graph
        found = {name: {name} for name in (*self.model.stored, *self.model.inner_values)}
        for entry in graph.input:
            found[note_of(entry, _FIRST_NAME_KEY) or entry.name] = {entry.name}
        for call in self.calls:
            found[call.name] = {name for node in call.nodes for name in node.output}
        arguments = {name: argument for argument, name in self.state.items()}
        for name in self.model.stored:
            for source in self.sources(name):
                found.setdefault(arguments[source], set()).add(name)
        return found
