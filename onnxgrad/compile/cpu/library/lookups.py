"""The gradient of a lookup as an AddRows node, which adds whole rows."""

from __future__ import annotations

import numpy as np

from ....graph.schemas import attribute
from ....graph.types import INT64
from .regions import Region, is_float32, put_in_place_of


def replace_scatters(region: Region) -> None:
    for node in region.nodes:
        if node.operator != "ScatterElements" or attribute(node, "reduction") != "add":
            continue
        (table, indices, rows), shape = node.operands, node.outputs[0].static_shape
        spread = region.maker(indices, "Expand")
        if not (spread and shape and len(shape) == 2 and is_float32(rows)):
            continue
        column, (count, width) = spread.operands[0], rows.shape or ()
        whole_rows = (
            column.shape == (count, 1) and width == shape[1] and not attribute(node, "axis")
        )
        if whole_rows and column.dtype == INT64 and node.outputs[0].node is node:
            fill = table.made_by("ConstantOfShape")
            start = [] if fill and not np.any(fill.attributes.get("value", 0)) else [table]
            put_in_place_of(
                node, "AddRows", [column, rows, *start], node.outputs, shape=list(shape)
            )
