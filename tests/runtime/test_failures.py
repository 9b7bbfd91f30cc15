"""Ordinary mistakes are explained in the user's terms."""

import numpy as np
import onnx
import pytest

import onnxgrad
from onnxgrad.data.arrays import read_arrays

from ..models import mlp
from ..support import normal, parse


def decoder():
    text = """g (int64[b, l] input_ids) => (float[b, l, 20] logits) {
        shape = Shape(input_ids)  one = Constant <value_int = 1> ()  zero = Constant <value_int = 0> ()
        length = Gather(shape, one)  places = Range(zero, length, one)
        x = Gather(words, input_ids)  p = Gather(positions, places)
        h = Add(x, p)  logits = MatMul(h, out) }"""
    return parse(text, words=normal(20, 8), positions=normal(32, 8), out=normal(8, 20))


def classifier():
    text = """g (float[b, c, h, w] x, float[b, k] z) => (float[b, 3] y) {
        a = Conv(x, kernel)  f = Flatten(a)  g = Gemm(f, matrix)  y = Add(g, z) }"""
    return parse(text, kernel=normal(4, 3, 3, 3), matrix=normal(16, 3))


def encoder():
    """As BERT does, it slices a stored row of positions."""
    text = """g (int64[b, l] input_ids) => (float[b, l, 8] y) {
        shape = Shape(input_ids)  zero = Constant <value_ints = [0]> ()  one = Constant <value_ints = [1]> ()
        length = Shape <start = 1> (input_ids)  row = Slice(places, zero, length, one)
        all = Expand(row, shape)  y = Gather(positions, all) }"""
    return parse(text, places=np.arange(32)[None], positions=normal(32, 8))


def images(*shape, z=3):
    return classifier, {"x": normal(2, *shape), "z": normal(2, z)}, {"target": np.array([0, 1])}


def tokens(ids):
    return decoder, {"input_ids": np.array([ids])}, {"labels": np.full((1, len(ids)), 3)}


MISTAKES = {
    "sliced": (encoder, tokens([3] * 40)[1], {"target": np.full((1, 40), 3)}, "only 32 positions"),
    "token": (
        *tokens([99, *[3] * 24]),
        "'input_ids' holds 99, .* 'words' has only the ids 0 to 19",
    ),
    "context": (*tokens([3] * 40), "'input_ids' is 40 long, .* 'positions' has only 32 positions"),
    "size": (*images(3, 6, 6), r"'x' of shape \[2, 3, 6, 6\].* 'matrix' of shape \[16, 3\]"),
    "channels": (*images(4, 4, 3), r"'x' of shape \[2, 4, 4, 3\].* Conv node"),
    "lengths": (*images(3, 4, 4, z=5), r"'z' of shape \[2, 5\]"),
}


@pytest.mark.parametrize("call", ["step", "evaluate", "predict", "value_and_grad"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_batch_that_a_node_cannot_take_is_named(mistake, call):
    make, inputs, targets, words = MISTAKES[mistake]
    trainer = onnxgrad.Trainer(make(), "next_token" if make is decoder else "cross_entropy")
    function = getattr(trainer, call, None) or onnxgrad.value_and_grad(make())
    with pytest.raises(onnxgrad.DataError, match=words) as raised:
        function(inputs | targets if call in ("step", "evaluate") else inputs)
    assert "onnxruntime" not in str(raised.value) and raised.value.__cause__ is None


@pytest.mark.parametrize("command", ["check", "grad -o out.onnx"])
def test_a_folder_in_place_of_a_file_names_its_models(tmp_path, cli, command):
    (tmp_path / "onnx").mkdir()
    onnx.save(mlp(), tmp_path / "onnx/model.onnx")
    cli(*command.split(), tmp_path).assert_refused(r"is a folder.*model\.onnx")


def test_only_pickled_data_is_called_so(tmp_path):
    with pytest.raises(onnxgrad.DataError, match="No such file"):
        read_arrays(tmp_path / "object_detection.npz")
    ragged = np.array([[1], [1, 2]], object)
    np.savez(tmp_path / "data.npz", x=ragged)
    np.save(tmp_path / "x.npy", ragged)
    for path in (tmp_path / "data.npz", tmp_path):
        with pytest.raises(onnxgrad.DataError, match="pickled"):
            read_arrays(path)
