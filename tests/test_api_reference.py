"""The docstrings of the public names, and the page that is made from them."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

DOCS = Path(__file__).parent.parent / "docs"
script = SimpleNamespace(**runpy.run_path(str(DOCS / "build_api.py")))
PUBLIC = {name: thing for each in script.sections().values() for name, thing in each.items()}


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_and_argument_is_described(name):
    prose, arguments, _ = script.docstring_of(PUBLIC[name])
    # A dataclass without a docstring is given its signature as one.
    assert prose and not prose.startswith(f"{name}("), "describe it, or start with 'Internal.'"
    assert list(arguments) == [each.name for each in script.parameters_of(PUBLIC[name]) or ()]


def test_every_released_name_is_on_the_page():
    lines = (DOCS.parent / "tests/released_names.txt").read_text().splitlines()
    released = {line.split()[0] for line in lines if not line.startswith("rulekit")}
    assert released and released <= PUBLIC.keys()


def test_the_page_is_current():
    assert (DOCS / "api.md").read_text(encoding="utf-8") == script.page(), "run `make docs`"
