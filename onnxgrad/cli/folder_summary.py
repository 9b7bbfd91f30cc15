"""What `inspect` shows of a language model's folder. It fits a screen, however deep the model is."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from .output import command, counted, say, table

_MOST_ROWS = 4


def next_commands(folder: Path, report: dict[str, Any]) -> list[str]:
    if report["blockers"]:
        return []
    if report["language"]["unfit"]:
        return [command("inspect", folder / report["language"]["decoders"][0])]
    given = report["language"]["given"]
    if "input_ids" in given:
        return [command("finetune", folder, "--data", "examples.jsonl", "-o", "tuned")]
    flags = "--data data.npz --loss next_token --lora all-linear -o tuned".split()
    return [f"{command('train', folder, *flags)}  # data.npz holds {', '.join(given)}, labels"]


def show_folder(folder: Path, report: dict[str, Any], cuda: bool, unfolded: bool) -> None:
    found = report["language"]
    parts = "model" if found["unfit"] else "encoder and decoder" if found["encoder"] else "decoder"
    kind = " ".join(filter(None, [found["kind"], parts]))
    say(f"{folder}: {kind} from {found['exporter']}, opset {report['opset']}")
    quantized = sum(math.prod(weight["shape"]) for weight in report["quantized"])
    caches = [counted(found["caches"], "cache")] if found["caches"] else []
    rows = {
        "Files": ", ".join(filter(None, [found["encoder"], *found["decoders"]])),
        "You give": ", ".join([*found["given"], "labels"]),
        "Filled in": ", ".join([*caches, *found["filled_in"]]),
        "Fused layers": ", ".join(f"{count} {name}" for name, count in found["fused"].items()),
        "Float weights": f"{len(report['weights']):,}, with {counted(report['parameters'], 'value')}",
        "Quantized": quantized and f"{len(report['quantized']):,}, with {quantized:,} values",
        "all-linear": f"{counted(found['linear_layers'], 'layer')}, {found['quantized_layers']} quantized",
        "Longest text": found["longest"] and counted(found["longest"], "token"),
        "Tokenizer": "found" if found["tokenizer"] else "none: `finetune` needs --tokenizer",
    }
    table((name, text) for name, text in rows.items() if text)
    blockers = Counter((each["operator"], each["reason"]) for each in report["blockers"])
    say(f"\nBlockers:{'' if blockers else ' none'}")
    lines = [f"  {count} x {name}: {reason}" for (name, reason), count in blockers.items()]
    _first_few(lines, unfolded)
    if found["unfit"]:
        say(f"`finetune` and next_token cannot train it, since {found['unfit']}")
    if cuda and not blockers:
        left = Counter(each["operator"] for each in report["cuda_fallbacks"])
        say(
            f"Left to the CPU by CUDA: {', '.join(f'{n} {op}' for op, n in left.items()) or 'none'}"
        )
    # Each layer would repeat a note, under its own number.
    notes = {re.sub(r"\d+", "", note): note for note in reversed(report["notes"])}
    shown = report["notes"] if unfolded else reversed(notes.values())
    _first_few([f"Note: {note}" for note in shown], unfolded)


def _first_few(lines: list[str], unfolded: bool) -> None:
    most = len(lines) if unfolded else _MOST_ROWS
    for line in lines[:most]:
        say(line)
    if len(lines) > most:
        say(f"  and {len(lines) - most} more (see --all)")
