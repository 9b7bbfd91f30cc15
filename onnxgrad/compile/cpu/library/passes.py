"""The two passes over a finished graph. Each keeps its values, but for rounding."""

from __future__ import annotations

from collections.abc import Collection

from ....graph.builder import Builder
from ....graph.values import Tensor
from ....runtime.library import Library
from ....runtime.session import available_cores
from .chains import replace_chains
from .lookups import replace_scatters
from .loops import replace_loops
from .products import replace_products
from .regions import Region, regions


def use_products(
    op: Builder,
    library: Library,
    outputs: Collection[Tensor],
    inputs: Collection[Tensor],
    threads: int | None,
) -> None:
    for region in regions(op, outputs, set(inputs)):
        replace_scatters(region)
        if library.multiplies:
            replace_products(region, threads or available_cores())


def use_chains(
    op: Builder,
    library: Library,
    outputs: Collection[Tensor],
    inputs: Collection[Tensor],
    threads: int | None,
) -> None:
    sums_columns = library.instructions.index("StoreColumnSums")
    for region in regions(op, outputs, set(inputs)):
        replace_chains(op, region, library.instructions)
        if any(node.operator == "Loop" for node in region.nodes):
            changed = Region(region.outputs, region.scope, region.inputs)
            replace_loops(op, changed, sums_columns, threads or available_cores())
