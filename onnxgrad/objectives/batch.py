"""The `batch` that an objective gets. Each key that it reads becomes an input of the graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError
from ..graph.types import FLOATS, INT64, Shape, Type, unknown_shape
from ..graph.values import Tensor
from .lookups import NoSuchName, Strict
from .recorder import Recorder

SEPARATOR = "/"  # joins the keys of a dict inside the batch, as in `queries/input_ids`


class Form(NamedTuple):
    """All that an objective sees of an array."""

    dtype: str
    rank: int


class RowAxis(NamedTuple):
    axis: int
    # Where a row has several entries on the axis, such as its tokens, they are side by side or,
    # if `interleaved`, one in each round of all rows.
    interleaved: bool = False


class TracedBatch(Strict[Any]):
    def __init__(self, op: Recorder, forms: Mapping[str, Form], prefix: str = "") -> None:
        self._op, self._forms, self._prefix = op, forms, prefix
        self.inputs: dict[str, Tensor] = {}
        self._seen: dict[str, Tensor] = {}  # what the objective got for each input

    def __iter__(self) -> Iterator[str]:
        own = (
            key.removeprefix(self._prefix) for key in self._forms if key.startswith(self._prefix)
        )
        return iter(dict.fromkeys(key.partition(SEPARATOR)[0] for key in own))

    def __contains__(self, key: object) -> bool:
        return f"{self._prefix}{key}" in self._forms or key in list(self)

    def __getitem__(self, key: str) -> Any:
        name = f"{self._prefix}{key}"
        if key not in self:
            raise NoSuchName(key, "the batch has no key", list(self))
        if name not in self._forms:
            inner = TracedBatch(self._op, self._forms, name + SEPARATOR)
            inner.inputs, inner._seen = self.inputs, self._seen
            return inner
        if name not in self._seen:
            self._seen[name] = self._new_input(name)
        return self._seen[name]

    def _new_input(self, name: str) -> Tensor:
        op, dtype = self._op, np.dtype(self._forms[name].dtype)
        if dtype in FLOATS:
            dtype = op.notation.float_dtype
        elif dtype.kind not in "biuO":
            raise DataError(f"'{name}' holds {dtype}, and a batch holds numbers or text")
        inner, op.scope = op.scope, op.root  # it may first be read inside a loop
        x = self.inputs[name] = op.placeholder(
            Type(dtype, unknown_shape(self._forms[name].rank)), name
        )
        x = x.astype(INT64) if dtype.kind in "iu" else x  # most operators lack the narrow types
        op.scope = inner
        return x

    def expect(self, x: Tensor, shape: Shape) -> None:
        """A model takes `x` in this shape. If it is from the batch, each batch is checked for it."""
        for name, seen in self._seen.items():
            if seen is x:
                pairs = zip(x.shape or (), shape, strict=True)
                sizes = [
                    d if isinstance(d, int) and not isinstance(own, int) else own
                    for own, d in pairs
                ]
                for each in (x, self.inputs[name]):
                    each.type = each.type.with_shape(sizes)
