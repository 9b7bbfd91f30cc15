"""An encoder and a decoder that start with equal tensors share only those that the model ties."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxgrad import SGD, Trainer

from ...support import assert_close, normal, parse
from .test_next_token import tensors_of

RELEASED = Path(__file__).parents[2] / "formats/1/language"
BATCH = {"input_ids": [[3, 4, 5, 9], [6, 7, 8, 2]], "labels": [[5, 3, 2], [9, 4, 2]]}
_BLOCK = """sizes = Shape(input_ids) one = Constant <value_int = 1> () zero = Constant <value_int = 0> ()
    length = Gather(sizes, one) places = Range(zero, length, one) ids = Identity(input_ids)
    x = Gather(words, ids) p = Gather(positions, places) s = Add(x, p) m = MatMul(s, mix)"""


def twin_folder(folder, **config):
    """Both halves start alike, and the output layer is the words' transpose."""
    alike = {"words": normal(10, 4), "positions": normal(6, 4), "mix": normal(4, 4)}
    encoder = f"""g (int64[b, s] input_ids) => (float[b, s, 4] last_hidden_state) {{
        {_BLOCK} last_hidden_state = Tanh(m) }}"""
    decoder = f"""g (int64[b, t] input_ids, float[b, s, 4] encoder_hidden_states) => (float[b, t, 10] logits) {{
        {_BLOCK} axis = Constant <value_ints = [1]> () read = ReduceMean(encoder_hidden_states, axis)
        h = Add(m, read) raw = MatMul(h, head) logits = Add(raw, "onnx::Add_9") }}"""
    own = {"head": alike["words"].T.copy(), "onnx::Add_9": normal(1, 10)}
    folder.mkdir()
    onnx.save(parse(encoder, **alike), folder / "encoder_model.onnx")
    for name in ("decoder_model", "decoder_with_past_model"):
        onnx.save(parse(decoder, **alike, **own), folder / f"{name}.onnx")
    (folder / "config.json").write_text(json.dumps({"decoder_start_token_id": 1} | config))
    return folder


@pytest.mark.parametrize(
    ("config", "tied"),
    [
        ({"model_type": "bart", "tie_encoder_decoder": False}, "words"),
        ({"model_type": "marian", "share_encoder_decoder_embeddings": False}, ""),
        ({"model_type": "encoder-decoder", "tie_encoder_decoder": False}, ""),
        ({"model_type": "encoder-decoder", "tie_encoder_decoder": True}, "words positions mix"),
    ],
)
def test_only_what_the_configuration_ties_stays_equal(tmp_path, config, tied):
    folder = twin_folder(tmp_path / "model", **config)
    trainer = Trainer(folder, "next_token", SGD(0.5))
    trainer.step(BATCH)
    trainer.save(tmp_path / "tuned")
    before, after = tensors_of(folder), tensors_of(tmp_path / "tuned")
    encoder, decoder, with_past = (
        {name: x for (file, name), x in after.items() if file == f"{part}_model.onnx"}
        for part in ("encoder", "decoder", "decoder_with_past")
    )
    assert {name for name in encoder if np.array_equal(encoder[name], decoder[name])} == {
        *tied.split()
    }
    assert all(np.array_equal(decoder[name], with_past[name]) for name in decoder)
    assert np.array_equal(decoder["head"], decoder["words"].T)
    assert {key[1] for key in after if np.array_equal(before[key], after[key])} == {"onnx::Add_9"}


def test_the_buffer_on_the_logits_trains_if_it_is_named(tmp_path):
    trainer = Trainer(twin_folder(tmp_path / "model"), "next_token", train=["onnx::Add_9"])
    assert list(trainer.weight_shapes) == ["onnx::Add_9"]


def assert_same_folders(found, expected):
    found, expected = tensors_of(found), tensors_of(expected)
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        assert_close(found[key], values, 1e-5, str(key))


def test_a_released_checkpoint_goes_on_with_its_own_weights(tmp_path):
    """It joins all equal tables, and trains the buffer. `tuned` is one step further."""
    trainer = Trainer(RELEASED / "model", "next_token", SGD(0.1, momentum=0.9))
    shapes = trainer.weight_shapes
    trainer.save_checkpoint(tmp_path / "new")
    trainer.load_checkpoint(RELEASED / "checkpoint.safetensors")
    trainer.save_checkpoint(tmp_path / "again")
    trainer.load_checkpoint(tmp_path / "new")
    assert trainer.weight_shapes == shapes
    trainer.load_checkpoint(tmp_path / "again")
    trainer.step(BATCH)
    trainer.save(tmp_path / "tuned")
    assert_same_folders(tmp_path / "tuned", RELEASED / "tuned")


def test_a_released_export_is_applied_to_every_file(tmp_path, cli):
    state = RELEASED / "state.safetensors"
    assert cli("apply", RELEASED / "model", state, "-o", tmp_path / "tuned").status == 0
    assert_same_folders(tmp_path / "tuned", RELEASED / "tuned")


def test_a_checkpoint_with_tables_apart_is_applied(tmp_path, cli):
    trainer = Trainer(RELEASED / "model", "next_token", SGD(0.5))
    trainer.step(BATCH)
    trainer.save_checkpoint(tmp_path / "state")
    trainer.save(tmp_path / "saved")
    assert cli("apply", RELEASED / "model", tmp_path / "state", "-o", tmp_path / "out").status == 0
    assert_same_folders(tmp_path / "out", tmp_path / "saved")
