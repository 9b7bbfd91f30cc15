"""Keeping other threads and forked processes away from a trainer's buffers and sessions."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Concatenate, NoReturn, ParamSpec, TypeVar

from ..errors import UsageError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Owner = TypeVar("Owner", bound="Exclusive")

_INSTEAD = "make a Trainer there, and hand over a checkpoint or `weights`"


class Exclusive:
    def __init__(self, survives_fork: bool) -> None:
        self._lock, self._process = threading.RLock(), None if survives_fork else os.getpid()

    def __reduce__(self) -> NoReturn:
        raise UsageError(f"a Trainer holds sessions, so it cannot be pickled or copied: {_INSTEAD}")


def exclusive(
    method: Callable[Concatenate[Owner, Arguments], Result],
) -> Callable[Concatenate[Owner, Arguments], Result]:
    """Calls from several threads take turns."""

    @functools.wraps(method)
    def in_turn(self: Owner, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if self._process not in (None, os.getpid()):
            raise UsageError(f"a Trainer's threads do not exist in a forked process: {_INSTEAD}")
        with self._lock:
            return method(self, *arguments, **keywords)

    return in_turn
