"""The forms that are chosen for GPUs, run on the CPU against finite differences."""

import numpy as np
import onnx
import pytest

import onnxgrad
from onnxgrad.compile.webgpu.target import WebGpuTarget
from onnxgrad.files.reader import load
from onnxgrad.gradients.traced import trace
from onnxgrad.gradients.transforms import reverse
from onnxgrad.runtime.providers import Provider
from onnxgrad.runtime.webgpu import WEBGPU

from ..cases import all_cases
from ..rules.test_operators import differentiated, reference
from ..support import assert_close, normal, operators_in, parse, run, runner

USUAL_LAYERS = "LSTM_bare LSTM_as_exported LSTM_last_state_alone GRU_as_exported RNN_reverse"


def for_a_gpu(model):
    built = reverse(
        trace(load(model), None, "all", "gpu"), None, target=WebGpuTarget(Provider(WEBGPU))
    )
    return built.model.to_proto()


def cases(*starts):
    chosen = [case for case in all_cases() if case.name.startswith(starts)]
    return pytest.mark.parametrize("case", chosen, ids=repr)


@pytest.fixture(params=[False, True], ids=["static", "dynamic"])
def checked(request, case, forms):
    """The case's gradient graph, once its values have been found right."""
    model, _, _, feeds = differentiated(case, np.float32, dynamic=request.param)
    forms.clear()
    result = for_a_gpu(model)
    found = runner(result)(feeds)
    for name, expected in reference(case)[1].items():
        assert_close(found[f"{name}_grad"], expected, 4e-3, name)
    return result


@cases("Conv")
def test_a_kernel_s_gradient_is_made_of_products(checked, forms):
    assert forms & {"gathered patches", "pointwise product"}


@cases("MaxPool")
def test_a_pool_s_gradient_needs_no_indices(checked, forms):
    assert "routed pool" in forms


@cases(*USUAL_LAYERS.split())
def test_a_usual_recurrent_layer_keeps_its_kernel(checked, case, forms):
    assert "steps in bulk" in forms and case.name.partition("_")[0] in operators_in(checked)


@cases("LSTM_clipped", "LSTM_coupled", "GRU_reverse", "RNN_softsign")
def test_an_unusual_recurrent_layer_becomes_a_loop(checked):
    assert {"Loop"} == {"Loop", "GRU", "LSTM", "RNN"}.intersection(operators_in(checked))


def test_patches_of_a_large_image_are_gathered_a_few_taps_at_a_time(monkeypatch):
    monkeypatch.setattr("onnxgrad_rules.vision.conv_gradients._MOST_VALUES_GATHERED_AT_ONCE", 0)
    x, g = normal(2, 3, 6, 6), normal(2, 6, 4, 4)
    model = parse("g (float[2, 3, 6, 6] x) => (float[] y) { y = Conv(x, w) }", w=normal(6, 3, 3, 3))
    result = for_a_gpu(model)
    assert operators_in(result).count("Gather") == 5  # two of the nine taps at a time
    patches = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    expected = np.einsum("nfij,ncijkl->fckl", g, patches)
    assert_close(run(result, x=x, y_seed=g)["w_grad"], expected, 1e-5)


def test_files_ask_no_pool_for_indices(tmp_path):
    model = parse(
        """g (float[n, 1, 6, 6] x) => (float[n, 2, 2, 2] y) {
            h = Conv(x, w) y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(h) }""",
        w=normal(2, 1, 3, 3),
    )
    onnxgrad.Trainer(model, "mse").export(tmp_path / "folder")
    step = onnx.load(tmp_path / "folder/train.onnx")
    for written in (onnxgrad.add_gradients(model), step):
        assert {len(node.output) for node in written.graph.node if node.op_type == "MaxPool"} <= {1}
