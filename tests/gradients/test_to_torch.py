"""The module against the same network written in PyTorch."""

import copy
import io
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest

import onnxgrad
from onnxgrad import DataError, NotDifferentiableError, UsageError
from onnxgrad.gradients.halves import Halves

from ..models import initializers, language_model, mlp, noisy_mlp, tokens
from ..support import assert_close, floats, normal, operators_in, parse, run


def close(got, expected, tolerance=1e-5):
    assert got.dtype == expected.dtype
    assert_close(got.detach().double().numpy(), expected.detach().double().numpy(), tolerance)


def twin_of(module):
    return {n: x.clone().requires_grad_() for n, x in module.state_dict().items()}


def plain_mlp(w, x):
    return (x @ w["w1"] + w["b1"]).tanh() @ w["w2"] + w["b2"]


def assert_same_gradients(module, twin, tolerance=1e-5):
    for name, weight in module.named_parameters():
        close(weight.grad, twin[name].grad, tolerance)


def test_onnxgrad_needs_no_pytorch_until_it_is_asked_for_a_module():
    code = """
import sys
from onnxgrad import *
assert "torch" not in sys.modules
sys.modules["torch"] = None
to_torch("model.onnx")"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "Error: to_torch needs PyTorch" in ended.stderr


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_training_between_other_layers_and_saving(torch, dtype, tmp_path):
    module = onnxgrad.to_torch(mlp(dtype=dtype))
    twin, scales = twin_of(module), [torch.tensor(normal(4, dtype=dtype)) for _ in range(2)]
    sides = [(module, module.parameters()), (lambda x: plain_mlp(twin, x), twin.values())]
    for scale, (function, weights) in zip(scales, sides, strict=True):
        optimizer = torch.optim.SGD([scale.requires_grad_(), *weights], 0.05, momentum=0.9)
        for rows in (3, 5, 2):
            x = torch.tensor(normal(4, rows, dtype=dtype)).T  # not contiguous
            optimizer.zero_grad()
            (function(x * scale).relu_().sum() + function(x[:1]).square().mean()).backward()
            optimizer.step()
    close(*scales)
    module.save(tmp_path / "saved.onnx")
    assert operators_in(onnx.load(tmp_path / "saved.onnx")) == operators_in(mlp())
    close(torch.tensor(run(tmp_path / "saved.onnx", x=x.numpy())["y"]), plain_mlp(twin, x))


def test_an_output_may_be_changed_in_place_though_its_slope_is_made_from_it(torch):
    module = onnxgrad.to_torch(parse("g (float[n] x) => (float[n] y) { y = Tanh(x) }"))
    x = torch.tensor(normal(3), requires_grad=True)
    module(x).mul_(2).sum().backward()
    close(x.grad, 2 / x.cosh() ** 2)


def test_inside_a_compiled_function(torch):
    module, x = onnxgrad.to_torch(mlp()), torch.tensor(normal(2, 4))
    twin = twin_of(module)
    torch.compile(lambda: module(x).sum().backward(), backend="eager")()
    plain_mlp(twin, x).sum().backward()
    assert_same_gradients(module, twin)


def test_frozen_weights_and_no_grad(torch):
    module, x = onnxgrad.to_torch(mlp()), torch.tensor(normal(2, 4))
    with torch.no_grad():
        assert not module(x).requires_grad
    twin = twin_of(module)
    module.w1.requires_grad_(False)
    for y in (module(x=x), plain_mlp(twin, x)):
        y.sum().backward()
    assert module.w1.grad is None
    close(module.b1.grad, twin["b1"].grad)
    assert not module.requires_grad_(False)(x).requires_grad
    assert list(onnxgrad.to_torch(mlp(), train="b*").state_dict()) == ["b1", "b2"]


def test_a_weight_that_changed_before_the_backward_pass_is_noticed(torch):
    module = onnxgrad.to_torch(mlp())
    y = module(torch.ones(1, 4))
    with torch.no_grad():
        module.w2.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_tied_weights_dotted_names_and_integer_inputs(torch, tmp_path):
    module, ids = onnxgrad.to_torch(language_model()), torch.tensor(tokens()["ids"])
    w = twin_of(module)
    assert list(w) == ["table", "val_1", "layer.query.bias"]
    expected = (w["table"][ids] @ w["val_1"] + w["layer.query.bias"]).tanh() @ w["table"].T
    for scores in (module(ids.int(), attention_mask=ids > 0), expected):
        scores.square().sum().backward()
    assert_same_gradients(module, w)
    module.load_state_dict({name: 2 * x for name, x in w.items()})
    module.save(tmp_path / "saved.onnx")
    close(torch.tensor(initializers(tmp_path / "saved.onnx")["val_2"]), 2 * w["table"].T)
    assert "val_2" in onnxgrad.to_torch(language_model(), tie_embeddings=False).state_dict()


def test_names_that_cannot_be_attributes(torch):
    names = ["a.b", "a", "training", "x..save", "training_"]
    listed = ", ".join(f'"{name}"' for name in names)
    weights = {name: normal(2, seed=seed) for seed, name in enumerate(names)}
    model = parse(f"g (float[2] self) => (float[2] y) {{ y = Sum(self, {listed}) }}", **weights)
    module = onnxgrad.to_torch(model)
    assert set(module.state_dict()) == {"a.b", "a_", "training_", "x._.save_", "training__"}
    close(module(torch.zeros(2)), torch.tensor(sum(weights.values())))


def test_outputs_that_the_loss_leaves_out(torch, monkeypatch):
    model = parse(
        """g (float[n] x) => (float[n] y, float[n] root, int64[1] best) {
            y = Mul(x, w) p = Mul(x, w2) root = Sqrt(p) best = ArgMax(x)
        }""",
        w=floats(2, 3),
        w2=floats(4, 5),
    )
    module, runs, first = onnxgrad.to_torch(model), [], Halves.first
    monkeypatch.setattr(Halves, "first", lambda *given: runs.append(1) or first(*given))
    for runs_so_far in (2, 3):  # the second step expects the first one's loss
        x = torch.tensor([0.0, 1.0], requires_grad=True)
        y, _, best = module(x)
        y.sum().backward()
        assert x.grad.tolist() == [2, 3] and module.w2.grad is None and len(runs) == runs_so_far
    assert best.tolist() == [1] and not best.requires_grad


def test_checkpointed_calls_whose_losses_use_different_outputs(torch):
    from torch.utils.checkpoint import checkpoint

    from onnxgrad.gradients.pytorch.passes import _by_ticket

    model = parse("g (float[n] x) => (float[n] a, float[n] b) { a = Exp(x) b = Tanh(x) }")
    module, before = onnxgrad.to_torch(model), set(_by_ticket)
    for _ in range(2):
        x = torch.tensor(normal(3), requires_grad=True)
        first, second = (checkpoint(module, x, use_reentrant=False) for _ in range(2))
        (first[0] + second[1]).sum().backward()
        close(x.grad, x.exp() + 1 / x.cosh() ** 2)
    y = module(x)[0]
    assert set(_by_ticket) - before
    y.sum().backward()
    assert not set(_by_ticket) - before, "what was saved is freed by the backward pass"


def test_a_node_without_a_rule_matters_only_if_a_gradient_passes_it(torch):
    model = parse(
        """g (float[1, 2] x) => (float[1, 2] y, float[1, 1] odd) {
            y = Exp(x)
            odd = ai.onnx.ml.SVMRegressor<coefficients=[1.0, 2.0], rho=[0.0], kernel_params=[0.0, 0.0, 0.0]>(x)
        }""",
        domains={"ai.onnx.ml": 1},
    )
    module, x = onnxgrad.to_torch(model), torch.ones(1, 2, requires_grad=True)
    module(x)[0].sum().backward()
    close(x.grad, x.exp())
    with pytest.raises(NotDifferentiableError, match="SVMRegressor"):
        module(x)[1].sum().backward()


def test_a_draw_that_cannot_be_repeated_is_not_made_twice(torch):
    model = parse(
        """g (float[n, 9] x) => (float[n, 9] y) {
            i = Multinomial(x) f = Cast<to=1>(i) y = Mul(f, x)
        }"""
    )
    module, x = onnxgrad.to_torch(model), torch.ones(20, 9, requires_grad=True)
    (y := module(x)).sum().backward()
    close(x.grad, y)
    with pytest.raises(UsageError, match="cannot be repeated"):
        torch.autograd.grad(module(x).sum(), x, create_graph=True)


def test_inner_values_as_outputs_and_stops(torch):
    module = onnxgrad.to_torch(mlp(), outputs=["y", "h"], stop_gradient="a")
    x = torch.tensor(normal(2, 4))
    y, h = module(x)
    close(h, (x @ module.w1 + module.b1).tanh())
    y.sum().backward()
    assert module.w1.grad is None
    close(module.w2.grad, h.T @ torch.ones(2, 3))


def test_derivatives_of_derivatives(torch):
    module = onnxgrad.to_torch(mlp())
    twin = twin_of(module)
    for function in (module, lambda x: plain_mlp(twin, x)):
        x = torch.tensor(normal(3, 4), requires_grad=True)
        y = function(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        (curve,) = torch.autograd.grad(slope.square().sum(), x, create_graph=True)
        (y.square().sum() + slope.sum() + curve.square().sum()).backward()
    assert_same_gradients(module, twin, 1e-4)


@pytest.mark.parametrize("exported_on", [0, 1])
def test_training_and_evaluation_modes(torch, exported_on, tmp_path):
    module = onnxgrad.to_torch(noisy_mlp(exported_on), outputs=["y", "h"])
    assert module.training == exported_on
    assert list(dict(module.named_buffers())) == ["mean", "var"]
    w, x = twin_of(module), torch.tensor(normal(50, 4))
    statistics = w["mean"].detach(), w["var"].detach()
    for training in (True, False, True):
        y, h = module.train(training)(x)
        assert (0.15 < (h == 0).float().mean() < 0.35) == training
        b = torch.nn.functional.batch_norm(
            x @ w["w1"], *statistics, w["gain"], w["shift"], training
        )
        expected = (b * (h != 0) / 0.75 if training else b) @ w["w2"]
        close(y, expected)
        for each in (y, expected):
            each.square().mean().backward()
        assert_same_gradients(module, w)
        close(module.var, statistics[1])
    module.save(tmp_path / "saved.onnx", inference=True)
    close(torch.tensor(run(tmp_path / "saved.onnx", x=x.numpy())["y"]), module.eval()(x)[0])


def test_draws_follow_pytorchs_seed(torch):
    module, x = onnxgrad.to_torch(noisy_mlp()), torch.tensor(normal(8, 4))
    torch.manual_seed(0)
    first, second = module(x), module(x)
    torch.manual_seed(0)
    assert torch.equal(module(x), first) and not torch.equal(first, second)


def test_modes_that_cannot_be_kept_are_refused(torch):
    text = """g (float[n, 2] x) => (float[n, 2] y) {
        mean = Identity("bn.bias") y = BatchNormalization(x, "bn.weight", "bn.bias", mean, var)
    }"""
    weights = {"bn.weight": floats(1, 2), "bn.bias": floats(0, 0), "var": floats(1, 3)}
    module = onnxgrad.to_torch(parse(text, **weights))
    module.bn.train()
    with pytest.raises(UsageError, match="'bn' is in another mode"):
        module(torch.ones(3, 2))
    with pytest.raises(UsageError, match=r"statistic.* call eval"):
        module.train()(torch.ones(3, 2))


def test_copies_have_their_own_weights(torch, tmp_path):
    onnx.save(mlp(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    module, x = onnxgrad.to_torch(tmp_path / "m.onnx", train="w1"), torch.ones(1, 4)
    expected, file = module(x), io.BytesIO()
    torch.save(module, file)
    copies = copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    module.w1.data.zero_()
    for each in copies:
        close(each(x), expected)
        each.save(tmp_path / "saved.onnx")
        close(torch.tensor(run(tmp_path / "saved.onnx", x=x.numpy())["y"]), expected)
    given = {"w1": copies[0].w1}
    close(torch.func.functional_call(module, given, x), expected)


def test_half_precision_trains_in_float32(torch, tmp_path):
    module = onnxgrad.to_torch(mlp(dtype=np.float16))
    twin, x = twin_of(module), torch.tensor(normal(2, 4)).half().requires_grad_()
    for y in (plain_mlp(twin, x.detach().float()).half(), module(x)):
        y.sum().backward()
    assert y.dtype == x.grad.dtype == torch.float16 and module.w1.dtype == torch.float32
    assert_same_gradients(module, twin)
    module.save(tmp_path / "saved.onnx")
    assert initializers(tmp_path / "saved.onnx")["w1"].dtype == np.float16


def test_on_a_device(torch, gpu):
    module, x = onnxgrad.to_torch(mlp(), provider=gpu), torch.tensor(normal(2, 4))
    twin = twin_of(module)
    for y in (module(x), plain_mlp(twin, x)):
        y.square().sum().backward()
    assert_same_gradients(module, twin, 1e-4)


def test_mistakes(torch):
    module, x = onnxgrad.to_torch(mlp()).to("cpu", torch.float32), torch.ones(1, 4)
    for change in (module.double, module.half, lambda: torch.nn.Sequential(module).to("meta")):
        with pytest.raises(UsageError, match="an ONNX module"):
            change()
    for call, message in [
        (lambda: module(), "'x' is missing"),
        (lambda: module(x, x), "2 inputs were given"),
        (lambda: module(x, x=x), "both in order and by keyword"),
        (lambda: module(x, z=x), "no input 'z'"),
        (lambda: module(x.T), r"'x' has shape \[4, 1\]"),
        (lambda: module(x.to("meta")), "on the CPU"),
    ]:
        with pytest.raises(DataError, match=message):
            call()
    with pytest.raises(UsageError, match=r"torch\.func"):
        torch.vmap(module)(x[None])
    with (
        pytest.raises(UsageError, match="cannot be traced"),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.jit.trace(module, x)
    module.b2 = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(DataError, match=r"'b2' must stay .* shape \[3\]"):
        module(x)
    defaulted = parse(
        "g (float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", w=floats(2, 3)
    )
    with pytest.raises(DataError, match="'w' has a stored value"):
        onnxgrad.to_torch(defaulted)(torch.ones(2), w=torch.ones(2))
    listing = parse("g (float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }")
    with pytest.raises(UsageError, match="plain tensors, unlike 'y'"):
        onnxgrad.to_torch(listing)
