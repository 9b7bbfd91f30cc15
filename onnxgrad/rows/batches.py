"""Checking a batch against what the objective reads, and converting it to those types."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..errors import DataError, UsageError, notify
from ..graph.names import quoted
from ..graph.types import Array, Dim, Type
from ..objectives.attacher import Labels
from ..objectives.batch import SEPARATOR, Form, RowAxis
from ..objectives.row_weights import SAMPLE_WEIGHT
from ..runtime.feeds import as_array, conform, fits, require_keys

Batch = dict[str, Array]


class RowOrder(NamedTuple):
    """What the graph says of the rows of some arrays."""

    must_stay: str | None = None  # why they have to stay together and in order
    may_matter: bool = False


# It also tells the spec on which axes the rows are.
RowFinder: TypeAlias = Callable[[Mapping[str, Array]], RowOrder]


def flattened(given: Mapping[Any, Any]) -> dict[str, Any]:
    """A dict inside a batch becomes keys such as `queries/input_ids`."""
    flat: dict[str, Any] = {}
    for key, value in given.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}{SEPARATOR}{inner}": x for inner, x in flattened(value).items()}
        else:
            flat[key] = value
    return flat


def forms_of(example: Any) -> dict[str, Form]:
    if not isinstance(example, Mapping):
        raise DataError(
            f"a batch for an objective is a dict of arrays, not {type(example).__name__}"
        )
    forms = {}
    for key, value in flattened(example).items():
        if not isinstance(key, str):
            raise DataError(f"the keys of a batch are text, and one is {key!r}")
        array = as_array(key, value)
        forms[key] = Form("object" if array.dtype.kind == "U" else array.dtype.name, array.ndim)
    return forms


@dataclass
class BatchSpec:
    """What a batch holds. Rows lie along the first axis, until `move_rows` says otherwise."""

    types: dict[str, Type]
    with_rows: dict[str, RowAxis]  # any other array goes whole into every batch
    targets: Collection[str] = ()  # each has the shape of a prediction
    labels: Sequence[Labels] = ()
    fixed_rows: int | None = None  # the only batch size that the model takes
    harmless: set[str] = field(default_factory=set)  # other keys that may be there
    refused: Mapping[str, str] = field(default_factory=dict)  # keys that may not, and why
    # Makes each array that a batch may lack, from those before it.
    defaults: Mapping[str, Callable[[Batch], Array]] = field(default_factory=dict)
    closed: bool = False  # whether any other key is refused, rather than pointed out
    _last_fitting: list[object] = field(default_factory=list)

    @staticmethod
    def of_model(types: dict[str, Type], targets: Collection[str] = (), **more: Any) -> BatchSpec:
        """For a model's own inputs. One whose first axis is fixed has no rows, unless all are so."""
        for name, of in types.items():
            if of.sequence or of.optional or of.opaque:
                raise UsageError(f"the input '{name}' is not a tensor, so it cannot be batched")
        leading = {
            name: of.shape[0] if of.shape else None for name, of in types.items() if of.shape != ()
        }
        own = [size for name, size in leading.items() if name not in targets]
        fixed = own[0] if own and all(isinstance(size, int) for size in own) else None
        with_rows = {
            n: RowAxis(0)
            for n, size in leading.items()
            if n in targets or not isinstance(size, int) or size == fixed
        }
        return BatchSpec(
            types, with_rows, targets, fixed_rows=fixed if isinstance(fixed, int) else None, **more
        )

    @staticmethod
    def of_objective(types: dict[str, Type], first_keys: Collection[str]) -> BatchSpec:
        with_rows = {name: RowAxis(0) for name, of in types.items() if of.shape != ()}
        return BatchSpec(types, with_rows, harmless=set(first_keys), closed=True)

    def named(self, given: Any) -> Mapping[str, Any]:
        """Accept a tuple in the order of `types`, or a lone array, beside a dict."""
        if isinstance(given, Mapping):
            arrays = flattened(given) if self.closed else given
            self.check_keys(arrays)
            return arrays
        if len(self._needed) == 1 and hasattr(given, "shape"):
            return {self._needed[0]: given}
        keys = [name for name in self.types if name != SAMPLE_WEIGHT or name not in self.defaults]
        if not isinstance(given, list | tuple) or len(given) != len(keys):
            raise DataError(f"a batch is a dict or a tuple of arrays for {', '.join(keys)}")
        return dict(zip(keys, given, strict=True))

    @cached_property
    def _needed(self) -> list[str]:
        return [name for name in self.types if name not in self.defaults]

    def check_keys(self, keys: Collection[str]) -> list[str]:
        """Returns those that are read."""
        require_keys(keys, self._needed)
        others = [key for key in keys if key not in self.types and key not in self.harmless]
        for key in others:
            if self.closed or key in self.refused:
                why = self.refused.get(key, "the objective was traced on a batch without it")
                raise DataError(f"the batch holds '{key}', which would have no effect: {why}")
        if others:
            self.harmless.update(others)
            notify(f"{quoted(others)} in the data is not used: a batch holds {quoted(self.types)}")
        return [name for name in self.types if name in keys]

    def as_arrays(self, given: Any) -> Batch:
        named = self.named(given)
        arrays = {name: as_array(name, named[name]) for name in self.types if name in named}
        if len(arrays) == len(self.types):
            return arrays
        for name, make in self.defaults.items():
            arrays[name] = arrays[name] if name in arrays else make(arrays)
        return {name: arrays[name] for name in self.types}

    def conformed(self, given: Any) -> Batch:
        """The arrays in the graph's types. Labels are left to `check_labels`."""
        batch = self.as_arrays(given)
        # Skip the checks if the types and shapes are the last batch's, which speeds up small
        # models.
        if (form := _form_of(batch)) != self._last_fitting:
            batch = self._converted(batch)
            self._last_fitting[:] = form if form == _form_of(batch) else []
        return batch

    def _converted(self, given: Batch) -> Batch:
        batch = {}
        sizes: dict[Dim, int] = {}
        for name, array in given.items():
            of = self.types[name]
            axis = self.with_rows[name].axis if name in self.with_rows else array.ndim
            if of.shape and self.fixed_rows and axis < array.ndim:
                of = of.with_shape((*of.shape[:axis], array.shape[axis], *of.shape[axis + 1 :]))
            if name in self.targets:
                of = of.with_shape(of.shape and [sizes.get(dim, dim) for dim in of.shape])
                array = self._fitted_target(name, array, of)
            batch[name] = conform(name, array, of)
            if name in self.with_rows and array.ndim <= axis:
                raise DataError(f"'{name}' has shape {list(array.shape)}, with no axis for rows")
            pairs = zip(self.types[name].shape or (), array.shape, strict=False)
            sizes.update((dim, size) for dim, size in pairs if not isinstance(dim, int))
        if self.rows(batch) == 0:
            raise DataError("the batch is empty")
        return batch

    def _fitted_target(self, name: str, array: Array, of: Type) -> Array:
        """A column of targets means the same as a vector, and the other way round."""
        if fits(array.shape, of.shape):
            return array
        for shape in ((*array.shape, 1), array.shape[:-1] if array.shape[-1:] == (1,) else None):
            if shape is not None and fits(shape, of.shape):
                return array.reshape(shape)
        expected = (
            f"'{name}' has shape {list(array.shape)}, but the loss expects {list(of.shape or ())}"
        )
        if any(labels.name == name for labels in self.labels):
            expected += (
                ": one class index for each prediction. If the classes are not on the last axis,"
                " set class_axis; for one-hot targets, pass Loss('cross_entropy', labels=False)"
            )
        raise DataError(expected)

    def check_labels(self, batch: Mapping[str, Array]) -> None:
        for name, classes, ignore_index in self.labels:
            labels = batch[name]
            if labels.dtype.kind not in "biuf" or not labels.size:
                continue
            if labels.min() >= 0 and labels.max() < (classes or np.inf):
                continue
            wrong = (labels != ignore_index) & ((labels < 0) | (labels >= (classes or np.inf)))
            if wrong.any():
                limit = f"0 to {classes - 1}" if classes else "0 or more"
                raise DataError(
                    f"'{name}' holds the label {labels[wrong].flat[0]}, but labels are {limit},"
                    f" or {ignore_index} to be ignored"
                )

    def check_ranks(self, arrays: Mapping[str, Array]) -> None:
        for name, of in self.types.items():
            if (
                name not in self.targets
                and of.shape is not None
                and arrays[name].ndim != len(of.shape)
            ):
                conform(name, arrays[name], of)

    def move_rows(self, axes: dict[str, RowAxis], fixed_rows: int | None) -> None:
        self.with_rows, self.fixed_rows, self._last_fitting = axes, fixed_rows, []

    def fixed_at(self, rows: int) -> BatchSpec:
        return replace(self, fixed_rows=rows, _last_fitting=[])

    def rows(self, batch: Mapping[str, Array]) -> int:
        return next((int(batch[name].shape[axis]) for name, (axis, _) in self.with_rows.items()), 1)

    def weigh_rows(self, axes: Mapping[str, RowAxis], fixed_rows: int | None) -> None:
        """Take `sample_weight` from batches that have it. The other arrays have their rows on `axes`."""
        self.move_rows({**axes, SAMPLE_WEIGHT: RowAxis(0)}, fixed_rows)
        ones = {SAMPLE_WEIGHT: lambda arrays: np.ones(self.rows(arrays), np.float32)}
        self.defaults = {**self.defaults, **ones}

    def mass(self, batch: Mapping[str, Array]) -> float:
        """What the batch's loss weighs in the mean of an epoch."""
        is_weighted = SAMPLE_WEIGHT in self.defaults
        return float(batch[SAMPLE_WEIGHT].sum(dtype=float)) if is_weighted else self.rows(batch)

    def fits_whole(self, batch: Mapping[str, Array]) -> bool:
        return self.fixed_rows in (None, self.rows(batch))

    def has_axis_as_long_as_rows(self, batch: Mapping[str, Array]) -> bool:
        """Whether a dynamic axis other than the row axis is as long as the batch.

        Such an axis may be a batch axis that the file does not name as one.
        """
        return any(
            size == self.rows(batch) and not isinstance(dim, int)
            for name, of in self.types.items()
            for axis, (size, dim) in enumerate(zip(batch[name].shape, of.shape or (), strict=False))
            if name not in self.with_rows or axis != self.with_rows[name].axis
        )

    def check_rows(self, batch: Mapping[str, Array]) -> None:
        """A target may have several entries for each row, such as tokens."""
        count = self.rows(batch)
        for name, (axis, _) in self.with_rows.items():
            own = batch[name].shape[axis]
            if own != count and not (name in self.targets and own % count == 0):
                raise DataError(
                    f"'{name}' has {own} rows, but '{next(iter(self.with_rows))}' has {count}"
                )

    def take(self, batch: Mapping[str, Array], rows: Array) -> Batch:
        count, taken = self.rows(batch), dict(batch)
        for name, (axis, interleaved) in self.with_rows.items():
            each = batch[name].shape[axis] // count
            if interleaved:
                places = np.add.outer(np.arange(each) * count, rows)
            else:
                places = np.add.outer(rows * each, np.arange(each))
            taken[name] = np.ascontiguousarray(
                batch[name][(slice(None),) * axis + (places.ravel(),)]
            )
        return taken


def _form_of(batch: Batch) -> list[object]:
    return [(array.dtype, array.shape, array.flags.c_contiguous) for array in batch.values()]
