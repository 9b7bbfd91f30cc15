"""The forms that need no blocked kernels, against NumPy: in exports, and as on an ARM processor."""

import numpy as np
import onnx
import pytest

import onnxgrad

from ..support import assert_close, normal, run_folder
from .image_nets import POINT, SAME, net_on, random_net


@pytest.fixture(params=["exported", "without blocks"])
def check(request, tmp_path, monkeypatch):
    """One step of SGD at rate 1 subtracts the gradient. An export does not know its batch size."""

    def run(net):
        target = np.sign(normal(*net.y.shape))
        trainer = onnxgrad.Trainer(net.model(), lambda op, y, t: op.sum(y * t), onnxgrad.SGD(1))
        batch = {"v0": net.x, "target": target}
        if request.param == "exported":
            trainer.export(tmp_path / "step")
            onnx.checker.check_model(tmp_path / "step/train.onnx", full_check=True)
            assert not any(n.domain for n in onnx.load(tmp_path / "step/train.onnx").graph.node)
            _, after = run_folder(tmp_path / "step", [batch])
        else:
            monkeypatch.setattr("onnxgrad.compile.cpu.lowering.block_size", lambda: 0)
            trainer.step(batch)
            after = trainer.weights
        for name, g in net.gradients_for(target).items():
            assert_close(net.weights[name] - after[name], g, 1e-6, name)

    return run


@pytest.mark.parametrize("rows", [2, 5])
@pytest.mark.parametrize("pads", [(1, 1, 1, 1), (0, 0, 0, 0), (2, 0, 1, 3)])
def test_winograd_and_patches(check, forms, pads, rows):
    net = net_on(rows, 4, 11, 12).conv(32, **POINT).conv(40, pads=pads).relu()
    check(net.conv(24, strides=(2, 2), **SAME))
    assert {"winograd", "patches"} <= forms


@pytest.mark.parametrize(
    "window",
    [
        SAME,
        SAME | {"strides": (2, 2)},
        {"kernel": (5, 2), "pads": (0, 2, 1, 0), "strides": (3, 1)},
        {"dilations": (2, 3), "strides": (1, 2), "pads": (3, 1, 0, 2)},
    ],
)
def test_depthwise(check, forms, window):
    check(net_on(3, 4, 10, 9).conv(6, **POINT).conv(6, group=6, **window))
    assert "depthwise" in forms


@pytest.mark.parametrize("pads", [(1, 1, 1, 1), (0, 2, 1, 0)])
def test_flipped_kernels(check, forms, pads):
    check(net_on(2, 3, 7, 6).conv(5, **POINT).conv(7, pads=pads).conv_transpose(4, pads=pads))
    assert "flipped" in forms


@pytest.mark.parametrize("kernel", [(2, 2), (3, 3), (1, 2), (1, 1)])
@pytest.mark.parametrize("channels", [17, 24])
def test_pools(check, forms, kernel, channels):
    check(net_on(3, 3, 7, 8).conv(channels, **SAME).max_pool(kernel=kernel, strides=kernel))
    assert {"pool", "unpool"} & forms


@pytest.mark.parametrize("seed", range(40, 65))
def test_random_nets(check, seed):
    check(random_net(seed))


def test_an_export_updates_pointwise_kernels_with_scalars_of_their_rank(tmp_path):
    onnxgrad.Trainer(net_on(2, 3, 4, 4).conv(5, **POINT).model(), "mse").export(tmp_path / "step")
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "step/train.onnx")).graph
    values = (*graph.input, *graph.value_info)
    shapes = {x.name: [n.dim_value for n in x.type.tensor_type.shape.dim] for x in values}
    shapes |= {x.name: list(x.dims) for x in graph.initializer}
    read = [[*map(shapes.get, node.input)] for node in graph.node if node.op_type == "Mul"]
    assert [[5, 3, 1, 1], [1, 1, 1, 1]] in read and [[5, 3, 1, 1], []] not in read
