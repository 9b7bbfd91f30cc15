"""Reading and writing model files, good and bad."""

import contextlib
import errno
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import onnxgrad
from onnxgrad.files import structure
from onnxgrad.files.reader import load
from onnxgrad.files.writer import save
from onnxgrad.gradients.diagnostics.report import inspect_model

from ..models import initializers, language_model, mlp, noisy_mlp, regression
from ..support import needs_new_runtime, parse, run

WHOLE = mlp().SerializeToString()
SIGNATURE = "g (float[1] x, bool c) => (float[1] y)"


def with_external_data(folder, name="model.onnx"):
    folder.mkdir(exist_ok=True)
    onnx.save(mlp(hidden=600), folder / name, save_as_external_data=True, location="weights.bin")
    return folder / name


def relocated(path, location):
    model = onnx.load(path, load_external_data=False)
    for entry in (e for tensor in model.graph.initializer for e in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    path.write_bytes(model.SerializeToString())
    return path


def nested(depth, looping=False):
    inner = "v0 = Neg(x)"
    for k in range(1, depth + 1):
        body = f"b (int64 i{k}, bool c{k}) => (c{k}, v{k - 1}) {{ {inner} }}"
        branches = f"then_branch = t () => (v{k - 1}) {{ {inner} }}, else_branch = e () => (w{k}) {{ w{k} = Neg(x) }}"
        inner = f'v{k} = Loop("", c) <body = {body}>' if looping else f"v{k} = If(c) <{branches}>"
    return parse(f"{SIGNATURE} {{ {inner} y = Neg(v{depth}) }}").SerializeToString()


def with_functions(bodies):
    header = '<domain: "f", opset_import: ["": 21, "f": 1]>'
    functions = "".join(f"\n{header} F{k} (a) => (b) {{ {body} }}" for k, body in enumerate(bodies))
    return parse(f"{SIGNATURE} {{ y = f.F0(x) }}{functions}", domains={"f": 1}).SerializeToString()


def with_dims(*dims):
    model = mlp()
    model.graph.initializer[0].dims[:] = dims
    return model.SerializeToString()


def changed(change):
    model = mlp()
    change(model.graph)
    return model.SerializeToString()


def with_node(node):
    text = f"g (float[1, 2, 2] x) => (y) {{ y = {node} }}"
    return parse(text, w=np.ones((1, 2, 2), "f")).SerializeToString()


def zipped(tmp_path):
    with zipfile.ZipFile(tmp_path / "checkpoint.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return (tmp_path / "checkpoint.pt").read_bytes()


DOUBLING = [f"h = f.F{k + 1}(a) b = f.F{k + 1}(h)" for k in range(21)] + ["b = Neg(a)"]
BAD_FILES = {
    "is empty": b"",
    "truncated": WHOLE[: len(WHOLE) // 2],
    "no graph": WHOLE[:2],
    "git-LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    r"\.ort format": b"\x14\0\0\0ORTM" + bytes(40),
    "zip archive, such as a PyTorch checkpoint": zipped,
    "pickle, such as a PyTorch checkpoint": pickle.dumps({"weight": [1.0]}, protocol=2),
    "web page": b"<!doctype html><html></html>",
    "cycle, through": parse(f"{SIGNATURE} {{ a = Add(x, y) y = Neg(a) }}").SerializeToString(),
    "reads 'z', which no": parse(f"{SIGNATURE} {{ y = Add(x, z) }}").SerializeToString(),
    "two nodes make": parse(f"{SIGNATURE} {{ y = Neg(x) y = Exp(x) }}").SerializeToString(),
    "Add node 'y' is invalid": parse(f"{SIGNATURE} {{ y = Add(x, c) }}").SerializeToString(),
    "'F0' is recursive": with_functions(["b = f.F1(a)", "b = f.F0(a)"]),
    "limit of 1,000,000 nodes": with_functions(DOUBLING),
    "nest past the limit of 24": nested(structure.MOST_NESTING + 1),
    "loops nest past the limit of 6": nested(structure.MOST_LOOP_NESTING + 1, looping=True),
    "past the limit of 64 GiB": with_dims(10**6, 10**6),
    "unknown element type 0": changed(
        lambda g: g.input[0].type.tensor_type.ClearField("elem_type")
    ),
    "declared as text": changed(lambda g: setattr(g.initializer[0], "data_type", 8)),
    "too few inputs": with_node("MatMul(x)"),
    "'axis' has the wrong type": changed(
        lambda g: g.node[1].CopyFrom(onnx.helper.make_node("Softmax", ["a"], ["h"], axis=0.5))
    ),
    "Transpose node 'y'.* is invalid": with_node("Transpose<perm=[0, 2, 2]>(x)"),
    "direction 'up' is unknown": with_node('RNN<direction="up", hidden_size=2>(x, w, w)'),
    "too few activations": with_node(
        'RNN<direction="bidirectional", hidden_size=2, activations=["Tanh"]>(x, w, w)'
    ),
    "holds 80 bytes, not 4000": with_dims(10, 100),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_by_name(tmp_path, cli, message):
    content = BAD_FILES[message]
    (tmp_path / "bad.onnx").write_bytes(content(tmp_path) if callable(content) else content)
    cli("grad", tmp_path / "bad.onnx", "-o", tmp_path / "out.onnx").assert_refused(message)
    assert not (tmp_path / "out.onnx").exists()


@needs_new_runtime("the onnx of its time checks no node whose type it cannot infer")
@pytest.mark.parametrize("node", ["GroupNormalization(x, w, w)", "MeanVarianceNormalization(x, w)"])
def test_a_malformed_normalization_is_refused(node):
    with pytest.raises(onnxgrad.ModelError, match="Normalization node 'y' is invalid"):
        onnxgrad.add_gradients(onnx.load_from_string(with_node(node)), wrt=["x"])


@needs_new_runtime("loading takes twice as long with each level")
def test_nesting_up_to_the_limit_works():
    model = onnx.load_from_string(nested(structure.MOST_NESTING))
    found = run(onnxgrad.add_gradients(model, seed="ones"), x=np.ones(1, "f"), c=np.array(True))
    assert found["x_grad"] == 1


def test_a_missing_file_or_a_folder(tmp_path, cli):
    cli("inspect", tmp_path / "nothing.onnx").assert_refused("No such file")
    cli("inspect", tmp_path).assert_refused("is a folder")
    cli("check", tmp_path).assert_refused("is a folder")


def test_data_files_that_are_short_missing_or_elsewhere(tmp_path, cli):
    path = with_external_data(tmp_path / "model")
    data = tmp_path / "model/weights.bin"
    with pytest.raises(onnxgrad.ModelError, match="pass the model's path"):
        onnxgrad.add_gradients(onnx.load(path, load_external_data=False))
    (tmp_path / "weights.bin").write_bytes(data.read_bytes())
    os.truncate(data, 100)
    cli("inspect", path).assert_refused("'weights.bin' .* is too short")
    data.unlink()
    cli("inspect", path).assert_refused("'weights.bin' .* is missing")
    for location in ("../weights.bin", "a\\..\\..\\weights.bin", str(tmp_path / "weights.bin")):
        cli("inspect", relocated(path, location)).assert_refused("outside the model's folder")


def test_a_hub_cache_of_links_with_awkward_paths(tmp_path, cli):
    original = with_external_data(tmp_path / "blobs")
    snapshot = tmp_path / "dépôt de modèles"
    snapshot.mkdir()
    for name, blob in (("model.onnx", "1a"), ("weights.bin", "2b")):
        (snapshot / name).symlink_to((original.parent / name).rename(original.parent / blob))
    out = tmp_path / "résultat final.onnx"
    assert cli("grad", snapshot / "model.onnx", "-o", out, "--seed", "ones").status == 0
    assert (tmp_path / "résultat final.onnx.data").exists()
    assert_array_equal(run(out, x=regression()["x"])["b2_grad"], [8, 8, 8])


def test_external_data_through_training_and_export(tmp_path):
    trainer = onnxgrad.Trainer(with_external_data(tmp_path), "mse", train="w1")
    for _ in range(3):  # each save replaces the last one's data file, and appends to none
        trainer.step(regression())
        trainer.save(tmp_path / "tuned.onnx")
    assert len(list(tmp_path.glob("tuned.onnx*data"))) == 1
    assert_array_equal(initializers(tmp_path / "tuned.onnx")["w1"], trainer.weights["w1"])
    trainer.export(tmp_path / "folder")
    found = run(tmp_path / "folder/eval.onnx", **regression(), **trainer.weights)
    assert found["loss"] == pytest.approx(trainer.evaluate(regression())["loss"])


def test_no_output_overwrites_an_input(tmp_path, cli):
    path = with_external_data(tmp_path)
    (tmp_path / "link.onnx").symlink_to(path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for out in (path, tmp_path / "link.onnx", tmp_path / "weights.bin"):
        cli("grad", path, "-o", out).assert_refused("is one of the input files")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_files(tmp_path, monkeypatch, failure):
    model = load(with_external_data(tmp_path / "source"))
    old_files = {file: file.read_bytes() for file in save(model, tmp_path / "out.onnx")}

    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[:10])
        raise failure

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises((onnxgrad.RunError, KeyboardInterrupt)):
        save(model, tmp_path / "out.onnx")
    assert {file: file.read_bytes() for file in tmp_path.iterdir() if file.is_file()} == old_files


@pytest.mark.filterwarnings("ignore::onnxgrad.Notice", "ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "original",
    [
        WHOLE,
        noisy_mlp().SerializeToString(),
        language_model(11).SerializeToString(),
        nested(2),
        nested(2, True),
    ],
    ids=["mlp", "normalization", "embedding", "branches", "loops"],
)
def test_a_mutated_file_works_or_raises_our_error(tmp_path, original):
    rng, path, refused = np.random.default_rng(len(original)), tmp_path / "mutant.onnx", 0
    for _ in range(int(os.environ.get("MUTANTS", 300))):
        content = bytearray(original)
        for position in rng.integers(len(content), size=rng.integers(1, 3)):
            content[position] = rng.choice(
                [rng.integers(256), rng.integers(16), content[position] ^ 1]
            )
        path.write_bytes(content)
        try:
            assert onnxgrad.add_gradients(path).graph.output
        except onnxgrad.Error:
            refused += 1
    assert refused


@pytest.mark.filterwarnings("ignore::onnxgrad.Notice", "ignore::RuntimeWarning")
def test_a_mutated_file_trains_or_raises_our_error(tmp_path):
    rng, path, batch = np.random.default_rng(0), tmp_path / "mutant.onnx", regression()

    def train():
        trainer = onnxgrad.Trainer(path, "mse", threads=1)
        trainer.save(tmp_path / "out.onnx", inference=True)
        trainer.step(batch)
        trainer.predict(batch["x"])

    def differentiate():
        onnxgrad.value_and_grad(path, loss="mse", threads=1)(batch)

    worked = 0
    for _ in range(int(os.environ.get("MUTANTS", 300)) // 10):
        content = bytearray(noisy_mlp().SerializeToString())
        content[rng.integers(len(content))] ^= 1 << rng.integers(5)
        path.write_bytes(content)
        for entry in (train, differentiate, lambda: inspect_model(load(path))):
            with contextlib.suppress(onnxgrad.Error):
                entry()
                worked += 1
    assert worked
