"""One model's outputs, with the trainer's current weights."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..autodiff.backward import Engine
from ..compile.target import Purpose
from ..convert.exporter import interface_of
from ..errors import DataError
from ..graph.builder import Builder
from ..graph.types import Array
from ..model.networks import BoundNetwork, Network, as_declared
from ..objectives.batch import RowAxis
from ..rows.batches import Batch, BatchSpec, RowOrder
from ..rows.parts import parts_of
from ..rows.tracker import Meeting
from ..runtime.feeds import conformed
from .row_axes import choose_axes, order_of
from .row_proofs import ModelRows
from .state import State
from .trials import rows_stay_apart


class Predictor:
    def __init__(
        self,
        network: Network,
        state: State,
        threads: int | None,
        other_keys: Collection[str],
        wanted: Sequence[str] | None = None,
    ) -> None:
        """`wanted` names outputs and inner values, in place of all the outputs."""
        op = Builder()
        interface = interface_of(op, network.model)
        types = {name: x.type for name, x in interface.inputs.items()}
        self.spec = BatchSpec.of_model(
            types, harmless=set(other_keys), refused=network.with_defaults
        )
        bound = BoundNetwork(
            Engine(op, device=state.layout.target.device, quiet=True),
            network,
            state.layout.dtype,
            None,
            as_shipped=True,
        )
        values = bound(interface.inputs)
        outputs = as_declared(op, network.model, values)
        interface.outputs = {name: outputs.get(name, values[name]) for name in wanted or outputs}
        self._followed = list(wanted or network.model.scores)
        interface.inputs |= bound.state
        self._network = network
        self._rows: ModelRows | None = None
        self._stay_apart = False  # whether a trial has shown what the graph could not
        self._state, self._own = state, list(bound.state)
        self._session = state.session(op, interface, Purpose.PREDICTION, threads)
        # A binding takes only tensors of numbers, and a classifier may give text or maps.
        ends = [*interface.inputs.values(), *interface.outputs.values()]
        plain = all(y.dtype.kind in "biuf" and not y.type.sequence for y in ends)
        views = state.inputs()
        self._binding = self._session.bind({n: views[n] for n in self._own}, {}) if plain else None

    def run(self, batches: Iterable[Any]) -> dict[str, Array]:
        spec, results = self.spec, []
        for given in batches:
            batch = spec.conformed(given)
            if not spec.fits_whole(batch):
                self._check_cutting(batch)
            for part in parts_of(spec, batch):
                outputs = self._outputs(part.arrays)
                results.append(
                    {name: self._first_copy(name, y, part.copies) for name, y in outputs.items()}
                )
        if len(results) == 1:
            return results[0]
        return {name: self._joined(name, [each[name] for each in results]) for name in results[0]}

    def find_rows(self, arrays: Mapping[str, Array]) -> RowOrder:
        if self._rows is None and self.spec.with_rows:
            shapes = {name: array.shape for name, array in arrays.items()}
            layout, self._rows = choose_axes(
                self._network,
                self.spec,
                shapes,
                self._followed,
                lambda axes, count: rows_stay_apart(self.outputs_of, arrays, axes, count),
            )
            self.spec.move_rows(dict(layout.axes), layout.fixed)
        return order_of(self._rows.trouble if self._rows else None)

    def _check_cutting(self, batch: Batch) -> None:
        self.find_rows(batch)
        self.spec.check_rows(batch)
        spec, rows = self.spec, self._rows
        if not (rows and (trouble := rows.trouble)) or spec.fits_whole(batch):
            return
        if trouble.kind is Meeting.UNKNOWN and not self._stay_apart:
            if rows_stay_apart(self._outputs, batch, spec.with_rows, spec.fixed_rows or 1):
                self._stay_apart = spec.rows(batch) > 1
            else:
                trouble = trouble._replace(kind=Meeting.POOLED)
        if trouble.kind is not Meeting.UNKNOWN:
            raise DataError(
                f"the model takes exactly {self.spec.fixed_rows} rows, and other numbers cannot be"
                f" cut or filled to that, since {trouble}"
            )

    def _axis_of(self, name: str) -> RowAxis | None:
        """None for an output that is the same for any rows."""
        known = self._rows is not None and self._rows.trouble is None and name in self._rows.axes
        found = self._rows.axes.get(name) if self._rows else None
        return found if known else found or RowAxis(0)

    def _first_copy(self, name: str, y: Any, copies: int) -> Any:
        if copies == 1 or (rows := self._axis_of(name)) is None:
            return y
        if not isinstance(y, np.ndarray):
            return y[: len(y) // copies]
        return np.take(
            y,
            range(0, y.shape[rows.axis], copies)
            if rows.interleaved
            else range(y.shape[rows.axis] // copies),
            rows.axis,
        )

    def _joined(self, name: str, pieces: list[Any]) -> Any:
        if (rows := self._axis_of(name)) is None:
            return pieces[0]
        if rows.interleaved:
            raise DataError(
                f"the rows of '{name}' are interleaved, so its parts cannot be joined: predict all rows at once"
            )
        arrays = [np.atleast_1d(piece) for piece in pieces]
        longest = np.max([x.shape for x in arrays], axis=0)
        for index, x in enumerate(arrays):  # of examples of different lengths
            gaps = [(0, 0 if k == rows.axis else gap) for k, gap in enumerate(longest - x.shape)]
            arrays[index] = np.pad(x, gaps) if np.any(gaps) else x
        return np.concatenate(arrays, rows.axis)

    def outputs_of(self, arrays: Mapping[str, Any]) -> dict[str, Array]:
        """Of one run on exactly these inputs."""
        return self._outputs(conformed(arrays, self.spec.types))

    def _outputs(self, arrays: Batch) -> dict[str, Array]:
        if self._binding is None:
            values = self._state.values()
            return self._session.run(arrays | {name: values[name] for name in self._own})
        results = self._binding.run_on(arrays, self._session.outputs)
        return {name: np.array(y) for name, y in results.items()}
