"""The trainer's CPU forms of image layers, against NumPy."""

import numpy as np
import pytest

import onnxgrad
from onnxgrad.compile.cpu.block_probe import block_size

from ..support import HAS_BLOCKED_KERNELS, assert_close, normal
from .image_nets import HALVE, POINT, SAME, Net, net_on, random_net

pytestmark = pytest.mark.usefixtures("native")


def check(net, tolerance=1e-6, **options):
    """One step of SGD at rate 1 subtracts the gradient. Returns the operators that ran."""
    target = np.sign(normal(*net.y.shape))
    trainer = onnxgrad.Trainer(
        net.model(), lambda op, y, t: op.sum(y * t), onnxgrad.SGD(1), **options
    )
    batch = {"v0": net.x, "target": target}
    operators = {timing.operator for timing in trainer.profile(batch)}
    loss, expected = trainer.step(batch), net.gradients_for(target)
    assert loss == pytest.approx((net.y * target).sum(), abs=tolerance * np.abs(net.y).sum())
    assert any(g.any() for g in expected.values())
    for name, after in trainer.weights.items():
        assert_close(net.weights[name] - after, expected[name], tolerance, name)
    return operators


def only_if_blocked(condition):
    return condition or not HAS_BLOCKED_KERNELS


@pytest.mark.parametrize("pads", [(1, 1, 1, 1), (0, 0, 0, 0), (2, 0, 1, 3)])
@pytest.mark.parametrize("layer", [Net.conv, Net.conv_transpose])
def test_winograd(layer, pads, forms):
    net = layer(net_on(3, 4, 9, 10).conv(128, **POINT), 136, pads=pads)
    assert {"FusedMatMul", "Product"} & check(net) and "winograd" in forms


def test_winograd_rounds_as_little_as_a_plain_convolution(forms):
    net = Net(normal(2, 128, 9, 9), lambda shape: normal(*shape) / 34)
    check(net.conv(128, **SAME).conv(128, **SAME), 2e-6)
    assert "winograd" in forms


@pytest.mark.parametrize(
    "window",
    [
        POINT,
        POINT | {"strides": (2, 2)},
        SAME | {"strides": (2, 2)},
        {"kernel": (2, 3), "strides": (1, 3), "pads": (0, 2, 1, 0), "dilations": (2, 1)},
    ],
)
@pytest.mark.parametrize("layer", [Net.conv, Net.conv_transpose])
def test_products_of_patches_after_winograd(layer, window, forms):
    check(layer(net_on(2, 128, 8, 9).conv(128, **SAME).relu(), 24, **window))
    assert {"winograd", "patches"} <= forms


@pytest.mark.parametrize(
    "window",
    [
        SAME | {"group": 16},
        SAME | {"group": 16, "strides": (2, 2)},
        {"group": 16, "pads": (0, 2, 1, 0), "strides": (3, 1)},
        {"group": 16, "dilations": (2, 1), "strides": (1, 2)},
        {"kernel": (3, 2), "pads": (1, 0, 2, 1)},
        {"kernel": (3, 2), "pads": (2, 2, 2, 2), "strides": (1, 2), "dilations": (2, 1)},
    ],
)
def test_blocked_convolutions(window, forms):
    net = net_on(3, 16, 7, 6).conv(16, **POINT).conv(16, **window)
    assert ("ReorderInput" in check(net) and "blocked" in forms) == HAS_BLOCKED_KERNELS


@pytest.mark.parametrize("kernel", [(2, 2), (3, 3), (1, 2), (3, 1), (1, 1)])
@pytest.mark.parametrize("sizes", [(6, 6), (7, 8)])
def test_the_first_maximum_wins_without_indices(sizes, kernel, forms, native):
    net = net_on(2, 3, *sizes).conv(16, **SAME).max_pool(kernel=kernel, strides=kernel)
    assert "ScatterElements" not in check(net) and ("unpool" if native else "pool") in forms


@pytest.mark.parametrize("pads", [(0, 0, 0, 0), (1, 1, 1, 1), (2, 0, 1, 1)])
@pytest.mark.parametrize("strides", [(1, 1), (2, 2), (4, 1)])
def test_overlapping_pools(strides, pads, native):
    net = net_on(2, 3, 9, 8).conv(32, **SAME).max_pool(kernel=(3, 2), strides=strides, pads=pads)
    assert ("Unpool" in check(net)) == (native and HAS_BLOCKED_KERNELS)


def test_a_pool_passes_over_minus_infinity(forms):
    hidden = np.tile([[True, False], [False, True]], (2, 16, 3, 3))
    check(net_on(2, 3, 6, 6).conv(16, **SAME).hide(hidden).max_pool(**HALVE))
    assert {"pool", "unpool"} & forms


def test_relu_passes_the_whole_gradient_just_above_zero():
    x = np.float32([1e-37, 0, -3e-37, 1e-20, 1e30]).reshape(1, 5, 1, 1)
    net = Net(x, np.ones).scale_channels().relu()
    trainer = onnxgrad.Trainer(
        net.model(), lambda op, y: op.sum(y / np.abs(x + 1e-37)), onnxgrad.SGD(1)
    )
    assert "HardSigmoid" in {timing.operator for timing in trainer.profile({"v0": x})}
    trainer.step({"v0": x})
    assert_close(1 - trainer.weights["w0"].ravel(), [0.5, 0, 0, 1, 1], 1e-6)


@pytest.mark.parametrize("seed", range(40))
def test_random_nets(seed):
    check(random_net(seed), recompute=seed % 4 == 0, freeze="w0" if seed % 5 == 0 else None)
    assert only_if_blocked(block_size())  # some nets gain from no form, but each was offered them
