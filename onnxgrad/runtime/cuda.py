"""Starting onnxruntime's CUDA provider, or saying what is missing."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import onnxruntime as ort

from ..errors import RunError
from ..graph.types import Array
from .memories import Memory
from .versions import start_trial_session

CUDA = "CUDAExecutionProvider"
_INSTALL = (
    "run `pip uninstall -y onnxruntime onnxruntime-gpu` and then"
    ' `pip install "onnxruntime-gpu[cuda,cudnn]"`'
)
_NO_DEVICE = re.compile("invalid device|no CUDA-capable device", re.IGNORECASE)


@dataclass(frozen=True)
class CudaMemory(Memory):
    index: int

    @property
    def name(self) -> str:
        return f"cuda:{self.index}"

    def _make(self, array: Array) -> Any:
        return ort.OrtValue.ortvalue_from_numpy(array, "cuda", self.index)

    def write(self, value: Any, array: Array) -> None:
        value.update_inplace(array)

    def read(self, value: Any, array: Array) -> None:
        array[...] = value.numpy()


def start(index: int) -> Memory:
    if CUDA not in ort.get_available_providers():
        raise RunError(f"{_why_missing()}: {_INSTALL}")
    ort.preload_dlls()  # finds the CUDA libraries that pip installed
    try:
        started = start_trial_session(ort.SessionOptions(), [(CUDA, {"device_id": str(index)})])
    except Exception as error:
        if _NO_DEVICE.search(str(error)):
            raise RunError(
                f"there is no GPU cuda:{index}: `nvidia-smi -L` lists the GPUs, and"
                " CUDA_VISIBLE_DEVICES hides some and counts the others from 0"
            ) from error
        raise _not_started(f" ({error})") from error
    if started != CUDA:
        raise _not_started("")
    return CudaMemory(index)


def _why_missing() -> str:
    owners = metadata.packages_distributions().get("onnxruntime", [])
    if {"onnxruntime", "onnxruntime-gpu"} <= {name.replace("_", "-") for name in owners}:
        return "onnxruntime was installed over onnxruntime-gpu, and has replaced its files"
    return f"{CUDA} is not in the installed onnxruntime"


def _not_started(cause: str) -> RunError:
    return RunError(
        f"{CUDA} is installed but did not start{cause}: check that `nvidia-smi` sees the GPU."
        f" If CUDA's libraries are missing, {_INSTALL}"
    )
