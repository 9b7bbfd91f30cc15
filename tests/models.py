"""Small models and data for the training tests."""

from pathlib import Path

import numpy as np
import onnx

from onnxgrad import Trainer, losses

from .support import normal, parse

DIGITS = Path(__file__).parent.parent / "models" / "digits.onnx"


def mlp(batch="n", dtype=np.float32, hidden=5):
    kind = {np.float16: "float16", np.float32: "float", np.float64: "double"}[dtype]
    return parse(
        f"""mlp ({kind}[{batch}, 4] x) => ({kind}[{batch}, 3] y) {{
            a = Gemm(x, w1, b1) h = Tanh(a) p = MatMul(h, w2) y = Add(p, b2)
        }}""",
        w1=normal(4, hidden, dtype=dtype) / 2,
        b1=normal(hidden, dtype=dtype),
        w2=normal(hidden, 3, dtype=dtype) / hidden,
        b2=normal(3, dtype=dtype),
    )


def mlp_loss_and_gradients(weights, x, target):
    """The mean squared error of `mlp`, differentiated by hand in float64."""
    w1, b1, w2, b2 = (weights[name].astype(float) for name in ("w1", "b1", "w2", "b2"))
    h = np.tanh(x @ w1 + b1)
    error = h @ w2 + b2 - target
    dy = 2 * error / error.size
    da = dy @ w2.T * (1 - h * h)
    return (error**2).mean(), {"w1": x.T @ da, "b1": da.sum(0), "w2": h.T @ dy, "b2": dy.sum(0)}


def regression(rows=8, seed=0):
    return {"x": normal(rows, 4, seed=seed), "target": normal(rows, 3, seed=seed)}


def classification(rows=8, seed=0):
    x = normal(rows, 4, seed=seed)
    return {"x": x, "target": x[:, :3].argmax(1)}


def noisy_mlp(training=1):
    """With Dropout and BatchNormalization, exported in either mode."""
    return parse(
        f"""net (float[n, 4] x) => (float[n, 3] y) {{
            a = MatMul(x, w1)
            b{", m2, v2" * training} = BatchNormalization<training_mode={training}>(a, gain, shift, mean, var)
            ratio = Constant<value_float=0.25>() on = Constant<value=bool {{{training}}}>()
            h = Dropout(b, ratio, on) y = MatMul(h, w2)
        }}""",
        w1=normal(4, 6),
        gain=normal(6) / 4 + 1,
        shift=normal(6, seed=1),
        mean=normal(6, seed=2),
        var=normal(6, seed=3) ** 2 + 0.5,
        w2=normal(6, 3),
    )


def dropping_mlp():
    """With Dropout alone, so that its batches can be accumulated."""
    return parse(
        """net (float[n, 4] x) => (float[n, 3] y) {
            a = MatMul(x, w1) ratio = Constant<value_float=0.25>() on = Constant<value=bool {1}>()
            h = Dropout(a, ratio, on) y = MatMul(h, w2)
        }""",
        w1=normal(4, 6),
        w2=normal(6, 3),
    )


def language_model(opset=21):
    """A tied embedding, stored twice as PyTorch's exporters do."""
    table = normal(7, 4)
    model = parse(
        """lm (int64[n, t] ids, int64[n, t] attention_mask) => (float[n, t, 7] scores) {
            e = Gather(table, ids) q = MatMul(e, val_1) b = Add(q, "layer.query.bias") h = Tanh(b)
            scores = MatMul(h, val_2)
        }""",
        opset,
        table=table,
        val_1=normal(4, 4),
        val_2=table.T.copy(),
        **{"layer.query.bias": normal(4)},
    )
    model.graph.node[-1].name = "/lm_head/MatMul"
    return model


def tokens(rows=4, length=5):
    ids = np.random.default_rng(0).integers(7, size=(rows, length))
    mask = np.arange(length) <= np.arange(rows)[:, None]
    return {"ids": ids, "attention_mask": mask.astype(np.int64), "target": (ids + 1) % 7}


def with_unknown_words():
    """A trainer and a batch. Its objective takes ids that the model itself does not."""

    def objective(op, model, batch):
        ids = op.Where(batch["ids"] < 7, batch["ids"], 0)
        return losses.cross_entropy(model(ids, batch["attention_mask"])["scores"], batch["target"])

    return Trainer(language_model(), objective=objective), tokens() | {
        "ids": tokens()["ids"] * 0 + 7
    }


def initializers(model):
    model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def saved_weights(trainer, folder):
    trainer.save(folder / "saved.onnx")
    return initializers(folder / "saved.onnx")


def assert_same_weights(got, expected, atol=0.0):
    assert got.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(got[name], array, rtol=0, atol=atol, err_msg=name)
