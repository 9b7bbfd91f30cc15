"""Exporting into, and applying, a folder that holds other files."""

import errno
import itertools
import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import onnxgrad
from onnxgrad import LoRA, Trainer

from ..models import assert_same_weights, initializers, mlp, regression


def contents(folder):
    """safetensors writes its metadata in no fixed order."""
    return {path.name: path.is_file() and sorted(path.read_bytes()) for path in folder.iterdir()}


def train_as_a_client(folder, name="trained.safetensors"):
    state = {key: array + 1 for key, array in load_file(folder / "state.safetensors").items()}
    save_file({key: array for key, array in state.items() if array.ndim}, folder / name)
    return state


@pytest.mark.parametrize("name", ["manifest.json", "train.onnx", "state.safetensors"])
def test_a_strangers_file_is_not_replaced(tmp_path, name):
    (tmp_path / name).write_text('{"format": 1}')
    with pytest.raises(onnxgrad.UsageError, match="not part of an earlier export"):
        Trainer(mlp()).export(tmp_path)
    assert contents(tmp_path) == {name: sorted(b'{"format": 1}')}


@pytest.mark.parametrize("released", [False, True])
def test_an_earlier_export_is_replaced_unless_a_client_saved_over_it(tmp_path, released):
    first, second, trainer = tmp_path / "first", tmp_path / "second", Trainer(mlp())
    if released:
        shutil.copytree(Path(__file__).parent.parent / "formats/1/export", first)
    else:
        Trainer(mlp(hidden=2)).export(first)
    shutil.copytree(first, second)
    trainer.export(first)
    assert_array_equal(load_file(first / "state.safetensors")["w1"], trainer.weights["w1"])
    train_as_a_client(second, "state.safetensors")
    with pytest.raises(onnxgrad.UsageError, match="client's training"):
        trainer.export(second)


def test_a_failure_at_any_rename_leaves_a_whole_export(tmp_path, monkeypatch):
    trainer, rename = Trainer(mlp()), Path.replace
    trainer.export(tmp_path)
    after = contents(tmp_path)
    Trainer(mlp(hidden=2)).export(tmp_path)
    before = contents(tmp_path)
    for fatal in itertools.count():
        calls = itertools.count()

        def failing(*paths, calls=calls, fatal=fatal):
            if next(calls) == fatal:
                raise OSError(errno.EIO, "Input/output error")
            return rename(*paths)

        monkeypatch.setattr(Path, "replace", failing)
        try:
            trainer.export(tmp_path)
            break
        except onnxgrad.RunError:
            assert contents(tmp_path) in (before, after)
    assert fatal > 4 and contents(tmp_path).keys() == before.keys()


@pytest.mark.parametrize("left", ["manifest", "metadata", "slots"])
def test_a_state_that_lacks_a_trained_weight_is_refused(tmp_path, left):
    folder = tmp_path / "folder"
    Trainer(mlp(), optimizer="adam" if left == "slots" else "sgd").export(folder)
    with safe_open(folder / "state.safetensors", "numpy") as file:
        metadata = file.metadata() if left == "metadata" else None
    state = load_file(folder / "state.safetensors")
    del state["w1"]
    path = (folder if left == "manifest" else tmp_path) / "trained.safetensors"
    save_file(state, path, metadata)
    with pytest.raises(onnxgrad.DataError, match="lacks 'w1'"):
        onnxgrad.apply_state(mlp(), path, tmp_path / "out.onnx")


def test_a_folder_stands_for_the_clients_state(tmp_path):
    folder, out = tmp_path / "folder", tmp_path / "out.onnx"
    Trainer(mlp()).export(folder)
    save_file(regression(), folder / "data.safetensors")
    with pytest.warns(onnxgrad.Notice, match="no client has saved"):
        onnxgrad.apply_state(mlp(), folder, out)
    trained = train_as_a_client(folder)
    with pytest.warns(onnxgrad.Notice, match="applying .*trained"):
        onnxgrad.apply_state(mlp(), folder, out)
    assert_array_equal(initializers(out)["w1"], trained["w1"])
    with pytest.warns(onnxgrad.Notice, match="training is in"):
        onnxgrad.apply_state(mlp(), folder / "state.safetensors", out)
    train_as_a_client(folder, "later.safetensors")
    with pytest.raises(onnxgrad.UsageError, match="give the path"):
        onnxgrad.apply_state(mlp(), folder, out)


def test_a_clients_state_outlives_later_exports(tmp_path):
    folder, state = tmp_path / "folder", tmp_path / "folder/trained.safetensors"
    Trainer(mlp(), lora=LoRA("w2", rank=2, alpha=1)).export(folder)
    train_as_a_client(folder)
    onnxgrad.apply_state(mlp(), state, tmp_path / "before.onnx")
    for alpha in (2, 3):
        Trainer(mlp(), lora=LoRA("w2", rank=2, alpha=alpha)).export(folder)
    onnxgrad.apply_state(mlp(), state, tmp_path / "after.onnx")
    assert_same_weights(*(initializers(tmp_path / f"{n}.onnx") for n in ("before", "after")))
    with pytest.raises(onnxgrad.UsageError, match="give the path"):
        onnxgrad.apply_state(mlp(), folder, tmp_path / "after.onnx")
