"""The `model` that an objective gets, and what a call of it returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ..autodiff.backward import Engine
from ..errors import UsageError
from ..graph.builder import Builder, Size
from ..graph.names import quoted, spellings
from ..graph.types import FLOAT32, FLOATS, HALVES, Dim, Symbol, Type, type_from_proto, unknown_shape
from ..graph.values import Tensor
from ..model.meanings import Meaning, meaning_of, row_axis_of
from ..model.networks import BoundNetwork, Network
from .arguments import as_tensor
from .batch import TracedBatch
from .lookups import NoSuchName, Strict
from .recorder import Recorder


class CallableModel:
    """Call it with its inputs in order, by keyword, or as one dict."""

    def __init__(self, op: Recorder, key: str, network: Network, batch: TracedBatch | None) -> None:
        self._op, self._key, self._network, self._batch = op, key, network, batch
        self._title = f"the model '{key}'" if key else "the model"
        self.weights: Mapping[str, Tensor] = _Weights(op, key, network)

    def __call__(self, /, *inputs: Any, **named: Any) -> Result:
        """The model as it is being trained. Each call has its own Dropout masks."""
        return self._call(inputs, named, original=False)

    def original(self, /, *inputs: Any, **named: Any) -> Result:
        """The file as it was loaded: no head, adapters, updates, Dropout or gradient."""
        return self._call(inputs, named, original=True)

    def _call(self, inputs: tuple[Any, ...], named: dict[str, Any], original: bool) -> Result:
        graph = self._network.model.proto.graph
        declared = {entry.name: type_from_proto(entry.type) for entry in graph.input}
        given = self._by_name(inputs, named, list(declared))
        ranked = [name for name in given if declared[name].shape]
        rows = None
        if ranked and all((declared[name].shape or ())[0] == 1 for name in ranked):
            # The file takes one row at a time. Its inputs must then agree on how many there are.
            first = as_tensor(self._op, self._refuse_dict(ranked[0], given[ranked[0]]))
            rows = self._op.dim(first, 0) if first.shape and first.shape[0] != 1 else None
        fitted = {name: self._fitted(name, x, declared[name], rows) for name, x in given.items()}
        count = None if rows is None else (fitted[ranked[0]].shape or ())[0]
        return Result(self._op, self._key, self._network, fitted, original, count)

    def _refuse_dict(self, name: str, given: Any) -> Any:
        if isinstance(given, Mapping):
            raise UsageError(
                f"the input '{name}' of {self._title} is a tensor, not a dict: take one of its entries"
            )
        return given

    def _by_name(
        self, inputs: tuple[Any, ...], named: dict[str, Any], known: list[str]
    ) -> dict[str, Any]:
        needed = [entry.name for entry in self._network.model.inputs]
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            (given,) = inputs
            # The batch may hold labels and more beside. A key that nothing reads gets a notice.
            keys = [
                key
                for key in given
                if not isinstance(given, TracedBatch) or (key in known and key not in named)
            ]
            first = {key: given[key] for key in keys}
        elif len(inputs) > len(needed):
            raise UsageError(f"{self._title} got {len(inputs)} inputs, and takes {quoted(needed)}")
        else:
            first = dict(zip(needed, inputs, strict=False))
        if twice := [name for name in named if name in first]:
            raise UsageError(f"{self._title} got its input {quoted(twice)} twice")
        everything = first | named
        if unknown := [name for name in everything if name not in known]:
            raise UsageError(
                f"{self._title} has no input {quoted(unknown)}: it takes {quoted(needed)}"
            )
        if missing := [name for name in needed if name not in everything]:
            raise UsageError(
                f"{self._title} needs the input {quoted(missing)}: it takes {quoted(needed)}"
            )
        return everything

    def _fitted(self, name: str, given: Any, wanted: Type, rows: Size | None) -> Tensor:
        """The value in the input's type, and checked against the sizes that the file fixes."""
        op, what = self._op, f"the input '{name}' of {self._title}"
        x = as_tensor(op, self._refuse_dict(name, given))
        if rows is not None and wanted.shape:
            wanted = wanted.with_shape((Symbol.fresh(), *wanted.shape[1:]))
        if x.type == wanted or wanted.sequence or wanted.optional or wanted.opaque:
            return x
        if (x.is_float and wanted.dtype not in FLOATS) or (x.dtype == object) != (
            wanted.dtype == object
        ):
            raise UsageError(f"{what} is {wanted.dtype}, and it got {x.dtype}")
        if wanted.shape is not None:
            if x.shape is None:
                x = op.reshape(x, op.Reshape(op.Shape(x), [len(wanted.shape)]))
            if x.rank != len(wanted.shape):
                raise UsageError(f"{what} has shape {list(wanted.shape)}, and it got {x.rank} axes")
            if self._batch is not None and op.scope is op.root:
                self._batch.expect(x, wanted.shape)
            sizes = [d if isinstance(d, int) else op.dim(x, k) for k, d in enumerate(wanted.shape)]
            sizes[:1] = sizes[:1] if rows is None or not sizes else [rows]
            x = op.with_shape_checked(
                x, op.vector(sizes), f"{what} must have shape {list(wanted.shape)}"
            )
        own_type = FLOAT32 if wanted.dtype in HALVES else wanted.dtype
        return x if x.dtype == own_type else op.cast(x, own_type)


