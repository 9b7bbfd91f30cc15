"""Starting a session on a finished graph of the trainer's."""

from __future__ import annotations

from pathlib import Path

from ..compile.cpu.layouts import Operators
from ..compile.cpu.library.passes import use_chains, use_products
from ..compile.cpu.lowering import lower, lower_weights
from ..compile.expansions import expand_when_needed
from ..compile.portable import suit_provider
from ..convert.exporter import Interface, export
from ..graph.builder import Builder
from ..graph.types import FLOATS
from ..runtime.frozen import can_be_shared, with_frozen_inputs
from ..runtime.library import library_for
from ..runtime.providers import CPU
from ..runtime.session import Rhythm, Session
from .state import State


def step_session(
    op: Builder,
    interface: Interface,
    state: State,
    threads: int | None,
    training: bool,
    profile_to: Path | None = None,
    rhythm: Rhythm = Rhythm.ORDINARY,
) -> Session:
    outputs, inputs = interface.outputs.values(), interface.inputs.values()
    provider = state.layout.provider
    library = library_for(provider) if training else None
    op.drop_stand_ins()
    if provider.name == CPU and training:
        lower(op, outputs, Operators.NATIVE if library else Operators.RUNTIME)
    if library:
        use_products(op, library, outputs, inputs, threads)
    if provider.name == CPU:
        lower_weights(op, outputs)
    expand_when_needed(op, outputs)
    guard = suit_provider(op, interface, provider, held=state.inputs())
    if library:
        use_chains(op, library, outputs, inputs, threads)
    model, frozen = with_frozen_inputs(export(op, interface), provider)
    return Session(model, provider, threads, profile_to, rhythm, frozen, library, guard)


def inference_session(
    op: Builder, interface: Interface, state: State, threads: int | None
) -> Session:
    """On the CPU, quantized layers answer as the file's do only if they pack their own weights."""
    provider = state.layout.provider
    guard = suit_provider(op, interface, provider, held=state.inputs())
    model = export(op, interface)
    packed = {
        name
        for name, x in model.stored.items()
        if provider.memory is None and can_be_shared(x) and x.dtype not in FLOATS
    }
    packing = [node for node in model.nodes if not packed.isdisjoint(node.input)]
    model, frozen = with_frozen_inputs(model, provider, {x for node in packing for x in node.input})
    return Session(model, provider, threads, frozen=frozen, guard=guard)
