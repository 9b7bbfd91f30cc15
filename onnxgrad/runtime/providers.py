"""Choosing an execution provider, with no silent fall back to the CPU."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnxruntime as ort

from ..errors import RunError, UsageError

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
INSTALL_CUDA = (
    "install it with `pip uninstall onnxruntime` and then"
    ' `pip install "onnxruntime-gpu[cuda,cudnn]"`, and check that `nvidia-smi` sees the GPU'
)


@dataclass(frozen=True)
class Provider:
    name: str = CPU
    options: dict[str, str] = field(default_factory=dict)
    index: int = 0

    @property
    def memory(self) -> str:
        """Where buffers live, in onnxruntime's words."""
        return "cuda" if self.name == CUDA else "cpu"

    @property
    def device(self) -> str:
        """What gradient rules are told."""
        return "cpu" if self.name == CPU else "gpu"

    def failure(self, cause: str) -> RunError:
        remedy = INSTALL_CUDA if self.name == CUDA else "install a build of onnxruntime that has it"
        return RunError(f"{self.name} {cause}: {remedy}")


def choose_provider(text: str, tf32: bool = False) -> Provider:
    """`cpu`, `cuda`, `cuda:1`, or any name that onnxruntime knows."""
    known = {
        name.lower().removesuffix("executionprovider"): name for name in ort.get_all_providers()
    }
    kind, _, index = str(text).partition(":")
    name = known.get(kind.lower().removesuffix("executionprovider"))
    if name is None or (index and (name != CUDA or not index.isdecimal())):
        available = ", ".join(ort.get_available_providers())
        raise UsageError(f"unknown provider '{text}': use cpu, cuda, cuda:N or one of {available}")
    options = {"device_id": index or "0", "use_tf32": str(int(tf32))} if name == CUDA else {}
    provider = Provider(name, options, int(index or 0))
    if name not in ort.get_available_providers():
        raise provider.failure("is not in the installed onnxruntime")
    if name == CUDA:
        ort.preload_dlls()  # finds the CUDA libraries that pip installed
    return provider
