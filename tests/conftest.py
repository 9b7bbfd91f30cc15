import re
import sys
from dataclasses import dataclass

import pytest

from onnxgrad.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def assert_refused(self, pattern):
        assert self.status == 2, self
        assert self.err.count("error:") == 1 and "unexpected" not in self.err, self.err
        assert re.search(pattern, self.err), self.err


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command line in this process."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["onnxgrad", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code or 0, *capsys.readouterr())

    return call
