import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnxgrad import AdamW, LoRA, Trainer, UsageError

from ...support import assert_close, session
from .decoders import Plain, feeds_for, genai_folder, optimum_folder, padded_batch, pairs

TOKENS = [4, 9, 17, 3]


def with_adapter(path):
    adapter, options = ort.LoraAdapter(), ort.RunOptions()
    adapter.Load(str(path))
    options.add_active_adapter(adapter)
    return options, adapter  # the options do not keep it alive


@pytest.mark.parametrize("int4", [False, True])
def test_two_adapters_switch_on_one_plain_session(tmp_path, int4):
    folder = genai_folder(tmp_path / "model", int4=int4)
    for task, rank in enumerate([2, 5]):
        trainer = Trainer(folder, "next_token", AdamW(0.02), lora=LoRA("all-linear", rank, alpha=7))
        trainer.fit([padded_batch(seed=task)] * 5, 1)
        trainer.save(tmp_path / f"tuned{task}")
        trainer.save_adapter(
            tmp_path / f"{task}.onnx_adapter", None if task else tmp_path / "base.onnx"
        )
    base, feeds = (
        session(tmp_path / "base.onnx"),
        feeds_for(onnx.load(folder / "model.onnx"), TOKENS),
    )
    original = Plain(folder).logits(TOKENS)
    for task in (0, 1, 0):
        options, _adapter = with_adapter(tmp_path / f"{task}.onnx_adapter")
        expected = Plain(tmp_path / f"tuned{task}").logits(TOKENS)
        assert np.abs(expected - original).max() > 0.5
        assert_close(base.run(["logits"], feeds, options)[0][0], expected, 1e-4)
        assert_close(base.run(["logits"], feeds)[0][0], original, 1e-6)


def test_an_adapter_reaches_into_the_branches_of_a_merged_decoder(tmp_path):
    folder, name = optimum_folder(tmp_path / "model"), "decoder_model_merged.onnx"
    trainer = Trainer(folder, "next_token", AdamW(0.02), lora=LoRA(["wq", "wv", "cross"]))
    trainer.fit([pairs()] * 5, 1)
    trainer.save(tmp_path / "tuned")
    trainer.save_adapter(tmp_path / "task.onnx_adapter", tmp_path / "base")
    options, _adapter = with_adapter(tmp_path / "task.onnx_adapter")
    feeds = feeds_for(onnx.load(folder / name), TOKENS[:1])
    feeds["encoder_hidden_states"] = np.linspace(-1, 1, 64, dtype=np.float32).reshape(1, 2, 32)
    feeds["encoder_attention_mask"] = np.ones((1, 2), np.int64)
    for cached in (False, True):
        feeds["use_cache_branch"] = np.array([cached])
        expected = session(tmp_path / "tuned" / name).run(["logits"], feeds)[0]
        assert_close(
            session(tmp_path / "base" / name).run(["logits"], feeds, options)[0], expected, 1e-4
        )


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({}, "no adapter"),
        ({"lora": LoRA("wq"), "train": ["head"]}, "cannot hold 'head'"),
        ({"lora": LoRA("all-linear")}, "in the encoder and in the decoder"),
    ],
)
def test_a_file_that_would_hold_only_part_of_a_run_is_refused(tmp_path, settings, complaint):
    trainer = Trainer(optimum_folder(tmp_path / "model"), "next_token", **settings)
    with pytest.raises(UsageError, match=complaint):
        trainer.save_adapter(tmp_path / "task.onnx_adapter")
    assert not (tmp_path / "task.onnx_adapter").exists()
