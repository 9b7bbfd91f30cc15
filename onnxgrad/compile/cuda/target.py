"""onnxruntime's CUDA provider."""

from __future__ import annotations

from ...runtime.cuda import CUDA
from ...runtime.providers import Provider
from ..device import DeviceTarget


class CudaTarget(DeviceTarget):
    def __init__(self, provider: Provider | None = None) -> None:
        """Without a `provider`, it compiles and cannot run, so it needs no GPU."""
        super().__init__(provider or Provider(CUDA))
