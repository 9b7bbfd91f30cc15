"""The target that a provider's name stands for."""

from __future__ import annotations

from ..runtime.cuda import CUDA
from ..runtime.providers import CPU, choose_provider
from ..runtime.webgpu import WEBGPU
from .cpu.target import CpuTarget
from .cuda.target import CudaTarget
from .device import DeviceTarget
from .target import Target
from .webgpu.target import WebGpuTarget

_BY_PROVIDER: dict[str, type[Target]] = {CPU: CpuTarget, CUDA: CudaTarget, WEBGPU: WebGpuTarget}


def target_for(
    provider: str | Target, tf32: bool = False, to_train: bool = False, rank: int | None = None
) -> Target:
    """`rank` is this process's number among those that share the machine, and so its GPUs."""
    if isinstance(provider, Target):
        return provider
    if rank is not None and provider in ("cuda", CUDA):
        provider = f"cuda:{rank}"
    chosen = choose_provider(provider, tf32, to_train)
    return _BY_PROVIDER.get(chosen.name, DeviceTarget)(chosen)
