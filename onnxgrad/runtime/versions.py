"""What the installed onnxruntime can do: by its version, or by a session of one node."""

from __future__ import annotations

import functools
from typing import Any

import onnx.parser
import onnxruntime as ort
from packaging.version import Version

_GRAPH = "g (float x) => (float y) { y = Neg(x) }"
_ALWAYS_LOADED = 22  # the newest opset of onnxruntime 1.22


def is_older_than(version: str) -> bool:
    return Version(ort.__version__) < Version(version)


def start_trial_session(options: Any, providers: Any, opset: int = _ALWAYS_LOADED) -> str:
    """Returns the name of the provider that started. Errors are onnxruntime's own."""
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {_GRAPH}')
    session = ort.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=0)
    return str(session.get_providers()[0])


@functools.cache
def runtime_loads(opset: int) -> bool:
    try:
        if opset > _ALWAYS_LOADED:
            start_trial_session(ort.SessionOptions(), ["CPUExecutionProvider"], opset)
    except Exception:  # onnxruntime's exceptions have no base class of their own
        return False
    return True
