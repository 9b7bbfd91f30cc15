"""Twenty steps against the textbook updates in NumPy, and against PyTorch where installed."""

import math
from collections import defaultdict
from dataclasses import asdict

import numpy as np
import pytest

import onnxgrad
from onnxgrad import SGD, Adam, AdamW, RMSprop, Schedule
from onnxgrad.runtime import sweeps

from ..models import assert_same_weights, initializers, mlp, mlp_loss_and_gradients, regression
from ..support import IS_OLD_RUNTIME

OPTIMIZERS = [
    SGD(0.05),
    SGD(0.05, 0.9, weight_decay=0.1, dampening=0.3),
    SGD(0.05, 0.9, nesterov=True),
    Adam(0.01, weight_decay=0.1),
    Adam(0.01, betas=(0.5, 0.8), eps=1e-2, amsgrad=True),
    AdamW(0.01),
    RMSprop(),
    RMSprop(0.003, 0.9, weight_decay=0.1, momentum=0.5, centered=True),
]
SETTINGS = pytest.mark.parametrize(("clip_norm", "accumulate"), [(None, 1), (0.5, 1), (0.5, 3)])
STEPS = 20


def textbook(o, w, g, kept, t):
    if isinstance(o, AdamW):
        w = w * (1 - o.lr * o.weight_decay)
    else:
        g = g + o.weight_decay * w
    if isinstance(o, SGD):
        kept["b"] = g if t == 1 else o.momentum * kept["b"] + (1 - o.dampening) * g
        return w - o.lr * (g + o.momentum * kept["b"] if o.nesterov else kept["b"])
    if isinstance(o, Adam):
        kept["m"] = o.betas[0] * kept["m"] + (1 - o.betas[0]) * g
        kept["v"] = o.betas[1] * kept["v"] + (1 - o.betas[1]) * g * g
        kept["top"] = np.maximum(kept["top"], kept["v"]) if o.amsgrad else kept["v"]
        root = np.sqrt(kept["top"] / (1 - o.betas[1] ** t))
        return w - o.lr * kept["m"] / (1 - o.betas[0] ** t) / (root + o.eps)
    kept["v"] = o.alpha * kept["v"] + (1 - o.alpha) * g * g
    kept["m"] = o.alpha * kept["m"] + (1 - o.alpha) * g * o.centered
    kept["b"] = o.momentum * kept["b"] + g / (np.sqrt(kept["v"] - kept["m"] ** 2) + o.eps)
    return w - o.lr * kept["b"]


def trained(optimizer, clip_norm=None, accumulate=1, **options):
    trainer = onnxgrad.Trainer(
        mlp(), "mse", optimizer, clip_norm=clip_norm, accumulate=accumulate, **options
    )
    for seed in range(STEPS * accumulate):
        trainer.step(regression(seed=seed))
    return trainer.weights


def expected_weights(optimizer_at, clip_norm=None, accumulate=1):
    weights, kept = initializers(mlp()), defaultdict(lambda: defaultdict(float))
    for step in range(STEPS):
        batches = (regression(seed=step * accumulate + k) for k in range(accumulate))
        each = [mlp_loss_and_gradients(weights, **batch)[1] for batch in batches]
        mean = {name: sum(g[name] for g in each) / accumulate for name in weights}
        norm = math.sqrt(sum((g * g).sum() for g in mean.values()))
        scale = min(1, clip_norm / (norm + 1e-6)) if clip_norm else 1
        for name, g in mean.items():
            weights[name] = textbook(
                optimizer_at(step), weights[name], g * scale, kept[name], step + 1
            )
    return weights


@pytest.fixture
def fused(native):
    """The forms that the update is to take. An older onnxruntime has no kernel for one."""
    return {"chain"} if native else set() if IS_OLD_RUNTIME else {"scaled sum"}


@SETTINGS
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_against_the_textbook(optimizer, clip_norm, accumulate, forms, fused):
    expected = expected_weights(lambda _: optimizer, clip_norm, accumulate)
    assert_same_weights(trained(optimizer, clip_norm, accumulate), expected, 1e-5)
    assert fused <= forms and ("single run" in forms) == (accumulate == 1)


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_in_place_in_pieces_on_two_threads(monkeypatch, optimizer, forms, fused):
    """The path of a large model."""
    monkeypatch.setattr("onnxgrad.engine.stepper.MOST_SINGLE_RUN_VALUES", 0)
    monkeypatch.setattr(sweeps, "PIECE_SIZE", 12)
    assert_same_weights(
        trained(optimizer, 0.5, threads=2), expected_weights(lambda _: optimizer, 0.5), 1e-5
    )
    assert forms == fused


@pytest.mark.parametrize("clip_norm", [None, 0.5])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_with_large_tensors_apart_and_past_the_first_table(
    monkeypatch, optimizer, clip_norm, forms, fused
):
    monkeypatch.setattr("onnxgrad.engine.single_run._LEAST_LARGE", 12)
    monkeypatch.setattr("onnxgrad.engine.coefficients._STEPS_AHEAD", 7)
    expected = expected_weights(lambda _: optimizer, clip_norm)
    assert_same_weights(trained(optimizer, clip_norm, threads=2), expected, 1e-5)
    assert forms == {"single run", *fused}


def test_without_the_kernel_for_scaled_sums(monkeypatch, forms):
    monkeypatch.setenv("ONNXGRAD_NATIVE", "0")
    monkeypatch.setattr("onnxgrad.compile.cpu.scaled_sums._works_in_place", lambda: False)
    assert_same_weights(trained(AdamW(0.01)), expected_weights(lambda _: AdamW(0.01)), 1e-5)
    assert forms == {"single run"}


@pytest.mark.parametrize(
    ("rate", "at"),
    [
        (Schedule(0.1, 4), lambda t: 0.1 * min((t + 1) / 4, 1)),
        (Schedule(0.1, 4, "linear", 14), lambda t: 0.1 * max(min((t + 1) / 4, (14 - t) / 10), 0)),
        (Schedule(0.1, 0, "cosine", 20), lambda t: 0.05 * (1 + math.cos(math.pi * t / 20))),
        (lambda t: 0.1 / (1 + t), lambda t: 0.1 / (1 + t)),
    ],
)
def test_schedules(rate, at):
    assert_same_weights(trained(SGD(rate)), expected_weights(lambda t: SGD(at(t))), 1e-5)


@SETTINGS
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_against_pytorch(torch, optimizer, clip_norm, accumulate):
    w = {
        name: torch.tensor(array, requires_grad=True) for name, array in initializers(mlp()).items()
    }
    options = {name: value for name, value in asdict(optimizer).items() if name != "groups"}
    theirs = getattr(torch.optim, type(optimizer).__name__)(w.values(), **options)
    for seed in range(STEPS * accumulate):
        x, target = map(torch.tensor, regression(seed=seed).values())
        y = torch.tanh(x @ w["w1"] + w["b1"]) @ w["w2"] + w["b2"]
        (torch.nn.functional.mse_loss(y, target) / accumulate).backward()
        if (seed + 1) % accumulate == 0:
            torch.nn.utils.clip_grad_norm_(w.values(), clip_norm or math.inf)
            theirs.step()
            theirs.zero_grad()
    expected = {name: tensor.detach().numpy() for name, tensor in w.items()}
    assert_same_weights(trained(optimizer, clip_norm, accumulate), expected, 1e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda: SGD(-1),
        lambda: SGD(nesterov=True),
        lambda: Adam(betas=(1, 0)),
        lambda: Schedule(1, 5, "cosine"),
    ],
)
def test_impossible_settings(build):
    with pytest.raises(onnxgrad.UsageError):
        build()
