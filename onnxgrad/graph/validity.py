"""Telling a malformed node from a mistake in the rule that it was given to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..errors import Error, ModelError
from .inference import FAILURES, infer
from .types import UNKNOWN
from .values import Node

# What ONNX's own inference does not check.
_RANGES = {"group": (1, None), "offset_group": (1, None), "qk_matmul_output_mode": (0, 3)}


@contextlib.contextmanager
def blaming_if_invalid(node: Node) -> Iterator[None]:
    """If the block fails and the node is malformed, raise a ModelError that says so.

    The importer accepts a node with wrong shapes, since its branch may never be taken. So the
    mistake may first show in a rule.
    """
    try:
        yield
    except (*FAILURES, LookupError, ArithmeticError) as error:
        if not isinstance(error, Error) and (flaw := _flaw_of(node)):
            raise ModelError(flaw) from error
        raise


def _flaw_of(node: Node) -> str | None:
    if any(x.dtype == UNKNOWN and x.type.opaque is None for x in node.operands):
        return "the type of one of its inputs is unknown"
    for name, value in node.attributes.items():
        least, most = _RANGES.get(name, (None, None))
        if least is not None and isinstance(value, int) and not least <= value <= (most or value):
            return f"it is invalid: {name} cannot be {value}"
    try:
        infer(node, len(node.outputs))
    except FAILURES as error:
        return f"it is invalid: {error}"
    return None
