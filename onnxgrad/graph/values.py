"""The graph in memory: tensors that point at the nodes that make them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol, TypeAlias

from ..errors import UnknownRankError
from .stored import Stored
from .types import FLOATS, Array, DType, Shape, Type

BASE_OPSET = 21  # the newest at which MaxPool, Dropout and Elu have CUDA kernels
OWN_DOMAIN = "onnxgrad"  # markers that never reach a file

Operand: TypeAlias = "Tensor | float | Array"
Axes: TypeAlias = int | Sequence[int] | None


class Spelling(Protocol):
    """The functions behind a tensor's Python operators. notation.py implements them."""

    def binary(self, op_type: str, a: Any, b: Any) -> Tensor: ...
    def equal(self, a: Tensor, b: Any, wanted: bool) -> Any: ...
    def index(self, x: Tensor, key: Any) -> Tensor: ...
    def astype(self, x: Tensor, dtype: Any) -> Tensor: ...
    def reshape(self, x: Tensor, sizes: Sequence[Any]) -> Tensor: ...
    def reduce(self, op_type: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor: ...


class Maker(Protocol):
    """What a tensor knows of the builder that made it."""

    scope: Scope
    revision: int

    @property
    def notation(self) -> Spelling: ...
    def emit(self, op_type: str, *inputs: Any, **attributes: Any) -> list[Tensor]: ...
    def assume(self, x: Tensor, like: Tensor) -> Tensor: ...


@dataclass(eq=False)
class Scope:
    """The main graph, a branch or a loop body while it is being built."""

    parent: Scope | None = None
    iteration: Tensor | None = None
    emitted: dict[object, Node] = field(default_factory=dict)

    def iterations(self) -> list[Tensor]:
        """The trip counters of the loops around this scope, outermost first."""
        outer = self.parent.iterations() if self.parent else []
        return outer if self.iteration is None else [*outer, self.iteration]


@dataclass(eq=False, slots=True, repr=False)
class Tensor:
    """A value in a graph under construction. Arithmetic on it adds nodes."""

    tracer: Maker
    type: Type
    scope: Scope | None = None  # stored data belongs to no scope
    node: Node | None = None
    name: str | None = None
    stored: Stored | None = None
    const: Array | None = None  # the value, if it is small and can never change
    entries: Array | None = None  # a partly known integer value: ints, symbols and None
    unbounded: bool = False  # downstream of a division or the like, so perhaps infinite
    meaning: Node | None = None  # what the nodes that make it amount to
    truth: bool | None = None  # what `if` sees, for the result of `==` in a rule

    __array_ufunc__ = None  # makes `array * tensor` come here
    __hash__ = object.__hash__  # sets and dicts go by identity, though `==` is elementwise

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape | None:
        return self.type.shape

    @property
    def rank(self) -> int:
        if self.type.shape is None:
            raise UnknownRankError(f"the rank of '{self.name or 'an input'}' is not known")
        return len(self.type.shape)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape, if every size is known."""
        fixed = tuple(dim for dim in self.shape or () if isinstance(dim, int))
        return fixed if self.shape is not None and len(fixed) == len(self.shape) else None

    @property
    def is_float(self) -> bool:
        return self.type.dtype in FLOATS

    def made_by(self, *op_types: str) -> Node | None:
        """The node that makes this value, if it is one of these standard operators."""
        node = self.node
        return node if node and not node.domain and node.op_type in op_types else None

    def _apply(self, op_type: str) -> Tensor:
        return self.tracer.emit(op_type, self)[0]

    def __add__(self, other: Operand) -> Tensor:
        return self.tracer.notation.binary("Add", self, other)

    def __radd__(self, other: Any) -> Tensor:
        return self.tracer.notation.binary("Add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return self.tracer.notation.binary("Sub", self, other)

    def __rsub__(self, other: Any) -> Tensor:
        return self.tracer.notation.binary("Sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return self.tracer.notation.binary("Mul", self, other)

    def __rmul__(self, other: Any) -> Tensor:
        return self.tracer.notation.binary("Mul", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self.tracer.notation.binary("Div", self, other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return self.tracer.notation.binary("Div", other, self)

    def __floordiv__(self, other: Operand) -> Tensor:
        return self.tracer.notation.binary("FloorDiv", self, other)

    def __rfloordiv__(self, other: Any) -> Tensor:
        return self.tracer.notation.binary("FloorDiv", other, self)

    def __mod__(self, other: Operand) -> Tensor:
        return self.tracer.notation.binary("Mod", self, other)

    def __rmod__(self, other: Any) -> Tensor:
        return self.tracer.notation.binary("Mod", other, self)

    def __pow__(self, other: Operand) -> Tensor:
        return self.tracer.notation.binary("Pow", self, other)

    def __rpow__(self, other: Any) -> Tensor:
        return self.tracer.notation.binary("Pow", other, self)

    def __matmul__(self, other: Operand) -> Tensor:
        return self.tracer.notation.binary("MatMul", self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return self.tracer.notation.binary("MatMul", other, self)

    def __and__(self, other: Operand) -> Tensor:
        return self.tracer.notation.binary("And", self, other)

    def __rand__(self, other: Any) -> Tensor:
        return self.tracer.notation.binary("And", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return self.tracer.notation.binary("Or", self, other)

    def __ror__(self, other: Any) -> Tensor:
        return self.tracer.notation.binary("Or", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return self.tracer.notation.binary("Xor", self, other)

    def __rxor__(self, other: Any) -> Tensor:
        return self.tracer.notation.binary("Xor", self, other)

    def __lt__(self, other: Tensor | float) -> Tensor:
        return self.tracer.notation.binary("Less", self, other)

    def __le__(self, other: Tensor | float) -> Tensor:
        return self.tracer.notation.binary("LessOrEqual", self, other)

    def __gt__(self, other: Tensor | float) -> Tensor:
        return self.tracer.notation.binary("Greater", self, other)

    def __ge__(self, other: Tensor | float) -> Tensor:
        return self.tracer.notation.binary("GreaterOrEqual", self, other)

    def __eq__(self, other: object) -> Any:
        return self.tracer.notation.equal(self, other, True)

    def __ne__(self, other: object) -> Any:
        return self.tracer.notation.equal(self, other, False)

    def __neg__(self) -> Tensor:
        return self._apply("Neg")

    def __abs__(self) -> Tensor:
        return self._apply("Abs")

    def __invert__(self) -> Tensor:
        return self._apply("BitwiseNot" if self.dtype.kind in "iu" else "Not")

    def __getitem__(self, key: Any) -> Tensor:
        return self.tracer.notation.index(self, key)

    @property
    def ndim(self) -> int:
        return self.rank

    @property
    def T(self) -> Tensor:
        return (
            self.tracer.emit("Transpose", self, perm=[*range(self.rank)][::-1])[0]
            if self.rank > 1
            else self
        )

    def reshape(self, *sizes: Any) -> Tensor:
        return self.tracer.notation.reshape(self, sizes)

    def astype(self, dtype: Any) -> Tensor:
        return self.tracer.notation.astype(self, dtype)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self.tracer.notation.reduce("ReduceSum", self, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self.tracer.notation.reduce("ReduceMean", self, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self.tracer.notation.reduce("ReduceMax", self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self.tracer.notation.reduce("ReduceMin", self, axis, keepdims)

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            raise TypeError("this tensor's length is not known yet: use op.dim(x, 0)")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return iter([self[row] for row in range(len(self))])

    def __bool__(self) -> bool:
        if self.truth is None:
            raise TypeError(
                "a tensor has no truth value, since it is traced before it has numbers:"
                " choose with op.Where or op.cond, and combine tests with &, | and ~"
            )
        return self.truth

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "a tensor has no numbers yet, so NumPy cannot take it: use op.Exp, op.Sqrt and the"
            " like, or return it as a metric to see its value"
        )

    def __repr__(self) -> str:
        return f"Tensor({self.name or ''!r}, {self.dtype}, {self.shape})"


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One operator. Attributes are plain Python values, arrays or bodies."""

    op_type: str
    inputs: tuple[Tensor | None, ...]
    attributes: dict[str, Any]
    domain: str = ""
    opset: int = BASE_OPSET  # the oldest opset of its domain that can express it
    name: str = ""
    number: int = 0  # order of creation
    outputs: tuple[Tensor, ...] = ()
    complaint: str | None = None  # what to tell the user if the node fails when it runs

    @property
    def operator(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    @property
    def operands(self) -> list[Tensor]:
        """The inputs that are present."""
        return [x for x in self.inputs if x is not None]

    @property
    def bodies(self) -> list[Body]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def captures(self) -> list[Tensor]:
        """The outer values that its bodies read."""
        return list(dict.fromkeys(x for body in self.bodies for x in body.captures))

    @property
    def sources(self) -> list[Tensor]:
        return self.operands + self.captures


@dataclass(eq=False)
class Body:
    """A finished branch or loop body."""

    scope: Scope
    inputs: list[Tensor]
    outputs: list[Tensor]
    _captures: tuple[int, list[Tensor]] | None = None

    @property
    def nodes(self) -> list[Node]:
        return ancestors(self.outputs, self.scope)

    @property
    def captures(self) -> list[Tensor]:
        revision = self.outputs[0].tracer.revision
        if self._captures is None or self._captures[0] != revision:
            read = [x for node in self.nodes for x in node.sources] + self.outputs
            outer = dict.fromkeys(x for x in read if x.scope is not self.scope)
            self._captures = revision, list(outer)
        return self._captures[1]


def ancestors(outputs: Iterable[Tensor], scope: Scope, stop: Collection[Tensor] = ()) -> list[Node]:
    """The nodes of `scope` that `outputs` need, each after its sources, oldest first.

    Creation order puts every weight gradient right after the cotangent that it reads, so a
    runtime that follows it frees activations early.
    """

    def makers(tensors: Iterable[Tensor]) -> list[Node]:
        return [x.node for x in tensors if x.node and x.scope is scope and x not in stop]

    needs: dict[Node, list[Node]] = {}
    pending = makers(outputs)
    while pending:
        node = pending.pop()
        if node not in needs:
            needs[node] = makers(node.sources)
            pending += needs[node]

    # A replaced value is made by a younger node than its readers, so age alone is not enough.
    ordered: dict[Node, None] = {}
    for oldest in sorted(needs, key=lambda node: node.number):
        path = [(oldest, iter(needs[oldest]))]
        while path:
            node, remaining = path[-1]
            waiting = next((source for source in remaining if source not in ordered), None)
            if waiting is None:
                ordered[node] = None
                path.pop()
            else:
                path.append((waiting, iter(needs[waiting])))
    return list(ordered)


def with_nested(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, each followed by those inside its bodies."""
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from with_nested(body.nodes)
