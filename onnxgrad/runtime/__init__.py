"""Running graphs. Only this layer imports onnxruntime."""

import os

import onnxruntime as ort

# onnxruntime reads this variable as it is imported, which a program may have done before onnxgrad.
if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
    ort.disable_telemetry_events()
