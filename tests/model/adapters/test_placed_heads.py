"""A head finds the features and the rows, and never reads a classifier's old scores by default."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import onnxgrad
from onnxgrad import Head, LoRA, Trainer

from ...support import normal, parse, run

CONV = "a = Transpose<perm=[0, 3, 1, 2]>(x) c = Conv(a, w)"


@pytest.mark.parametrize(
    ("inputs", "nodes", "w", "pooled"),
    [
        ("[n, 4, 4, 3]", f"{CONV} y = Transpose<perm=[0, 2, 3, 1]>(c)", (4, 3, 1, 1), (1, 2)),
        ("[n, 4, 4, 3]", f"{CONV} y = Tanh(c)", (4, 3, 1, 1), (2, 3)),
        ("[n, 3, 4]", "c = Conv(x, w) y = Relu(c)", (4, 3, 1), (2,)),
        ("[n, 4, 4, 3]", "y = MatMul(x, w)", (3, 4), (1, 2)),
        ("[n, 4, 3]", "t = Transpose<perm=[1, 0, 2]>(x) y = MatMul(t, w)", (3, 4), (0,)),
    ],
)
def test_a_head_pools_all_but_rows_and_features(tmp_path, inputs, nodes, w, pooled):
    model = parse(f"g (float{inputs} x) => (float[] y) {{ {nodes} }}", w=normal(*w))
    x = normal(2, *map(int, inputs[4:-1].split(",")))
    trainer = Trainer(model, head=Head(2))
    trainer.step((x, np.array([0, 1])))
    trainer.save(tmp_path / "tuned.onnx")
    found, weights = run(tmp_path / "tuned.onnx", x=x), trainer.weights
    expected = found["y"].mean(pooled) @ weights["head.weight"] + weights["head.bias"]
    assert_allclose(found["logits"], expected, atol=1e-5)


def classifier(tail="logits = Identity(z)", output="logits", shape="n"):
    text = f"""g (float[{shape}, 4] x) => (float[{shape}, 12] {output})
        {{ h = MatMul(x, w) z = MatMul(h, v) {tail} }}"""
    return parse(text, w=normal(4, 5), v=normal(5, 12))


@pytest.mark.parametrize("model", [classifier(), classifier("p = Softmax(z)", "p")])
def test_a_head_takes_the_place_of_old_scores(model, tmp_path):
    trainer, name = Trainer(model, head=Head(3)), model.graph.output[0].name
    trainer.export(tmp_path / "folder")
    with pytest.warns(onnxgrad.Notice, match="as exported"):
        onnxgrad.apply_state(model, tmp_path / "folder", tmp_path / "tuned.onnx")
    assert trainer.weight_shapes["head.weight"] == (5, 3)
    assert run(tmp_path / "tuned.onnx", x=normal(2, 4))[name].shape == (2, 3)
    assert Trainer(model, head=Head(3, on=name)).weight_shapes["head.weight"] == (12, 3)


def test_scores_for_each_token_are_refused():
    with pytest.raises(onnxgrad.UsageError, match=r"own scores.*replace=True.*`on`"):
        Trainer(classifier(shape="n, t"), head=Head(3))


def test_lists_of_the_old_classes_go_whatever_their_key(tmp_path):
    model, letters = classifier(), "abcdefghijk"
    kept = {"author": "a, b", "sizes": str(list(range(12))), "about": "Reads letters."}
    lists = {"dict": "\n".join(letters), "tags": str(dict(enumerate(letters))), "abc": letters}
    onnx.helper.set_model_props(model, kept | lists)
    Trainer(model, head=Head(3, replace=True)).save(tmp_path / "tuned.onnx")
    assert {e.key: e.value for e in onnx.load(tmp_path / "tuned.onnx").metadata_props} == kept


def test_a_glob_puts_no_adapter_on_an_earlier_adapter(tmp_path):
    text = "g (float[n, 4] x) => (float[n, 3] y) { w = DequantizeLinear(proj, scale) y = MatMul(x, w) }"
    model = parse(text, proj=(normal(4, 3) * 30).astype(np.int8), scale=np.float32(0.01))
    Trainer(model, lora=LoRA("*proj*", 2)).save(tmp_path / "tuned.onnx")
    assert len(Trainer(tmp_path / "tuned.onnx", lora=LoRA("*proj*", 2)).weight_shapes) == 2
