"""Write digits.onnx and, with scikit-learn installed, digits.npz beside this script."""

from pathlib import Path

import numpy as np
import onnx

GRAPH = """
<ir_version: 8, opset_import: ["": 17], producer_name: "onnxgrad">
digits (float[batch, 1, 8, 8] x) => (float[batch, 10] logits) {
    brightest = ReduceMax<axes=[2, 3]>(x)
    size = Shape(brightest)
    ones = ConstantOfShape<value=float[1] {1}>(size)
    divisor = Add(brightest, ones)
    scaled = Div(x, divisor)

    edges = Conv<pads=[1, 1, 1, 1]>(scaled, "conv1.weight", "conv1.bias")
    strokes = Elu(edges)
    mixed = Conv<pads=[1, 1, 1, 1]>(strokes, "conv2.weight", "conv2.bias")
    features = Elu(mixed)

    tiling = Constant<value_ints=[0, 32, 4, 2, 4, 2]>()
    tiles = Reshape(features, tiling)
    pooled = ReduceMax<axes=[3, 5], keepdims=0>(tiles)
    flat = Flatten(pooled)
    logits = Gemm<transB=1>(flat, "classifier.weight", "classifier.bias")
}
"""
LAYERS = {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "classifier": (10, 512)}


def untrained_model() -> onnx.ModelProto:
    """Uses ReduceMax, Div, Elu and OnesLike, the last as exporters write it."""
    model, rng = onnx.parser.parse_model(GRAPH), np.random.RandomState(0)
    for layer, shape in LAYERS.items():
        bound = float(np.prod(shape[1:])) ** -0.5
        for part, size in (("weight", shape), ("bias", shape[:1])):
            values = rng.uniform(-bound, bound, size).astype(np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, f"{layer}.{part}"))
    return model


def main() -> None:
    folder = Path(__file__).parent
    onnx.save(untrained_model(), folder / "digits.onnx")

    from sklearn.datasets import load_digits

    digits = load_digits()
    images = digits.images[:, None].astype(np.uint8)
    np.savez_compressed(folder / "digits.npz", x=images, target=digits.target.astype(np.uint8))


if __name__ == "__main__":
    main()
