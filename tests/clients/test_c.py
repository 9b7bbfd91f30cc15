"""The C library: through ctypes, and as an app that finds it with CMake."""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import onnxgrad
from onnxgrad import SGD, AdamW, Head, LoRA, Schedule, Trainer, losses

from ..models import (
    DIGITS,
    assert_same_weights,
    classification,
    initializers,
    language_model,
    mlp,
    noisy_mlp,
    regression,
    tokens,
    with_unknown_words,
)
from ..support import floats, normal, parse, run, run_folder
from .c_binding import HANDLE, STRING, CError, CTrainer, Tensor, add, listed, load
from .js_client import needs_package, started

ROOT = Path(__file__).parent.parent.parent
SOURCE, RELEASED = ROOT / "clients/c", ROOT / "tests/formats/1"
PREFIX = Path(os.environ.get("ONNXGRAD_C_PREFIX", ROOT / ".venv/c")).absolute()
STATE = "state.safetensors"

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="these builds are set up for Linux"),
    pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake"),
    pytest.mark.skipif(
        not (PREFIX / "include").is_dir(),
        reason=f"needs onnxruntime, Jansson and zlib in {PREFIX}: see clients/c/README.md",
    ),
]


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(source, folder, *options, prefixes=(PREFIX,)):
    flags = f"-DCMAKE_C_FLAGS=-Wall -Wextra -Werror {os.environ.get('CFLAGS', '')}"
    paths = f"-DCMAKE_PREFIX_PATH={';'.join(map(str, prefixes))}"
    output_of("cmake", "-S", source, "-B", folder, flags, paths, *options)
    output_of("cmake", "--build", folder)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """On the wheel's onnxruntime: conda-forge's may need a newer libstdc++ than Python has loaded."""
    folder = tmp_path_factory.mktemp("build")
    (runtime,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (link := folder / "libonnxruntime.so.1").symlink_to(runtime)
    build(SOURCE, folder, f"-DONNXRUNTIME_LIBRARY={link}")
    return load(folder / "libonnxgrad.so")


@pytest.fixture
def opened(library):
    trainers = []
    yield lambda *arguments: trainers.append(CTrainer(library, *arguments)) or trainers[-1]
    for trainer in trainers:
        trainer.close()


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    Trainer(mlp(), "cross_entropy", AdamW(0.1)).export(folder)
    return folder


@pytest.fixture
def folder(classifier, tmp_path):
    return shutil.copytree(classifier, tmp_path / "dossier-é-模型 %s")


def refused(status, pattern):
    return pytest.raises(CError, match=f"(?s)^{status}: .*{pattern}")


def saved(trainer, folder):
    trainer.save_state(folder / "saved")
    return (folder / "saved").read_bytes()


def metadata_of(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def edit_manifest(folder, **changes):
    manifest = json.loads((folder / "manifest.json").read_text()) | changes
    kept = {key: value for key, value in manifest.items() if value is not None}
    (folder / "manifest.json").write_text(json.dumps(kept))


def typed(batch, dtype):
    return {name: x.astype(dtype) for name, x in batch.items()}


CASES = {
    "noise": (
        noisy_mlp(),
        regression(),
        {"loss": "mse", "clip_norm": 0.3, "optimizer": AdamW(Schedule(0.1, 2, "cosine", 9))},
    ),
    "float64": (
        mlp(dtype=np.float64),
        typed(regression(), np.float64),
        {"loss": "l1", "optimizer": "rmsprop"},
    ),
    "float16": (
        mlp(dtype=np.float16),
        regression() | {"x": normal(8, 4, dtype=np.float16)},
        {"loss": "mse", "optimizer": SGD(0.1)},
    ),
    "adapted": (
        language_model(),
        tokens() | {"target": np.array([0, 1, -100, 0])},
        {"head": Head(2, "h"), "lora": LoRA("val_1"), "optimizer": AdamW(0.1)},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_trains_evaluates_and_predicts_as_the_trainer_does(opened, tmp_path, case):
    model, batch, options = CASES[case]
    trainer, tolerance = Trainer(model, **options), 2e-3 if case == "float16" else 1e-4
    trainer.step(batch)
    trainer.export(tmp_path / "folder", shared_weights=case == "adapted")
    client = opened(tmp_path / "folder", 2)
    for _ in range(5):
        assert client.step(batch) == (pytest.approx(trainer.step(batch), rel=1e-4), {})
    assert client.step_count == 6
    loss, outputs = client.evaluate(batch)
    assert loss == pytest.approx(trainer.evaluate(batch)["loss"], rel=1e-4)

    client.save_state(tmp_path / "trained")  # away from the manifest
    onnxgrad.apply_state(model, tmp_path / "trained", tmp_path / "applied.onnx")
    trainer.save(tmp_path / "saved.onnx")
    assert_same_weights(
        initializers(tmp_path / "applied.onnx"), initializers(tmp_path / "saved.onnx"), tolerance
    )
    inputs = {name: batch[name] for name in client.predict_inputs()}
    trainer.save(tmp_path / "saved.onnx", inference=True)
    expected = run(tmp_path / "saved.onnx", **inputs)
    for got in (client.predict(inputs), client.predict(batch), outputs):
        assert_same_weights(got, expected, 5 * tolerance)


def test_a_weight_that_was_frozen_after_training_is_kept(opened, tmp_path):
    trainer, batch = Trainer(mlp(), "mse", AdamW(0.1)), regression()
    trainer.step(batch)
    trainer.set_trainable(train="w2")
    trainer.export(tmp_path)
    client = opened(tmp_path)
    for _ in range(3):
        assert client.step(batch)[0] == pytest.approx(trainer.step(batch), rel=1e-4)
    client.save_state(tmp_path / "trained")
    first, last = load_file(tmp_path / STATE), load_file(tmp_path / "trained")
    np.testing.assert_array_equal(last["w1"], first["w1"])


def test_the_released_export_trains_and_refuses_to_predict(opened):
    client, batch = opened(RELEASED / "export"), dict(np.load(RELEASED / "batch.npz"))
    expected, _ = run_folder(RELEASED / "export", [batch] * 4)
    assert client.evaluate(batch)[0] == pytest.approx(expected[0], rel=1e-4)
    np.testing.assert_allclose([client.step(batch)[0] for _ in range(4)], expected, rtol=1e-4)
    assert client.inputs()["ids"] == ("int64", [-1, -1])
    with refused("BATCH", r"'ids' is int32 \[4, 5\], not int64 \[\?, \?\]"):
        client.step(batch | {"ids": batch["ids"].astype(np.int32)})
    with refused("USAGE", "no predict.onnx"):
        client.predict(batch)
    with refused("USAGE", "no predict.onnx"):
        client.predict_inputs()


def test_metrics_and_the_step_count_do_not_depend_on_their_names_in_the_graph(opened, tmp_path):
    def objective(op, model, batch):
        y = model(batch["x"])["y"]
        return {"loss": losses.mse(y, batch["step"]), "x": y.mean()}

    trainer = Trainer(mlp(), objective=objective)
    trainer.export(tmp_path, batch := {"x": normal(8, 4), "step": normal(8, 3)})
    client, expected = opened(tmp_path), trainer.evaluate(batch)
    for loss, metrics in (client.evaluate(batch), client.step(batch)):
        assert {"loss": loss, **metrics} == pytest.approx(expected, rel=1e-4)
    assert client.step_count == 1


def test_text_goes_in_and_comes_out_and_maps_become_a_table(opened, tmp_path):
    model = parse(
        """g (float[n, 4] x, string[n] colour)
            => (float[n, 2] p, string[n] label, seq(map(string, float)) maps, seq(float) rows) {
            c = ai.onnx.ml.LabelEncoder<keys_strings=["é", ""], values_floats=[1.0, 2.0]>(colour)
            one = Constant<value_ints=[1]>() column = Unsqueeze(c, one) scaled = Mul(x, column)
            z = MatMul(scaled, w) p = Softmax(z) best = ArgMax<axis=1, keepdims=0>(p)
            label = ai.onnx.ml.LabelEncoder<keys_int64s=[0, 1], values_strings=["été", "a"]>(best)
            maps = ai.onnx.ml.ZipMap<classlabels_strings=["été", "a"]>(p)
            rows = SequenceConstruct(p, p)
        }""",
        domains={"ai.onnx.ml": 2},
        w=normal(4, 2),
    )
    inputs = {"x": normal(5, 4), "colour": np.array(["é", "", "", "é", "é"], object)}
    batch, expected = inputs | {"target": normal(5, 2)}, run(model, **inputs)
    trainer = Trainer(model, "mse")
    trainer.export(tmp_path)
    client = opened(tmp_path)
    assert client.inputs()["colour"] == ("string", [-1])
    for got in (client.predict(inputs), client.evaluate(batch)[1]):
        assert list(got["label"]) == list(expected["label"]) and got["rows"] is None
        assert list(got["maps.keys"]) == ["a", "été"]
        np.testing.assert_allclose(got["maps"], expected["p"][:, ::-1], atol=1e-6)
    assert client.step(batch)[0] == pytest.approx(trainer.step(batch), rel=1e-4)


def test_the_inputs_are_listed_without_loading_a_graph(opened, folder):
    for graph in folder.glob("*.onnx"):
        graph.unlink()
    any_rank = {"x": {"dtype": "float32", "shape": None}}
    edit_manifest(folder, predict={"inputs": any_rank, "outputs": ["y"]})
    client = opened(folder)
    assert client.inputs() == {"x": ("float32", [-1, 4]), "target": ("int64", [-1])}
    assert client.predict_inputs() == {"x": ("float32", None)}
    with refused("IO", "train.onnx"):
        client.step(classification())


def test_the_rate_can_be_changed(opened, tmp_path):
    Trainer(mlp(), "mse", SGD(0.5)).export(tmp_path)
    client, trainer = opened(tmp_path), Trainer(mlp(), "mse", SGD(0.125))
    assert client.learning_rate == 0.5
    client.learning_rate = 0.125
    for rate in (-1, np.nan, np.inf, 1e39):
        with refused("USAGE", "learning rate"):
            client.learning_rate = rate
    for _ in range(3):
        assert client.step(regression())[0] == pytest.approx(trainer.step(regression()), rel=1e-5)


def test_state_of_other_betas_is_refused(opened, folder, tmp_path):
    Trainer(mlp(), "cross_entropy", AdamW(0.1, (0.5, 0.999))).export(tmp_path / "other")
    with refused("STATE", "'betas_crc32' differs"):
        opened(folder).restore_state(tmp_path / "other" / STATE)


def test_an_objective_has_its_own_limits(opened, tmp_path):
    python, batch = with_unknown_words()
    python.export(tmp_path, batch)
    client = opened(tmp_path)
    assert client.step(batch)[0] == pytest.approx(python.step(batch), 1e-5)
    with refused("BATCH", "'ids' holds 7"):
        client.predict(batch)
    for call in (client.step, client.evaluate):
        with refused("BATCH", "label"):
            call(batch | {"target": batch["target"] + 7})


@needs_package
def test_it_and_the_npm_package_take_turns_on_one_state(opened, folder):
    python, batch, state = (
        Trainer(mlp(), "cross_entropy", AdamW(0.1)),
        classification(),
        folder / "state",
    )
    with started("node") as js:
        ours, theirs = opened(folder), js.open(folder)
        for _ in range(2):
            assert ours.step(batch)[0] == pytest.approx(python.step(batch), abs=1e-5)
            ours.save_state(state), theirs.restoreState(state)
            assert theirs.step(batch)["loss"] == pytest.approx(python.step(batch), abs=1e-5)
            theirs.saveState(state), ours.restore_state(state)


def test_a_restored_run_goes_on_exactly(opened, folder):
    first, second, batch = opened(folder), opened(folder), classification()
    first.learning_rate = 0.25
    first.step(batch)
    first.save_state(folder / "état")
    for _ in range(2):
        second.step(classification(3))
    second.restore_state(folder / "état")
    assert (second.step_count, second.learning_rate) == (1, 0.25)
    assert [first.step(batch) for _ in range(3)] == [second.step(batch) for _ in range(3)]
    assert saved(first, folder) == saved(second, folder)


@pytest.mark.parametrize("metadata", [None, {"format": "np"}])
def test_a_bare_state_is_saved_with_its_origin_and_a_checksum(opened, folder, metadata):
    _, state = run_folder(folder, [classification()])
    save_file(state, folder / "bare", metadata)
    client = opened(folder)
    client.restore_state(folder / "bare")
    client.save_state(folder / "saved")
    assert_same_weights(load_file(folder / "saved"), state)
    got, exported = metadata_of(folder / "saved"), metadata_of(folder / STATE)
    assert got["format"] == "1" and json.loads(got["onnxgrad"]) == json.loads(exported["onnxgrad"])
    total = sum(zlib.crc32(name.encode() + x.tobytes()) for name, x in state.items())
    assert got["crc32"] == str(total % 2**32)


def test_saves_to_one_path_at_once_leave_one_whole_file(opened, folder, tmp_path):
    def train(client):
        for _ in range(5):
            client.step(classification())
            client.save_state(tmp_path / "state")

    clients = [opened(folder) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(train, clients))
    assert (tmp_path / "state").read_bytes() == saved(clients[0], folder)
    assert set(tmp_path.iterdir()) == {folder, tmp_path / "state"}


def test_a_failed_save_leaves_nothing_behind(opened, folder, tmp_path):
    client = opened(folder)
    for path in (folder, tmp_path / "absent/state"):
        with refused("IO", f"cannot write {re.escape(str(path))}"):
            client.save_state(path)
    assert list(tmp_path.iterdir()) == [folder]


GOOD = classification()
BAD_BATCHES = {
    "lacks 'x'": {"target": GOOD["target"]},
    "'%s%n', which is not an input": GOOD | {"%s%n": floats(1)},
    "'w1', which is not an input": GOOD | {"w1": normal(4, 5)},
    "'x' is empty": classification(0),
    "'x' twice": [*GOOD.items(), ("x", GOOD["x"])],
    r"'x' is float64 \[8, 4\], not float32 \[\?, 4\]": GOOD | {"x": GOOD["x"].astype(float)},
    r"'x' is float32 \[32\]": GOOD | {"x": GOOD["x"].ravel()},
    r"'x' is float32 \[8, 5\]": GOOD | {"x": normal(8, 5)},
    r"'x' is float32 \[1, 1, .*\.\.\.\]": GOOD | {"x": np.ones([1] * 64, np.float32)},
}


@pytest.mark.parametrize("pattern", BAD_BATCHES)
def test_a_batch_that_does_not_fit_is_refused_by_name(opened, folder, pattern):
    client = opened(folder)
    before = saved(client, folder)
    for call in (client.step, client.evaluate, client.predict):
        with refused("BATCH", pattern):
            call(BAD_BATCHES[pattern])
    assert saved(client, folder) == before


@pytest.mark.parametrize(
    ("code", "shape", "data", "pattern"),
    [
        (1, [2, 2], bytes(12), r"has 12 bytes, but float32 \[2, 2\] takes 16"),
        (1, [-1, -1], bytes(4), "has a negative"),
        (1, [2**62, 4], b"", "has .* too many elements"),
        (14, [1], bytes(8), "has the unknown type 14"),
        (9, [1], b"\xff", "holds 255, but a bool"),
        (STRING, [2], b"a\0", "must hold 2 texts"),
        (STRING, [1], b"a\0b", "must hold 1 texts"),
    ],
)
def test_a_tensor_whose_bytes_do_not_fit_is_refused(library, code, shape, data, pattern):
    with listed(library, {}) as batch:
        with refused("BATCH", f"'x' {pattern}"):
            add(library, batch, "x", code, shape, data)
        assert library.onnxgrad_tensors_count(batch) == 0


def test_an_input_after_the_first_may_be_empty(opened, tmp_path):
    model = parse(
        """g (float[n, 4] x, float[past, 4] cache) => (float[m, 3] y) {
            all = Concat<axis=0>(cache, x) y = MatMul(all, w) }""",
        w=normal(4, 3),
    )
    Trainer(model, "mse").export(tmp_path)
    assert opened(tmp_path).predict({"x": normal(2, 4), "cache": normal(0, 4)})["y"].shape == (2, 3)


def test_ids_and_labels_out_of_range_are_refused_by_name(opened, tmp_path):
    Trainer(language_model()).export(tmp_path)
    client, batch = opened(tmp_path), tokens()
    for call in (client.step, client.evaluate, client.predict):
        with refused("BATCH", "'ids' holds 7, which is outside -7 to 6"):
            call(batch | {"ids": np.full((4, 5), 7)})
    for call in (client.step, client.evaluate):
        with refused("BATCH", "'target' holds -1, which is outside 0 to 6"):
            call(batch | {"target": np.full((4, 5), -1)})
        with refused("BATCH", "lacks 'target'"):
            call({name: x for name, x in batch.items() if name != "target"})
    assert client.step_count == 0


def test_a_check_in_the_graph_is_a_batch_error(opened, tmp_path):
    Trainer(mlp(), "mse").export(tmp_path)
    client = opened(tmp_path)
    for call in (client.step, client.evaluate):
        with pytest.raises(CError) as error:
            call(regression() | {"target": normal(1, 3)})
        assert str(error.value) == "BATCH: the target does not have the shape of the prediction"
    assert client.step_count == 0


@pytest.mark.parametrize(
    ("x", "rate", "pattern"),
    [(-1, 1, "the loss is NaN"), (0, 1, "the gradient norm is NaN"), (1e4, 1e38, "'w' infinite")],
)
def test_a_step_that_is_not_finite_leaves_the_state(opened, tmp_path, x, rate, pattern):
    model = parse("g (float[n] x) => (float[n] y) { p = Mul(x, w) y = Sqrt(p) }", w=floats(4))
    Trainer(model, "y", SGD(0.1), train="w").export(tmp_path)
    client = opened(tmp_path)
    client.step({"x": floats(1)})
    client.learning_rate = rate
    before = saved(client, tmp_path)
    with refused("NON_FINITE", pattern):
        client.step({"x": floats(x)})
    assert saved(client, tmp_path) == before

    edit_manifest(tmp_path, gradient_norm=None)
    with refused("NON_FINITE", "'w' NaN"):
        opened(tmp_path).step({"x": floats(0)})


def test_an_infinity_that_the_model_stores_may_stay(opened, tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { p = Add(x, w) y = Exp(p) }", w=floats(0, 0))
    Trainer(model, "y", SGD(0.5), train="w").export(tmp_path)
    save_file(load_file(tmp_path / STATE) | {"w": floats(0, -np.inf)}, tmp_path / "masked")
    client = opened(tmp_path)
    client.restore_state(tmp_path / "masked")
    client.step({"x": floats(0, 0)})
    client.save_state(tmp_path / "masked")
    first, second = load_file(tmp_path / "masked")["w"]
    assert first < 0 and second == -np.inf


def rewritten(change):
    """Damages the header of a state file."""

    def damage(path):
        content = path.read_bytes()
        end = 8 + struct.unpack_from("<Q", content)[0]
        change(header := json.loads(content[8:end]))
        text = json.dumps(header).encode()
        path.write_bytes(struct.pack("<Q", len(text)) + text + content[end:])

    return damage


def with_entry(name, **changes):
    return rewritten(lambda header: header[name].update(changes))


def with_origin(**changes):
    def change(header):
        metadata = header["__metadata__"]
        metadata["onnxgrad"] = json.dumps(json.loads(metadata["onnxgrad"]) | changes)

    return rewritten(change)


def with_tensors(**changes):
    def damage(path):
        save_file({n: x for n, x in (load_file(path) | changes).items() if x is not None}, path)

    return damage


def with_bytes(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


DAMAGES = [
    ("IO", "cannot read", Path.unlink),
    ("STATE", "cut short", with_bytes(lambda content: b"")),
    ("STATE", "cut short", with_bytes(lambda content: content[:100])),
    ("STATE", "cut short in 'w2", with_bytes(lambda content: content[:-1])),
    ("STATE", "not a safetensors", with_bytes(lambda content: b"\xff" * 8 + content[8:])),
    ("STATE", "bytes follow", with_bytes(lambda content: content + b"\0")),
    ("STATE", "crc32", with_bytes(lambda content: content[:-1] + b"\1")),
    ("STATE", "not JSON", with_bytes(lambda content: content.replace(b"{", b"[", 1))),
    ("STATE", "duplicate", with_bytes(lambda content: content.replace(b'"b1"', b'"b2"'))),
    ("STATE", "overlap", with_entry("b2", data_offsets=[0, 12])),
    ("STATE", "overlap", with_entry("step", data_offsets=[-8, 0])),
    ("STATE", "overlap", with_entry("step", data_offsets=[0, -(2**63)])),
    ("STATE", "cut short in 'step'", with_entry("step", data_offsets=[0, 2**63 - 1])),
    ("STATE", "'b2' is malformed", with_entry("b2", data_offsets=[0])),
    ("STATE", "shape of 'b2'", with_entry("b2", shape=[2**62 + 3])),
    ("STATE", "shape of 'b2'", with_entry("b2", shape=[-1, -3])),
    ("STATE", "'b2' has the unknown type", with_entry("b2", dtype="F7")),
    ("STATE", r"'b2' is int32 \[3\], not float32", with_entry("b2", dtype="I32")),
    ("STATE", r"'w1' is float32 \[5, 4\], not", with_entry("w1", shape=[5, 4])),
    ("STATE", "lacks 'b2.square_sum'", with_tensors(**{"b2.square_sum": None})),
    ("STATE", "holds 'more'", with_tensors(more=floats(1))),
    ("STATE", "'b2' holds NaN", with_tensors(b2=floats(1, np.nan, 1))),
    ("STATE", "'step' is negative", with_tensors(step=np.array(-1))),
    ("STATE", "'learning_rate'", with_tensors(learning_rate=np.array(-1, np.float32))),
    ("STATE", "'format' is not text", with_entry("__metadata__", format=1)),
    ("STATE", "'onnxgrad' is not", with_entry("__metadata__", onnxgrad="{")),
    ("STATE", "'model' differs", with_origin(model="other")),
    ("STATE", "'adaptation' differs", with_origin(adaptation={"lora": {}})),
    ("STATE", "'optimizer' differs", with_origin(optimizer="Adam")),
    ("STATE", "is a checkpoint", with_origin(kind="checkpoint")),
    ("FORMAT", "format 2.*upgrade", with_origin(format=2)),
    ("FORMAT", "format 10.*upgrade", with_entry("__metadata__", format="10")),
]


@pytest.mark.parametrize(("status", "pattern", "damage"), DAMAGES, ids=[d[1] for d in DAMAGES])
def test_damaged_state_is_refused_and_changes_nothing(opened, folder, status, pattern, damage):
    client = opened(folder)
    client.save_state(folder / STATE)
    damage(folder / STATE)
    client.learning_rate = 0.5
    before = saved(client, folder)
    with refused(status, pattern):
        client.restore_state(folder / STATE)
    assert saved(client, folder) == before
    with refused(status, pattern):
        opened(folder).step(GOOD)


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"format": 2, "state": None}, "format 2.*upgrade"),
        ({"format": None}, "no valid format"),
        ({"loss": None}, "loss"),
        ({"batch": [1]}, "'batch'"),
        ({"weights": {}}, "'weights'"),
        ({"state": {"w1": 1}}, "'state'"),
        ({"metrics": []}, "'metrics'"),
        ({"limits": {"target": {"least": 0}}}, "'limits'"),
        ({"inputs": {}}, "'inputs'"),
        ({"predict": {"inputs": {"x": {}}, "outputs": []}}, "'predict'"),
        (
            {"batch": ["x"], "inputs": {"x": {"dtype": "sequence_type", "shape": None}}},
            "'x' has the unsupported type sequence_type",
        ),
    ],
)
def test_a_newer_or_malformed_manifest_is_refused(opened, folder, changes, pattern):
    edit_manifest(folder, **changes)
    with refused("FORMAT", pattern):
        opened(folder).step(GOOD)


def test_a_folder_that_is_no_export_is_refused(opened, tmp_path):
    with refused("IO", "absent"):
        opened(tmp_path / "absent")
    with refused("FORMAT", "not an exported folder"):
        opened(tmp_path)
    (tmp_path / "manifest.json").write_text("{")
    with refused("FORMAT", "not JSON"):
        opened(tmp_path)


def test_graphs_are_loaded_later_from_the_export_that_was_opened(opened, tmp_path, monkeypatch):
    Trainer(mlp(), "mse", train="b2").export(tmp_path / "f", shared_weights=True)
    monkeypatch.chdir(tmp_path)
    client = opened("f")
    monkeypatch.chdir("f")
    Path("weights.data").rename("away")
    with refused("IO", "weights.data"):
        client.step(regression())
    Path("away").rename("weights.data")
    client.step(regression())
    Path("predict.onnx").write_text("not a graph")
    with refused("RUNTIME", "predict.onnx"):
        client.predict(regression())
    Trainer(mlp(), "l1", train="b1").export(tmp_path / "f", shared_weights=True)
    with refused("IO", "replaced since it was opened"):
        client.evaluate(regression())


def test_wrong_arguments_are_refused(library, opened, folder):
    with refused("USAGE", "threads"):
        opened(folder, -1)
    client, tensor, results = opened(folder), Tensor(), HANDLE(1)
    with listed(library, GOOD) as batch:
        with refused("USAGE", "`trainer` is NULL"):
            library.onnxgrad_step(None, batch, None, byref(results))
        assert results.value is None
        with refused("USAGE", "no tensor 2"):
            library.onnxgrad_tensors_get(batch, 2, byref(tensor))
        with refused("USAGE", "no tensor 'ééé"):  # and a long message is not cut in a character
            library.onnxgrad_tensors_find(batch, ("é" * 5000).encode(), byref(tensor))
        with refused("USAGE", "no tensor 'aééé"):
            library.onnxgrad_tensors_find(batch, ("a" + "é" * 5000).encode(), byref(tensor))
        library.onnxgrad_step(client.handle, batch, None, None)
    assert client.step_count == 1


def test_only_the_headers_functions_are_exported(library):
    declared = re.findall(r"(onnxgrad_\w+)\(", (SOURCE / "include/onnxgrad.h").read_text())
    symbols = output_of("nm", "--dynamic", "--defined-only", library._name).split()[2::3]
    assert sorted(symbols) == sorted(declared)


@pytest.mark.parametrize("shared", ["ON", "OFF"], ids=["shared", "static"])
def test_the_example_builds_against_the_installed_library(tmp_path, shared):
    place, folder, state = tmp_path / "installed", tmp_path / "folder", tmp_path / "state"
    build(SOURCE, tmp_path / "build", f"-DBUILD_SHARED_LIBS={shared}")
    output_of("cmake", "--install", tmp_path / "build", "--prefix", place)
    shutil.rmtree(tmp_path / "build")
    build(SOURCE / "examples", tmp_path / "app", prefixes=[place, PREFIX][: 1 + (shared == "OFF")])

    trainer = Trainer(DIGITS, "cross_entropy", AdamW(0.01))
    trainer.export(folder)
    first = output_of(tmp_path / "app/train", folder, state).splitlines()
    second = output_of(tmp_path / "app/train", folder, state, state).splitlines()
    assert first[0] != first[-1] == second[0] == "predicted: 3 8"
    assert second[1].startswith("step 21:")
    x = np.zeros((2, 1, 8, 8), np.float32)
    x[0, 0, 4], x[1, 0] = 1, np.eye(8)[::-1]
    expected = [trainer.step({"x": x, "target": np.array([3, 8])}) for _ in range(5)]
    got = [float(line.split()[-1]) for line in first[1:6]]
    np.testing.assert_allclose(got, expected, atol=1e-3)
    onnxgrad.apply_state(DIGITS, state, tmp_path / "tuned.onnx")
    assert list(run(tmp_path / "tuned.onnx", x=x)["logits"].argmax(1)) == [3, 8]
