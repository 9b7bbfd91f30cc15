"""The npm package against the Python trainer. Needs `make web` first."""

import contextlib
import functools
import json
import shutil
import subprocess
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors
from safetensors.numpy import load, load_file, save

import onnxgrad
from onnxgrad import SGD, AdamW, Head, LoRA, Trainer, losses

from ..models import (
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
from .js_client import IN_CHROMIUM, PACKAGE, JsError, needs_chromium, needs_package, started

pytestmark = needs_package

RELEASED = Path(__file__).parent.parent / "formats" / "1"
BATCH = classification()


def on(*runtimes):
    marked = [pytest.param(r, marks=[needs_chromium] * (r in IN_CHROMIUM)) for r in runtimes]
    return pytest.mark.parametrize("js", marked, indirect=True)


@pytest.fixture(scope="module")
def clients():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda runtime: stack.enter_context(started(runtime)))


@pytest.fixture
def js(clients, request):
    return clients(getattr(request, "param", "node"))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    Trainer(mlp(), optimizer=SGD(0.1, momentum=0.9)).export(folder)
    return folder


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "folder")


def refused(pattern):
    return pytest.raises(JsError, match=f"^{pattern}")


def edit_manifest(folder, **changes):
    manifest = json.loads((folder / "manifest.json").read_text()) | changes
    kept = {key: value for key, value in manifest.items() if value is not None}
    (folder / "manifest.json").write_text(json.dumps(kept))


def metadata_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


def losses_of(trainer, batches):
    return [trainer.step(batch)["loss"] for batch in batches]


def renamed(model, old, new):
    for tensor in model.graph.initializer:
        tensor.name = new if tensor.name == old else tensor.name
    for node in model.graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
    return model


