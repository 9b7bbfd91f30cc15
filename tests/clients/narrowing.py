"""onnxruntime-web's WebGPU build has no float64 kernels, not even on the CPU."""

import json

import numpy as np
import onnx

DOUBLE, FLOAT = onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT


def narrow_scalars(folder):
    """Makes an export compute the optimizer's scalars in float32, on the CPU as before."""
    model = onnx.load(folder / "train.onnx", load_external_data=False)
    manifest = json.loads((folder / "manifest.json").read_text())
    on_the_cpu, wide = manifest["webgpu_cpu_nodes"]["train.onnx"], set()
    for tensor in model.graph.initializer:
        if tensor.data_type == DOUBLE:
            values = onnx.numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
            wide.add(tensor.name)
    for node in model.graph.node:
        to = next((each for each in node.attribute if each.name == "to"), None)
        if to and to.i == DOUBLE:
            to.i = FLOAT
        elif to or wide.isdisjoint(node.input):
            continue
        wide.update(node.output)
        on_the_cpu.append(node.name)
    del model.graph.value_info[:]
    (folder / "train.onnx").write_bytes(model.SerializeToString())
    (folder / "manifest.json").write_text(json.dumps(manifest))
