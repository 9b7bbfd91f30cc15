"""Finding the optional library of operators that compile/cpu/library/c is built into."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
from dataclasses import dataclass

from ..errors import UsageError, notify
from .providers import CPU, Provider

DOMAIN = "onnxgrad.native"
SWITCH = "ONNXGRAD_NATIVE"
_VERSION = 1


@dataclass(frozen=True)
class Library:
    path: str
    instructions: tuple[str, ...]  # that a Chain knows, in the order of their codes
    multiplies: bool  # whether this processor can run Product


def library_for(provider: Provider) -> Library | None:
    """None if it was not built, does not suit the device, or is switched off."""
    if provider.name != CPU:
        return None
    wanted = os.environ.get(SWITCH, "")
    if wanted not in ("", "0", "1"):
        raise UsageError(f"{SWITCH} must be 0 or 1, not '{wanted}'")
    library = None if wanted == "0" else _installed()
    if wanted == "1" and library is None:
        raise UsageError(
            f"{SWITCH} is 1, but the operator library is not built or does not suit this processor"
        )
    return library


@functools.cache
def _installed() -> Library | None:
    spec = importlib.util.find_spec("._operators", __package__)
    if spec is None or spec.origin is None:
        return None
    try:
        loaded = ctypes.CDLL(spec.origin)
    except OSError as error:
        notify(f"the operator library cannot be loaded and is not used: {error}")
        return None
    if ctypes.c_int.in_dll(loaded, "library_version").value != _VERSION:
        notify("the operator library is out of date and is not used: install onnxgrad again")
        return None
    if not (bits := ctypes.c_int.in_dll(loaded, "vector_bits").value):
        return None
    names = ctypes.c_char_p.in_dll(loaded, "instruction_names").value or b""
    return Library(spec.origin, tuple(names.decode().split()), bits >= 256)
