"""Printing. Names from a model are shown as they are, and never read as markup."""

import re
import shlex
import sys
from collections.abc import Iterable, Sequence

# A name could otherwise move the cursor or recolour the terminal.
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")

silent = False  # set on every rank but the first


def _printable(text: object) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], str(text))


def say(text: object = "") -> None:
    if not silent:
        print(_printable(text), flush=True)


def complain(label: str, text: object) -> None:
    if not silent:
        print(f"{label}: {_printable(text)}", file=sys.stderr, flush=True)


def table(rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never wrapped or cut, so that a name can be copied."""
    cells = [[_printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 70) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def command(*words: object) -> str:
    return shlex.join(["onnxgrad", *map(str, words)])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
