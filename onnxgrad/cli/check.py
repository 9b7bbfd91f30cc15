"""onnxgrad check"""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import UsageError
from . import options
from .output import say, table

if TYPE_CHECKING:
    from ..files.model import Model
    from ..gradients.diagnostics.check import Check

_ROWS = 4


def check(
    model: options.Model,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Inputs, of which the first rows are used. Default: made up."
        ),
    ] = None,
    of: options.Of = None,
    wrt: options.Wrt = None,
    ties: options.Ties = "split",
    provider: options.Provider = "cpu",
    random_seed: options.RandomSeed = 0,
    stop_gradient: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Refused: finite differences cannot confirm a stop."),
    ] = None,
) -> None:
    """Compare a model's gradients with finite differences."""
    from ..compile.targets import target_for
    from ..files.reader import load
    from ..gradients.diagnostics.check import Check

    if stop_gradient:
        raise UsageError(
            "finite differences pass through every value, so they cannot confirm --stop-gradient:"
            " check without it, or check the part after the stop with --wrt"
        )
    source, chosen = load(model), target_for(provider)
    inputs = None if data is None else first_rows(source, data)
    if not report(Check(source, inputs, of or None, wrt or None, ties, chosen, random_seed)):
        raise typer.Exit(1)


def first_rows(model: "Model", data: Path) -> dict[str, Any]:
    from ..data.arrays import read_arrays
    from ..engine.row_axes import free_axis_of
    from ..graph.types import type_from_proto
    from ..runtime.feeds import conformed, require_keys

    types = {entry.name: type_from_proto(entry.type) for entry in model.inputs}
    arrays = read_arrays(data, lambda present: require_keys(present, types))
    ranked = {name: of for name, of in types.items() if of.shape and arrays[name].ndim}
    leading = {name: (of.shape or ())[0] for name, of in ranked.items()}
    rows = next((len(arrays[n]) for n, size in leading.items() if not isinstance(size, int)), 0)
    for name, size in leading.items():
        x = arrays[name][: size if isinstance(size, int) else _ROWS]
        # A state such as [layers, rows, size] has its rows further on.
        axis = free_axis_of(ranked[name], x.shape, rows) if isinstance(size, int) else None
        arrays[name] = x.take(range(min(rows, _ROWS)), axis) if axis else x
    return conformed(arrays, types)


def report(comparison: "Check") -> bool:
    """Print the findings. Returns whether the check passed."""
    from ..gradients.diagnostics.check import MEANINGS, NOT_FINITE, OK, UNDEFINED, WRONG

    if not comparison.file_runs:
        say("forward outputs: not compared, since onnxruntime cannot load the original file")
    else:
        state = "unchanged" if comparison.forward_unchanged else "CHANGED"
        change = comparison.forward_change
        say(f"forward outputs: {state} (largest relative difference {change:.1e})")
    findings = list(comparison.findings())
    table(
        (
            f.verdict,
            f.name,
            f"slope {f.slope.ours:.5g}",
            f"finite differences {f.slope.numeric:.5g}",
        )
        for f in findings
        if f.verdict != OK
    )
    counts = Counter(finding.verdict for finding in findings)
    for verdict in filter(counts.get, MEANINGS):
        say(f"{verdict}: {counts[verdict]} of {len(findings)} gradients {MEANINGS[verdict]}")
    compared = any(finding.compared for finding in findings)
    if not compared:
        flat = "; the slopes that agree are all zero within rounding" if counts[OK] else ""
        say(f"nothing could be compared, so the gradients are not confirmed{flat}")
    faulty = counts[WRONG] or counts[NOT_FINITE] or (counts[UNDEFINED] and not compared)
    return comparison.forward_unchanged and not faulty
