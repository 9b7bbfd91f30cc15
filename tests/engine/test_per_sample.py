"""Per-sample gradients, against finite differences of each row's loss on plain onnxruntime."""

import warnings

import numpy as np
import onnx
import pytest

from onnxgrad import DataError, LoRA, Loss, Notice, Trainer, UsageError, losses

from ..models import (
    assert_same_weights,
    classification,
    initializers,
    language_model,
    mlp,
    mlp_loss_and_gradients,
    noisy_mlp,
    regression,
    tokens,
)
from ..support import assert_close, normal, parse, run, skip_on_old_runtime


def net(inputs, text, **shapes):
    weights = {name: normal(*shape, seed=len(name)) / 2 + 0.1 for name, shape in shapes.items()}
    return parse(
        f"g ({inputs} x) => (float y) {{ {text} }}", 23 if "RMS" in text else 21, **weights
    )


def const(name, *values):
    return f"{name} = Constant<value_ints={list(values)}>()"


IMAGE, TEXT = "float[n, 4, 5, 5]", "float[n, 3, 4]"
NETS = {
    "gemm": net(
        "float[n, 4]",
        "a = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, b) y = Tanh(a)",
        w=(3, 4),
        b=(3,),
    ),
    "weight first": net(
        "float[n, 4]", "a = Gemm<transA=1, transB=1>(w, x) y = Transpose(a)", w=(4, 3)
    ),
    "matrix first": net(TEXT, "y = MatMul(w, x)", w=(2, 3)),
    "vector": net(TEXT, "y = MatMul(x, w)", w=(4,)),
    "shared": net(TEXT, "a = MatMul(x, w) h = Tanh(a) t = Transpose(w) y = MatMul(h, t)", w=(4, 2)),
    "rows inside": net(
        TEXT,
        "t = Transpose<perm=[1, 0, 2]>(x) a = MatMul(t, w) s = Add(a, b) y = Transpose<perm=[1, 0, 2]>(s)",
        w=(4, 2),
        b=(2,),
    ),
    "conv": net(
        IMAGE,
        "a = Conv<pads=[1, 0, 1, 2], strides=[2, 1]>(x, w, b) h = Tanh(a) y = Conv(h, v)",
        w=(3, 4, 3, 2),
        b=(3,),
        v=(2, 3, 1, 1),
    ),
    "grouped": net(
        IMAGE,
        'a = Conv<group=2, dilations=[2, 1]>(x, w) y = Conv<group=6, auto_pad="SAME_UPPER">(a, v)',
        w=(6, 2, 2, 2),
        v=(6, 1, 3, 3),
    ),
    "transposed": net(
        IMAGE, "y = ConvTranspose<strides=[2, 2], group=2>(x, w, b)", w=(4, 1, 3, 3), b=(2,)
    ),
    "frames": net(
        "float[n, 2, 3, 6]",
        f"{const('s', -1, 3, 6)} {const('t', -1, 2, 2, 4)} f = Reshape(x, s) c = Conv(f, w) y = Reshape(c, t)",
        w=(2, 3, 3),
    ),
    "layer norm": net(
        TEXT,
        "a = LayerNormalization(x, w, b) y = RMSNormalization<axis=1>(a, v)",
        w=(4,),
        b=(4,),
        v=(3, 4),
    ),
    "image norms": net(
        IMAGE,
        "a = InstanceNormalization(x, w, b) h = Tanh(a) y = GroupNormalization<num_groups=2>(h, gain, bias)",
        w=(4,),
        b=(4,),
        gain=(4,),
        bias=(4,),
    ),
    "standardized": net(
        IMAGE, "a = MeanVarianceNormalization<axes=[2, 3]>(x) y = Mul(a, w)", w=(4, 1, 1)
    ),
    "batch norm": net(
        IMAGE,
        "v = Abs(var) y = BatchNormalization(x, w, b, mean, v)",
        w=(4,),
        b=(4,),
        mean=(4,),
        var=(4,),
    ),
    "elementwise": net(
        TEXT, "a = Mul(x, w) p = PRelu(a, slope) y = Sub(b, p)", w=(3, 1), slope=(4,), b=(1, 3, 4)
    ),
    "embedding": net(
        "int64[n, 3]",
        f"e = Gather(w, x) {const('s', 0)} {const('t', 3)} p = Slice(v, s, t) y = Add(e, p)",
        w=(4, 2),
        v=(6, 2),
    ),
    "class token": net(
        TEXT,
        f"n = Shape<end=1>(x) {const('o', 1, 1)} s = Concat<axis=0>(n, o)"
        " c = Expand(w, s) j = Concat<axis=1>(c, x) y = Softmax<axis=1>(j)",
        w=(1, 1, 4),
    ),
    "token types": net(
        TEXT,
        "s = Shape<end=2>(x) i = ConstantOfShape<value=int64[1] {1}>(s)"
        " e = Gather(w, i) m = Mul(e, gain) y = Add(x, m)",
        w=(2, 4),
        gain=(4,),
    ),
    "weight norm": net(
        TEXT,
        "n = LpNormalization<axis=0>(w) m = Mul(n, gain) y = MatMul(x, m)",
        w=(4, 2),
        gain=(2,),
    ),
    "einsum": net(TEXT, 'y = Einsum<equation="nti,oi->nto">(x, w)', w=(2, 4)),
}