CASES = {
    "dropout and statistics": (noisy_mlp(), BATCH, {"clip_norm": 0.5}),
    "lora": (
        language_model(),
        tokens() | {"target": np.arange(4) % 2},
        {"head": Head(2, "h"), "lora": LoRA("val_1")},
    ),
    "awkward names": (renamed(renamed(mlp(), "w1", "__proto__"), "b1", "step"), BATCH, {}),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Exports a case, and makes four steps in Python."""

    @functools.cache
    def train(case):
        model, batch, options = CASES[case]
        folder = tmp_path_factory.mktemp("trained")
        trainer = Trainer(model, optimizer=AdamW(0.02), **options)
        trainer.export(folder)
        expected = [trainer.step(batch) for _ in range(4)]
        trainer.save(folder / "expected.onnx")
        return folder, expected, trainer.evaluate(batch)["loss"], trainer.predict(batch)

    return train


@on("node", "wasm", "chromium", "webgpu")
@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_python_does(js, case, trained, tmp_path):
    (model, batch, _), (folder, expected, last_loss, outputs) = CASES[case], trained(case)
    trainer = js.open(folder)
    np.testing.assert_allclose(losses_of(trainer, [batch] * 4), expected, atol=1e-4)
    assert trainer.stepCount() == 4
    evaluation = trainer.evaluate(batch)
    assert evaluation["loss"] == pytest.approx(last_loss, abs=1e-4)
    assert_same_weights(evaluation["outputs"], outputs, 1e-4)
    inputs = {name: array for name, array in batch.items() if name != "target"}
    assert_same_weights(trainer.predict(inputs), outputs, 1e-4)
    assert_same_weights(trainer.predict(batch), outputs, 1e-4)

    (tmp_path / "state").write_bytes(trainer.saveState())
    trainer.close()
    onnxgrad.apply_state(model, tmp_path / "state", tmp_path / "applied.onnx")
    applied, saved = initializers(tmp_path / "applied.onnx"), initializers(folder / "expected.onnx")
    assert_same_weights(applied, saved, 1e-4)


@on("node", "wasm")
@pytest.mark.parametrize("dtype, tolerance", [(np.float16, 1e-2), (np.float64, 1e-10)])
def test_other_float_types(js, dtype, tolerance, tmp_path):
    batch = BATCH | {"x": BATCH["x"].astype(dtype)}
    python = Trainer(mlp(dtype=dtype), optimizer=SGD(0.1))
    python.export(tmp_path)
    trainer = js.open(tmp_path)
    expected = [python.step(batch) for _ in range(3)]
    np.testing.assert_allclose(losses_of(trainer, [batch] * 3), expected, atol=tolerance)
    assert_same_weights(trainer.predict(batch), python.predict(batch), tolerance)


@on("node", "wasm")
def test_the_released_export_trains(js, tmp_path):
    batch, trainer = dict(np.load(RELEASED / "batch.npz")), js.open(RELEASED / "export")
    expected, state = run_folder(RELEASED / "export", [batch] * 3)
    np.testing.assert_allclose(losses_of(trainer, [batch] * 3), expected, atol=1e-5)
    assert_same_weights(load(trainer.saveState(tmp_path / "state")), state, 1e-4)
    onnxgrad.apply_state(RELEASED / "model.onnx", tmp_path / "state", tmp_path / "applied.onnx")
    outputs = run(
        tmp_path / "applied.onnx", ids=batch["ids"], attention_mask=batch["attention_mask"]
    )
    assert_same_weights(trainer.evaluate(batch)["outputs"], outputs, 1e-4)
    with refused("USAGE: .*no predict.onnx"):
        trainer.predict(batch)
    with refused("BATCH: 'ids' must be int64"):
        trainer.step(batch | {"ids": batch["ids"].astype(np.int32)})
    with refused("BATCH: 'ids' must have shape"):
        trainer.step(batch | {"ids": batch["ids"][0]})
    with refused("USAGE: .*'webgpu_cpu_nodes'"):
        js.open(RELEASED / "export", {"provider": "webgpu"})


@pytest.fixture(scope="module")
def with_data_files(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    onnx.save(mlp(hidden=6000), root / "m.onnx", save_as_external_data=True, location="m.data")
    trainer = Trainer(root / "m.onnx", optimizer=SGD(0.1), train="b2")
    trainer.export(root / "apart")
    trainer.export(root / "shared", shared_weights=True)
    return root, [trainer.step(BATCH) for _ in range(2)], trainer.predict(BATCH)


@pytest.mark.parametrize(
    "js, kind",
    [
        ("node", "shared"),
        ("wasm", "apart"),
        pytest.param("chromium", "shared", marks=needs_chromium),
    ],
    indirect=["js"],
)
def test_data_files_are_fetched_once_and_when_needed(js, kind, with_data_files):
    root, expected, outputs = with_data_files
    trainer = js.open(js.site.url_of(root / kind))
    assert js.site.requests[root / kind] == ["manifest.json", "state.safetensors"]
    np.testing.assert_allclose(losses_of(trainer, [BATCH] * 2), expected, atol=1e-5)
    assert_same_weights(trainer.evaluate(BATCH)["outputs"], outputs, 1e-5)
    assert_same_weights(trainer.predict(BATCH), outputs, 1e-5)
    trainer.close()
    files = sorted(file.name for file in (root / kind).iterdir())
    assert len(files) == {"shared": 6, "apart": 8}[kind]
    # The manifest is read again with each graph.
    assert sorted(js.site.requests[root / kind]) == sorted([*files, *["manifest.json"] * 3])


@on("node", "wasm")
def test_data_files_on_a_disk(js, with_data_files, tmp_path):
    root, expected, _ = with_data_files
    folder = shutil.copytree(root / "shared", tmp_path / "a folder")
    trainer = js.open({"$url": folder.as_uri()})
    (folder / "weights.data").rename(tmp_path / "weights.data")
    with refused("IO: cannot read .*weights.data"):
        trainer.step(BATCH)
    (tmp_path / "weights.data").rename(folder / "weights.data")
    np.testing.assert_allclose(losses_of(trainer, [BATCH] * 2), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["../weights.data", "/weights.data", "a\\b", "c:b", "..", ""])
def test_a_data_file_outside_the_folder_is_refused(js, folder, name):
    inner = parse("inner () => (float[1] w) { }", w=floats(1)).graph
    inner.initializer[0].external_data.add(key="location", value=name)
    model = onnx.load(folder / "train.onnx")
    model.graph.node.append(onnx.helper.make_node("If", ["c"], ["r"], then_branch=inner))
    (folder / "train.onnx").write_bytes(model.SerializeToString())
    with refused("FORMAT: train.onnx names the data file .* not a plain name"):
        js.open(folder).step(BATCH)


def with_a_metric(op, model, batch):
    y = model(batch["x"])["y"]
    return {"loss": losses.mse(y, batch["target"]), "largest": y.max()}


@on("node", "wasm", "webgpu")
def test_metrics_and_the_checks_in_a_graph(js, tmp_path):
    batch, python = regression(), Trainer(mlp(), objective=with_a_metric, optimizer=SGD(0.1))
    python.export(tmp_path, batch)
    trainer = js.open(tmp_path)

    def check_a_step():
        expected = python.evaluate(batch)
        for figures in (trainer.evaluate(batch), trainer.step(batch)):
            assert {"loss": figures["loss"], **figures["metrics"]} == pytest.approx(expected, 1e-4)
        python.step(batch)

    check_a_step()
    for call in (trainer.evaluate, trainer.step):
        with refused("BATCH: 'target' does not have the shape of the prediction$"):
            call(batch | {"target": batch["target"][:1]})
    check_a_step()
    assert trainer.stepCount() == 2
    trainer.close()


@on("node", "wasm")
def test_text_is_given_and_a_sequence_of_maps_is_left_out(js, tmp_path):
    model = parse(
        """g (float[n, 4] x, string[n] note) => (float[n, 3] y, string[n] echo,
                                                 seq(map(int64, float)) maps) {
            y = MatMul(x, w) echo = Identity(note)
            maps = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1, 2]>(y) }""",
        domains={"ai.onnx.ml": 1},
        w=normal(4, 3),
    )
    Trainer(model, "cross_entropy").export(tmp_path)
    trainer, batch = js.open(tmp_path), BATCH | {"note": np.array(list("abcdefgé"))}
    for outputs in (trainer.predict(batch), trainer.evaluate(batch)["outputs"]):
        assert list(outputs) == ["y", "echo"] and "".join(outputs["echo"]) == "abcdefgé"
    with refused("BATCH: 'note' must be string"):
        trainer.predict(batch | {"note": normal(8)})


X, TARGET = BATCH["x"], BATCH["target"]
BAD_BATCHES = {
    "lacks 'x'": {"target": TARGET},
    "has the unknown 'y'": BATCH | {"y": X},
    "'x' must be float32 .*not Float64Array": BATCH | {"x": X.astype(float)},
    "'x' must be float32 .*not Array": BATCH | {"x": {"data": [1, 2, 3, 4], "dims": [1, 4]}},
    "'x' must be a tensor": BATCH | {"x": [1, 2, 3, 4]},
    r"'x' must have shape \[n, 4\], not \[32\]": BATCH | {"x": X.ravel()},
    r"'x' must have shape \[n, 4\], not \[8, 3\]": BATCH | {"x": X[:, :3]},
    "'x' has 0 values": BATCH
    | {"x": {"data": {"$array": "Float32Array", "base64": ""}, "dims": [1, 4]}},
    "'x' is empty": {"x": X[:0], "target": TARGET[:0]},
    "is an object": None,
}


@pytest.mark.parametrize("message", BAD_BATCHES)
@pytest.mark.parametrize("call", ["step", "evaluate", "predict"])
def test_a_bad_batch_is_refused_by_name(js, exported, call, message):
    with refused(f"BATCH: .*{message}"):
        js.call(js.open(exported), call, BAD_BATCHES[message])


def test_ids_and_labels_are_checked_on_the_host(js, tmp_path):
    python, batch = Trainer(language_model(), optimizer=SGD(0.1)), tokens()
    python.export(tmp_path)
    trainer = js.open(tmp_path)
    for call in (trainer.step, trainer.evaluate, trainer.predict):
        with refused("BATCH: 'ids' holds 7, which is outside -7 to 6"):
            call(batch | {"ids": batch["ids"] * 0 + 7})
    with refused("BATCH: 'target' holds -1"):
        trainer.step(batch | {"target": batch["target"] * 0 - 1})
    batch["target"][0] = -100
    expected = [python.step(batch) for _ in range(2)]
    np.testing.assert_allclose(losses_of(trainer, [batch] * 2), expected, atol=1e-4)
    trainer.close()


@on("node", "webgpu")
def test_a_step_that_is_not_finite_changes_nothing(js, tmp_path):
    model = parse("g (float[n] x) => (float[n] y) { p = Mul(x, w) y = Sqrt(p) }", w=floats(4))
    python = Trainer(model, "y", SGD(1), train="w")
    python.export(tmp_path)
    trainer, sound = js.open(tmp_path), {"x": floats(1)}
    for x, what in ((np.inf, "loss"), (0, "gradient's norm")):
        assert trainer.step(sound)["loss"] == pytest.approx(python.step(sound))
        with refused(f"NON_FINITE: the {what} is"):
            trainer.step({"x": floats(x)})
    assert_same_weights({"w": load(trainer.saveState())["w"]}, dict(python.weights), 1e-6)

    before = trainer.saveState()
    trainer.setLearningRate(3e38)
    if js.runtime == "node":  # on a device, a step does not read the weights
        with refused("NON_FINITE: .*'w'"):
            trainer.step({"x": floats(1e6)})
        assert load(trainer.saveState())["w"] == load(before)["w"]
    else:
        trainer.step({"x": floats(1e6)})
        with refused("NON_FINITE: 'w' has become"):
            trainer.saveState()
    trainer.close()


def test_a_weight_that_was_infinite_may_stay_so(js, tmp_path):
    model = parse(
        "g (float[n, 2] x) => (float[n, 2] y) { p = Add(x, w) y = Sigmoid(p) }",
        w=floats(1, -np.inf),
    )
    Trainer(model, "y", SGD(0.1), train="w").export(tmp_path)
    trainer = js.open(tmp_path)
    trainer.step({"x": normal(3, 2)})
    trainer.restoreState(state := trainer.saveState())
    assert load(state)["w"][0] < 1 and load(state)["w"][1] == -np.inf
    (tmp_path / "state").write_bytes(state)
    onnxgrad.apply_state(model, tmp_path / "state", tmp_path / "applied.onnx")
    assert_same_weights(initializers(tmp_path / "applied.onnx"), {"w": load(state)["w"]})


def test_a_folder_that_was_exported_again_is_refused(js, tmp_path):
    Trainer(mlp()).export(tmp_path)
    trainer = js.open(tmp_path)
    trainer.predict(BATCH)
    Trainer(mlp(), onnxgrad.Loss("cross_entropy", label_smoothing=0.5)).export(tmp_path)
    with refused("IO: the folder has been replaced"):
        trainer.step(BATCH)


def test_state_of_other_betas_is_refused(js, tmp_path):
    for beta in (0.5, 0.9):
        Trainer(mlp(), optimizer=AdamW(betas=(beta, 0.999))).export(tmp_path / str(beta))
    with refused("STATE: .*'betas_crc32' differs"):
        js.open(tmp_path / "0.9").restoreState(js.open(tmp_path / "0.5").saveState())


@on("node", "wasm")
def test_an_objective_has_its_own_limits(js, tmp_path):
    python, batch = with_unknown_words()
    python.export(tmp_path, batch)
    trainer = js.open(tmp_path)
    assert trainer.step(batch)["loss"] == pytest.approx(python.step(batch), 1e-5)
    with refused("BATCH: 'ids' holds 7"):
        trainer.predict(batch)
    for call in (trainer.step, trainer.evaluate):
        with refused("BATCH: .*label"):
            call(batch | {"target": batch["target"] + 7})


@on("node", "webgpu")
def test_a_run_resumes_from_its_state(js, exported):
    first, second = js.open(exported), js.open(exported)
    first.setLearningRate(0.25)
    first.step(BATCH)
    second.step(classification(seed=1))
    second.restoreState(first.saveState())
    assert (second.stepCount(), second.learningRate()) == (1, 0.25)
    python = Trainer(mlp(), optimizer=SGD(0.25, momentum=0.9))
    expected = [python.step(BATCH) for _ in range(3)][1:]
    for trainer in (first, second):
        np.testing.assert_allclose(losses_of(trainer, [BATCH] * 2), expected, atol=1e-5)
        trainer.close()


@on("node", "webgpu")
def test_overlapping_calls_take_turns(js, exported):
    def calls(trainer):
        steps = [(trainer, "step", classification(seed=seed)) for seed in range(2)]
        others = [(trainer, "setLearningRate", 0.5), (trainer, "evaluate", BATCH)]
        return [*steps, *others, *steps, (trainer, "saveState"), (trainer, "close")]

    expected = [js.call(*call) for call in calls(js.open(exported))]
    both = js.overlap(*calls(js.open(exported)), *calls(js.open(exported)))
    np.testing.assert_equal(both, expected * 2)


def test_a_saved_file_keeps_the_metadata_and_has_a_checksum(js, folder):
    trainer, path, files = js.open(folder), folder / "trained", set(folder.iterdir())
    trainer.saveState(path)
    trainer.step(BATCH)
    assert trainer.saveState(path) == path.read_bytes()
    total = sum(zlib.crc32(name.encode() + x.tobytes()) for name, x in load_file(path).items())
    original = metadata_of(folder / "state.safetensors")
    assert metadata_of(path) == original | {"crc32": str(total % 2**32)}
    (folder / "taken").mkdir()
    for unwritable in ("taken", "missing/trained"):
        with refused("IO: cannot write"):
            trainer.saveState(folder / unwritable)
    assert set(folder.iterdir()) == files | {path, folder / "taken"}

    other = js.open(folder)
    with refused("IO: cannot read"):
        other.restoreState(folder / "missing")
    other.restoreState(path)
    assert other.saveState() == path.read_bytes()


def test_state_without_metadata_is_accepted_and_gets_it_back(js, folder, tmp_path):
    original = metadata_of(folder / "state.safetensors")
    _, state = run_folder(folder, [BATCH])
    trainer = js.open(folder)
    trainer.restoreState(save(state))
    assert_same_weights(load(trainer.saveState()), state)
    (folder / "state.safetensors").write_bytes(save(state))
    js.open(folder).saveState(tmp_path / "saved")
    about = json.loads(metadata_of(tmp_path / "saved")["onnxgrad"])
    assert about == json.loads(original["onnxgrad"])


def with_tensors(**changes):
    return lambda file: save({k: x for k, x in (load(file) | changes).items() if x is not None})


def about(**entries):
    return lambda file: save(load(file), {"onnxgrad": json.dumps(entries)})


BAD_STATES = {
    "STATE: .*truncated, or not": lambda file: file[:5],
    "STATE: .*truncated within": lambda file: file[:-1],
    "STATE: .*bytes after": lambda file: file + b" ",
    "STATE: .*header is not": lambda file: file[:8] + b"[" + file[9:],
    "STATE: .*entry of .* malformed": lambda file: file.replace(b'"shape"', b'"shapo"'),
    "STATE: .*offsets of 'w1": lambda file: file.replace(b"[4,5]", b"[4,6]"),
    "STATE: .*checksum": lambda file: file[:-2] + bytes([file[-2] ^ 1]) + file[-1:],
    "STATE: .*lacks 'b1'": with_tensors(b1=None),
    "STATE: .*has 'b3', which": with_tensors(b3=floats(1)),
    r"STATE: .*'b2' as float64 \[3\], not float32": with_tensors(b2=np.zeros(3)),
    "STATE: .*'b2' is of type U8": with_tensors(b2=np.zeros(3, np.uint8)),
    r"STATE: .*'w1' as float32 \[5, 4\], not": with_tensors(w1=normal(5, 4)),
    "STATE: .*NaN in 'w2'": with_tensors(w2=normal(5, 3) * np.nan),
    "STATE: .*-1 as 'step'": with_tensors(step=np.array(-1)),
    "STATE: .*'model' differs": about(model="0"),
    "STATE: .*'optimizer' differs": about(optimizer="AdamW"),
    "STATE: .*'adaptation' differs": about(adaptation={"head": {"outputs": 2}, "lora": None}),
    "STATE: .*'onnxgrad' is not": lambda file: save(load(file), {"onnxgrad": "{"}),
    "FORMAT: .*format 2": about(format=2),
    "FORMAT: .*format 3": lambda file: save(load(file), {"format": "3"}),
}


@pytest.mark.parametrize("message", BAD_STATES)
def test_bad_state_is_refused_and_changes_nothing(js, exported, message):
    trainer = js.open(exported)
    spoilt = BAD_STATES[message](trainer.saveState())
    trainer.step(BATCH)
    before = trainer.saveState()
    with refused(message):
        trainer.restoreState(spoilt)
    assert trainer.saveState() == before


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"format": 2, "state": []}, "FORMAT: .*format 2, not 1: upgrade"),
        ({"format": None}, "FORMAT: .*'format' is missing"),
        ({"limits": {"target": {"most": 2}}}, "FORMAT: .*'limits'"),
        ({"inputs": {}}, "FORMAT: .*'inputs' lacks 'x'"),
        ({"gradient_norm": "other"}, "FORMAT: .*lacks the output 'other'"),
        ({"model": "0"}, "STATE: state.safetensors is from another export"),
    ],
)
def test_a_bad_manifest_is_refused(js, folder, changes, message):
    edit_manifest(folder, **changes)
    with refused(message):
        js.open(folder).step(BATCH)


def test_missing_and_damaged_files_are_named(js, folder):
    with refused("FORMAT: not an exported folder: .*manifest.json"):
        js.open(folder / "missing")
    with refused("FORMAT: not an exported folder: .*HTTP 404"):
        js.open(js.site.url_of(folder) + "/missing/")
    (folder / "predict.onnx").unlink()
    with refused("IO: .*predict.onnx: HTTP 404"):
        js.open(js.site.url_of(folder)).predict(BATCH)
    (folder / "train.onnx").write_bytes((folder / "train.onnx").read_bytes()[:500])
    with refused("FORMAT: train.onnx is truncated"):
        js.open(folder).step(BATCH)
    (folder / "eval.onnx").write_bytes(b"")
    with refused("RUNTIME: cannot load eval.onnx"):
        js.open(folder).evaluate(BATCH)
    (folder / "manifest.json").write_text("<!doctype html>")
    with refused("FORMAT: .*not a JSON object"):
        js.open(folder)


@on("node", "chromium")
def test_wrong_use_is_refused(js, exported):
    with refused("USAGE: unknown option 'device'"):
        js.open(exported, {"device": "webgpu"})
    with refused("USAGE: .*not 'cuda'"):
        js.open(exported, {"provider": "cuda"})
    trainer = js.open(exported)
    for rate in (-1, 1e39, "0.1", None):
        with refused("USAGE: the learning rate"):
            trainer.setLearningRate(rate)
    with refused("USAGE: give the state"):
        trainer.restoreState(None)
    if js.runtime == "chromium":
        with refused("USAGE: a path needs Node"):
            trainer.saveState("trained.safetensors")
    trainer.close()
    trainer.close()
    for call in (("step", BATCH), ("saveState",), ("stepCount",)):
        with refused("USAGE: the trainer is closed"):
            js.call(trainer, *call)


@on("node", "wasm", "chromium", "default build")
def test_webgpu_is_never_replaced_by_something_else(js, exported):
    with refused("(USAGE|RUNTIME): .*webgpu"):
        js.open(exported, {"provider": "webgpu"}).step(BATCH)


@on("webgpu")
def test_state_stays_on_the_device_and_is_freed(js, exported):
    trainer, others = js.open(exported), js.call(None, "tensorsOnDevice")
    first = trainer.saveState()
    losses_of(trainer, [BATCH] * 2)
    trainer.evaluate(BATCH)
    with refused("NON_FINITE"):
        trainer.step(BATCH | {"x": X * np.nan})
    assert trainer.tensorsOnDevice() - others == 8  # four weights and their momentum
    trainer.restoreState(first)
    assert trainer.tensorsOnDevice() == others
    trainer.step(BATCH)
    trainer.close()
    assert trainer.tensorsOnDevice() == others


@on("webgpu")
def test_a_kernel_that_the_webgpu_build_lacks_is_named(js, tmp_path):
    Trainer(mlp(dtype=np.float64)).export(tmp_path)
    with refused("RUNTIME: .*has no .* lacks float64"):
        js.open(tmp_path).step(BATCH | {"x": X.astype(float)})


CONSUMER = """
import * as node from "onnxruntime-node";
import * as web from "onnxruntime-web/webgpu";
import { OnnxgradError, Trainer } from "onnxgrad";

