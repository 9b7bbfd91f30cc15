"""Write api.md from the docstrings of the public names.

A docstring is prose, and then the sections `Args:` and `Returns:` in Google's style. A method
whose docstring starts with "Internal." is left out.
"""

import inspect
import re
from pathlib import Path
from typing import NamedTuple

import onnxgrad

INTRODUCTION = """# API reference

Every name in `onnxgrad` and `onnxgrad.losses`. `make docs` writes this page from the docstrings.
[Writing rules](writing-rules.md) has the builder and `onnxgrad.rulekit`.
"""


class Docstring(NamedTuple):
    prose: str
    arguments: dict[str, str]
    returns: str


def docstring_of(thing) -> Docstring:
    text, _, returns = (inspect.getdoc(thing) or "").partition("\n\nReturns:\n")
    prose, _, listed = text.partition("\n\nArgs:\n")
    entries = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", listed, re.MULTILINE)
    arguments = {name: " ".join(meaning.split()) for name, meaning in entries}
    return Docstring(prose, arguments, " ".join(returns.split()))


def is_exception(thing) -> bool:
    return inspect.isclass(thing) and issubclass(thing, Exception)


def parameters_of(thing) -> list[inspect.Parameter] | None:
    """None for what has no arguments of its own: a property, or an error that takes a message."""
    if isinstance(thing, property):
        return None
    if is_exception(thing) and thing.__init__ in (onnxgrad.Error.__init__, UserWarning.__init__):
        return None
    parameters = inspect.signature(thing).parameters.values()
    return [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]


def with_members(name: str, thing) -> dict[str, object]:
    """A name and, for a class, its public methods and properties."""
    found = {name: thing}
    for member, value in inspect.getmembers(thing) if inspect.isclass(thing) else ():
        is_code = inspect.isfunction(value) or isinstance(value, property)
        is_internal = member.startswith("_") or docstring_of(value).prose.startswith("Internal.")
        if is_code and not is_internal:
            found[f"{name}.{member}"] = value
    return found


def sections() -> dict[str, dict[str, object]]:
    found = {title: {} for title in ("Functions", "Classes", "Losses", "Errors and warnings")}
    for name in sorted(onnxgrad.__all__, key=str.lower):
        thing = getattr(onnxgrad, name)
        title = "Classes" if inspect.isclass(thing) else "Functions"
        found["Errors and warnings" if is_exception(thing) else title] |= with_members(name, thing)
    for name in onnxgrad.losses.__all__:
        found["Losses"][f"losses.{name}"] = getattr(onnxgrad.losses, name)
    return found


def is_member(name: str) -> bool:
    return "." in name.removeprefix("losses.")


def link(name: str) -> str:
    return f"[`{name}`](#{name.lower().replace('.', '')})"


def entry(name: str, thing) -> str:
    blocks = [f"{'####' if is_member(name) else '###'} {name}"]
    if name.startswith("losses.") and name != (first := f"losses.{thing.__name__}"):
        return f"{blocks[0]}\n\nAnother name for {link(first)}.\n"
    prose, arguments, returns = docstring_of(thing)
    if (parameters := parameters_of(thing)) is not None:
        blocks.append(f"```python\n{signature(name, parameters)}\n```")
    blocks.append(prose)
    if is_exception(thing):
        bases = " and ".join(f"`{base.__name__}`" for base in thing.__bases__)
        blocks.append(f"It derives from {bases}.")
    if arguments:
        rows = "".join(f"\n| `{key}` | {meaning} |" for key, meaning in arguments.items())
        blocks.append(f"| Argument | Meaning |\n| --- | --- |{rows}")
    if returns:
        blocks.append(f"**Returns:** {returns}")
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", "\n\n".join(blocks)) + "\n"


def signature(name: str, parameters: list[inspect.Parameter]) -> str:
    """The call, in lines of at most 100 columns that break only between arguments."""
    text = name + str(inspect.Signature(parameters)).replace("'", '"')
    first, *pieces = re.split(r"(?<=,) (?=[a-z*])", text)
    lines = [first]
    for piece in pieces:
        if len(lines[-1]) + len(piece) < 100:
            lines[-1] += f" {piece}"
        else:
            lines.append(f"    {piece}")
    return "\n".join(lines)


def page() -> str:
    index, body = "\n| Kind | Names |\n| --- | --- |\n", ""
    for title, things in sections().items():
        index += f"| {title} | {', '.join(link(n) for n in things if not is_member(n))} |\n"
        body += f"\n## {title}\n\n" + "\n".join(entry(*item) for item in things.items())
    return INTRODUCTION + index + body


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
