"""An ONNX file as a PyTorch module."""
