"""Starting onnxruntime's WebGPU plug-in, or saying what is missing."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import onnxruntime as ort

from ..errors import RunError
from ..graph.types import Array, code_of
from .memories import Memory
from .versions import is_older_than, start_trial_session

WEBGPU = "WebGpuExecutionProvider"
_OPTIONS = {
    "validationMode": "basic",  # without it, work past a limit of the device goes wrong silently
    "preferredLayout": "NCHW",  # the channels-last kernels are wrong for some grouped convolutions
}
# Even at the basic level, these would put together what compile/webgpu/forms.py has taken apart.
FAULTY_FUSIONS = ["GemmSumFusion", "LayerNormFusion", "LayerNormFusionL1", "Pad_Fusion"]
ON_THE_CPU = "on the CPU/"  # starts the name of a node that the plug-in must not take

_LEAST_RUNTIME = "1.27"  # 1.26 turns the plug-in away, and 1.24 calls the wrong kernels of it
_NO_ADAPTER = (
    "webgpu finds no GPU that it can use. On Linux it needs Vulkan: install libvulkan1 and the"
    " GPU's Vulkan driver, which is mesa-vulkan-drivers for AMD and Intel, and check with"
    " `vulkaninfo --summary`. On Windows and macOS, update the graphics driver or the system"
)


class WebGpuMemory(Memory):
    name = "webgpu"

    def _make(self, array: Array) -> Any:
        place = _device().memory_info(ort.OrtDeviceMemoryType.DEFAULT)
        value = ort.OrtValue.ortvalue_from_shape_and_type(
            array.shape, code_of(array.dtype), "gpu", place.device_id, place.device_vendor_id
        )
        self.write(value, array)
        return value

    def write(self, value: Any, array: Array) -> None:
        ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(array)], [value])

    def read(self, value: Any, array: Array) -> None:
        ort.copy_tensors([value], [ort.OrtValue.ortvalue_from_numpy(array)])


@functools.cache
def start() -> Memory:
    options = ort.SessionOptions()
    add_to(options)
    try:  # the first session opens the device, with its options, for the whole process
        start_trial_session(options, None)
    except Exception as error:
        raise RunError(f"{_NO_ADAPTER} ({error})") from error
    return WebGpuMemory()


def add_to(session_options: Any, node_names: Iterable[str] = ()) -> None:
    # The higher levels would fuse nodes into kernels that have not been checked.
    session_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    kept = "\n".join(name for name in node_names if name.startswith(ON_THE_CPU))
    settings = _OPTIONS | ({"forceCpuNodeNames": kept} if kept else {})
    device = _device()  # first, as it says why an old onnxruntime lacks the method below
    session_options.add_provider_for_devices([device], settings)


def _device() -> Any:
    if is_older_than(_LEAST_RUNTIME):
        raise RunError(
            f"webgpu needs onnxruntime {_LEAST_RUNTIME} or later, and this is {ort.__version__}:"
            ' `pip install "onnxgrad[webgpu]"` brings it'
        )
    if not _devices():  # the program may have registered the plug-in itself
        _register()
    if not _devices():
        raise RunError(_NO_ADAPTER)
    return _devices()[0]


def _devices() -> list[Any]:
    return [device for device in ort.get_ep_devices() if device.ep_name == WEBGPU]


@functools.cache
def _register() -> None:
    try:
        import onnxruntime_ep_webgpu
    except ImportError:
        raise RunError('webgpu needs a plug-in: `pip install "onnxgrad[webgpu]"`') from None
    try:
        ort.register_execution_provider_library(
            "onnxgrad.webgpu", onnxruntime_ep_webgpu.get_library_path()
        )
    except Exception as error:
        raise RunError(f"{_NO_ADAPTER} ({error})") from error
