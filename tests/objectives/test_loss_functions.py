"""`onnxgrad.losses` against definitions in NumPy, and gradients against finite differences."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import onnxgrad
from onnxgrad import Loss, losses

from ..support import normal, numeric_gradient
from .test_named_losses import CHANCES, LABELS, SCORES, VALUES, WEIGHTS, identity, log_softmax

MASK = (VALUES > 0).astype(float)
COUNTED = LABELS != -100
HOT = np.eye(4)[LABELS * COUNTED] * COUNTED[..., None]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def check(loss, x, definition, **batch):
    values, gradients = onnxgrad.value_and_grad(identity(), loss=loss)({"x": x, **batch})
    assert_allclose(values["loss"], definition(x), rtol=1e-8)
    expected = numeric_gradient(
        lambda p: {"y": np.array(definition(p["x"]))}, {"x": x}, {"y": 1}, "x"
    )
    assert_allclose(gradients["x"], expected, atol=1e-6)


def focal_of_labels(x, weights=1):
    log_p = (log_softmax(x) * HOT).sum(-1)
    return -((1 - np.exp(log_p)) ** 1.5) * log_p * (HOT * weights).sum(-1)


def focal_of_masks(x):
    p = np.where(MASK, sigmoid(x), sigmoid(-x))
    return -np.where(MASK, 0.25, 0.75) * (1 - p) ** 2 * np.log(p)


def dice(p, t, axes):
    return 1 - (2 * (p * t).sum(axes) + 1e-5) / ((p + t).sum(axes) + 1e-5)


EACH = [
    (losses.mse, VALUES, {}, lambda x: (x - VALUES) ** 2, 24),
    (losses.l1, 0.5, {}, lambda x: abs(x - 0.5), 24),
    (losses.huber, VALUES, {"delta": 99}, lambda x: (x - VALUES) ** 2 / 2, 24),
    (losses.bce_with_logits, MASK, {}, lambda x: np.logaddexp(0, x) - x * MASK, 24),
    (
        losses.kl_div,
        CHANCES,
        {},
        lambda x: CHANCES * (np.log(CHANCES.clip(1e-300)) - log_softmax(x)),
        2,
    ),
    (
        losses.cosine,
        VALUES,
        {},
        lambda x: 1 - (x * VALUES).sum(-1) / np.sqrt((x**2).sum(-1) * (VALUES**2).sum(-1)),
        6,
    ),
    (losses.nll, LABELS, {"from_logits": False}, lambda x: -(x * HOT).sum(-1), 5),
    (losses.cross_entropy, LABELS, {}, lambda x: -(log_softmax(x) * HOT).sum(-1), 5),
    (losses.cross_entropy, CHANCES, {}, lambda x: -(log_softmax(x) * CHANCES).sum(-1), 6),
    (
        losses.focal,
        LABELS,
        {"gamma": 1.5, "class_weights": WEIGHTS},
        lambda x: focal_of_labels(x, WEIGHTS),
        (HOT * WEIGHTS).sum(),
    ),
    (losses.focal, MASK, {"alpha": 0.25}, focal_of_masks, 24),
    (losses.dice, MASK, {}, lambda x: dice(sigmoid(x), MASK, (1, 2)), 2),
    (
        losses.dice,
        LABELS,
        {},
        lambda x: dice(np.exp(log_softmax(x)) * COUNTED[..., None], HOT, 1),
        8,
    ),
]


@pytest.mark.parametrize(("function", "target", "options", "each", "count"), EACH)
def test_every_reduction(function, target, options, each, count):
    seed = normal(*each(SCORES).shape, seed=2, dtype=float)
    check(
        lambda op, y: (function(y, target, reduction="none", **options) * seed).sum(),
        SCORES,
        lambda x: (each(x) * seed).sum(),
    )
    check(
        lambda op, y: function(y, target, reduction="sum", **options),
        SCORES,
        lambda x: each(x).sum(),
    )
    check(lambda op, y: function(y, target, **options), SCORES, lambda x: each(x).sum() / count)


def test_dice_and_focal_by_name():
    check("dice", SCORES, lambda x: dice(sigmoid(x), MASK, (1, 2)).mean(), target=MASK)
    check(Loss("focal", gamma=1.5), SCORES, lambda x: focal_of_labels(x).sum() / 5, target=LABELS)
    check(
        Loss("focal", labels=False, alpha=0.25),
        SCORES,
        lambda x: focal_of_masks(x).mean(),
        target=MASK,
    )
    check(
        lambda op, y: losses.dice(op.Sigmoid(y), MASK),
        SCORES,
        lambda x: dice(sigmoid(x), MASK, (1, 2)).mean(),
    )


def by_enumeration(log_p, target, blank=0):
    """The chance of every path that gives the target, once repeats and blanks are removed."""
    paths = itertools.product(range(log_p.shape[1]), repeat=len(log_p))
    right = [p for p in paths if [k for k, _ in itertools.groupby(p) if k != blank] == list(target)]
    return -np.logaddexp.reduce([log_p[range(len(p)), p].sum() for p in right])


SOUND = normal(3, 4, 3, dtype=float)


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("blank", [0, 2])
def test_ctc(blank, joined):
    texts, frames = [[1, 1], [], [1, 2 - blank, 1]], [4, 2, 3]
    targets = (
        [k for text in texts for k in text]
        if joined
        else [[*t, *[-7] * (3 - len(t))] for t in texts]
    )

    def each(x):
        return [
            by_enumeration(row[:n], t, blank) for row, n, t in zip(x, frames, texts, strict=True)
        ]

    arguments = targets, frames, [2, 0, 3], blank
    check(
        lambda op, y: losses.ctc(y, *arguments, from_logits=False),
        SOUND,
        lambda x: np.mean(np.divide(each(x), [2, 1, 3])),
    )
    check(
        lambda op, y: losses.ctc(y, *arguments, reduction="none")[0],
        SOUND,
        lambda x: each(log_softmax(x))[0],
    )


def test_ctc_by_name_takes_logits_and_padding():
    def definition(x, frames=(4, 4, 4)):
        rows = zip(log_softmax(x), frames, ([2], [1, 2], [1, 1]), strict=True)
        return np.mean([by_enumeration(row[:n], text) / len(text) for row, n, text in rows])

    target = [[2, -100], [1, 2], [1, 1]]
    check("ctc", SOUND, definition, target=target)
    check(
        Loss("ctc", input_lengths="frames"),
        SOUND,
        lambda x: definition(x, (1, 4, 3)),
        target=target,
        frames=[1, 4, 3],
    )


def test_a_target_too_long_for_its_input():
    function = onnxgrad.value_and_grad(identity(), loss="ctc")
    assert function({"x": SOUND[:1], "target": [[1, 1, 1]]})[0]["loss"] == np.inf
    expected = lambda x: by_enumeration(log_softmax(x[1]), [2]) / 2  # noqa: E731
    check(Loss("ctc", zero_infinity=True), SOUND[:2], expected, target=[[1, 1, 1], [2, -100, -100]])


@pytest.mark.parametrize(
    ("loss", "target", "message"),
    [
        ("ctc", [[0], [1]], "holds the blank"),
        ("ctc", [[4], [1]], "not a class"),
        ("ctc", [[-100, 1], [1, 1]], "not a class"),
        (
            lambda op, y, t: losses.ctc(y, [[1], [1]], [3, 4], [1, 1]),
            VALUES,
            "past the last time step",
        ),
        (lambda op, y, t: losses.ctc(y, [[1], [1]], [3], [1, 1]), VALUES, "for each row"),
        ("bce_with_logits", MASK * 255, "from 0 to 1"),
        ("dice", MASK * 255, "from 0 to 1"),
        ("kl_div", log_softmax(VALUES), "cannot be negative"),
        ("focal", np.full((2, 3), 4), "neither a class"),
        (Loss("dice", labels=True), np.full((2, 3), 4), "neither a class"),
        ("mse", VALUES.reshape(2, 4, 3), "does not have the shape"),
        (lambda op, y, t: losses.mse(y, t, reduction="max"), VALUES, "reduction is"),
    ],
)
def test_what_would_train_wrongly_is_refused(loss, target, message):
    with pytest.raises(onnxgrad.Error, match=message):
        onnxgrad.value_and_grad(identity(), loss=loss)({"x": SCORES, "target": target})


@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.nll])
def test_a_functions_own_probabilities_are_read_as_such(loss):
    check(
        lambda op, y: loss(op.Softmax(y)[:, ::-1], LABELS),
        SCORES,
        lambda x: -(log_softmax(x)[:, ::-1] * HOT).sum() / 5,
    )
