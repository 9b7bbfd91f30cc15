"""A tuned folder changes all at once, with its tokenizer and settings."""

import shutil
import sys
from pathlib import Path

import pytest

from onnxgrad import Trainer

from ...models import mlp
from ...support import normal, visible_files
from .decoders import add_tokenizer, genai_folder, optimum_folder
from .test_finetune import FORGETFUL, TEMPLATE, chat, write

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs links")


def assert_changes_at_once(monkeypatch, folder, action):
    """A kill leaves what there is to see before some rename."""
    seen, rename = [visible_files(folder)], Path.replace

    def watching(*paths):
        seen.append(visible_files(folder))
        return rename(*paths)

    monkeypatch.setattr(Path, "replace", watching)
    action()
    old, new = seen[0], visible_files(folder)
    assert old != new and len(seen) > 3 and all(each in (old, new) for each in seen)
    return new


def test_finetune_saves_its_tokenizer_with_the_model(tmp_path, monkeypatch, cli):
    source, out = add_tokenizer(genai_folder(tmp_path / "model"), TEMPLATE), tmp_path / "out"
    other = add_tokenizer(genai_folder(tmp_path / "other"), FORGETFUL)
    (source / "merges.txt").write_text("of the old tokenizer")
    shutil.copytree(source, out)
    (out / "notes.md").write_text("mine")
    data = write(tmp_path / "chat.jsonl", [chat("sky", "blue")])
    arguments = ["finetune", source, "--data", data, "-o", out, "--epochs", 1, "--tokenizer", other]
    new = assert_changes_at_once(monkeypatch, out, lambda: cli(*arguments))
    assert new["notes.md"] == b"mine" and "merges.txt" not in new
    assert all(new[file.name] == file.read_bytes() for file in other.glob("tokenizer*"))


@pytest.mark.filterwarnings("ignore::onnxgrad.Notice")
def test_files_and_folders_of_a_dict_are_saved_together(tmp_path, monkeypatch):
    models = {"small": mlp(), "large": optimum_folder(tmp_path / "model")}
    trainer = Trainer(models, objective=lambda op, model, batch: None)
    trainer.save(tmp_path / "out")
    trainer.set_weights({name: normal(*x.shape) for name, x in trainer.weights.items()})
    assert_changes_at_once(monkeypatch, tmp_path / "out", lambda: trainer.save(tmp_path / "out"))
