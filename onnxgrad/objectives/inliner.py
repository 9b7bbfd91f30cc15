"""Putting a traced objective into a graph: its model calls, weights and gradients are filled in."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ..autodiff.backward import Engine
from ..autodiff.modes import Mode
from ..autodiff.noise import Noise
from ..autodiff.rewrites import rewrites_for_mode, rewrites_of
from ..graph.builder import Builder
from ..graph.control import Trip
from ..graph.sizes import SharedSizes
from ..graph.types import INT64, Dim, Symbol, Type
from ..graph.values import Node, Scope, Tensor, ancestors
from ..model.networks import BoundNetwork, Network, master_dtype
from .chunks import FOR_EACH_LABEL, Chunker
from .logarithms import FORMS
from .objective import Objective
from .recorder import DEFERRED


class Inliner(Builder):
    """A builder that holds the networks, and can repeat the nodes of one objective."""

    def __init__(
        self,
        objective: Objective,
        networks: Mapping[str, Network],
        seed: int | None,
        ties: str,
        device: str,
        first: bool,
        in_chunks: bool = True,
    ) -> None:
        """Without a `seed`, the graph is for evaluation. Only the `first` copy issues notices."""
        super().__init__()
        self.sizes = SharedSizes(self)
        self.engine, self._first = Engine(self, ties, device, quiet=not first), first
        self.counters = [self.placeholder(Type(INT64, ())) for _ in range(2)]
        self.noise = None if seed is None else Noise(self, seed, self.counters)
        mode = Mode(None if self.noise else False, self.noise)
        self._rewrites = [rewrites_for_mode(self.engine, mode), rewrites_of(self.engine, fuse=True)]
        read = [node.attributes for node in objective.nodes("Weight")]
        dtype = master_dtype(networks.values())
        self.networks = {
            key: BoundNetwork(
                self.engine,
                network,
                dtype,
                self.noise,
                [a["name"] for a in read if a["key"] == key],
            )
            for key, network in networks.items()
        }
        self._objective = objective
        self._adopted: dict[Tensor, Tensor] = {}
        self.model_values: list[Tensor] = []  # what the objective has read of its calls
        self._pinned = {x for node in objective.nodes("Gradient") for x in node.operands[1:]}
        trained = [x for network in self.networks.values() for x in network.state.values()]
        self._chunker = Chunker(self.engine, trained if self.noise else [])
        self._in_chunks = in_chunks and not self._pinned  # a chunk has only a first derivative
        self._sizes: dict[Scope, ChainMap[Symbol, Dim]] = {}

    def inline(self, outputs: Sequence[Tensor], batch: Mapping[str, Tensor]) -> list[Tensor]:
        """These values of the objective, on this batch."""
        given = {x: batch[name] for name, x in self._objective.interface.inputs.items()}
        copies = self.replay(ancestors(outputs, self._objective.op.root), outputs, given)
        results = [self._own(y) for y in copies]
        self._chunker.spare_logits(results)
        return results

    def repeat(
        self,
        node: Node,
        inputs: Sequence[Tensor | None],
        captured: Mapping[Tensor, Tensor] | None = None,
    ) -> list[Tensor]:
        if node.outputs[0].tracer is self:  # a rule is repeating what has been inlined
            return super().repeat(node, inputs, captured)
        inputs = [None if x is None else self._own(x) for x in inputs]
        if node.domain == DEFERRED:
            results = self._filled_in(node, [x for x in inputs if x is not None])
        elif (chunked := self._chunked(node, captured or {})) is not None:
            results = [chunked]
        else:
            results = self._rewritten(node, inputs) or super().repeat(node, inputs, captured)
            # Simplification could otherwise bypass a value whose gradient is asked for.
            pairs = zip(node.outputs, results, strict=False)
            results = [self.distinct(new) if old in self._pinned else new for old, new in pairs]
            self.pinned.update(results if self._pinned.intersection(node.outputs) else ())
        for old, new in zip(node.outputs, results, strict=True):
            self._keep_equal_sizes(old, new)
        return results

    def _own(self, x: Tensor) -> Tensor:
        """Copy a constant from the objective's builder into this one.

        Otherwise a rule's `x * g` would add its node to the objective's builder.
        """
        if x.tracer is self or x.stored is None:
            return x
        if x not in self._adopted:
            is_constant = x.const is not None
            self._adopted[x] = (
                self.constant(x.const) if is_constant else self.variable(x.stored, x.name)
            )
        return self._adopted[x]

    def _chunked(self, node: Node, copies: Mapping[Tensor, Tensor]) -> Tensor | None:
        meaning = node.outputs[0].meaning
        if not (self._in_chunks and meaning and meaning.op_type == FOR_EACH_LABEL):
            return None
        inputs = tuple(copies.get(x, x) for x in meaning.operands)
        return self._chunker.in_chunks(replace(meaning, inputs=inputs))

    def _rewritten(self, node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor]:
        """The objective's own operators are read as a file's are."""
        for rewrite in () if node.domain or node.bodies else self._rewrites:
            if results := rewrite(replace(node, inputs=tuple(inputs)), len(node.outputs)):
                return list(results)
        return []

    def _filled_in(self, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        about = node.attributes
        if node.op_type == "Gradient":
            return self._gradient(node, *inputs)
        if node.op_type == "Form":
            return [FORMS[about["form"]](self, *inputs)]
        network = self.networks[about["key"]]
        if node.op_type == "Weight":
            return [network.weight(about["name"])]
        fetched = dict(zip(about["names"], node.outputs, strict=True))
        pinned = [name for name, y in fetched.items() if y in self._pinned]

        def call(*arguments: Tensor) -> list[Tensor]:
            values = network(
                dict(zip(about["input_names"], arguments, strict=True)), pinned, about["original"]
            )
            return [self._with_rank(values[name], y) for name, y in fetched.items()]

        if about["row_by_row"] and pinned:
            raise about["place"].error(
                f"op.grad cannot take '{pinned[0]}' of a model that takes one row at a time"
            )
        if about["row_by_row"]:
            results = self._row_by_row(call, inputs, about["row_axes"])
        else:
            results = call(*inputs)
        self.model_values += results
        return [self.stop_gradient(y) for y in results] if about["original"] else results

    def _row_by_row(
        self, call: Callable[..., list[Tensor]], inputs: list[Tensor], axes: Sequence[int]
    ) -> list[Tensor]:
        """A model that was exported for one row, on each row in turn. Its results have them on `axes`."""

        def step(row: Tensor, _: list[Tensor]) -> Trip:
            results = call(*(x[row][None] if x.shape else x for x in inputs))
            return Trip([], [self.Squeeze(y, [k]) for y, k in zip(results, axes, strict=True)])

        stacks = self.loop(self.scalar(self.dim(next(x for x in inputs if x.shape), 0)), [], step)
        return [self.move_axis(y, 0, axis) for y, axis in zip(stacks, axes, strict=True)]

    def _with_rank(self, y: Tensor, traced: Tensor) -> Tensor:
        """Where inference could not tell a rank, the objective went by the one in the file."""
        if traced.shape is None or (y.shape is not None and y.rank == traced.rank):
            return y
        ok = self.Equal(self.Size(self.Shape(y)), traced.rank)
        complaint = f"'{y.name}' does not have the {traced.rank} axes that the file declares"
        return self.reshape(
            y, self.Reshape(self.checked(self.Shape(y), ok, complaint), [traced.rank])
        )

    def _gradient(self, node: Node, y: Tensor, *wrt: Tensor) -> list[Tensor]:
        read = {y, *(x for each in ancestors([y], self.scope) for x in each.sources)}
        if self._first and read.isdisjoint(wrt):
            raise node.attributes["place"].error(
                "op.grad(y, x) needs a y that was computed from this very x."
                " A slice or a copy that is made afterwards is another tensor"
            )
        return self.engine.gradient(y, wrt)

    def _keep_equal_sizes(self, old: Tensor, new: Tensor) -> None:
        """Sizes that the objective knew to be equal stay so, which spares sums at run time."""
        if old.shape is None or new.shape is None or new.type.sequence:
            return
        known = self._sizes_in(self.scope)
        pairs = zip(old.shape, new.shape, strict=False)
        sizes = tuple(a if isinstance(a, int) else known.setdefault(a, b) for a, b in pairs)
        if len(sizes) == old.rank == new.rank:
            self.assume(new, replace(new, type=new.type.with_shape(sizes)))

    def _sizes_in(self, scope: Scope) -> ChainMap[Symbol, Dim]:
        """What a loop's body learns of sizes holds only inside it."""
        if scope not in self._sizes:
            self._sizes[scope] = (
                self._sizes_in(scope.parent).new_child() if scope.parent else ChainMap()
            )
        return self._sizes[scope]
