"""Which shapes a session is built for: exactly a batch's, or a pattern that many batches fit."""

from __future__ import annotations

from collections.abc import Mapping

from ..graph.types import Type
from ..rows.batches import BatchSpec
from ..runtime.frozen import are_worth_sharing
from .state import Signature
from .step import Step

_MOST_SMALL_BYTES = 8 << 20


def gains_from_exact_shapes(step: Step, spec: BatchSpec) -> bool:
    """Each session takes time to start and memory to keep, and text has new shapes all the time."""
    networks = step.networks.values()
    if are_worth_sharing([stored for network in networks for stored in network.frozen]):
        return False
    models = [network.model for network in networks]
    inputs = (of.shape for name, of in spec.types.items() if name not in spec.targets)
    return (
        all(isinstance(size, int) for shape in inputs for size in (shape or ())[1:])
        or any(node.op_type == "Conv" for model in models for node in model.nodes)
        or sum(x.nbytes for model in models for x in model.stored.values()) <= _MOST_SMALL_BYTES
    )


def pattern_of(
    shapes: Signature, types: Mapping[str, Type], earlier: Signature | None
) -> Signature:
    """What these shapes and the `earlier` pattern have in common, as `Shapes` writes it.

    It tells which arrays are as long as each other on an axis, and which are empty. A file's names
    for its axes cannot be trusted with that. Since a pattern only ever gets looser, few are needed.
    """
    if earlier is None or [*map(len, earlier)] != [*map(len, shapes)]:
        earlier = shapes
    labels: dict[tuple[int, int, int], int] = {}
    pattern = []
    for shape, of, before in zip(shapes, types.values(), earlier, strict=True):
        declared = of.shape if of.shape is not None and len(of.shape) == len(shape) else None
        sizes = []
        for axis, (size, old) in enumerate(zip(shape, before, strict=True)):
            is_fixed = size == old and (size == 0 or (declared and declared[axis] == size))
            sizes.append(
                size if is_fixed else labels.setdefault((axis, size, old), -1 - len(labels))
            )
        pattern.append(tuple(sizes))
    return tuple(pattern)
