"""onnxruntime's CPU provider, with its own kernels and the operator library."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial

from ...graph.builder import Builder
from ...graph.types import FLOAT32, DType
from ...graph.values import Tensor
from ...runtime.library import Library, library_for
from ..common_passes import drop_stand_ins, expand_weights_late
from ..target import Graph, Pass, Purpose, Target
from .layouts import Operators
from .library.passes import use_chains, use_products
from .lowering import lower, lower_weights
from .scaled_sums import fuse_scaled_sums


class CpuTarget(Target):
    device = "cpu"
    skips_padding = updates_in_one_run = survives_fork = True
    most_tokens = 1024  # memory grows with the tokens in a run, and speed stops growing here

    def library(self, graph: Graph) -> Library | None:
        is_update = graph.purpose is Purpose.UPDATE and graph.dtype == FLOAT32
        return (
            library_for(self.provider) if is_update or graph.purpose is Purpose.TRAINING else None
        )

    def passes(self, graph: Graph) -> Sequence[Pass]:
        library = self.library(graph)
        products, chains = (
            [partial(_with_library, each, library)] if library else []
            for each in (use_products, use_chains)
        )
        match graph.purpose:
            case Purpose.TRAINING:
                forms = partial(_faster_forms, Operators.NATIVE if library else Operators.RUNTIME)
                return [forms, *products, _packed_weights, expand_weights_late, *chains]
            case Purpose.EVALUATION:
                return [drop_stand_ins, _packed_weights, expand_weights_late]
            case Purpose.UPDATE:
                return chains
        return ()

    def fuse_update(
        self, op: Builder, new: Collection[Tensor], old: Collection[Tensor], dtype: DType
    ) -> None:
        if dtype != FLOAT32 or not library_for(self.provider):  # a Chain would do better
            fuse_scaled_sums(op, new, set(old))

    def for_files(self) -> Sequence[Pass]:
        return [partial(_faster_forms, Operators.STANDARD)]


def _faster_forms(operators: Operators, graph: Graph) -> None:
    lower(graph.op, graph.outputs, operators)


def _packed_weights(graph: Graph) -> None:
    lower_weights(graph.op, graph.outputs)


def _with_library(use: Callable[..., None], library: Library, graph: Graph) -> None:
    use(graph.op, library, graph.outputs, graph.interface.inputs.values(), graph.threads)
