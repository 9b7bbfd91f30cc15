"""What `onnxgrad check` says of gradients that are not finite, and when it compares nothing."""

import numpy as np
import onnx
import pytest

from onnxgrad.graph import traits
from onnxgrad.rulekit import RuleSet

from ..support import floats, parse

NOTHING = "nothing could be compared"


@pytest.fixture
def check(cli, tmp_path, monkeypatch):
    def call(nodes, x=None, tanh=None):
        """`tanh` is a faulty rule for that operator."""
        if tanh is not None:
            rules = RuleSet()
            rules.vjp("Tanh")(tanh)
            monkeypatch.setattr(traits, "registered_packs", [rules])
        numbers = {"zero": 0, "huge": 1e9, "low": -np.inf}
        constants = " ".join(f"{n} = Constant<value_float={v:.1f}>()" for n, v in numbers.items())
        model = parse(f"g (float[4] x) => (float[n] y) {{ {constants} {nodes} }}")
        onnx.save(model, tmp_path / "model.onnx")
        if x is None:
            return cli("check", tmp_path / "model.onnx")
        np.savez(tmp_path / "data.npz", x=floats(*x))
        return cli("check", tmp_path / "model.onnx", "--data", tmp_path / "data.npz")

    return call


def nan_below_zero(op, g, y, x):
    return g * (1 - y * y) + op.Sqrt(x) * 0


def nan_at_zero(op, g, y, x):
    return g * (1 - y * y) * x / x


def too_steep(op, g, y, x):
    return g * (1 - y * y) * 1.2


MASKED = "t = Tanh(x) c = Less(x, zero) y = Where(c, t, low)"


@pytest.mark.parametrize(
    ("nodes", "x", "rule"),
    [
        ("y = Tanh(x)", [1, -1, 2, -2], nan_below_zero),
        ("y = Tanh(x)", [1, 0, 2, -2], nan_at_zero),
        ("y = Tanh(x)", [1, 0, 2, -2], lambda op, g, y, x: g * (1 - y * y) + 1e-9 / x),
        (MASKED, [1, -1, 2, -2], nan_below_zero),
    ],
)
def test_a_gradient_that_is_not_finite_where_the_model_is_smooth_fails(check, nodes, x, rule):
    outcome = check(nodes, x, rule)
    assert outcome.status == 1
    assert "NOT FINITE: 1 of 1" in outcome.out


@pytest.mark.parametrize("nodes", ["y = Sqrt(x)", "y = Asin(x)"])
def test_a_true_singularity_is_named_and_passes(check, nodes):
    outcome = check(nodes, [0, 1, 0.5, 0.25])
    assert outcome.status == 0
    assert "singular: 1 of 1" in outcome.out and NOTHING in outcome.out


@pytest.mark.parametrize(
    ("nodes", "x"),
    [
        ("y = Log(x)", [-1, -2, -3, -4]),
        ("y = Sqrt(x)", [-1, 2, 3, 4]),
        ("y = Log(x)", [0, 2, 3, 4]),
        ("c = Greater(x, huge) y = Compress(x, c)", [1, 2, 3, 4]),
    ],
)
def test_outputs_that_leave_nothing_to_compare_fail(check, nodes, x):
    outcome = check(nodes, x)
    assert outcome.status == 1
    assert "undefined: 1 of 1" in outcome.out and NOTHING in outcome.out


def test_slopes_that_are_all_zero_confirm_nothing(check):
    outcome = check("y = Relu(x)", [-1, -2, -3, -4])
    assert outcome.status == 0 and NOTHING in outcome.out


def test_made_up_inputs_move_into_the_domain(check):
    outcome = check("y = Sqrt(x)")
    assert outcome.status == 0
    assert "ok: 1 of 1" in outcome.out and NOTHING not in outcome.out


@pytest.mark.parametrize(
    ("nodes", "x"),
    [
        ("t = Tanh(x) y = Mul(t, huge)", [1, -1, 0.5, 0.2]),
        ("s = Div(x, huge) y = Tanh(s)", [1e9, -1e9, 5e8, 2e8]),
        ("t = Tanh(x) y = Sqrt(t)", [1, -1, 0.5, 0.7]),
    ],
)
def test_huge_or_undefined_values_do_not_hide_a_wrong_rule(check, nodes, x):
    assert "WRONG" not in check(nodes, x).out
    outcome = check(nodes, x, too_steep)
    assert outcome.status == 1 and "WRONG: 1 of 1" in outcome.out
