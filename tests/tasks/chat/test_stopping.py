"""A tuned folder stops after its answer, on plain onnxruntime with the folder's own files."""

import json

import numpy as np
import onnx
import pytest
import tokenizers

from onnxgrad import LoRA, Trainer
from onnxgrad.model.language.folders import open_language_model
from onnxgrad.model.language.output_layer import indistinct_tokens, output_layer_of

from .decoders import END, IGNORED, START, Plain, add_tokenizer, genai_folder, optimum_folder, pairs
from .test_finetune import TEMPLATE, chat, write


def change_head(folder, name, change):
    model = onnx.load(folder / "model.onnx")
    tensor = next(each for each in model.graph.initializer if each.name == name)
    values = onnx.numpy_helper.to_array(tensor).copy()
    change(values)
    tensor.CopyFrom(onnx.numpy_helper.from_array(values, name))
    (folder / "model.onnx.data").unlink(missing_ok=True)
    onnx.save(model, folder / "model.onnx")


def with_reserved_end(folder):
    """The end token has the row of its neighbours, and loses a tie to the first."""
    change_head(folder, "head", lambda head: np.copyto(head[:, :4], head[:, :1].copy()))
    return add_tokenizer(folder, TEMPLATE)


def encode(folder, text):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def test_the_tuned_folder_gets_the_tokenizer_and_its_end_of_a_turn(tmp_path, cli):
    folder, tuned, other = genai_folder(tmp_path / "model"), tmp_path / "tuned", tmp_path / "other"
    other.mkdir()
    add_tokenizer(other, TEMPLATE.replace("</s>", "<pad>"))
    data = write(tmp_path / "data", [chat("a", "b")])
    for _ in range(2):
        result = cli("finetune", folder, "--data", data, "-o", tuned, "--tokenizer", other)
        assert result.status == 0 and "set eos_token_id" in result.out
    settings = json.loads((tuned / "genai_config.json").read_text())
    assert settings["model"]["eos_token_id"] == [END, 0]
    assert all((tuned / file.name).read_bytes() == file.read_bytes() for file in other.iterdir())


def test_a_least_length_does_not_outlast_shorter_answers(tmp_path, cli):
    folder, tuned = add_tokenizer(optimum_folder(tmp_path / "model"), None), tmp_path / "tuned"
    (folder / "generation_config.json").write_text(json.dumps({"min_length": 56, "num_beams": 4}))
    data = write(tmp_path / "data", [{"prompt": "a", "completion": "b"}])
    assert cli("finetune", folder, "--data", data, "-o", tuned, "--epochs", 1).status == 0
    settings = json.loads((tuned / "generation_config.json").read_text())
    assert settings == {"min_length": 0, "num_beams": 4}


def test_an_end_token_that_was_never_trained_is_learnt(tmp_path, cli):
    folder, tuned = with_reserved_end(genai_folder(tmp_path / "model")), tmp_path / "tuned"
    data = write(tmp_path / "data", [chat("sky", "blue")])
    result = cli("finetune", folder, "--data", data, "-o", tuned, *"--epochs 50 --lr 0.02".split())
    assert "cannot tell '</s>' from other tokens" in result.out
    assert Plain(tuned).greedy(encode(folder, "u:sky</s>a:"), 9) == encode(folder, "blue</s>")[1:]


def test_a_checkpoint_with_no_adapter_on_the_output_layer_goes_on(tmp_path, cli):
    folder, state = with_reserved_end(genai_folder(tmp_path / "model")), tmp_path / "state"
    Trainer(folder, "next_token", lora=LoRA(["all-linear"])).save_checkpoint(state)
    data = write(tmp_path / "data", [chat("sky", "blue")])
    result = cli(
        "finetune", folder, "--data", data, "-o", tmp_path / "tuned", "--checkpoint", state
    )
    assert result.status == 0 and "remove it to learn them" in result.err


def test_rows_that_nothing_can_single_out_are_found(tmp_path):
    def spoil(head):
        head[:, 4], head[:, 5] = 0, head[:, 6] * np.float32(1.01)
        head[:, 7] = np.delete(head, 7, 1).mean(1)

    plain, packed = genai_folder(tmp_path / "plain"), genai_folder(tmp_path / "packed", int4=True)
    change_head(plain, "head", spoil)
    change_head(packed, "head_Q4", lambda levels: levels[9].fill(0x88))
    for folder, expected in ((plain, [4, 5, 6, 7]), (packed, [9])):
        model, _ = open_language_model(folder)
        assert indistinct_tokens(model, output_layer_of(model), range(40)) == expected


def test_labels_may_begin_with_the_start_token(tmp_path):
    folder, batch = optimum_folder(tmp_path / "model"), pairs()
    labels = np.pad(batch["labels"], [(0, 0), (0, 1)], constant_values=IGNORED)
    labels[:2] = np.pad(batch["labels"][:2], [(0, 0), (1, 0)], constant_values=START)
    loss = Trainer(folder, "next_token").step(batch | {"labels": labels})
    assert loss == pytest.approx(Plain(folder).loss(batch), rel=1e-5)


def test_a_first_token_that_the_runtime_forces_is_learnt_and_generated(tmp_path):
    folder, batch = optimum_folder(tmp_path / "model"), pairs()
    (folder / "generation_config.json").write_text(json.dumps({"forced_bos_token_id": START}))
    batch["labels"][:, 0] = START
    trainer = Trainer(folder, "next_token")
    second = Plain(folder).logits([START, START], [4, 5])[-1].argmax()
    assert trainer.generate([[4, 5]], 2).tolist() == [[START, second]]
    assert trainer.step(batch) == pytest.approx(Plain(folder).loss(batch), rel=1e-5)
