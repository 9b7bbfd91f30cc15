"""Write operators.md from the rule table."""

from collections import defaultdict
from pathlib import Path

from onnxgrad.autodiff.registry import current_table

INTRODUCTION = """# Operators

How each operator is differentiated. `onnxgrad ops` prints the same table, with any rule packs
that you have installed. `make docs` writes this page.
"""
SECTIONS = {
    "rule": "These have a gradient formula of their own.",
    "decomposition": "These are restated in other operators, which are then differentiated.",
    "zero derivative": "A gradient stops here, because it really is zero.",
    "unsupported": "A gradient that would have to pass one of these is refused. Elsewhere in the"
    " model they do no harm.",
}


def page() -> str:
    groups = defaultdict(lambda: defaultdict(list))
    for entry in current_table().support():
        groups[entry.status][entry.note].append(entry.operator)
    text = INTRODUCTION
    for status, meaning in SECTIONS.items():
        text += f"\n## {status.capitalize()}\n\n{meaning}\n\n| Operators | Note |\n| --- | --- |\n"
        for note, operators in sorted(groups[status].items(), key=lambda item: bool(item[0])):
            text += f"| {', '.join(operators)} | {note} |\n"
    return text


if __name__ == "__main__":
    Path(__file__).with_name("operators.md").write_text(page(), encoding="utf-8")
