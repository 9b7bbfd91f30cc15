"""Flat arrays that stay on the device between runs."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnxruntime as ort

from ..graph.types import Array, DType
from .providers import Provider

_CACHE_LINE = 64


class Buffer:
    """A vector of zeros in the provider's memory."""

    def __init__(self, size: int, dtype: DType, provider: Provider) -> None:
        self.size, self.dtype, self.provider = size, dtype, provider
        room = np.zeros(size + _CACHE_LINE, dtype)
        start = -room.ctypes.data % _CACHE_LINE // dtype.itemsize
        host = room[start : start + max(size, 1)]
        try:
            self._value = ort.OrtValue.ortvalue_from_numpy(host, provider.memory, provider.index)
        except Exception as error:
            raise provider.failure(f"could not hold {host.nbytes:,} bytes ({error})") from error
        self._host = host if provider.memory == "cpu" else None  # shares the value's memory
        self.address: int = self._value.data_ptr()

    def read(self) -> Array:
        """The contents. On the CPU this is the buffer itself, so copy what must last."""
        contents: Array = self._value.numpy() if self._host is None else self._host
        return contents[: self.size]

    def write(self, contents: Array | float) -> None:
        if self._host is None:
            whole = np.zeros(max(self.size, 1), self.dtype)
            whole[: self.size] = contents
            self._value.update_inplace(whole)
        else:
            self._host[: self.size] = contents

    def view(self, offset: int, shape: tuple[int, ...]) -> View:
        assert offset + math.prod(shape) <= self.size
        return View(self, offset, shape)


@dataclass(frozen=True)
class View:
    buffer: Buffer
    offset: int
    shape: tuple[int, ...]

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset * self.buffer.dtype.itemsize
