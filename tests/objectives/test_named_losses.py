"""Each loss against its definition in NumPy, and its gradient against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import onnxgrad
from onnxgrad import Loss

from ..support import normal, numeric_gradient, parse

SCORES = normal(2, 3, 4, dtype=float) * 2
VALUES = normal(2, 3, 4, seed=1, dtype=float)
LABELS = np.array([[0, 3, -100], [1, 1, 2]])
WEIGHTS = [0.5, 2.0, 1.0, 3.0]
CHANCES = np.maximum(VALUES, 0) / np.maximum(VALUES, 0).sum(-1, keepdims=True).clip(1e-9)


def identity(kind="double"):
    return parse(f"g ({kind}[a, b, c] x) => ({kind}[a, b, c] y) {{ y = Identity(x) }}")


def log_softmax(x):
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


def nll(log_p, labels, weights=None, smoothing=0):
    weights = weights or [1] * log_p.shape[-1]
    rows, labels, weights = log_p[labels != -100], labels[labels != -100], np.array(weights)
    picked = rows[np.arange(len(rows)), labels] * weights[labels]
    return (
        -((1 - smoothing) * picked.sum() + smoothing / 4 * (rows * weights).sum())
        / weights[labels].sum()
    )


def bce(x, t, positive=1):
    return (np.array(positive) * t * np.logaddexp(0, -x) + (1 - t) * np.logaddexp(0, x)).mean()


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


DEFINITIONS = [
    ("mse", VALUES, lambda x, t: ((x - t) ** 2).mean()),
    ("l1", VALUES, lambda x, t: abs(x - t).mean()),
    (
        Loss("huber", delta=0.7),
        VALUES,
        lambda x, t: np.where(abs(x - t) < 0.7, (x - t) ** 2 / 2, 0.7 * (abs(x - t) - 0.35)).mean(),
    ),
    ("bce_with_logits", CHANCES, bce),
    (Loss("bce_with_logits", class_weights=WEIGHTS), CHANCES, lambda x, t: bce(x, t, WEIGHTS)),
    ("cosine", VALUES, lambda x, t: 1 - (unit(x) * unit(t)).sum(-1).mean()),
    ("kl_div", CHANCES, lambda x, t: (t * (np.log(t.clip(1e-300)) - log_softmax(x))).sum() / 2),
    ("nll", LABELS, lambda x, t: nll(log_softmax(x), t)),
    (
        Loss("nll", class_weights=WEIGHTS, from_logits=False),
        LABELS,
        lambda x, t: nll(x, t, WEIGHTS),
    ),
    ("cross_entropy", LABELS, lambda x, t: nll(log_softmax(x), t)),
    (
        Loss("cross_entropy", class_weights=WEIGHTS, label_smoothing=0.2),
        LABELS,
        lambda x, t: nll(log_softmax(x), t, WEIGHTS, 0.2),
    ),
    (
        Loss("cross_entropy", class_axis=1, ignore_index=1),
        np.array([[0, 1, 2, 2], [1, 0, 0, 2]]),
        lambda x, t: nll(log_softmax(x.swapaxes(1, 2)), np.where(t == 1, -100, t)),
    ),
    (
        Loss("cross_entropy", labels=False),
        CHANCES,
        lambda x, t: -(t * log_softmax(x)).sum(-1).mean(),
    ),
    ([Loss("mse", weight=2), "l1"], VALUES, lambda x, t: (2 * (x - t) ** 2 + abs(x - t)).mean()),
    (
        lambda op, y, t: op.Log(1 + (y - t) * (y - t)),
        VALUES,
        lambda x, t: np.log1p((x - t) ** 2).mean(),
    ),
]


@pytest.mark.parametrize(("loss", "target", "definition"), DEFINITIONS)
def test_value_and_gradient(loss, target, definition):
    values, gradients = onnxgrad.value_and_grad(identity(), loss=loss)(
        {"x": SCORES, "target": target}
    )

    def reference(point):
        return {"loss": np.array(definition(point["x"], target))}

    assert_allclose(values["loss"], definition(SCORES, target), rtol=1e-9)
    assert_allclose(
        gradients["x"], numeric_gradient(reference, {"x": SCORES}, {"loss": 1}, "x"), atol=1e-7
    )


@pytest.mark.parametrize(
    ("loss", "target", "name", "options"),
    [
        ("mse", VALUES, "mse_loss", {}),
        ("l1", VALUES, "l1_loss", {}),
        (Loss("huber", delta=0.7), VALUES, "huber_loss", {"delta": 0.7}),
        ("bce_with_logits", CHANCES, "binary_cross_entropy_with_logits", {}),
        ("cosine", VALUES, "cosine_similarity", {"dim": -1}),
        (Loss("kl_div", from_logits=False), CHANCES, "kl_div", {"reduction": "batchmean"}),
        (
            Loss("nll", class_weights=WEIGHTS, from_logits=False),
            LABELS,
            "nll_loss",
            {"weight": WEIGHTS},
        ),
        (
            Loss("cross_entropy", class_weights=WEIGHTS, label_smoothing=0.2),
            LABELS,
            "cross_entropy",
            {"weight": WEIGHTS, "label_smoothing": 0.2},
        ),
    ],
)
def test_against_pytorch(torch, loss, target, name, options):
    x = torch.tensor(SCORES, requires_grad=True)
    options = {k: torch.tensor(v).double() if k == "weight" else v for k, v in options.items()}
    scores = x.movedim(-1, 1) if target is LABELS else x
    theirs = getattr(torch.nn.functional, name)(scores, torch.tensor(target), **options)
    theirs = 1 - theirs.mean() if loss == "cosine" else theirs
    theirs.backward()
    values, gradients = onnxgrad.value_and_grad(identity(), loss=loss)(
        {"x": SCORES, "target": target}
    )
    assert_allclose(values["loss"], theirs.item(), rtol=1e-9)
    assert_allclose(gradients["x"], x.grad, atol=1e-9)


@pytest.mark.parametrize(
    ("loss", "x", "target", "value", "gradient"),
    [
        ("cross_entropy", [1e4, -1e4], 1, 2e4, [1, -1]),
        ("cross_entropy", [0, -np.inf], 0, 0, [0, 0]),
        ("cross_entropy", [1, 2], -100, 0, [0, 0]),
        ("bce_with_logits", [1e4, -1e4], [0, 0], 5e3, [0.5, 0]),
        ("bce_with_logits", [0, 0], [0, 1], np.log(2), [0.25, -0.25]),
        (Loss("kl_div", from_logits=False), [0, -np.inf], [1, 0], 0, [-1, 0]),
        ("cosine", [0, 0], [0, 0], 1, [0, 0]),
    ],
)
def test_extremes(loss, x, target, value, gradient):
    function = onnxgrad.value_and_grad(identity("float"), loss=loss)
    values, gradients = function({"x": [[x]], "target": [[target]]})
    assert_allclose(values["loss"], value, rtol=1e-6)
    assert_allclose(gradients["x"], [[gradient]], atol=1e-6)


def test_a_target_never_broadcasts_and_a_label_never_wraps():
    for loss, target in (("mse", VALUES[:1]), ("cross_entropy", np.full((2, 3), -1))):
        with pytest.raises(onnxgrad.Error):
            onnxgrad.value_and_grad(identity(), loss=loss)({"x": SCORES, "target": target})


def test_an_option_that_would_be_ignored_is_refused():
    with pytest.raises(onnxgrad.UsageError, match="label_smoothing applies only"):
        Loss("mse", label_smoothing=0.1)
