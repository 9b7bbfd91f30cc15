"""The WebGPU target."""
