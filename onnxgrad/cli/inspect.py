"""onnxgrad inspect and onnxgrad ops"""

import json
from collections import defaultdict
from collections.abc import Sized
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from . import options
from .folder_summary import next_commands, show_folder
from .output import command, counted, say, table

Row = tuple[str, ...]

_FEW_ROWS = 10  # a section of so many is shown as it is
_MOST_WEIGHT_ROWS = 24
_AXES = {"class_axis": "classes", "row_axis": "rows"}


def inspect(
    model: options.ModelOrFolder,
    as_json: options.Json = False,
    cuda: Annotated[
        bool,
        Option("--cuda", help="List the gradient graph's nodes that CUDA would leave to the CPU."),
    ] = False,
    values: Annotated[
        bool,
        Option("--values", help="List the inner values that --wrt, --of and --stop-gradient take."),
    ] = False,
    unfolded: Annotated[
        bool, Option("--all", help="Give every weight its own row, and fold no repeated blocks.")
    ] = False,
) -> None:
    """Show what can be trained, and everything that blocks a gradient."""
    from ..files.reader import load
    from ..gradients.diagnostics.inner_values import inner_values
    from ..gradients.diagnostics.language_folders import inspect_folder
    from ..gradients.diagnostics.report import inspect_model
    from ..model.language.folders import open_language_model

    file = None if model.is_dir() else load(model)
    report = inspect_model(file) if file else inspect_folder(model)
    report["next"] = _next_commands(model, report) if file else next_commands(model, report)
    if values:
        report["values"] = inner_values(file or open_language_model(model)[0])
    if as_json:
        print(json.dumps(report, indent=2))
        return
    listing = _Listing(unfolded)
    if file:
        _show_file(model, report, cuda, listing)
    else:
        show_folder(model, report, cuda, unfolded)
        if unfolded:
            _show_weights(report, listing)
    if values:  # never folded, since the list is for finding a name and copying it
        _section("Inner values", [_value_row(value) for value in report["values"]])
    if listing.shortened:
        say("\nLong lists are shortened, and {0..3} stands for 0 to 3. --all gives them in full.")
    steps = _next_commands(model, report, unfolded) if file else report["next"]
    if steps:
        _section("Next", [(line,) for line in steps])


class _Listing:
    """Prints sections, and shortens the long ones unless it is `unfolded`."""

    def __init__(self, unfolded: bool) -> None:
        self.unfolded, self.shortened = unfolded, False

    def shortens(self, rows: Sized) -> bool:
        is_long = not self.unfolded and len(rows) > _FEW_ROWS
        self.shortened |= is_long
        return is_long

    def folds(self, rows: list[Row], name: int = 0) -> list[tuple[Row, int]]:
        """Rows folded by the column `name`, each with the number of those that it stands for."""
        from .folded_rows import folded

        if not self.shortens(rows):
            return [(row, 1) for row in rows]
        folds = folded([row[name] for row in rows], [row[:name] + row[name + 1 :] for row in rows])
        return [
            ((*rows[first][:name], text, *rows[first][name + 1 :]), 1 + len(rest))
            for text, (first, *rest) in folds
        ]

    def section(
        self, title: str, rows: list[Row], most: int | None = _FEW_ROWS, name: int = 0
    ) -> None:
        folds = self.folds(rows, name)
        end = len(folds) if self.unfolded or most is None else most
        _section(title, [row for row, _ in folds[:end]])
        if hidden := sum(count for _, count in folds[end:]):
            say(f"  and {hidden:,} more")


def _show_file(model: Path, report: dict[str, Any], cuda: bool, listing: _Listing) -> None:
    say(f"{model}: opset {report['opset']}, {counted(report['nodes'], 'node')}")
    for side in ("inputs", "outputs"):
        rows: list[Row] = [(x["name"], x["dtype"], _shape(x), _held(x)) for x in report[side]]
        listing.section(side.capitalize(), rows, most=None)
    _show_weights(report, listing)
    rows = [(b["operator"], b["node"], b["reason"]) for b in report["blockers"]]
    listing.section("Blockers", rows, most=None, name=1)
    if cuda and not report["blockers"]:
        rows = [tuple(each.values()) for each in report["cuda_fallbacks"]]
        listing.section("Left to the CPU by CUDA", rows, most=None)
    for (note,), _ in listing.folds([(note,) for note in report["notes"]]):
        say(f"\nNote: {note}")


