"""Running graphs. Only this layer imports onnxruntime."""
