"""What trains by default, what it is called, and what is tied."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import onnxgrad
from onnxgrad.files.reader import load
from onnxgrad.model.weights.defaults import find_weights

from ...models import initializers, language_model, noisy_mlp, tokens
from ...support import floats, normal, parse


@pytest.mark.parametrize(
    ("nodes", "name", "value", "reason"),
    [
        ("y = Add(h, C)", "val_1", np.float32(1e-5), "single number"),
        ("y = Add(h, C)", "val_1", np.triu(np.full((4, 4), -3e38, "f"), 1), "mask"),
        ("y = Mul(h, C)", "causal", np.tril(np.ones((4, 4), "f")), "zeros and ones"),
        ('y = Resize(h, "", C)', "val_1", floats(1, 2), "setting of Resize"),
        ("y = Mul(h, C)", "rotary.inv_freq", normal(4), "buffer"),
        ("a = Mul(h, C) s = Sin(a) c = Cos(a) y = Add(s, c)", "val_1", normal(4), "frequencies"),
        ("a = Sub(x, C) y = Add(a, h)", "centre", normal(4), "normalization of the input"),
        ("y = LayerNormalization(h, C)", "val_1", np.ones(4, "f"), "stand-in"),
        ("y = Neg(h)", "spare", normal(4), "not used"),
        ("y = LayerNormalization(h, C)", "norm.weight", np.ones(4, "f"), None),
        ("y = Add(h, C)", "val_1", np.zeros(4, "f"), None),
        ("y = PRelu(h, C)", "onnx::PRelu_3", floats(0.25), None),
        ("y = Mul(h, C)", "logit_scale", np.float32(2.6), None),
        ("y = Concat<axis=0>(C, h)", "cls_token", normal(1, 4), None),
    ],
)
def test_constants_are_told_from_weights(nodes, name, value, reason):
    text = f"g (float[4, 4] x) => (float[] y) {{ h = MatMul(x, w) {nodes} }}"
    model = parse(
        text.replace("C)", f'"{name}")').replace("(C", f'("{name}"'),
        w=normal(4, 4),
        **{name: value},
    )
    frozen = find_weights(load(model))[name].frozen
    assert frozen is None if reason is None else reason in frozen


def test_globs_pick_real_weights_and_exact_names_pick_anything():
    model = noisy_mlp(0)
    assert list(onnxgrad.Trainer(model, train="*").weights) == ["w1", "gain", "shift", "w2"]
    assert list(onnxgrad.Trainer(model, train=["mean", "w*"], freeze="w2").weights) == [
        "w1",
        "mean",
    ]
    for options, message in (
        ({"train": "gian"}, "nearest: 'gain'"),
        ({"train": "va*"}, "matches only constants"),
        ({"train": "on"}, "only float tensors train"),
        ({"freeze": "*"}, "nothing to train"),
    ):
        with pytest.raises(onnxgrad.UsageError, match=message):
            onnxgrad.Trainer(model, **options)


def test_anonymous_weights_answer_to_their_aliases():
    weights = find_weights(load(language_model()))
    assert (weights["val_1"].alias, weights["val_2"].alias) == (
        "layer.query.weight",
        "lm_head.weight",
    )
    assert list(onnxgrad.Trainer(language_model(), train="*.query.weight").weights) == ["val_1"]
    assert (
        onnxgrad.add_gradients(language_model(), wrt="lm_head.*").graph.output[-1].name
        == "val_2_grad"
    )


def test_a_tied_embedding_gets_both_gradients_and_stays_tied(tmp_path):
    model, start = language_model(), initializers(language_model())
    _, gradients = onnxgrad.value_and_grad(model, loss="cross_entropy")(tokens())
    for tie in (True, False):
        trainer = onnxgrad.Trainer(model, optimizer=onnxgrad.SGD(1), tie_embeddings=tie)
        trainer.step(tokens())
        trainer.save(tmp_path / "tuned.onnx")
        saved = initializers(tmp_path / "tuned.onnx")
        assert_allclose(
            start["table"] - saved["table"],
            gradients["table"] + tie * gradients["val_2"].T,
            atol=1e-6,
        )
        assert np.array_equal(saved["table"], saved["val_2"].T) == tie
    frozen = onnxgrad.Trainer(model, freeze="lm_head.weight")
    assert_array_equal(sorted(frozen.weights), ["layer.query.bias", "val_1"])


def test_weights_that_the_exporter_merged_are_parted():
    model = parse(
        """g (float[n, 4] x) => (float[n, 4] y) {
            "second.weight" = Identity("first.weight")
            h = LayerNormalization(x, "first.weight") y = LayerNormalization(h, "second.weight") }""",
        **{"first.weight": np.ones(4, "f")},
    )
    assert list(onnxgrad.Trainer(model, "mse").weight_shapes) == ["first.weight", "second.weight"]