def _show_weights(report: dict[str, Any], listing: _Listing) -> None:
    # Each block's weight is stored under another name, which would keep their rows apart.
    brief = listing.shortens(report["weights"])
    rows: list[Row] = [
        (w["alias"], _shape(w), f"{w['size']:,}", _remark(w, brief)) for w in report["weights"]
    ]
    title = f"Trained by default ({counted(report['parameters'], 'value')})"
    listing.section(title, rows, _MOST_WEIGHT_ROWS)
    if report["quantized"]:
        brief = listing.shortens(report["quantized"])
        rows = [(w["alias"], _shape(w), _remark(w, brief)) for w in report["quantized"]]
        listing.section("Quantized: for --lora, or for --train if behind DequantizeLinear", rows)
    listing.section("Left frozen", _frozen_rows(report["frozen"], listing.unfolded))
    if report["stops"]:
        rows = [(stop["at"], stop["reason"]) for stop in report["stops"]]
        listing.section("Gradients stop where the source program stopped them", rows)


def _section(title: str, rows: list[Row]) -> None:
    say(f"\n{title}:{'' if rows else ' none'}")
    table(rows)


def _shape(entry: dict[str, Any]) -> str:
    return "" if entry["shape"] is None else f"[{', '.join(map(str, entry['shape']))}]"


def _held(entry: dict[str, Any]) -> str:
    axes = [f"{what} on axis {entry[key]}" for key, what in _AXES.items() if entry.get(key)]
    return ", ".join([entry["holds"], *axes]) if "holds" in entry else ""


def _value_row(value: dict[str, Any]) -> Row:
    remark = "only for --stop-gradient" if value["only_stop_gradient"] else ""
    return value["name"], value["operator"], value["dtype"], _shape(value), remark


def _remark(weight: dict[str, Any], brief: bool) -> str:
    stored = "" if brief or weight["name"] == weight["alias"] else f"stored as {weight['name']}"
    tied = f"tied to {weight['tied_to']}" if weight.get("tied_to") else ""
    return ", ".join(filter(None, (weight.get("reason"), stored, tied)))


def _frozen_rows(frozen: list[dict[str, Any]], unfolded: bool) -> list[Row]:
    """A model can have hundreds of scalars, so those are listed only by their first few."""
    scalars: dict[str, list[str]] = defaultdict(list)
    rows: list[Row] = []
    for entry in frozen:
        if entry["size"] == 1 and not unfolded:
            scalars[entry["reason"]].append(entry["name"])
        else:
            rows.append((entry["name"], _shape(entry), entry["reason"]))
    for reason, names in scalars.items():
        rows += [(name, "[]", reason) for name in names[:3]]
        rows += [(f"and {len(names) - 3} more (see --all)", "[]", reason)] * (len(names) > 3)
    return rows


def _next_commands(model: Path, report: dict[str, Any], unfolded: bool = True) -> list[str]:
    differentiate = command("grad", model, "-o", "gradients.onnx")
    if report["blockers"]:
        return [f"{differentiate} --wrt NAME  # of a value after the blockers, or --of one before"]
    floats = [y for y in report["outputs"] if "loss" in y]
    usual: dict[str, Any] = next(
        (y for y in floats if y["name"] == "logits"), floats[0] if floats else {}
    )
    train = ["train", model, "--data", "data.npz", "--loss", usual.get("loss", "mse")]
    train += ["--lora", "*"] if report["quantized"] else []
    inputs = [x["name"] for x in report["inputs"]]
    keys = ", ".join(
        [*(inputs if unfolded or len(inputs) <= _FEW_ROWS else ["the inputs"]), "target"]
    )
    steps = [command("check", model), differentiate]
    if report["weights"] or report["quantized"]:
        steps.append(f"{command(*train, '-o', 'tuned.onnx')}  # data.npz holds {keys}")
    return steps


def ops(as_json: options.Json = False) -> None:
    """List each operator and how it is differentiated."""
    from ..autodiff.registry import current_table

    support = current_table().support()
    if as_json:
        print(json.dumps([asdict(entry) for entry in support], indent=2))
    else:
        table((entry.operator, entry.status, entry.note) for entry in support)
