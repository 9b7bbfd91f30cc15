"""Training with the state in a device's memory, against the CPU's and PyTorch's numbers."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import onnxgrad
from onnxgrad import SGD, AdamW, DataError, LoRA, NonFiniteError, Trainer
from onnxgrad.runtime import session
from onnxgrad.runtime.providers import choose_provider

from ..models import (
    assert_same_weights,
    classification,
    dropping_mlp,
    initializers,
    language_model,
    mlp,
    noisy_mlp,
    regression,
    tokens,
)
from ..references.jobs import ARCHITECTURES, OBJECTIVES
from ..support import floats, ints, normal, parse
from ..tasks.chat.decoders import genai_folder, optimum_folder, padded_batch, pairs

ADAMW = AdamW(0.01, eps=1e-4)  # a smaller eps would magnify rounding
BATCHES = [regression(rows, seed=rows) for rows in (8, 3, 5, 8, 4, 6)]


def trained_alike(gpu, batches, *arguments, **options):
    """A trainer on the CPU and one on the device, after steps whose losses and weights agree."""
    both = [Trainer(*arguments, provider=name, **options) for name in ("cpu", gpu)]
    start = both[0].weights
    expected, found = ([trainer.step(batch) for batch in batches] for trainer in both)
    assert_allclose(found, expected, rtol=1e-4)
    assert_same_weights(both[1].weights, both[0].weights, 1e-4)
    assert max(np.abs(x - start[name]).max() for name, x in both[1].weights.items()) > 1e-3
    return both


@pytest.mark.parametrize(
    "optimizer", [SGD(0.1, momentum=0.9), ADAMW, onnxgrad.RMSprop(0.01, eps=1e-3)], ids=repr
)
def test_steps(gpu, optimizer):
    cpu, device = trained_alike(gpu, BATCHES, mlp(), "mse", optimizer, clip_norm=0.5)
    assert device.evaluate(BATCHES[0]) == pytest.approx(cpu.evaluate(BATCHES[0]), rel=1e-4)


def test_accumulation(gpu):
    trained_alike(gpu, BATCHES, mlp(), "mse", ADAMW, accumulate=3)


@pytest.mark.parametrize("int4", [False, True])
def test_lora_on_a_decoder(gpu, tmp_path, int4):
    folder = genai_folder(tmp_path / "model", int4=int4)
    batches = [padded_batch(seed=seed) for seed in range(3)]
    cpu, device = trained_alike(gpu, batches, folder, "next_token", ADAMW, lora=LoRA(rank=2))
    assert device.generate([[3, 5]], 3).tolist() == cpu.generate([[3, 5]], 3).tolist()


def test_an_encoder_and_a_decoder(gpu, tmp_path):
    trained_alike(gpu, [pairs(), pairs(1)], optimum_folder(tmp_path / "model"), "next_token", ADAMW)


@pytest.mark.parametrize("job", OBJECTIVES + ARCHITECTURES, ids=repr)
def test_objectives_against_pytorch(gpu, job):
    (losses, weights), trainer = job.expected(), job.trainer(provider=gpu)
    assert_allclose([trainer.step(batch) for batch in job.batches()], losses, atol=1e-4)
    assert_same_weights(trainer.weights, {name: weights[name] for name in trainer.weights}, 1e-4)


def test_running_statistics_and_dropout(gpu, tmp_path):
    saved = []
    for trainer in trained_alike(gpu, BATCHES, noisy_mlp(), "mse", SGD(0.1)):
        trainer.save(tmp_path / "tuned.onnx")
        saved.append(initializers(tmp_path / "tuned.onnx"))
    assert_same_weights(saved[1], saved[0], 1e-4)
    assert np.abs(saved[1]["mean"] - initializers(noisy_mlp())["mean"]).max() > 0.1


def with_a_node_for_the_cpu():
    return parse(
        "g (float[n, 4] x) => (float[n, 3] y) { v = Celu(w) p = MatMul(x, v) y = Add(p, b) }",
        w=normal(4, 3),
        b=normal(3),
    )


@pytest.mark.parametrize("model", [mlp, with_a_node_for_the_cpu])
def test_every_node_reads_the_current_weights(gpu, model):
    both, x = trained_alike(gpu, BATCHES, model(), "mse", SGD(0.1)), {"x": normal(2, 4)}
    name, old = next(iter(both[0].weights.items()))
    results = []
    for trainer in both:
        before = trainer.predict(x)["y"]
        trainer.set_weights({name: -old})
        after = trainer.predict(x)["y"]
        results.append([*before.flat, *after.flat, trainer.step(BATCHES[0])])
    assert_allclose(results[1], results[0], atol=1e-4)


@pytest.mark.parametrize("carried_on", ["the same", "cpu"])
def test_resuming_amid_accumulation(gpu, tmp_path, carried_on):
    cpu, _ = trained_alike(gpu, BATCHES, dropping_mlp(), "mse", ADAMW, accumulate=2)
    first, second = (
        Trainer(dropping_mlp(), "mse", ADAMW, accumulate=2, provider=name)
        for name in (gpu, "cpu" if carried_on == "cpu" else gpu)
    )
    for batch in BATCHES[:3]:
        first.step(batch)
    first.save_checkpoint(tmp_path / "checkpoint")
    second.load_checkpoint(tmp_path / "checkpoint")
    for batch in BATCHES[3:]:
        second.step(batch)
    assert_same_weights(second.weights, cpu.weights, 1e-4)


@pytest.fixture
def transfers(gpu, monkeypatch):
    """Notes the shape of each array that onnxgrad itself moves to or from the device."""
    memory, moved = type(choose_provider(gpu).memory), []

    def watch(name):
        method = getattr(memory, name)
        monkeypatch.setattr(memory, name, lambda *a: moved.append(a[-1].shape) or method(*a))

    for name in ("holding", "read", "write"):
        watch(name)
    return moved


def shapes_on_the_host(monkeypatch, folder, work):
    """Of all that onnxruntime copies to the host or computes there, in any session."""
    started, start = [], session.Session._start

    def profiled(self, serialized, options):
        options.enable_profiling = True
        options.profile_file_prefix = str(folder / str(len(started)))
        started.append(self)
        return start(self, serialized, options)

    monkeypatch.setattr(session.Session, "_start", profiled)
    work()
    events = [e for each in started for e in json.loads(Path(each.end_profiling()).read_text())]
    return {
        tuple(shape)
        for node in (event["args"] for event in events if "provider" in event.get("args", ()))
        if node["provider"] == "CPUExecutionProvider" or node["op_name"].startswith("Memcpy")
        for value in node["input_type_shape"]
        for kind, shape in value.items()
        if kind == "float"
    }


@pytest.mark.parametrize(("model", "crosses"), [(mlp, False), (with_a_node_for_the_cpu, True)])
def test_no_weight_crosses_to_the_host(gpu, transfers, monkeypatch, tmp_path, model, crosses):
    def train():
        trainer = Trainer(model(), "cross_entropy", ADAMW, clip_norm=1, accumulate=2, provider=gpu)
        for step in range(6):
            transfers.clear() if step == 2 else None  # by now, all buffers have been made
            trainer.step(classification())
        assert not transfers

    matrices = {x.shape for x in initializers(model()).values() if x.ndim == 2}
    assert bool(shapes_on_the_host(monkeypatch, tmp_path, train) & matrices) == crosses


def test_a_frozen_weight_goes_to_the_device_once(gpu, transfers):
    trainer = Trainer(mlp(hidden=1100), "mse", freeze="w1", provider=gpu)
    made = transfers.count((4, 1100))
    for batch in BATCHES[:3]:
        trainer.step(batch)
    trainer.evaluate(BATCHES[0])
    trainer.predict({"x": normal(2, 4)})
    assert made <= transfers.count((4, 1100)) in (1, 2)  # WebGPU makes a buffer, then writes it


@pytest.mark.parametrize(("key", "bad"), [("ids", 7), ("ids", -8), ("target", 7)])
def test_an_index_out_of_range_is_refused_and_changes_nothing(gpu, key, bad):
    trainer, batch = Trainer(language_model(), provider=gpu), tokens()
    trainer.step(batch)
    before, batch[key][1, 0] = trainer.weights, bad
    for call in (trainer.step, trainer.evaluate):
        with pytest.raises(DataError, match=f"'{key}' holds"):
            call(batch)
    assert_same_weights(trainer.weights, before)


def test_a_bad_index_in_a_function_a_prediction_and_an_objective(gpu):
    def objective(op, model, batch):
        scores = model(batch["ids"], batch["attention_mask"])["scores"]
        return onnxgrad.losses.cross_entropy(scores, batch["target"])

    inputs = {"ids": ints(1, 9)[None], "attention_mask": ints(1, 1)[None]}
    function = onnxgrad.value_and_grad(language_model(), provider=gpu)
    for call in (function, Trainer(language_model(), provider=gpu).predict):
        with pytest.raises(DataError, match="'ids' holds an index that is outside the 7 entries"):
            call(inputs)
    batch = tokens()
    batch["target"][0, 0] = 7
    with pytest.raises(DataError, match="'target' holds"):
        Trainer(language_model(), objective=objective, provider=gpu).step(batch)


LOOKUPS = {
    "positions": "s = Shape(x) n = Gather(s, zero) i = Range(zero, n, one) y = Gather(table, i)",
    "computed": "p = MatMul(x, gain) i = Cast<to=7>(p) y = Gather(table, i)",
    "in a branch": """i = Cast<to=7>(column) t = ReduceSum<keepdims=0>(i) c = Greater(t, zero)
        y = If(c) <then_branch = a () => (float[n, 2] u) { u = Gather(table, i) },
                   else_branch = b () => (float[n, 2] v) { v = Concat<axis=1>(x, x) }>""",
    "in a loop": """i = Cast<to=7>(column)
        y = Scan(i) <num_scan_inputs=1, body = a (int64 k) => (float[2] u) { u = Gather(table, k) }>""",
}


@pytest.mark.parametrize("nodes", LOOKUPS.values(), ids=LOOKUPS)
def test_an_index_that_the_model_makes_is_checked(gpu, nodes):
    text = f"g (float[n, 1] x) => (float[n, 2] y) {{ column = Reshape(x, flat) {nodes} }}"
    model = parse(text, table=normal(7, 2, seed=1), gain=floats(1), flat=ints(-1), zero=0, one=1)
    good, bad = ({"x": np.arange(n, dtype="f")[:, None], "target": normal(n, 2)} for n in (7, 8))
    _, trainer = trained_alike(gpu, [good], model, "mse", SGD(0.1), train="table")
    with pytest.raises(DataError, match="7 entries of 'table'"):
        trainer.step(bad)


def test_nan_that_a_relu_may_hide_is_refused(gpu, recwarn):
    trainer, batch = Trainer(mlp(), "mse", provider=gpu), regression()
    trainer.step(batch)
    assert not recwarn
    batch["x"][0, 0] = np.nan
    with pytest.raises(NonFiniteError, match="'x' holds NaN"):
        trainer.predict({"x": batch["x"]})


def test_weights_that_overflow_behind_a_finite_loss_are_noticed(provider, tmp_path):
    model = parse(
        "g (float[n] x) => (float y) { p = Mul(x, w) t = Tanh(p) y = ReduceSum<keepdims=0>(t) }",
        w=floats(0, 0),
    )
    trainer = Trainer(model, "y", SGD(1e30), provider=provider)
    with pytest.raises(NonFiniteError, match="NaN or infinity in 'w'"):
        trainer.step({"x": floats(1e10, 1)})
    with pytest.raises(NonFiniteError):
        trainer.save(tmp_path / "tuned.onnx")


def test_float64_on_webgpu_is_right_and_says_where_it_runs(webgpu):
    text = "g (double[n, 4] x) => (double[n, 3] y) { y = MatMul(x, w) }"
    with pytest.warns(onnxgrad.Notice, match="no float64"):
        trained_alike(webgpu, BATCHES, parse(text, w=normal(4, 3, dtype=float)), "mse", ADAMW)


def test_the_command_line(gpu, cli, tmp_path):
    onnx.save(mlp(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **classification(32))
    for name in ("cpu", gpu):
        flags = "--loss", "cross_entropy", "--provider", name, "-o", tmp_path / f"{name}.onnx"
        outcome = cli("train", tmp_path / "model.onnx", "--data", tmp_path / "data.npz", *flags)
        assert outcome.status == 0, outcome.err
    tuned = [initializers(tmp_path / f"{name}.onnx") for name in ("cpu", gpu)]
    assert_same_weights(tuned[1], tuned[0], 1e-4)
