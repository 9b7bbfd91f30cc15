"""In CI, a test whose set-up is missing must fail and not be skipped."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
SKIPPING = """
import pytest

@pytest.fixture
def library():
    pytest.skip("the operator library is not built")

def test_by_fixture(library): ...

@pytest.mark.skipif(True, reason="no mpiexec")
def test_by_mark(): ...

def test_by_import():
    pytest.importorskip("a_module_that_is_not_installed")

def test_excused():
    pytest.skip("not for this processor")
"""


@pytest.mark.parametrize(
    "strict, summary", [("", "5 skipped"), ("1", "1 failed, 1 skipped, 3 errors")]
)
def test_a_missing_part_fails_only_with_strict_skips(tmp_path, strict, summary):
    (tmp_path / "conftest.py").write_text((TESTS / "skips.py").read_text())
    (tmp_path / "test_each.py").write_text(SKIPPING)
    (tmp_path / "test_file.py").write_text("import pytest\npytest.importorskip('not_installed')")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--color=no", "--continue-on-collection-errors"],
        cwd=tmp_path,
        env=os.environ | {"STRICT_SKIPS": strict, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines()[-1].startswith(f"{summary} in "), done.stdout


def test_a_file_that_imports_pytorch_has_the_mark_that_selects_it():
    texts = {path.name: path.read_text(encoding="utf-8") for path in TESTS.glob("*/**/test_*.py")}
    importing = [name for name, text in texts.items() if 'importorskip("torch")' in text]
    assert importing
    assert [name for name in importing if "pytest.mark.torch" not in texts[name]] == []
