"""Calls and parameters that PyTorch's exporters merged, dropped or folded."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import onnxgrad
from onnxgrad import Trainer

from ...support import normal, parse
from .exports import exported

pytestmark = pytest.mark.filterwarnings("error::onnxgrad.Notice")

HEAD, P = "g (float[2, 3] x) => (float[2, 3] y)", "PARAMETER"
X, W = normal(2, 3), normal(3, 3)


def slope(model):
    return onnxgrad.value_and_grad(model)({"x": X})[1]["x"]


def two_tanh(first, users, line=None):
    """y = tanh(first) * x + tanh(...), where both calls read h = sin(x) in the file."""
    return exported(
        HEAD + "{ h = Sin(x) t = Tanh(h) m = Mul(t, x) y = Add(m, t) }",
        {},
        {
            "h": "sin: sin(%x)",
            "t": f"tanh: tanh(%{first})",
            "m": "mul: mul(%tanh, %x)",
            "y": "add: add(%mul, %tanh_1)",
        },
        users={"sin": users},
        lines={"add": line},
    )


def test_a_stop_at_a_call_that_was_merged_with_its_reader_is_refused():
    with pytest.raises(
        onnxgrad.ModelError, match=r"before 'tanh' could not be placed.*optimize=False"
    ):
        slope(two_tanh("detach", 2))


def test_two_calls_after_one_detach_are_both_stopped():
    assert_allclose(slope(two_tanh("detach", 1)), np.tanh(np.sin(X)), atol=1e-6)


@pytest.mark.parametrize(
    "line", [None, "y = m + h.tanh()  # no h.detach()", "y = m + (h.detach() if a else h).tanh()"]
)
def test_a_repeated_call_alone_gets_no_notice(line):
    slope(two_tanh("sin", 2, line))


def test_a_source_line_gives_away_the_detach_of_a_merged_call():
    with pytest.raises(onnxgrad.ModelError, match="before 'add' could not be placed"):
        slope(two_tanh("sin", 2, "y = m + h.detach().tanh()"))


def test_a_source_line_gives_away_a_detach_before_a_dropped_call():
    def model(argument):
        calls = {"h": "sin: sin(%x)", "y": f"mul: mul(%clone_1, %{argument})"}
        lines = {"sin": "h = x.sin().detach()" + ".clone()" * (argument == "clone")}
        text = HEAD + "{ h = Sin(x) detach = Identity(h) y = Mul(x, %s) }"
        return exported(text % ("h" if argument == "clone" else argument), {}, calls, lines=lines)

    with pytest.raises(onnxgrad.ModelError, match="before 'mul' could not be placed"):
        slope(model("clone"))
    assert_allclose(slope(model("detach")), np.sin(X), atol=1e-6)


def test_a_layer_that_ran_twice_on_one_value_is_pointed_out():
    calls = {"h": "sin: sin(%x)", "a": "linear: linear(%sin, %p_w)"}
    model = exported(
        HEAD + "{ h = Sin(x) a = MatMul(h, w) y = Mul(a, a) }",
        {"w": P},
        calls | {"y": "mul: mul(%linear, %linear_1)"},
        users={"sin": 2},
        w=W,
    )
    with pytest.warns(onnxgrad.Notice, match="two calls of a layer into 'linear'"):
        Trainer(model, "mse")


def test_a_lookup_that_was_merged_with_a_padded_one_is_pointed_out():
    model = exported(
        "g (int64[n] i) => (float[n, 3] y) { a = Gather(e, i) y = Mul(a, a) }",
        {"e": P},
        {"a": "embedding: embedding(%p_e, %i, 0)", "y": "mul: mul(%embedding, %embedding_1)"},
        e=W,
    )
    with pytest.warns(onnxgrad.Notice, match="padding_idx"):
        Trainer(model, "mse")


def test_equal_branches_that_were_merged_are_refused():
    def model(users):
        return exported(
            HEAD + "{ a = MatMul(x, w) t = Tanh(a) y = Mul(t, t) }",
            {"w": P, "twin.w": P},
            {
                "a": "linear: linear(%x, %p_w)",
                "t": "tanh: tanh(%linear)",
                "y": "mul: mul(%tanh, %tanh_1)",
            },
            users={"linear": users},
            w=W,
        )

    with pytest.raises(onnxgrad.ModelError, match=r"'twin.w'.*stored as copies"):
        Trainer(model(1), "mse")
    Trainer(model(2), "mse")  # both calls of tanh read one layer, so the other is unused


def test_a_detached_weight_is_no_copy_of_an_unused_one():
    calls = {"a": "linear: linear(%x, %p_w)", "y": "linear_1: linear(%linear, %detach)"}
    text = HEAD + "{ a = MatMul(x, w) y = MatMul(a, w) }"
    Trainer(exported(text, {"w": P, "unused": P}, calls, w=W), "mse")


def test_two_matrices_of_zeros_in_one_module_are_parted():
    def model(second):
        text = HEAD + "{ val_2 = Identity(val_1) a = MatMul(x, val_1) y = MatMul(a, val_2) }"
        found = parse(text, val_1=0 * W)
        found.producer_name = "pytorch"
        found.graph.node[1].name, found.graph.node[2].name = "/a/MatMul", second
        return found

    assert len(Trainer(model("/a/MatMul_1"), "mse").weight_shapes) == 2
    assert (
        len(Trainer(model("/a_1/MatMul"), "mse").weight_shapes) == 1
    )  # a second call of the module


def folded(table, steps):
    text = HEAD + "{ y = Add(x, table) }"
    return exported(text, {"token": P}, folded={"table": ["token", *steps]}, table=table)


@pytest.mark.parametrize(("row", "step"), [(W[0], "val_1"), (0 * W[0], "expand")])
def test_a_parameter_that_was_stored_for_each_row_is_one_again(row, step):
    trainer = Trainer(folded(np.stack([row, row]), [step]), "mse")
    assert list(trainer.weight_shapes.values()) == [(1, *row.shape)]


@pytest.mark.parametrize("table", [X, 0 * X, np.zeros((2, 1), "f")])
def test_a_parameter_that_is_as_long_as_the_batch_gets_no_notice(table):
    Trainer(folded(table, ["val_1"]), "mse")
