"""Product and AddRows against onnxruntime's operators and NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxgrad
from onnxgrad.compile.cpu.packed_weights import BLOCK_WEIGHTS
from onnxgrad.errors import RunError

from ...support import normal, parse
from .passes import compare, named, sessions

pytestmark = pytest.mark.usefixtures("with_products")
SIZES = st.sampled_from([4, 5, 7, 8, 16, 33, 49, 64, 100, 401])


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(SIZES, SIZES | st.sampled_from([1, 800]), SIZES, st.data())
def test_with_any_transposes_and_sum(rows, depth, columns, data):
    stack = data.draw(st.lists(st.integers(1, 3), max_size=2))
    other = data.draw(st.sampled_from([stack, [1] * len(stack), []]))
    shapes = [*stack, rows, depth], [*other, depth, columns], [*stack, rows, columns]
    orders = [data.draw(st.permutations(range(len(shape)))) for shape in shapes]
    added = data.draw(st.sampled_from([None, (), shapes[2], [columns], [rows, 1]]))
    a, b = (
        normal(*shape, seed=seed).transpose(np.argsort(order)).copy()
        for seed, (shape, order) in enumerate(zip(shapes[:2], orders, strict=False))
    )

    def build(op, a, b, c):
        y = op.Transpose(a, perm=orders[0]) @ op.Transpose(b, perm=orders[1])
        return [op.Transpose(y, perm=orders[2]) if added is None else y + c]

    threads = data.draw(st.integers(1, 3))
    used = compare(build, a, b, np.asarray(normal(*added or ())), threads=threads)
    assert used["Product"] == 1 and not used["MatMul"]


def test_attention_needs_no_transpose():
    def build(op, q, k, v):
        q, v = (op.Transpose(x, perm=[0, 2, 1, 3]) for x in (q, v))
        weights = op.Softmax(q @ op.Transpose(k, perm=[0, 2, 3, 1]), axis=-1)
        return [op.Transpose(weights @ v, perm=[0, 2, 1, 3])]

    arrays = (normal(2, 9, 3, 8, seed=seed) for seed in range(3))
    assert compare(build, *arrays) == {"Product": 2, "Chain": 1}


def test_a_product_that_is_read_twice_is_not_taken_into_its_sum():
    def build(op, a, b):
        y, z = a @ b, b @ a
        return [y + y, z + op.Gemm(a, b, a, transA=1), z]

    assert compare(build, normal(8, 8), normal(8, 8, seed=1))["Product"] == 3


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 500])
def test_any_number_of_rows_on_any_threads(rows):
    def build(op, x, w):
        return [x @ w, op.Gemm(x, x, transA=1)]

    x, w = normal(rows, 70), normal(70, 130)
    one, three = (
        sessions(build, normal(9, 70), w, threads=n, free_rows=True)[1].run(named("x", (x, w)))
        for n in (1, 3)
    )
    np.testing.assert_equal(one, three)
    np.testing.assert_allclose(one["y0"], x.astype(float) @ w, atol=1e-4)
    np.testing.assert_allclose(one["y1"], x.T.astype(float) @ x, atol=1e-3)


@pytest.mark.parametrize("block_size", [16, 32, 128])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_four_bit_weights_in_both_directions(block_size, has_zeros):
    rng, blocks, outputs = np.random.default_rng(0), 5, 77
    levels = rng.integers(0, 16, (outputs, blocks, block_size), np.uint8)
    zeros = rng.integers(0, 16, (outputs, blocks + 1), np.uint8)
    scales = rng.random((outputs, blocks), np.float32)
    w = (levels - (zeros[:, :blocks, None] * 1.0 if has_zeros else 8.0)) * scales[..., None]
    packed, points = (
        (x[..., ::2] | x[..., 1::2] << 4).reshape(outputs, -1) for x in (levels, zeros)
    )

    def build(op, x, g, w, *parts):
        stored = parts[: 2 + has_zeros]
        w = op.known_as(BLOCK_WEIGHTS, -w, *stored, bits=4, block_size=block_size)
        return [x @ w.T, g @ w]

    w = w.reshape(outputs, -1).astype(np.float32)
    used = compare(build, normal(9, w.shape[1]), normal(9, outputs), -w, packed, scales, points)
    assert used == {"Product": 2}


def test_the_gradient_of_a_lookup_adds_whole_rows():
    table = normal(3000, 48)
    model = parse("g (int64[n, 3] x) => (float[n, 3, 48] y) { y = Gather(w, x) }", w=table)
    trainer = onnxgrad.Trainer(model, lambda op, y, t: op.sum(y * t), onnxgrad.SGD(1), threads=2)
    batch = {"x": np.array([[5, -1, 5], [2999, 0, 1500]]), "target": normal(2, 3, 48)}
    assert "AddRows" in {timing.operator for timing in trainer.profile(batch)}
    trainer.step(batch)
    expected = table.copy()
    np.subtract.at(expected, batch["x"], batch["target"])
    np.testing.assert_allclose(trainer.weights["w"], expected, atol=1e-6)


def test_shapes_that_do_not_fit_are_refused():
    def build(op, a, b):
        return [op.Gemm(a, b, transA=1)]

    _, native, _ = sessions(build, normal(7, 8), normal(7, 8), free_rows=True)
    with pytest.raises(RunError, match="cannot be multiplied"):
        native.run({"x0": normal(7, 8), "x1": normal(6, 8)})