def moved(model, direction, by):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in copy.graph.initializer:
        value = onnx.numpy_helper.to_array(tensor) + by * direction.get(tensor.name, 0)
        tensor.CopyFrom(onnx.numpy_helper.from_array(value.astype(np.float32), tensor.name))
    return copy


def check(model, x, **options):
    model.graph.output[0].type.tensor_type.ClearField("shape")
    target = normal(*run(model, x=x)["y"].shape)

    def each_loss(model):
        return ((run(model, x=x)["y"].astype(float) - target) ** 2).reshape(len(x), -1).mean(1)

    names = [name for name in initializers(model) if name not in ("mean", "var")]
    found, gradients = Trainer(model, "mse", train=names, **options).gradients(
        {"x": x, "target": target}, per_sample=True
    )
    assert_close(found, each_loss(model), 1e-5)
    for name in names:
        direction = {name: normal(*initializers(model)[name].shape, seed=7)}
        above, below = (each_loss(moved(model, direction, by)) for by in (1e-3, -1e-3))
        slopes = (gradients[name] * direction[name]).reshape(len(x), -1).sum(1)
        assert_close(slopes, (above - below) / 2e-3, 3e-3, name, floor=0.1)


@pytest.fixture
def batched():
    """Taking one row at a time comes with a notice."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*one row at a time")
        yield


@pytest.mark.parametrize("rows", [3, 4])
@pytest.mark.parametrize("name", NETS)
def test_layers_in_one_pass(name, rows, provider, batched):
    model = NETS[name]
    skip_on_old_runtime(model.opset_import[0].version > 21, "it lacks opset 23")
    of = model.graph.input[0].type.tensor_type
    x = normal(rows, *(dim.dim_value for dim in of.shape.dim[1:]))
    check(
        model,
        (x * 3).astype(np.int64) % 8 - 4 if of.elem_type == onnx.TensorProto.INT64 else x,
        provider=provider,
    )


def test_other_layers_take_one_row_at_a_time():
    text = "t = Transpose<perm=[1, 0, 2]>(x) s, h = GRU<hidden_size=2>(t, w, v) y = Transpose<perm=[1, 0, 2]>(h)"
    with pytest.warns(Notice, match="one row at a time"):
        check(net(TEXT, text, w=(1, 6, 4), v=(1, 6, 2)), normal(3, 3, 4))


def by_hand(batch):
    rows = zip(batch["x"][:, None], batch["target"][:, None], strict=True)
    each = [mlp_loss_and_gradients(initializers(mlp()), *row) for row in rows]
    return np.array([loss for loss, _ in each]), {
        name: np.stack([g[name] for _, g in each]) for name in each[0][1]
    }


@pytest.mark.parametrize("size", ["n", 1, 3])
def test_any_number_of_rows(size, batched):
    trainer = Trainer(mlp(size), "mse")
    for rows in (5, 7, 2, 1, 40):
        found, gradients = trainer.gradients(regression(rows), per_sample=True)
        assert_close(found, by_hand(regression(rows))[0], 1e-5)
        assert_same_weights(gradients, by_hand(regression(rows))[1], 1e-5)


def test_an_objective_with_a_sum_a_penalty_and_a_metric_of_all_rows(batched):
    def objective(op, model, batch):
        y = model(batch["x"])["y"]
        loss = (
            losses.mse(y, batch["target"], reduction="sum") / 3 + (model.weights["b2"] ** 2).sum()
        )
        return {"loss": loss, "top": y.max()}

    found, gradients = Trainer(mlp(), objective=objective).gradients(regression(), per_sample=True)
    (loss, expected), bias = by_hand(regression()), initializers(mlp())["b2"]
    assert_close(found, loss + (bias**2).sum(), 1e-5)
    assert_same_weights(gradients, expected | {"b2": expected["b2"] + 2 * bias}, 1e-5)


@pytest.mark.parametrize("options", [{}, {"lora": LoRA("val_1", 2), "train": "table"}])
def test_each_row_is_a_mean_over_its_own_labels(options, batched):
    batch = tokens()
    batch["target"] = np.where(batch["attention_mask"], batch["target"], -100)
    batch["target"][1] = -100
    loss = Loss("cross_entropy", class_weights=[1, 2, 3, 4, 5, 6, 7])
    trainer = Trainer(language_model(), loss, **options)
    trainer.step(batch)
    found, gradients = trainer.gradients(batch, per_sample=True)
    for row in range(4):
        loss, alone = trainer.gradients({name: x[row : row + 1] for name, x in batch.items()})
        assert found[row] == pytest.approx(loss, 1e-5)
        assert_same_weights({name: g[row] for name, g in gradients.items()}, alone, 1e-5)


def test_the_rows_have_the_dropout_masks_of_the_step(batched):
    model = noisy_mlp()
    model.graph.node[1].CopyFrom(onnx.helper.make_node("Identity", ["a"], ["b"]))
    trainer, batch = Trainer(model), classification()
    means = {name: g.mean(0) for name, g in trainer.gradients(batch, per_sample=True)[1].items()}
    assert_same_weights(means, trainer.gradients(batch)[1], 1e-5)


def test_rows_that_interact_are_refused():
    with pytest.raises(UsageError, match="BatchNormalization"):
        Trainer(noisy_mlp()).gradients(classification(), per_sample=True)

    def contrastive(op, model, batch):
        y = model(batch["x"])["y"]
        return losses.cross_entropy(y @ y.T, op.Range(0, op.dim(y, 0), 1))

    with pytest.raises(UsageError, match="rows of a batch meet in the MatMul"):
        Trainer(mlp(), objective=contrastive).gradients({"x": normal(4, 4)}, per_sample=True)


def test_sample_weights_and_too_many_rows_are_refused(monkeypatch):
    trainer = Trainer(mlp(), "mse")
    with pytest.raises(UsageError, match="sample_weight"):
        trainer.gradients(regression() | {"sample_weight": np.ones(8)}, per_sample=True)
    assert_same_weights(
        trainer.gradients(regression(), per_sample=True)[1], by_hand(regression())[1], 1e-5
    )
    monkeypatch.setattr("onnxgrad.engine.per_sample.MOST_BYTES", 1000)
    with pytest.raises(DataError, match="past the limit"):
        trainer.gradients(regression(), per_sample=True)


def test_an_objective_on_a_model_of_fixed_batch_size(batched):
    def objective(op, model, batch):
        return losses.mse(model(batch["x"])["y"], batch["target"])

    gradients = Trainer(mlp(8), objective=objective).gradients(regression(), per_sample=True)[1]
    assert_same_weights(gradients, by_hand(regression())[1], 1e-5)
