"""The builder that an objective gets. It records the objective once, for batches of any size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..errors import UsageError
from ..graph.builder import Builder
from ..graph.schemas import find_schema
from ..graph.types import DType, Symbol, Type
from ..graph.values import Node, Scope, Tensor, ancestors
from ..model.meanings import Meaning
from .user_code import current_place

# The domain of the placeholder nodes Call, Weight, Gradient and Form, which inliner.py expands.
DEFERRED = "onnxgrad.objective"


class Recorder(Builder):
    """Keeps every float node as it was written, since `grad` may later be asked for any of them."""

    def __init__(self, float_dtype: DType, gives_all_outputs: bool = False) -> None:
        super().__init__()
        self._gives_all_outputs = gives_all_outputs
        self.notation.float_dtype = float_dtype
        self.root = self.scope
        self.deferred: list[Node] = []
        self.meanings: dict[Tensor, Callable[[], Meaning]] = {}  # of the results of model calls
        self._tensors: list[Tensor] = []

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        """An operator with several outputs, such as TopK or Split, gives a list of them."""
        first_only, schema = super().__getattr__(op_type), find_schema(op_type)
        if not self._gives_all_outputs or schema is None:
            return first_only

        def apply(*inputs: Any, **attributes: Any) -> Any:
            count = attributes.pop("outputs", attributes.get("num_outputs", schema.min_output))
            if op_type == "Split" and len(inputs) > 1 and count == 1:
                count = len(inputs[1])
            results = self.emit(op_type, *inputs, outputs=count, **attributes)
            return results if count > 1 or op_type == "Split" else results[0]

        return apply

    def grad(self, y: Tensor, x: Tensor | Sequence[Tensor]) -> Any:
        """The gradient of the sum of `y` in `x`, or in each of a list. It can be differentiated."""
        wrt = [x] if isinstance(x, Tensor) else list(x)
        for value in (y, *wrt):
            if not isinstance(value, Tensor) or not value.is_float or value.type.sequence:
                raise UsageError(f"op.grad takes float tensors, not {value!r}")
        if any(each.scope is not self.scope for each in wrt):
            raise UsageError(
                "op.grad cannot differentiate in a constant, or in a value from outside its loop or branch"
            )
        if self._reaches(wrt, y, through_originals=True) and not self._reaches(
            wrt, y, through_originals=False
        ):
            raise UsageError(
                "model.original has no gradient. To differentiate that file, give it to the trainer"
                " a second time in a dict of models, and freeze it"
            )
        found = self.defer("Gradient", [y, *wrt], [each.type for each in wrt], self.scope)
        return found.outputs[0] if isinstance(x, Tensor) else list(found.outputs)

    def _reaches(self, sources: Sequence[Tensor], y: Tensor, through_originals: bool) -> bool:
        reached = set(sources)
        for node in ancestors([y], self.scope):
            passes = through_originals or not (
                node.domain == DEFERRED and node.attributes.get("original")
            )
            if passes and not reached.isdisjoint(node.sources):
                reached.update(node.outputs)
        return y in reached

    def defer(
        self,
        op_type: str,
        inputs: Sequence[Tensor],
        types: Sequence[Type],
        scope: Scope,
        **attributes: Any,
    ) -> Node:
        """Internal. A node that is filled in each time that the objective is put into a graph."""
        node = Node(op_type, tuple(inputs), {**attributes, "place": current_place()}, DEFERRED)
        self._enter(node)
        self.deferred.append(node)
        for of in types:
            self.add_output(node, of, scope)
        return node

    def add_output(self, node: Node, of: Type, scope: Scope) -> Tensor:
        """Internal."""
        node.outputs += (Tensor(self, of, scope, node),)
        self._tensors.append(node.outputs[-1])
        return node.outputs[-1]

    def placeholder(self, of: Type, name: str | None = None) -> Tensor:
        self._tensors.append(super().placeholder(of, name))
        return self._tensors[-1]

    def add(self, node: Node, types: Sequence[Type], verbatim: bool = False) -> list[Tensor]:
        if self.notation.in_objective and not (node.name or node.complaint):
            node.name = (
                f"{current_place()}/{node.op_type}"  # onnxruntime's errors then name the line
            )
        results = super().add(node, types, verbatim or any(of.dtype.kind == "f" for of in types))
        self._tensors += results
        return results

    def size_of(self, symbol: Symbol) -> Tensor:
        for x in self._tensors:
            if x.scope in (self.root, self.scope) and symbol in (x.shape or ()):
                return self.scalar(self.dim(x, (x.shape or ()).index(symbol)))
        return super().size_of(symbol)
