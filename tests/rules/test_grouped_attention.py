"""The forms of GroupQueryAttention, against onnxruntime's kernel."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

import onnxgrad
from onnxgrad.files.reader import load
from onnxgrad.model.weights.defaults import find_weights

from ..support import needs_new_runtime, normal, operators_in, runner, skip_on_old_runtime
from .nodes import OneNode, randoms

HEADS, GROUPS, SIZE = 4, 2, 16
ORDER = "q k v old_k old_v last total cos sin at bias sinks k_scale v_scale q_norm k_norm counts".split()
TABLES = randoms(cos=(12, 8), sin=(12, 8))
SINKS, NORMS = randoms(sinks=(HEADS,)), randoms(q_norm=(SIZE,), k_norm=(SIZE,))


def attention(length, ends, room, extra=None, total=None, outputs="y new_k new_v", **attributes):
    """`ends` counts each sequence's tokens after the call, and `room` the slots of the past."""
    batch, narrow = len(ends), GROUPS * SIZE
    given = randoms(
        q=(batch, length, HEADS * SIZE), k=(batch, length, narrow), v=(batch, length, narrow)
    )
    if room is not None:
        given |= randoms(old_k=(batch, GROUPS, room, SIZE), old_v=(batch, GROUPS, room, SIZE))
    given |= {"last": np.int32(ends) - 1, "total": np.int32(total or max(ends))} | (extra or {})
    inputs = {name: given.get(name) for name in ORDER}
    attributes |= {"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": int("cos" in given)}
    return OneNode("ms.GroupQueryAttention", inputs, outputs, **attributes)


def before(counts, size):
    return np.arange(size) < np.array(counts)[:, None]


SLIDING = {"local_window_size": 3, "sliding_window_cache": 1}
FORMS = {
    "soft cap, empty past": lambda: attention(4, [4, 2], 0, TABLES, softcap=1.5),
    "window, sinks": lambda: attention(5, [5, 3], 0, SINKS, local_window_size=2, softcap=2.0),
    "smooth softmax": lambda: attention(3, [3, 2], None, smooth_softmax=1),
    "both ways": lambda: attention(3, [3, 2], None, causal=0),
    "positions of a prompt": lambda: attention(3, [3, 3], 0, TABLES | {"at": [[2, 0, 5]] * 2}),
    "positions of a step": lambda: attention(1, [4, 2], 3, TABLES | {"at": [[7], [1]]}),
    "interleaved": lambda: attention(2, [5], 8, TABLES | SINKS, rotary_interleaved=1),
    "sliding prompt": lambda: attention(6, [6, 6], 3, TABLES, **SLIDING),
    "sliding step": lambda: attention(1, [9, 5], 3, TABLES | SINKS, **SLIDING),
    "sliding bias": lambda: attention(2, [7], 3, randoms(bias=(1, HEADS, 2, 7)), **SLIDING),
    "shared cache": lambda: attention(3, [3, 2], 3, randoms(k=(2, 0, 32), v=(2, 0, 32)) | TABLES),
    "scores": lambda: attention(3, [3], None, outputs="y new_k new_v scores", qk_output=1),
    "weights": lambda: attention(2, [4], 2, SINKS, outputs="y new_k new_v shown", qk_output=2),
}


@pytest.mark.parametrize("form", FORMS)
def test_form_has_the_kernels_values_and_slopes(form):
    skip_on_old_runtime(
        not form.startswith("positions"), "fewer options, and other values at padding"
    )
    FORMS[form]().check()


@needs_new_runtime("fewer options, and other values at padding")
def test_sliding_cache_with_room_to_spare():
    in_use = before([4, 5], 5)[:, None, :, None]
    node = attention(1, [7, 5], 5, TABLES, **SLIDING)
    node.check(defined={"new_k": in_use, "new_v": in_use})


@needs_new_runtime("fewer options, and other values at padding")
def test_padded_chunks():
    node = attention(3, [5, 2], 7, TABLES | {"counts": np.int32([3, 1])}, total=7)
    in_use = before([5, 2], 7)[:, None, :, None]
    node.check(defined={"y": before([3, 1], 3)[..., None], "new_k": in_use, "new_v": in_use})


@needs_new_runtime("fewer options, and other values at padding")
def test_query_and_key_norms_which_the_kernel_lacks():
    kernel = attention(3, [3, 2], 0, TABLES).kernel()

    def normalized(x, weight, epsilon):
        heads = x.reshape(2, 3, -1, SIZE)
        return (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * weight).reshape(
            x.shape
        )

    def oracle(feeds):
        rest = {name: x for name, x in feeds.items() if name not in NORMS}
        q = normalized(feeds["q"], feeds["q_norm"], 0.25)
        return kernel(rest | {"q": q, "k": normalized(feeds["k"], feeds["k_norm"], 0.5)})

    attention(3, [3, 2], 0, TABLES | NORMS, qk_norm_epsilon=0.25, k_norm_epsilon=0.5).check(oracle)


def test_sinks_and_norms_train_and_the_tables_do_not():
    node = attention(3, [3], 0, TABLES | SINKS | NORMS, stored="cos sin sinks q_norm k_norm")
    weights = find_weights(load(node.model))
    assert {name for name, weight in weights.items() if not weight.frozen} == {*SINKS, *NORMS}


def test_without_a_past_nothing_is_cached_or_repeated():
    model = attention(4, [4, 2], 0, outputs="y new_k new_v").gradient_model(["q", "k", "v"])
    assert not {"GatherElements", "ScatterElements", "Expand", "Concat"} & {*operators_in(model)}


def test_earlier_tokens_that_the_cache_lacks_stop_the_run():
    node = attention(2, [5], 0)
    gradients = runner(node.gradient_model())
    seeds = {f"new_{name}_seed": normal(1, GROUPS, 2, SIZE) for name in "kv"}
    with pytest.raises((Fail, RuntimeException), match="its cache holds none"):
        gradients(node.feeds | seeds | {"y_seed": node.feeds["q"]})


def test_a_quantized_cache_is_refused():
    node = attention(2, [2], None, k_quant_type="PER_TENSOR", v_quant_type="PER_TENSOR")
    with pytest.raises(onnxgrad.NotDifferentiableError, match="quantized key and value cache"):
        node.gradient_model()
