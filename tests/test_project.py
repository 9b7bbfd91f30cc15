"""The layering, the operator table and the released names."""

import ast
import graphlib
import importlib.util
import inspect
import json
import re
import runpy
import tomllib
from pathlib import Path

import pytest

import onnxgrad
import onnxgrad.rulekit
from onnxgrad.graph import traits

from .support import IS_OLD_RUNTIME

ROOT = Path(__file__).parent.parent
RELEASED = (ROOT / "tests/released_names.txt").read_text()
DESIGN = (ROOT / "docs/design.md").read_text(encoding="utf-8")
FOLDERS = re.findall(r"^\| onnxgrad/(\w+) \|", DESIGN, re.MULTILINE)
LAYERS = ["errors", *FOLDERS[:-1], "_public", FOLDERS[-1]]


def imports_of(path):
    """The full name of each module that a file imports, and of each name that it takes from one."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_each_folder_imports_only_those_above_it_in_the_design_page():
    for path in (ROOT / "onnxgrad").glob("*/**/*.py"):
        layer = path.relative_to(ROOT).parts[1]
        for name in imports_of(path):
            top, other, *_ = *name.split("."), ""
            assert top != "onnxgrad_rules" and (layer == "runtime" or top != "onnxruntime"), path
            if top == "onnxgrad" and other != "__version__":
                assert LAYERS.index(other) <= LAYERS.index(layer), (path, name)


@pytest.mark.parametrize("title, direction", [("model", 1), ("batch", -1)])
def test_the_design_page_walks_the_folders_in_order(title, direction):
    section = DESIGN.split(f"## The way of a {title}")[1].split("\n## ")[0]
    places = [FOLDERS.index(name) for name in re.findall(r"^\d\. `(\w+)/", section, re.MULTILINE)]
    assert len(places) > 4 and places == sorted(places)[::direction]


def test_the_design_page_names_only_files_that_exist():
    names = re.findall(r"`((?:\w+/)+\w+\.py)`", DESIGN)
    assert names and [name for name in names if not (ROOT / "onnxgrad" / name).exists()] == []


def test_no_files_import_each_other_in_a_circle():
    paths = [path for folder in ("onnxgrad", "rules") for path in (ROOT / folder).rglob("*.py")]
    files = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    needs = {
        module: {each for name in imports_of(path) for each in (name, name.rpartition(".")[0])}
        & files.keys()
        for module, path in files.items()
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(files) > 100


def test_the_tests_mirror_the_folders():
    tested = {path.relative_to(ROOT).parts[1] for path in (ROOT / "tests").glob("*/**/test_*.py")}
    assert tested == {*FOLDERS, "rules", "clients"}


def test_each_builder_method_is_documented_and_released_or_else_marked_internal():
    page = (ROOT / "docs/writing-rules.md").read_text(encoding="utf-8")
    for name, method in inspect.getmembers(onnxgrad.rulekit.Builder, inspect.isfunction):
        if not name.startswith("_") and not (method.__doc__ or "").startswith("Internal."):
            assert f"rulekit.Builder.{name} " in RELEASED and re.search(rf"`op\.{name}\b", page), (
                name
            )


def test_the_standard_rules_use_only_the_public_kit():
    used = {name for path in (ROOT / "rules").rglob("*.py") for name in imports_of(path)}
    assert {name.rpartition(".")[0] for name in used if name.startswith("onnx")} == {
        "onnxgrad.rulekit"
    }


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(path.parent.relative_to(ROOT).parts)
        for path in (ROOT / "onnxgrad").rglob("__init__.py")
    }
    found |= {
        f"onnxgrad_rules.{path.parent.name}" for path in (ROOT / "rules").glob("*/__init__.py")
    }
    assert found <= set(listed)


def test_every_operator_of_the_installed_onnx_is_classified(cli):
    entries = json.loads(cli("ops", "--json").out)
    assert [entry["operator"] for entry in entries if entry["status"] == "unclassified"] == []
    assert all(entry["note"] for entry in entries if entry["status"] == "unsupported")


@pytest.mark.skipif(IS_OLD_RUNTIME, reason="the page lists the operators of the newest onnx")
def test_the_operator_page_is_current():
    page = runpy.run_path(str(ROOT / "docs/build_operators.py"))["page"]()
    assert (ROOT / "docs/operators.md").read_text(encoding="utf-8") == page, "run `make docs`"


def test_without_a_rule_pack_the_error_says_to_install(monkeypatch):
    monkeypatch.setattr(traits, "_installed", list)
    with pytest.raises(onnxgrad.Error, match="pip install"):
        onnxgrad.add_gradients(ROOT / "models/digits.onnx")


@pytest.mark.parametrize("line", RELEASED.splitlines())
def test_released_names_and_arguments_stay(line):
    """A line is a name and its first parameters. What the docs have shown is never removed."""
    path, *parameters = line.split()
    thing = onnxgrad
    for part in path.split("."):
        thing = getattr(thing, part)
    present = list(inspect.signature(thing).parameters) if parameters else []
    assert present[: len(parameters)] == parameters


def test_each_released_name_is_shown_in_the_docs():
    pages = [ROOT / "README.md", *(page for page in ROOT.glob("docs/*.md") if page.stem != "api")]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    shown = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))))
    names = [line.split()[0] for line in RELEASED.splitlines()]
    assert [name for name in names if name.rpartition(".")[2] not in shown] == []


def test_no_inner_module_exports_a_name_of_another():
    for path in (ROOT / "onnxgrad").glob("*/**/*.py"):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        assert not [x.name for x in nodes if isinstance(x, ast.alias) and x.asname == x.name], path


def test_every_link_in_the_docs_leads_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("clients/*/README.md")]:
        text = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in titles]
                assert heading in slugs, (page, file, heading)
