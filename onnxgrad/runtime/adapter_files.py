"""Writing onnxruntime's .onnx_adapter format."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import onnxruntime as ort

from ..graph.types import Array, code_of
from .failures import runtime_errors


def write_adapter(path: Path, parameters: Mapping[str, Array]) -> None:
    values = {
        name: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, code_of(array.dtype))
        for name, array in parameters.items()
    }
    with runtime_errors("write the adapter"):
        adapter = ort.AdapterFormat()
        adapter.set_parameters(values)
        adapter.export_adapter(str(path))
