"""The inner values that `wrt`, `of` and `stop_gradient` can name, as plain data."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from ...autodiff.backward import Engine
from ...autodiff.rewrites import named_by_gradient_nodes, rewrites_of
from ...convert.exporter import interface_of
from ...convert.importer import Importer
from ...errors import Notice
from ...files.model import Model
from ...graph.builder import Builder
from ...graph.types import Dim, Product, Symbol
from ...graph.values import Tensor, ancestors, with_nested

_UNNAMED = "?"


def inner_values(model: Model) -> list[dict[str, Any]]:
    """In the file's order, with those of branches and loops last."""
    op, pinned = Builder(), named_by_gradient_nodes(model)
    inputs = interface_of(op, model).inputs
    with warnings.catch_warnings(action="ignore", category=Notice):  # the report has them
        main = Importer(op, model, pinned, pinned, [rewrites_of(Engine(op))]).run(inputs)
    nodes = with_nested(ancestors(main.values(), op.scope))
    nested = {y.name: y for node in nodes for y in node.outputs if y.scope is not op.scope}
    labels = {
        part: declared.dim_param
        for entry in model.inputs
        for dim, declared in zip(
            inputs[entry.name].shape or (), entry.type.tensor_type.shape.dim, strict=False
        )
        if isinstance(dim, Symbol) and declared.dim_param
        for part in dim.parts
    }
    listed = {}
    for node in model.nodes:
        for name in filter(None, node.output):
            y = main[name] if name in main else nested.get(name)
            if y is None or node.op_type == "Constant" or not (y.is_float or _is_quantized(y)):
                continue
            listed[name] = {
                "name": name,
                "operator": node.op_type,
                "dtype": f"sequence of {y.dtype}" if y.type.sequence else str(y.dtype),
                "shape": None if y.shape is None else [_size(dim, labels) for dim in y.shape],
                "only_stop_gradient": not (name in main and y.is_float),
            }
    return list(listed.values())


def _is_quantized(y: Tensor) -> bool:
    return y.dtype.kind in "iu" and y.dtype.itemsize <= 2 and y.const is None


def _size(dim: Dim, labels: Mapping[int | Product, str]) -> int | str:
    """A size that varies goes by the names of the inputs' axes, where it is known to be theirs."""
    if isinstance(dim, int):
        return dim
    names = {
        _product(part, labels) if isinstance(part, Product) else labels.get(part, _UNNAMED)
        for part in dim.parts
    }
    return names.pop() if len(names) == 1 else _UNNAMED


def _product(product: Product, labels: Mapping[int | Product, str]) -> str:
    factors = [str(_size(symbol, labels)) for symbol in product.symbols]
    factors += [str(product.number)] * (product.number != 1)
    return _UNNAMED if _UNNAMED in factors else "*".join(factors)
