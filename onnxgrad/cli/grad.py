"""onnxgrad grad"""

from typing import Annotated

from typer import Option

from ..errors import UsageError
from . import options
from .output import counted, say


def grad(
    model: options.Model,
    output: options.Output,
    of: options.Of = None,
    wrt: options.Wrt = None,
    loss: Annotated[
        str | None,
        Option(
            metavar="L",
            help=f"Add an input `target` and differentiate this loss: {options.LOSSES}.",
        ),
    ] = None,
    seed: Annotated[
        str,
        Option(
            metavar="input|ones",
            help="Take cotangents as inputs, or differentiate the outputs' sum.",
        ),
    ] = "input",
    ties: options.Ties = "split",
    weights_as_inputs: Annotated[
        bool, Option("--weights-as-inputs", help="Make the differentiated weights graph inputs.")
    ] = False,
    forward_mode: Annotated[
        bool, Option("--forward-mode", help="Add tangents (Jacobian-vector products) instead.")
    ] = False,
    stop_gradient: options.StopGradient = None,
) -> None:
    """Write a copy of a model that also computes gradients."""
    from ..files.outputs import check_writable
    from ..files.reader import load
    from ..files.writer import save
    from ..gradients.traced import trace
    from ..gradients.transforms import forward, reverse, seeding
    from ..graph.names import quoted

    if forward_mode and (loss or seed != "input" or weights_as_inputs):
        raise UsageError("--forward-mode takes no --loss, --seed or --weights-as-inputs")
    source = load(model)
    check_writable(output, source.files)
    traced = trace(
        source, wrt or None, ties, weights_too=not forward_mode, stop_gradient=stop_gradient
    )
    if forward_mode:
        built = forward(traced, of or None)
    else:
        built = reverse(traced, of or None, loss, seeding(seed), weights_as_inputs)
    say(f"wrote {' and '.join(map(str, save(built.model, output)))}")
    old = {entry.name for entry in source.inputs} | set(source.outputs)
    for kind, names in (
        ("input", [x.name for x in built.model.inputs]),
        ("output", built.model.outputs),
    ):
        if new := [name for name in names if name not in old]:
            say(f"  {counted(len(new), f'new {kind}')}: {quoted(new, 4)}")
