"""Adding nodes to a graph: each is typed, folded, simplified and shared as it is added."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..errors import DataError, UnsupportedError
from .folding import fold
from .inference import FAILURES, infer
from .schemas import find_schema, first_opset, hashable, input_type_names
from .shortcuts import shortcut
from .sizes import SharedSizes
from .stored import Stored
from .traits import Traits, holds, traits_of
from .types import FLOAT32, FLOAT64, INT64, UNKNOWN, DType, Symbol, Type
from .values import OWN_DOMAIN, Node, Scope, Spelling, Tensor

MOST_CONSTANT_ELEMENTS = 256
STRAIGHT_THROUGH = "StraightThrough"
LINEAR = "Linear"
ROUNDED = "Rounded"  # a logarithm that the file may round to infinity, beside its finite value
COMPLAINT = "onnxgrad says: "  # starts the name of a node that stops the run on bad data
NO_SHAPE = (-2,)  # Reshape refuses it


class Tracer:
    """The core of the builder."""

    notation: Spelling

    def __init__(self) -> None:
        self.scope = Scope()
        self.revision = 0  # counts the times that finished nodes were changed
        self._origin = ""
        self._numbers = itertools.count()
        self._constants: dict[object, Tensor] = {}
        self._size_sums: dict[object, Symbol] = {}
        self.sizes: SharedSizes | None = None  # set, in a graph that reads each size only once
        self._markers: list[Node] = []  # the straight_through nodes, oldest first
        self.pinned: set[Tensor] = set()  # inner values that a gradient will be taken in

    def placeholder(self, of: Type, name: str | None = None) -> Tensor:
        """Internal. An input of the current graph or body."""
        x = Tensor(self, of, self.scope, name=name)
        if self.sizes and not self.scope.parent:
            self.sizes.note_input(x)
        return x

    def variable(self, stored: Stored, name: str | None = None) -> Tensor:
        """Internal. Stored data whose value nothing may rely on, since it may be trained."""
        return Tensor(self, Type(stored.dtype, stored.shape), name=name, stored=stored)

    def constant(self, value: Any, dtype: DTypeLike | None = None) -> Tensor:
        """A number or array as a graph value. Python's floats become float32."""
        with np.errstate(over="ignore"):
            array = np.asarray(value, dtype, order="C")
        if dtype is None and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(INT64) if not array.size else array
            array = array.astype(FLOAT32) if array.dtype == FLOAT64 else array
        if array.size > MOST_CONSTANT_ELEMENTS or array.dtype == object:
            return self.variable(Stored.of(array))
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.variable(Stored.of(array))
            self._constants[key].const = array
        return self._constants[key]

    def vector(self, sizes: Sequence[int | Tensor] | Tensor) -> Tensor:
        """Integers and integer tensors, joined into one int64 vector."""
        if isinstance(sizes, Tensor):
            return sizes
        sizes = [self.size_of(size) if isinstance(size, Symbol) else size for size in sizes]
        parts: list[Tensor] = []
        for fixed, group in itertools.groupby(sizes, lambda size: not isinstance(size, Tensor)):
            run = list(group)
            parts += [self.constant(run, INT64)] if fixed else map(self._as_vector, run)
        return self.emit("Concat", *parts, axis=0)[0] if parts else self.constant([], INT64)

    def size_of(self, symbol: Symbol) -> Tensor:
        """Internal. The value of a size that was read from a tensor's `shape`."""
        raise UnsupportedError("a size that varies is a Symbol in `shape`: use op.dim(x, axis)")

    def _as_vector(self, x: Any) -> Tensor:
        wide = x if x.dtype == INT64 else self.emit("Cast", x, to=INT64)[0]
        return wide if x.shape and x.rank == 1 else self.emit("Reshape", wide, [-1])[0]

    def emit(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> list[Tensor]:
        """Add a standard operator. Numbers and lists become constants of the fitting type."""
        opset = first_opset(op_type)
        if opset is None:
            raise UnsupportedError(f"{op_type} is not a standard ONNX operator")
        given = {name: value for name, value in attributes.items() if value is not None}
        node = Node(op_type, self._operands(op_type, opset, inputs), given, opset=opset)
        try:
            return self.add(node, infer(node, outputs))
        except FAILURES as error:
            types = ", ".join(f"{x.dtype}{list(x.shape or ())}" for x in node.operands)
            raise UnsupportedError(f"{op_type} does not accept {types}: {error}") from error

    def _operands(
        self, op_type: str, opset: int, inputs: Sequence[Any]
    ) -> tuple[Tensor | None, ...]:
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        if all(x is None or isinstance(x, Tensor) for x in inputs):
            return tuple(inputs)
        schema = find_schema(op_type, opset)
        assert schema is not None
        names = input_type_names(schema)
        slots = [(names[min(i, len(names) - 1)], x) for i, x in enumerate(inputs)]
        bound: dict[str, DType] = {"tensor(int64)": INT64, "tensor(float)": FLOAT32}
        bound |= {name: FLOAT32 for name, x in slots if isinstance(x, float) and name not in bound}
        bound |= {name: x.dtype for name, x in slots if isinstance(x, Tensor)}
        return tuple(self._operand(x, bound.get(name)) for name, x in slots)

    def _operand(self, value: Any, dtype: DType | None) -> Tensor | None:
        if value is None or isinstance(value, Tensor):
            return value
        if isinstance(value, Symbol):
            return self.size_of(value)
        if isinstance(value, list | tuple) and any(isinstance(x, Tensor | Symbol) for x in value):
            return self.vector(value)
        return self.constant(value, None if dtype == UNKNOWN else dtype)

    def add(self, node: Node, types: Sequence[Type], verbatim: bool = False) -> list[Tensor]:
        """Internal. Add a finished node. A `verbatim` one is kept even if an equal value exists."""
        traits = traits_of(node.operator)
        unbounded = _may_be_infinite(node, traits)
        node.outputs = tuple(
            Tensor(self, of, self.scope, node, unbounded=unbounded) for of in types
        )
        value = fold(node, self._size_sums)
        if value is not None and value.dtype != object:
            return [self.constant(value)]
        node.outputs[0].entries = value
        if not verbatim and (equal := shortcut(node)) is not None:
            return [equal]
        sizes = None if self.scope.parent else self.sizes
        if sizes and not verbatim and (equal := sizes.instead_of(node)) is not None:
            return [equal]
        if (earlier := _first_alike(node, self.scope)) is not node and not verbatim:
            return list(earlier.outputs)
        self._enter(node)
        if sizes:
            sizes.note(node)
        return list(node.outputs)

    def adopt(self, copy: Node, scope: Scope) -> None:
        """Internal. Take in the copy of a node as it is."""
        _first_alike(copy, scope)
        if copy.domain == OWN_DOMAIN:
            self._markers.append(copy)

    def existing(self, op_type: str, *inputs: Tensor) -> Tensor | None:
        """Internal. The output of such a node without attributes, if the current scope has one."""
        node = self.scope.emitted.get((op_type, inputs, (), 1))
        return node.outputs[0] if node else None

    def _enter(self, node: Node) -> None:
        node.number = next(self._numbers)
        node.name = node.name or f"{self._origin}{node.op_type}"

    @contextlib.contextmanager
    def named(self, origin: str) -> Iterator[None]:
        """Internal. Name new nodes after where they come from, so that a viewer shows it."""
        outer, self._origin = self._origin, f"{origin}/"
        try:
            yield
        finally:
            self._origin = outer

    @contextlib.contextmanager
    def beside(self, node: Node) -> Iterator[None]:
        """Internal. Add nodes in the scope of an existing node, in order to rewrite that node."""
        outer, self.scope = self.scope, node.outputs[0].scope or self.scope
        try:
            with self.named(node.name):
                yield
        finally:
            self.scope = outer
            self.revision += 1

    def distinct(self, x: Tensor, like: Type | None = None) -> Tensor:
        """A copy that is never merged with or folded into anything: it has its own gradient."""
        node = Node("Identity", (x,), {})
        node.outputs = (Tensor(self, like or x.type, self.scope, node, unbounded=x.unbounded),)
        self._enter(node)
        return node.outputs[0]

    def straight_through(
        self, value: Tensor, stand_in: Tensor | None, once: bool = False
    ) -> Tensor:
        """A tensor with the value of the first argument and the derivative of the second.

        With `once`, the second (the stand-in) is only a faster way to the true gradient. It is then
        used for the first derivative, and higher derivatives go through `value`.
        """
        result = self.distinct(value, value.type if stand_in is None else stand_in.type)
        node = result.node
        assert node is not None
        node.domain, node.op_type, node.inputs = OWN_DOMAIN, STRAIGHT_THROUGH, (value, stand_in)
        node.attributes["once"] = once
        self._markers.append(node)
        return result

    def stop_gradient(self, x: Tensor, once: bool = False) -> Tensor:
        return self.straight_through(x, None, once) if x.is_float and x.const is None else x

    @contextlib.contextmanager
    def one_derivative(self) -> Iterator[None]:
        """Internal. At the end of the block, drop the stand-ins that it made with `once`."""
        outer, self._markers = self._markers, []
        try:
            yield
        finally:
            self.drop_stand_ins(only_once=True)
            self._markers = outer + self._markers

    def drop_stand_ins(self, only_once: bool = False) -> None:
        """Internal. Turn straight_through nodes into plain copies of their values."""
        for node in self._markers:
            if node.attributes["once"] or not only_once:
                node.domain, node.op_type, node.inputs = "", "Identity", node.inputs[:1]
                node.attributes = {}
        self._markers = [node for node in self._markers if node.domain]
        self.revision += 1

    def checked(self, x: Tensor, ok: Tensor, complaint: str) -> Tensor:
        """`x`, but the run stops with `complaint` unless every element of `ok` is true."""
        known = ok.entries if ok.const is None else ok.const
        if known is not None and any(entry is not None and not entry for entry in known.flat):
            raise DataError(complaint)
        if ok.const is not None:
            return x
        (passed,) = self.emit("ReduceProd", ok.astype(INT64), keepdims=0)
        # ONNX has no assertion, so a Reshape gets a size that no runtime accepts.
        own = self.vector([1, *self.emit("Shape", x)])
        (sizes,) = self.emit("Where", passed > 0, own, NO_SHAPE)
        node = Node("Reshape", (x, sizes), {"allowzero": 1})
        wide = x.type if x.shape is None else x.type.with_shape((1, *x.shape))
        (gate,) = self.add(node, [wide], verbatim=True)
        return self.emit("Squeeze", self.explain_failure(gate, complaint), [0])[0]

    def explain_failure(self, y: Tensor, complaint: str) -> Tensor:
        """Internal. Say what it means if the runtime refuses the node that makes `y`."""
        if y.node is not None:
            y.node.complaint, y.node.name = complaint, f"{COMPLAINT}{complaint}."
        return y

    def with_shape_checked(self, x: Tensor, sizes: Tensor, complaint: str) -> Tensor:
        """Internal. `x`, if it has this shape. A Reshape alone takes any shape of the right size."""
        (own,) = self.emit("Shape", x)
        checked = self.checked(sizes, self.emit("Equal", own, sizes)[0], complaint)
        if checked is sizes:
            return x
        (result,) = self.emit("Reshape", x, checked, allowzero=1)
        return self.assume(result, self.emit("Reshape", x, sizes, allowzero=1)[0])

    def replace(self, old: Tensor, new: Tensor) -> None:
        """Internal. From now on compute `old` as a copy of `new`, which must not depend on it."""
        if old is not new:
            old.node = Node("Identity", (new,), {}, outputs=(old,))
            self._enter(old.node)

    def remake(self, x: Tensor, node: Node) -> None:
        """Internal. Make `node` the producer of `x`. Unlike `replace`, this adds no Identity."""
        node.outputs, x.node = (x,), node
        self._enter(node)

    def postpone(self, node: Node) -> None:
        """Internal. Order the node after all that exist now."""
        self._enter(node)

    def known_as(self, name: str, y: Tensor, *inputs: Tensor, **attributes: Any) -> Tensor:
        """Internal. Record what `y` is, so that the trainer may compute it in a faster way."""
        y.meaning = Node(name, inputs, attributes, OWN_DOMAIN, outputs=(y,))
        return y

    def linear(self, y: Tensor, transpose: Callable[[Tensor], Tensor]) -> Tensor:
        """Internal. Record a quicker way from the cotangent of `y` to that of its first operand."""
        return self.known_as(LINEAR, y, transpose=transpose)

    def assume(self, x: Tensor, like: Tensor) -> Tensor:
        """Record that `x` is known to have the shape of `like`."""
        if x.scope is self.scope and x.node and like.shape is not None and not x.type.sequence:
            pairs = zip(x.shape or like.shape, like.shape, strict=True)
            shape = tuple(own if isinstance(own, int) else theirs for own, theirs in pairs)
            x.type = replace(x.type, shape=shape)
        return x


def _first_alike(node: Node, scope: Scope) -> Node:
    if node.domain or node.bodies or traits_of(node.operator).random:
        return node
    key = node.op_type, node.inputs, hashable(node.attributes), len(node.outputs)
    return scope.emitted.setdefault(key, node)


def _may_be_infinite(node: Node, traits: Traits) -> bool:
    if traits.unbounded is None:
        return any(x.unbounded and x.is_float for x in node.operands)
    return holds(traits.unbounded, node)
