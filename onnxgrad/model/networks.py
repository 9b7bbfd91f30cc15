"""A model as a function of its weights and inputs, traced anew wherever it is called."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..autodiff.backward import Engine
from ..autodiff.modes import Mode
from ..autodiff.noise import Noise
from ..autodiff.rewrites import named_by_gradient_nodes, rewrites_for_mode, rewrites_of
from ..convert.importer import Importer
from ..convert.stops import Stops
from ..files.model import Model
from ..graph.builder import Builder
from ..graph.stored import Stored
from ..graph.types import FLOAT32, FLOAT64, HALVES, DType, Type
from ..graph.values import Tensor
from .weights.grids import Grid


@dataclass(frozen=True)
class Network:
    """A model, and which of its stored tensors training changes. Names are the file's own."""

    model: Model  # with its head and adapters
    original: Model | None  # the file as it was loaded, for as long as something may call it
    prefix: str = ""  # goes before its names where several models train together
    weights: Sequence[str] = ()
    statistics: Sequence[str] = ()
    tied: Mapping[str, str] = field(default_factory=dict)  # transposed copies, and their tables
    aliases: Mapping[str, str] = field(default_factory=dict)
    training_mode: bool | None = None
    stops: Stops = field(default_factory=Stops)
    repeated: Collection[str] = ()  # weights that hold one copy for each row of a fixed batch
    grids: Mapping[str, Grid] = field(
        default_factory=dict
    )  # of weights that are stored as integers
    # What objectives/ has found that its values hold. Copies of the network share it.
    meanings: dict[tuple[str, bool], Any] = field(default_factory=dict)

    @property
    def changing(self) -> list[str]:
        return [*self.weights, *self.statistics]

    @property
    def frozen(self) -> list[Stored]:
        changing = {*self.changing, *self.tied}
        return [stored for name, stored in self.model.stored.items() if name not in changing]

    @property
    def with_defaults(self) -> dict[str, str]:
        """The inputs that have a stored value too, and why a batch cannot give another."""
        why = "the model's own value for that input is used. An objective can pass it by keyword"
        return {x.name: why for x in self.model.proto.graph.input if x.name in self.model.stored}


def repeated_for_each_row(model: Model, weights: Collection[str]) -> list[str]:
    """An exporter that knows the batch size may store a table once for every row."""
    sizes = {dim.dim_value for x in model.inputs for dim in x.type.tensor_type.shape.dim[:1]}
    tables = {n: model.stored[n] for n in weights if sizes.intersection(model.stored[n].shape[:1])}
    return [n for n, table in tables.items() if ((rows := table.numpy()) == rows[:1]).all()]


def as_declared(op: Builder, model: Model, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The model's outputs in the types that its file declares."""
    outputs = {}
    for entry in model.proto.graph.output:
        y, declared = values[entry.name], entry.type.tensor_type.elem_type
        outputs[entry.name] = op.Cast(y, to=declared) if y.is_float and declared else y
    return outputs


def master_dtype(networks: Collection[Network]) -> DType:
    """The type in which the trainer keeps all weights."""
    wide = any(n.model.stored[name].dtype == FLOAT64 for n in networks for name in n.weights)
    return FLOAT64 if wide else FLOAT32


class BoundNetwork:
    """A network in one builder. All its calls share `state`, and the tensors that are frozen."""

    def __init__(
        self,
        engine: Engine,
        network: Network,
        dtype: DType,
        noise: Noise | None,
        read: Collection[str] = (),
        as_shipped: bool = False,
    ) -> None:
        """Without `noise`, calls are in evaluation mode. `read` names what `weight` will be asked."""
        self._engine, self._network, op = engine, network, engine.op
        self.model = network.model
        self._variables = {*named_by_gradient_nodes(network.model), *read}
        self._frozen: dict[str, Tensor] = {}
        self._current: dict[str, Tensor] = {}
        self.state: dict[str, Tensor] = {}
        for name in network.changing:
            stored, full_name = network.model.stored[name], network.prefix + name
            x = self.state[full_name] = op.placeholder(Type(dtype, stored.shape), full_name)
            self._current[name] = op.cast(x, FLOAT32 if stored.dtype in HALVES else stored.dtype)
        for name, grid in network.grids.items():
            self._current[name] = grid.rounded(op, self._current[name])
        for copy, table in network.tied.items():
            transposed = op.Transpose(self._current[table], perm=[1, 0])
            self._current[copy] = op.distinct(transposed) if copy in read else transposed
        tracked = {self._current[name]: network.prefix + name for name in network.statistics}
        self.mode = Mode(network.training_mode if noise else False, noise, tracked, as_shipped)

    def __call__(
        self, inputs: Mapping[str, Tensor], pinned: Collection[str] = (), original: bool = False
    ) -> Mapping[str, Tensor]:
        """Every value of the model, by name. A `pinned` one can have a gradient taken in it."""
        return self._importer(pinned, original).run(inputs)

    def call_twin(
        self, model: Model, twins: Mapping[str, str], inputs: Mapping[str, Tensor]
    ) -> Mapping[str, Tensor]:
        """Another graph of the same model. `twins` gives this one's name for each of its weights."""
        current = {
            name: self._current[twin] for name, twin in twins.items() if twin in self._current
        }
        changes: dict[str, Any] = {"stored": {}, "substitutes": current, "stops": Stops()}
        return replace(self._importer(), model=model, **changes).run(inputs)

    def weight(self, name: str) -> Tensor:
        return self._importer().tensor(name)

    @property
    def next_statistics(self) -> dict[str, Tensor]:
        """The running statistics after the calls so far."""
        op = self._engine.op
        return {
            name: op.cast(self.mode.latest(x), self.state[name].dtype)
            for x, name in self.mode.tracked.items()
        }

    def _importer(self, pinned: Collection[str] = (), original: bool = False) -> Importer:
        model, mode, current = self._network.model, self.mode, self._current
        if original:
            assert self._network.original is not None
            model, mode, current = self._network.original, Mode(False, None), {}
        return Importer(
            self._engine.op,
            model,
            self._variables,
            {*pinned, *self._variables},
            [rewrites_for_mode(self._engine, mode), rewrites_of(self._engine, fuse=True)],
            verbatim=False,
            widen=True,
            stored=self._frozen,
            substitutes=current,
            stops=Stops() if original else self._network.stops,
        )
