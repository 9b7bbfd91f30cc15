"""Every error that onnxgrad raises on purpose, and the warning that it issues."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Self

# A name from a model could otherwise move the cursor, fake a line or reverse the text after it.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


class Error(Exception):
    """The base of all onnxgrad errors."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(printable(arg) if isinstance(arg, str) else arg for arg in args))

    def followed_by(self, *lines: str) -> Self:
        """Internal. Add lines to the message, in which any other line break is escaped."""
        self.args = ("\n".join([str(self), *map(printable, lines)]),)
        return self


class ModelError(Error):
    """A model file is unreadable, malformed or past a limit."""


class UsageError(Error, ValueError):
    """An argument names nothing, or asks for something that makes no sense."""


class DataError(Error, ValueError):
    """A data set, batch or checkpoint does not fit the model."""


class RunError(Error):
    """onnxruntime could not load or run a graph, or a file could not be written."""


class WriteError(RunError):
    """A file could not be written, as when the disk is full."""


class RefusedByGraphError(DataError, RunError):
    """A graph cannot take its inputs, as a check in it or one of its nodes found."""


class NonFiniteError(Error):
    """A loss, a gradient or a weight is infinite or NaN, or an input that was meant for a GPU is.

    For a loss, a gradient or an input, the step is refused and the weights are as they were before
    it. If an update has overflowed a weight, that may be found several steps later, and the weights
    are not restored: go back to a checkpoint. The message says which happened.
    """


class UnsupportedError(Error):
    """Raised by a rule, with the reason, for a form of its operator that it cannot handle."""


class UnknownRankError(UnsupportedError):
    """A rule needs the rank of a value, and only running the model would tell."""


@dataclass(frozen=True)
class Blocker:
    """A node that a requested gradient would have to pass and cannot."""

    node: str
    operator: str
    reason: str

    def __str__(self) -> str:
        return printable(f"{self.operator} node '{self.node}': {self.reason}")


class NotDifferentiableError(Error):
    """The requested gradients would have to pass nodes that cannot be differentiated.

    Args:
        blockers: Every such node. They are kept in the attribute of this name, and each has `node`,
            `operator` and `reason`.
    """

    def __init__(self, blockers: Iterable[Blocker]) -> None:
        self.blockers = tuple(blockers)
        super().__init__("cannot differentiate through these nodes:")
        self.followed_by(
            *(f"  {blocker}" for blocker in self.blockers),
            "Ask only for gradients that do not pass them, or register rules for them.",
        )


class Notice(UserWarning):
    """The class of onnxgrad's warnings, such as that a gradient is an estimate."""


def notify(message: str) -> None:
    """Issue a Notice that points at the caller's line, however deep in onnxgrad it arises."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in (
        "onnxgrad",
        "contextlib",
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), Notice, stacklevel=level)
