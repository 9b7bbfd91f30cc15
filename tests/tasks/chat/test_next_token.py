"""Losses and gradients of language models' folders, against their files on plain onnxruntime."""

import numpy as np
import onnx
import pytest

from onnxgrad import SGD, AdamW, DataError, LoRA, Loss, ModelError, Trainer, UsageError
from onnxgrad.graph.builder import Builder

from ...support import assert_close, normal, parse, run_folder
from .decoders import END, IGNORED, Plain, genai_folder, optimum_folder, padded_batch, pairs

MANY = 2100  # classes, enough for the output layer to run in chunks


def tensors_of(folder):
    return {
        (path.name, tensor.name): onnx.numpy_helper.to_array(tensor)
        for path in folder.glob("*.onnx")
        for tensor in onnx.load(path).graph.initializer
    }


def assert_step_follows_the_slope(folder, trainer, batch, tmp_path, names, **options):
    """A step of SGD at rate 1 moves each weight by its gradient, in every file that holds it."""
    assert trainer.step(batch) == pytest.approx(Plain(folder).loss(batch, **options), rel=1e-5)
    trainer.save(tmp_path / "tuned")
    before, after = tensors_of(folder), tensors_of(tmp_path / "tuned")
    assert before.keys() == after.keys()
    for (file, name), old in before.items():
        gradient = old.astype(np.float64) - after[file, name]
        if name not in names.split():
            assert not gradient.any(), name
            continue
        direction = gradient / np.linalg.norm(gradient) + normal(*old.shape) / old.size**0.5
        above, below = (
            Plain(folder, **{name: h * direction}).loss(batch, **options) for h in (0.01, -0.01)
        )
        assert (gradient * direction).sum() == pytest.approx((above - below) / 0.02, rel=5e-3), name


@pytest.mark.parametrize("left", [False, True])
def test_a_decoder_with_padding_on_either_side(tmp_path, left):
    folder = genai_folder(tmp_path / "model")
    trainer = Trainer(folder, "next_token", SGD(1.0))
    names = "embedding norm wq wk wv wo up down head"
    assert_step_follows_the_slope(folder, trainer, padded_batch(left=left), tmp_path, names)


def test_a_weight_in_two_files_and_two_branches_is_one_weight(tmp_path):
    folder = optimum_folder(tmp_path / "model")
    trainer = Trainer(folder, "next_token", SGD(1.0))
    assert len(trainer.weight_shapes) == 7
    assert_step_follows_the_slope(
        folder, trainer, pairs(), tmp_path, "embedding mix wq wk wv cross head"
    )


@pytest.mark.parametrize(
    ("names", "soft_cap", "smoothing"),
    [("wq down", None, 0), ("up head", 2.0, 0), ("embedding head", None, 0.2)],
)
def test_many_classes_are_scored_in_chunks(
    tmp_path, forms, monkeypatch, names, soft_cap, smoothing
):
    monkeypatch.setattr("onnxgrad.objectives.chunks.MOST_LOGITS", 5 * MANY)
    folder = genai_folder(tmp_path / "model", MANY, soft_cap=soft_cap)
    trainer = Trainer(
        folder, Loss("next_token", label_smoothing=smoothing), SGD(1.0), train=names.split()
    )
    batch = padded_batch((30, 9, 17), MANY)
    assert_step_follows_the_slope(folder, trainer, batch, tmp_path, names, smoothing=smoothing)
    assert "chunked logits" in forms


@pytest.mark.parametrize("exact_shapes", [0, 2])
def test_a_trained_output_layer_needs_no_loop_for_one_chunk(tmp_path, monkeypatch, exact_shapes):
    monkeypatch.setattr("onnxgrad.engine.stepper.MOST_SPECIALIZED", exact_shapes)
    folder, batch = genai_folder(tmp_path / "model", MANY), padded_batch((9, 4), MANY)
    trainer = Trainer(folder, "next_token", SGD(1.0), train=["up", "head"])
    loops, loop = [], Builder.loop
    monkeypatch.setattr(Builder, "loop", lambda *given: loops.append(1) or loop(*given))
    assert_step_follows_the_slope(folder, trainer, batch, tmp_path, "up head")
    assert bool(loops) == (not exact_shapes)  # built, but behind an If


def test_plain_cross_entropy_is_scored_in_chunks_too(tmp_path, forms):
    folder, batch = genai_folder(tmp_path / "model", MANY), padded_batch(vocabulary=MANY)
    given = {key: batch[key] for key in ("input_ids", "attention_mask")}
    given |= {
        f"past_key_values.0.{kind}": np.zeros((3, 2, 0, 16), np.float32)
        for kind in ("key", "value")
    }
    given["target"] = np.pad(batch["labels"][:, 1:], [(0, 0), (0, 1)], constant_values=IGNORED)
    trainer = Trainer(
        folder / "model.onnx", Loss("cross_entropy", on="logits"), lora=LoRA("all-linear")
    )
    assert trainer.step(given) == pytest.approx(Plain(folder).loss(batch), rel=1e-5)
    assert "chunked logits" in forms


