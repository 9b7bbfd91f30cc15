"""predict.onnx, the manifest's description of a batch, and shared weights."""

import json
import zlib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import load_file, save_file

import onnxgrad
from onnxgrad import SGD, AdamW, Head, LoRA, Trainer, losses

from ..loop.by_numpy import Reference
from ..models import (
    assert_same_weights,
    classification,
    language_model,
    mlp,
    noisy_mlp,
    regression,
    tokens,
)
from ..support import floats, normal, parse, run, run_folder

GRAPHS = ("train.onnx", "eval.onnx", "predict.onnx")


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def predicted(folder, state, **inputs):
    return run(
        folder / "predict.onnx", **inputs, **{n: state[n] for n in manifest_of(folder)["weights"]}
    )


@pytest.mark.parametrize(
    "model, batch, options",
    [
        (noisy_mlp(), classification(), {}),
        (
            mlp(dtype=np.float16),
            regression() | {"x": normal(8, 4, dtype=np.float16)},
            {"loss": "mse"},
        ),
        (
            language_model(),
            tokens() | {"target": np.arange(4) % 2},
            {"head": Head(2, "h"), "lora": LoRA("val_1")},
        ),
    ],
    ids=["noise", "float16", "adapted"],
)
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.filterwarnings("ignore::onnxgrad.Notice")
def test_predict_answers_as_the_applied_model_does(model, batch, options, shared, tmp_path):
    trainer = Trainer(model, optimizer=AdamW(0.05), **options)
    trainer.export(tmp_path, shared_weights=shared)
    onnx.checker.check_model(tmp_path / "predict.onnx", full_check=True)
    found, state = run_folder(tmp_path, [batch] * 3)
    np.testing.assert_allclose(found, [trainer.step(batch) for _ in range(3)], rtol=1e-4)
    trainer.save(tmp_path / "saved.onnx", inference=True)
    inputs = {name: batch[name] for name in manifest_of(tmp_path)["predict"]["inputs"]}
    got, expected = predicted(tmp_path, state, **inputs), run(tmp_path / "saved.onnx", **inputs)
    assert "target" not in inputs
    assert list(got) == list(expected) == manifest_of(tmp_path)["predict"]["outputs"]
    for name, y in expected.items():
        assert got[name].dtype == y.dtype
        np.testing.assert_allclose(got[name], y, atol=1e-2 if y.dtype == np.float16 else 1e-4)


def test_predict_runs_each_model_of_a_dict(tmp_path):
    def objective(op, models, batch):
        a, b = (models[key](batch["x"])["y"] for key in "ab")
        return losses.mse(a, b) + models["c"](batch["x"][:, :2])["y"].mean()

    narrow = parse("g (float[n, 2] x) => (float[n, 1] y) { y = MatMul(x, w) }", w=normal(2, 1))
    models, x = {"a": mlp(), "b": mlp(hidden=2)}, normal(3, 4)
    Trainer(models | {"c": narrow}, objective=objective, freeze="b/*").export(tmp_path, {"x": x})
    got = predicted(
        tmp_path, load_file(tmp_path / "state.safetensors"), **{"a/x": x, "b/x": x, "c/x": x[:, :2]}
    )
    for key, model in models.items():
        np.testing.assert_allclose(got[f"{key}/y"], run(model, x=x)["y"], atol=1e-6)
    assert got["c/y"].shape == (3, 1)


def test_the_manifest_describes_the_batch(tmp_path):
    Trainer(language_model()).export(tmp_path)
    manifest = manifest_of(tmp_path)
    assert manifest["inputs"] == {
        name: {"dtype": "int64", "shape": ["n", "t"]} for name in manifest["batch"]
    }
    assert manifest["limits"] == {
        "ids": {"least": -7, "most": 6},
        "target": {"least": 0, "most": 6, "ignored": -100},
    }
    Trainer(mlp("?"), "mse").export(tmp_path)
    assert manifest_of(tmp_path)["inputs"]["x"] == {"dtype": "float32", "shape": ["x_0", 4]}


def test_the_gradient_norm_shows_what_a_finite_loss_hides(tmp_path):
    model = parse("g (float[n] x) => (float[n] y) { p = Mul(x, w) y = Sqrt(p) }", w=floats(4))
    Trainer(model, "y", train="w").export(tmp_path)
    state = load_file(tmp_path / "state.safetensors")
    sound, spoilt = (run(tmp_path / "train.onnx", x=floats(x), **state) for x in (1, 0))
    norm = manifest_of(tmp_path)["gradient_norm"]
    assert sound[norm] == pytest.approx(0.25) and spoilt["loss"] == 0 and np.isnan(spoilt[norm])


def test_the_gradient_norm_holds_no_large_gradient_past_its_update(tmp_path):
    a, b, x = normal(256, 256, seed=1) / 16, normal(256, 256, seed=2) / 16, normal(2, 256)
    text = "g (float[n, 256] x) => (float y) { h = MatMul(x, a) p = MatMul(h, b) y = ReduceSum<keepdims=0>(p) }"
    Trainer(parse(text, a=a, b=b), "y", SGD(0.1)).export(tmp_path / "folder")
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(tmp_path / "folder/train.onnx", options)
    feeds = load_file(tmp_path / "folder/state.safetensors") | {"x": x}
    (norm,) = session.run([manifest_of(tmp_path / "folder")["gradient_norm"]], feeds)
    ones = np.ones((2, 256))
    assert norm == pytest.approx(np.linalg.norm([x.T @ ones @ b.T, (x @ a).T @ ones]), rel=1e-4)

    events = json.loads(Path(session.end_profiling()).read_text())
    ran = [event["args"]["op_name"] for event in events if event["cat"] == "Node"]
    norm_then_update = ["ReduceSumSquare", "Sub"]
    assert [name for name in ran if name in norm_then_update] == norm_then_update * 2


