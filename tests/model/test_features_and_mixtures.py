"""Outputs that only look like scores, or like having their features on another axis."""

import numpy as np
import pytest

from onnxgrad import Head, Trainer

from ..support import ints, normal, parse, run
from .test_meanings import LABELS, YES, W, X, binary_log_loss, log_loss, softmax

STORED = {"w": normal(4, 6), "across": normal(5, 5), "kernel": normal(5, 5, 1), "last": ints(-1)}
STORED |= {
    name: normal(5, seed=k) ** 2 for k, name in enumerate(("gain", "bias", "mean", "spread"))
}
ACROSS_POSITIONS = [
    "y = MatMul(edges, h)",
    "y = MatMul(across, h)",
    "t = Transpose<perm=[0,2,1]>(h) m = MatMul(t, across) y = Transpose<perm=[0,2,1]>(m)",
    "y = Conv(h, kernel)",
    "y = BatchNormalization(h, gain, bias, mean, spread)",
]


def loss_of(model, loss, target):
    return Trainer(model, loss).gradients({"x": X, "target": target})[0]


@pytest.mark.parametrize("tail", ACROSS_POSITIONS)
def test_a_layer_across_positions_leaves_the_features_last(tail):
    edges = ", float[5, 5] edges" if "edges" in tail else ""
    text = f"g (float[n, 5, 4] x{edges}) => (float[n, 5, 6] y) {{ h = MatMul(x, w) {tail} }}"
    model = parse(text, **{name: x for name, x in STORED.items() if name in text})
    assert Trainer(model, head=Head(3)).weight_shapes["head.weight"] == (6, 3)


def test_layers_that_are_stacked_on_the_last_axis_are_the_classes():
    model = parse(
        """g (float[n, 4] x) => (float[n, 3, 2] y) {
            p = MatMul(x, a) q = MatMul(x, b) u = Unsqueeze(p, last) v = Unsqueeze(q, last)
            y = Concat<axis=-1>(u, v) }""",
        a=W,
        b=normal(4, 3, seed=1),
        last=ints(-1),
    )
    target = YES.astype(np.int64)
    p = np.take_along_axis(
        softmax(np.stack([X @ W, X @ normal(4, 3, seed=1)], -1)), target[..., None], -1
    )
    assert loss_of(model, "cross_entropy", target) == pytest.approx(-np.log(p).mean(), rel=1e-5)


def test_an_embedding_of_length_one_takes_a_head_on_top():
    text = "g (float[n, 4] x) => (float[n, 6] y) { z = MatMul(x, w) r = Relu(z) y = LpNormalization(r) }"
    trainer = Trainer(parse(text, w=STORED["w"]), head=Head(3))
    assert trainer.weight_shapes == {"w": (4, 6), "head.weight": (6, 3), "head.bias": (3,)}


@pytest.mark.parametrize(
    "experts", ["m = MatMul(x, v) e = Reshape(m, shape) q = Softmax(e)", "q = Softmax(v3)", ""]
)
def test_a_product_of_probabilities_holds_probabilities(experts):
    stored = {
        "w": W,
        "v": normal(4, 9),
        "shape": ints(-1, 3, 3),
        "v3": normal(3, 3),
        "one": ints(1),
    }
    text = f"""g (float[n, 4] x) => (float[n, 3] y) {{ z = MatMul(x, w) p = Softmax(z) {experts}
        u = Unsqueeze(p, one) r = MatMul(u, q) y = Squeeze(r, one) }}"""
    stored = {n: x for n, x in stored.items() if f"{n})" in text}
    model = parse(text, **stored, **({} if experts else {"q": softmax(normal(3, 3))}))
    expected = log_loss(run(model, x=X)["y"])
    assert loss_of(model, "cross_entropy", LABELS) == pytest.approx(expected, rel=1e-5)


def test_a_trained_gain_after_a_sigmoid_makes_logits():
    text = """g (float[n, 4] x) => (float[n, 3] y) {
        z = MatMul(x, w) p = Sigmoid(z) s = Mul(p, gamma) y = Add(s, beta) }"""
    model = parse(text, w=W, gamma=np.ones(3, "f"), beta=np.zeros(3, "f"))
    twice = 1 / (1 + np.exp(-1 / (1 + np.exp(-X @ W))))
    assert loss_of(model, "bce_with_logits", YES) == pytest.approx(binary_log_loss(twice), rel=1e-5)