def test_labels_are_the_tokens_unless_given(tmp_path):
    folder, batch = genai_folder(tmp_path / "model"), padded_batch(left=True)
    expected = Plain(folder).loss(batch | {"labels": batch["input_ids"]})
    del batch["labels"]
    assert Trainer(folder, "next_token").evaluate(batch)["loss"] == pytest.approx(
        expected, rel=1e-5
    )


def test_a_cache_that_would_be_ignored_is_refused(tmp_path):
    trainer = Trainer(genai_folder(tmp_path / "model"), "next_token")
    with pytest.raises(DataError, match="past_key_values"):
        trainer.step(padded_batch() | {"past_key_values.0.key": np.ones((3, 2, 1, 16), np.float32)})


def test_accumulation_counts_by_token(tmp_path):
    folder, batch = genai_folder(tmp_path / "model"), padded_batch((12, 3, 5))
    whole, halves = (Trainer(folder, "next_token", SGD(0.5), accumulate=n) for n in (1, 2))
    whole.step(batch)
    halves.step({key: x[:1] for key, x in batch.items()})
    halves.step({key: x[1:, :5] for key, x in batch.items()})
    for name, expected in whole.weights.items():
        assert_close(halves.weights[name], expected, 1e-5, name)


def test_a_long_batch_runs_in_parts_with_the_same_gradient(tmp_path, monkeypatch):
    from onnxgrad.engine.gradient_program import GradientProgram

    rows, run = [], GradientProgram.run
    monkeypatch.setattr(
        GradientProgram, "run", lambda self, part, *a: rows.append(part.rows) or run(self, part, *a)
    )
    monkeypatch.setattr("onnxgrad.compile.cpu.target.CpuTarget.most_tokens", 24)
    folder = genai_folder(tmp_path / "model")
    trainer = Trainer(folder, "next_token", SGD(1.0), train=["wq", "head"])
    assert_step_follows_the_slope(
        folder, trainer, padded_batch((12, 3, 5, 2, 9)), tmp_path, "wq head"
    )
    assert rows == [2, 2, 1]


@pytest.mark.parametrize("kind", ["genai", "int4", "optimum"])
def test_what_lora_learnt_is_saved_and_generated(tmp_path, kind):
    if kind == "optimum":
        folder, batch = optimum_folder(tmp_path / "model"), pairs()
    else:
        folder, batch = genai_folder(tmp_path / "model", int4=kind == "int4"), padded_batch()
    (folder / "README.md").write_text("kept")
    trainer = Trainer(folder, "next_token", AdamW(0.02), lora=LoRA("all-linear", rank=4))
    assert not any("head" in name for name in trainer.weight_shapes)
    losses = [trainer.step(batch) for _ in range(40)]
    assert losses[0] == pytest.approx(Plain(folder).loss(batch), rel=1e-4)
    trainer.save(tmp_path / "tuned")
    assert {p.name for p in folder.iterdir()} == {p.name for p in (tmp_path / "tuned").iterdir()}
    tuned = Plain(tmp_path / "tuned")
    assert tuned.loss(batch) == pytest.approx(trainer.evaluate(batch)["loss"], rel=1e-3)
    assert tuned.loss(batch) < losses[0] / 10
    prompts = padded_batch((5, 2, 3), left=True)
    found = trainer.generate(prompts["input_ids"], 6, attention_mask=prompts["attention_mask"])
    for row, tokens, mask in zip(
        found, prompts["input_ids"], prompts["attention_mask"], strict=True
    ):
        expected = tuned.greedy(tokens[mask > 0], 6)
        assert row[: len(expected)].tolist() == expected and set(row[len(expected) :]) <= {0, END}


def test_packed_weights_are_shared_and_expanded_late_with_the_same_result(
    tmp_path, monkeypatch, native
):
    from onnxgrad.compile import expansions as expanding
    from onnxgrad.runtime import frozen

    folder, batch = genai_folder(tmp_path / "model", int4=True, width=256), padded_batch()

    def trained():
        trainer = Trainer(folder, "next_token", SGD(0.1), lora=LoRA("all-linear"))
        return [trainer.step(batch) for _ in range(3)], trainer

    usual, delays, copies = trained()[0], [], []
    delayed, in_memory = expanding.delayed, frozen._in_memory
    monkeypatch.setattr(expanding, "delayed", lambda *given: delays.append(1) or delayed(*given))
    monkeypatch.setattr(frozen, "_in_memory", lambda x: copies.append(x.shape) or in_memory(x))
    for module in (expanding, frozen):
        monkeypatch.setattr(module, "LEAST_TOTAL_BYTES", 0)
    losses, trainer = trained()
    assert losses == pytest.approx(usual, rel=1e-5)
    assert delays or native  # a Product reads the packed weights as they are
    assert losses[0] == pytest.approx(Plain(folder).loss(batch), rel=1e-4)
    held = len(copies)
    for length in (3, 9, 11):
        trainer.step(padded_batch((length, 3)))
    trainer.evaluate(batch)
    trainer.generate([[4, 5]], 2)
    assert len(copies) == held >= 6