def test_nodes_with_faulty_kernels_or_unchecked_indices_are_listed_for_webgpu(tmp_path):
    model = parse(
        """g (int64[n] ids) => (float[n, 4] y) {
            a = Gather(words, ids) half = Div(ids, two) b = Gather(places, half)
            s = Add(a, b) y = LayerNormalization(s, gain) }""",
        words=normal(9, 4),
        places=normal(3, 4),
        gain=normal(4),
        two=np.int64(2),
    )
    Trainer(model, "mse").export(tmp_path)
    for file, names in manifest_of(tmp_path)["webgpu_cpu_nodes"].items():
        nodes = onnx.load(tmp_path / file).graph.node
        assert set(names) <= {node.name for node in nodes}
        listed = {(node.op_type, node.input[0]) for node in nodes if node.name in names}
        assert ("Gather", "places") in listed and ("Gather", "words") not in listed
        assert all(node.name in names for node in nodes if node.op_type == "LayerNormalization")


def test_indices_from_the_batch_into_a_computed_value_are_kept_off_webgpu(tmp_path):
    model = parse(
        "g (float[n, 4] x, int64[e] edges) => (float[e, 3] y) { h = MatMul(x, w) y = Gather(h, edges) }",
        w=normal(4, 3),
    )
    Trainer(model, "mse").export(tmp_path)
    nodes = onnx.load(tmp_path / "eval.onnx").graph.node
    (node,) = (each for each in nodes if each.input[1:] == ["edges"])
    assert node.name in manifest_of(tmp_path)["webgpu_cpu_nodes"]["eval.onnx"]


def locations(path):
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    return {
        entry.value
        for tensor in tensors
        for entry in tensor.external_data
        if entry.key == "location"
    }


def test_shared_weights_lie_once_and_go_when_they_are_no_longer_named(tmp_path):
    model, folder = mlp(hidden=20000), tmp_path / "folder"
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    trainer = Trainer(tmp_path / "m.onnx", "mse", train="b2")
    trainer.export(folder)
    apart = {file.name for file in folder.iterdir()}
    trainer.export(folder, shared_weights=True)
    assert {file.name for file in folder.iterdir()} == {
        *GRAPHS,
        "weights.data",
        "state.safetensors",
        "manifest.json",
    }
    assert all(
        locations(folder / file) == {manifest_of(folder)["shared_weights"]} for file in GRAPHS
    )
    assert (
        sum(file.stat().st_size for file in folder.iterdir())
        < 1.1 * (tmp_path / "m.data").stat().st_size
    )
    assert run_folder(folder, [regression()])[0][0] == pytest.approx(
        trainer.step(regression()), 1e-5
    )
    trainer.export(folder)
    assert {file.name for file in folder.iterdir()} == apart


@pytest.mark.parametrize("name, shared", [("predict.onnx", False), ("weights.data", True)])
def test_a_users_file_of_a_newer_name_is_not_replaced(tmp_path, name, shared):
    trainer = Trainer(mlp(), "mse", train="b2")
    trainer.export(tmp_path)
    manifest = {key: x for key, x in manifest_of(tmp_path).items() if shared or key != "predict"}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    (tmp_path / name).write_text("mine")
    with pytest.raises(onnxgrad.UsageError, match="not part of an earlier export"):
        trainer.export(tmp_path, shared_weights=shared)
    assert (tmp_path / name).read_text() == "mine"


def test_sharing_nothing_is_pointed_out(cli, tmp_path):
    onnx.save(mlp(), tmp_path / "m.onnx")
    outcome = cli(
        "export", tmp_path / "m.onnx", "--loss", "mse", "--shared-weights", "-o", tmp_path / "f"
    )
    assert outcome.status == 0 and "nothing to share" in outcome.err


def test_apply_refuses_a_clients_state_that_does_not_match_its_checksum(tmp_path):
    state = {"b2": floats(1, 2, 3), "step": np.array(1)}
    total = sum(zlib.crc32(name.encode() + x.tobytes()) for name, x in state.items()) % 2**32
    save_file(state, tmp_path / "state", {"crc32": str(total)})
    onnxgrad.apply_state(mlp(), tmp_path / "state", tmp_path / "out.onnx")
    save_file(state | {"b2": floats(1, 2, 4)}, tmp_path / "state", {"crc32": str(total)})
    with pytest.raises(onnxgrad.DataError, match="damaged"):
        onnxgrad.apply_state(mlp(), tmp_path / "state", tmp_path / "out.onnx")


@pytest.mark.parametrize("betas", [(0.9, 0.99999), (0.0, 0.999)])
def test_the_update_needs_no_float64_and_keeps_its_digits(tmp_path, betas):
    rate = onnxgrad.Schedule(0.1, 2, "cosine", 9)
    Trainer(mlp(), "mse", AdamW(rate, betas), clip_norm=1e3).export(tmp_path)
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "train.onnx")).graph
    assert onnx.TensorProto.DOUBLE not in {x.type.tensor_type.elem_type for x in graph.value_info}
    reference = Reference()
    for lr in (0.05, 0.1, 0.1):
        for name, g in reference.gradients(regression()).items():
            reference.adamw(name, g, lr, betas=betas)
    state = run_folder(tmp_path, [regression()] * 3)[1]
    assert_same_weights({name: state[name] for name in reference.weights}, reference.weights, 3e-6)
