"""Signals that end a run: kept out of the middle of an update, and made to leave a checkpoint."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

_TERMINATING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextlib.contextmanager
def _handled(numbers: Sequence[int], handler: Callable[[int, Any], object]) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if on_main_thread}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Hold Ctrl-C and the like back until the block ends."""
    caught: list[int] = []
    # A signal without a Python handler ends the process, and with it the half-made update.
    raising = [n for n in (signal.SIGINT, *_TERMINATING) if callable(signal.getsignal(n))]
    try:
        with _handled(raising, lambda number, _: caught.append(number)):
            yield
    finally:
        if caught:
            signal.raise_signal(caught[0])


class _Terminated(BaseException):
    pass


def _unwind(number: int, _: object) -> NoReturn:
    raise _Terminated(number)


@contextlib.contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """A signal that would end the process at once, as a scheduler's does, first leaves the block."""
    fatal = [number for number in _TERMINATING if signal.getsignal(number) is signal.SIG_DFL]
    try:
        with _handled(fatal, _unwind):
            yield
    except _Terminated as ended:
        signal.raise_signal(ended.args[0])
        raise
