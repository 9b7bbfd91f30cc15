"""The demo's model and data, installed as `onnxgrad_models`."""