class Result(Strict[Tensor]):
    """The outputs of one call. It also gives any inner value by name."""

    def __init__(
        self,
        op: Recorder,
        key: str,
        network: Network,
        inputs: dict[str, Tensor],
        original: bool,
        rows: Dim | None = None,
    ) -> None:
        """With `rows`, the model takes one row at a time, and is called for so many."""
        self._rows = rows
        model = network.original if original else network.model
        assert model is not None
        self._op, self._scope, self._outputs = op, op.scope, model.outputs
        self._fetched: dict[str, Tensor] = {}
        self._node = op.defer(
            "Call",
            [*inputs.values()],
            [],
            op.scope,
            key=key,
            input_names=[*inputs],
            original=original,
            names=[],
            row_axes=[],
            row_by_row=rows is not None,
        )
        self._declared = {y.name: type_from_proto(y.type).shape for y in model.proto.graph.output}
        # The model is traced aside, only to learn the types of its values.
        aside = Builder()
        bound = BoundNetwork(Engine(aside, quiet=True), network, op.notation.float_dtype, None)
        own = {
            n: aside.placeholder(
                x.type if rows is None or not x.shape else x.type.with_shape((1, *x.shape[1:])), n
            )
            for n, x in inputs.items()
        }
        values = bound(own, original=original)
        for name in network.changing:  # a meaning goes by the values that the file stores
            bound.state[network.prefix + name].stored = network.model.stored[name]
        self._trained = {bound.state[network.prefix + name] for name in network.weights}
        self._known = {n: values[n] for n in (*model.outputs, *model.inner_values) if n in values}
        self._inputs, self._network, self._original = list(own.values()), network, original

    def _meaning(self, name: str) -> Meaning:
        """What a value holds. It is cached, since the trainer later frees the file's weights."""
        y, found = self._known[name], self._network.meanings
        if (name, self._original) not in found:
            found[name, self._original] = meaning_of(y, trained=self._trained)
        meaning: Meaning = found[name, self._original]
        return replace(meaning, row_axis=row_axis_of(y, self._inputs))

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._known:
            raise NoSuchName(
                name, "the model has no output or inner value", self._known, self._outputs
            )
        if name not in self._fetched:
            of, declared = self._known[name].type, self._declared.get(name)
            if of.shape is None and declared and self._op.notation.in_objective:
                of = of.with_shape(unknown_shape(len(declared)))  # checked when it runs
            if self._rows is not None:
                axis = row_axis_of(self._known[name], self._inputs)
                if not of.shape or of.shape[axis] != 1:
                    raise UsageError(
                        f"the model takes one row at a time, and its '{name}' has no axis of size 1"
                        " to join them on: export it with a dynamic batch axis"
                    )
                of = of.with_shape((*of.shape[:axis], self._rows, *of.shape[axis + 1 :]))
                self._node.attributes["row_axes"].append(axis)
            y = self._fetched[name] = self._op.add_output(self._node, of, self._scope)
            self._node.attributes["names"].append(name)
            self._op.meanings[y] = partial(self._meaning, name)
        return self._fetched[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __repr__(self) -> str:
        return f"the model's results ({quoted(self._outputs)}): pick one by name"


class _Weights(Strict[Tensor]):
    """Lists the weights that train. It also gives any frozen tensor by name, and takes aliases."""

    def __init__(self, op: Recorder, key: str, network: Network) -> None:
        self._op, self._key, self._network = op, key, network
        self._fetched: dict[str, Tensor] = {}
        own = spellings(network.model.stored, network.aliases)
        self._known = {network.prefix + text: name for text, name in own.items()} | own

    def __getitem__(self, text: str) -> Tensor:
        if text not in self._known:
            raise NoSuchName(text, "the model has no weight", self._known)
        name = self._known[text]
        if name not in self._fetched:
            stored = self._network.model.stored[name]
            of = Type(FLOAT32 if stored.dtype in HALVES else stored.dtype, stored.shape)
            node = self._op.defer("Weight", [], [of], self._op.root, key=self._key, name=name)
            self._fetched[name] = node.outputs[0]
        return self._fetched[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._network.weights)