@pytest.mark.parametrize(
    ("make", "batch"), [(genai_folder, padded_batch()), (optimum_folder, pairs())]
)
def test_checkpoints_and_exports_of_a_folder(tmp_path, cli, make, batch):
    folder = make(tmp_path / "model")
    first, second = (
        Trainer(folder, "next_token", AdamW(0.01), lora=LoRA("all-linear")) for _ in "ab"
    )
    first.step(batch)
    first.save_checkpoint(tmp_path / "state")
    first.export(tmp_path / "step")
    second.load_checkpoint(tmp_path / "state")
    assert cli("apply", folder, tmp_path / "state", "-o", tmp_path / "tuned").status == 0
    losses = [first.step(batch) for _ in range(3)]
    assert [second.step(batch) for _ in range(3)] == losses
    assert run_folder(tmp_path / "step", [batch] * 3)[0] == pytest.approx(losses, rel=1e-4)
    assert Plain(tmp_path / "tuned").loss(batch) == pytest.approx(losses[0], rel=1e-4)


def test_a_branch_that_is_not_taken_need_not_fit_an_empty_cache():
    model = parse(
        """g (float[n, 3] x, float[n, past] cache, bool cached) => (float[n, ?] y) {
            y = If (cached) <
                then_branch = later () => (float[n, ?] a) {
                    sizes = Shape(cache) flat = Constant <value_ints = [-1]> ()
                    line = Reshape(cache, flat) a = Reshape(line, sizes)
                },
                else_branch = first () => (float[n, ?] b) { b = MatMul(x, w) }>
        }""",
        w=normal(3, 2),
    )
    batch = {"x": normal(4, 3), "cache": normal(4, 0), "cached": np.array(False)}
    loss = Trainer(model, "mse").step(batch | {"target": np.zeros((4, 2), np.float32)})
    assert loss == pytest.approx(((normal(4, 3) @ normal(3, 2)) ** 2).mean(), rel=1e-5)


def cacheless(mixing, output="logits"):
    return parse(
        f"""g (int64[b, t] input_ids) => (float[b, t, 40] {output}) {{
            x = Gather(embedding, input_ids) axis = Constant <value_int = 1> ()
            h = {mixing} (x, axis) {output} = MatMul(h, head)
        }}""",
        embedding=normal(40, 8),
        head=normal(8, 40),
    )


def test_a_model_that_sees_ahead_or_gives_no_logits_is_refused(tmp_path, cli):
    assert Trainer(cacheless("CumSum"), "next_token").step(padded_batch()) > 0
    with pytest.raises(ModelError, match="no logits"):
        Trainer(cacheless("CumSum", "hidden_states"), "next_token")
    onnx.save(cacheless("CumSum <reverse = 1>"), tmp_path / "model.onnx")
    with pytest.raises(ModelError, match="not causal"):
        Trainer(tmp_path, "next_token")
    out = cli("inspect", tmp_path).out
    assert "not causal" in out and "onnxgrad finetune" not in out


@pytest.mark.parametrize("node_name", ["/Add", ""])
def test_a_nameless_bias_of_zeros_is_saved_in_every_file_or_refused(tmp_path, node_name):
    for file, bias in (
        ("decoder_model", "onnx::Add_8"),
        ("decoder_with_past_model", "onnx::Add_7"),
    ):
        model = cacheless("CumSum")
        model.graph.node[-1].output[0] = "raw"
        model.graph.node.append(onnx.helper.make_node("Add", ["raw", bias], ["logits"], node_name))
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.zeros((1, 40), np.float32), bias)
        )
        onnx.save(model, tmp_path / f"{file}.onnx")
    if not node_name:
        with pytest.raises(ModelError, match="nothing tells whether 'onnx::Add_7'"):
            Trainer(tmp_path, "next_token", train=["onnx::Add_8"])
        return
    trainer = Trainer(tmp_path, "next_token", train=["onnx::Add_8"])
    trainer.step(padded_batch())
    trainer.save(tmp_path / "tuned")
    first, second = (x for (_, name), x in tensors_of(tmp_path / "tuned").items() if "Add" in name)
    assert first.any() and np.array_equal(first, second)


def test_a_folder_that_holds_another_model_is_not_saved_into(tmp_path):
    trainer = Trainer(optimum_folder(tmp_path / "model"), "next_token")
    with pytest.raises(UsageError, match="left from another model"):
        trainer.save(genai_folder(tmp_path / "used"))
