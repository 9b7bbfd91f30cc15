"""Checking a batch against the model, and cutting it into the parts that one run takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError, UsageError
from ..graph.types import Array, Dim, Type
from ..objectives.losses import Loss
from ..runtime.feeds import as_array, conform, fits, require_keys
from .plan import Pass

Batch = dict[str, Array]


class Part(NamedTuple):
    arrays: Batch
    first_row: int
    rows: int


class Target(NamedTuple):
    loss: Loss
    name: str | None
    classes: int | None


@dataclass(frozen=True)
class BatchSpec:
    """Rows lie along the first axis. An input without one goes whole into every batch."""

    types: dict[str, Type]
    model_inputs: list[str]
    targets: list[Target]
    with_rows: list[str]
    fixed_rows: int | None  # the only batch size that the model takes
    _last_fitting: dict[bool, object] = field(default_factory=dict)

    @staticmethod
    def of(forward: Pass, model_inputs: Sequence[str]) -> BatchSpec:
        types = {name: x.type for name, x in forward.interface.inputs.items()}
        for name, of in types.items():
            if of.sequence or of.optional or of.opaque:
                raise UsageError(f"the input '{name}' is not a tensor, so it cannot be batched")
        leading = {
            name: of.shape[0] if of.shape else None for name, of in types.items() if of.shape != ()
        }
        own = [leading[name] for name in model_inputs if name in leading]
        fixed = own[0] if own and all(isinstance(size, int) for size in own) else None
        with_rows = [
            name
            for name, size in leading.items()
            if name not in model_inputs or not isinstance(size, int) or size == fixed
        ]
        sizes = [(term.prediction.shape or [None])[-1] for term in forward.terms]
        targets = [
            Target(term.loss, term.target_name, size if isinstance(size, int) else None)
            for term, size in zip(forward.terms, sizes, strict=True)
        ]
        return BatchSpec(
            types, list(model_inputs), targets, with_rows, fixed if isinstance(fixed, int) else None
        )

    def named(self, given: Any, names: Sequence[str]) -> Mapping[str, Any]:
        """Accept a tuple in the order of `names`, or a lone array, beside a dict."""
        if isinstance(given, Mapping):
            require_keys(given, names)
            return given
        values = [given] if len(names) == 1 and hasattr(given, "shape") else given
        if not isinstance(values, list | tuple) or len(values) != len(names):
            raise DataError(f"a batch is a dict or a tuple of arrays for {', '.join(names)}")
        return dict(zip(names, values, strict=True))

    def conformed(self, given: Any, with_targets: bool = True) -> Batch:
        """The arrays in the model's types. Labels are left to `check_labels`."""
        names = list(self.types) if with_targets else self.model_inputs
        given = self.named(given, names)
        batch = {name: as_array(name, given[name]) for name in names}
        # A form that fitted last time is let through, which small models notice.
        if (form := _form_of(batch)) != self._last_fitting.get(with_targets):
            batch = self._converted(batch)
            self._last_fitting[with_targets] = form if form == _form_of(batch) else None
        return batch

    def _converted(self, given: Batch) -> Batch:
        batch = {}
        sizes: dict[Dim, int] = {}
        for name, array in given.items():
            of = self.types[name]
            if of.shape and self.fixed_rows and name in self.with_rows and array.ndim:
                of = of.with_shape((len(array), *of.shape[1:]))
            if name not in self.model_inputs:
                of = of.with_shape(of.shape and [sizes.get(dim, dim) for dim in of.shape])
                array = self.fitted_target(name, array, of)
            batch[name] = conform(name, array, of)
            sizes.update(zip(self.types[name].shape or (), array.shape, strict=False))
            sizes = {dim: size for dim, size in sizes.items() if not isinstance(dim, int)}
        if self.rows(batch) == 0:
            raise DataError("the batch is empty")
        return batch

    def fitted_target(self, name: str, array: Array, of: Type) -> Array:
        """A column of targets means the same as a vector, and the other way round."""
        if fits(array.shape, of.shape):
            return array
        for shape in ((*array.shape, 1), array.shape[:-1] if array.shape[-1:] == (1,) else None):
            if shape is not None and fits(shape, of.shape):
                return array.reshape(shape)
        expected = (
            f"'{name}' has shape {list(array.shape)}, but the loss expects {list(of.shape or ())}"
        )
        if any(target.name == name and target.loss.takes_labels for target in self.targets):
            expected += (
                ": one class index for each prediction. If the classes are not on the last axis,"
                " set class_axis; for one-hot targets, pass Loss('cross_entropy', labels=False)"
            )
        raise DataError(expected)

    def check_labels(self, batch: Mapping[str, Array]) -> None:
        for loss, name, classes in self.targets:
            labels = batch[name] if name and loss.takes_labels else None
            if labels is None or labels.dtype.kind not in "biuf" or not labels.size:
                continue
            if labels.min() >= 0 and labels.max() < (classes or np.inf):
                continue
            wrong = (labels != loss.ignore_index) & ((labels < 0) | (labels >= (classes or np.inf)))
            if wrong.any():
                limit = f"0 to {classes - 1}" if classes else "0 or more"
                raise DataError(
                    f"'{name}' holds the label {labels[wrong].flat[0]}, but labels are {limit},"
                    f" or {loss.ignore_index} to be ignored"
                )

    def rows(self, batch: Mapping[str, Array]) -> int:
        return next((len(batch[name]) for name in self.with_rows if name in batch), 1)

    def take(self, batch: Mapping[str, Array], rows: slice | Array) -> Batch:
        """Some rows. An array with several entries for each row, such as tokens, gives all."""
        count, taken = self.rows(batch), {}
        for name, array in batch.items():
            if name not in self.with_rows:
                taken[name] = array
            elif len(array) == count:
                taken[name] = array[rows]
            elif len(array) % count == 0 and name not in self.model_inputs:
                taken[name] = array.reshape(count, -1, *array.shape[1:])[rows].reshape(
                    -1, *array.shape[1:]
                )
            else:
                raise DataError(
                    f"'{name}' has {len(array)} rows, but '{self.with_rows[0]}' has {count}"
                )
        return taken

    def parts(self, batch: Batch, rank: int = 0, ranks: int = 1) -> Iterator[Part]:
        """This process's share of the batch, in sizes that the model takes."""
        count = self.rows(batch)
        if ranks == 1 and self.fixed_rows in (None, count):
            yield Part(batch, 0, count)
            return
        start, end = count * rank // ranks, count * (rank + 1) // ranks
        size = self.fixed_rows or max(end - start, 1)
        whole = end - (end - start) % size
        for first in range(start, whole, size):
            yield Part(self.take(batch, slice(first, first + size)), first, size)
        for row in range(whole, end):  # a mean over copies of one row is that row's
            yield Part(self.take(batch, np.full(size, row)), row, 1)

    def loss_weights(self, batch: Mapping[str, Array], rows: int) -> Array:
        """What each term's mean divides by, so that the means of parts can be combined."""
        weights = np.full(len(self.targets), float(rows))
        for index, (loss, name, _) in enumerate(self.targets):
            if name and loss.takes_labels and isinstance(loss.kind, str):
                labels = batch[name][batch[name] != loss.ignore_index]
                each = None if loss.class_weights is None else np.take(loss.class_weights, labels)
                weights[index] = (
                    (labels.size if each is None else each.sum()) * rows / self.rows(batch)
                )
        return weights

    def shares(self, part: Part, batch: Batch) -> Array:
        if part.arrays is batch:
            return np.ones(len(self.targets))
        whole = self.loss_weights(batch, self.rows(batch))
        shares: Array = self.loss_weights(part.arrays, part.rows) / np.where(whole > 0, whole, 1)
        return shares


def _form_of(batch: Batch) -> object:
    return [(array.dtype, array.shape, array.flags.c_contiguous) for array in batch.values()]