const trainer = await Trainer.open(node, "folder");
await Trainer.open(web, new URL("http://127.0.0.1/"), { provider: "webgpu" });
const x = new web.Tensor("float32", [1], [1]);
const { loss } = await trainer.step({ x, target: { data: new BigInt64Array(1), dims: [1] } });
const outputs: Record<string, node.Tensor> = await trainer.predict({ x });
new Blob([await trainer.saveState(), loss.toFixed()]);
// @ts-expect-error
await trainer.step({ x: [1] });
// @ts-expect-error
new OnnxgradError("OTHER", "");
"""


def test_the_packed_package_works_outside_the_checkout(exported, tmp_path):
    def output_of(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    # Without its scripts, since building again would change files under the other tests.
    packed = output_of("npm", "pack", "--ignore-scripts", PACKAGE).split()[-1]
    (tmp_path / "package.json").write_text('{"type": "module"}')
    output_of("npm", "install", "--offline", "--no-audit", f"./{packed}")
    for name in ("onnxruntime-node", "onnxruntime-web", "onnxruntime-common"):
        (tmp_path / "node_modules" / name).symlink_to(PACKAGE / "node_modules" / name)

    (tmp_path / "app.ts").write_text(CONSUMER)
    flags = "--noEmit --strict --module nodenext --target es2022 --skipLibCheck".split()
    output_of("node", PACKAGE / "node_modules/typescript/bin/tsc", *flags, "app.ts")

    batch = {
        name: {"type": x.dtype.name, "dims": x.shape, "data": x.ravel().tolist()}
        for name, x in BATCH.items()
    }
    (tmp_path / "batches.json").write_text(json.dumps([batch] * 3))
    shutil.copy(tmp_path / "node_modules/onnxgrad/examples/train.mjs", tmp_path)
    printed = output_of("node", "train.mjs", exported, "batches.json", "state")
    expected, state = run_folder(exported, [BATCH] * 3)
    np.testing.assert_allclose(json.loads(printed), expected, atol=1e-5)
    assert_same_weights(load_file(tmp_path / "state"), state, 1e-5)
