"""Outputs that cannot be written, that two writers share, or whose writer is killed."""

import itertools
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import onnxgrad
from onnxgrad.files import reader as loading
from onnxgrad.files.outputs import check_writable
from onnxgrad.files.reader import load
from onnxgrad.files.writer import save, save_together, written_aside
from onnxgrad.graph.stored import Stored
from onnxgrad.model.opened import ALONE, Trained, save_all

from ..models import initializers, mlp, regression
from ..support import is_killed_at_rename, parse, run, visible_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc, fork and links")


def filled(value):
    """A model that has a data file, with `value` in both of its files."""
    model = load(mlp(hidden=600))
    values = {n: Stored.of(np.full(s.shape, value, s.dtype)) for n, s in model.stored.items()}
    return replace(model.with_values(values), external=True)


def save_in_folder(models, folder):
    save_all({Path(name).stem: Trained({ALONE: m}, None) for name, m in models.items()}, folder)


def values_in(*paths):
    return {float(v) for p in paths for w in initializers(p).values() for v in np.unique(w)}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("flag", "path", "message"),
    [
        ("-o", "/proc/out.onnx", "cannot write"),  # not even root can make a file there
        ("--checkpoint", "/proc/run.safetensors", "cannot write"),
        ("--plot", "/proc/loss.png", "cannot write"),
        ("-o", "x" * 300, "too long"),
        ("-o", "dangling", "does not exist"),
        ("-o", "pipe", "not a file"),
        ("-o", "model.onnx.data", "one of the input files"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_output_is_found_before_training(tmp_path, monkeypatch, cli, flag, path, message):
    monkeypatch.chdir(tmp_path)
    save(filled(1), "model.onnx")
    np.savez("data.npz", **regression())
    os.symlink("nowhere/out.onnx", "dangling")
    os.mkfifo("pipe")
    outputs = itertools.chain(*({"-o": "out.onnx"} | {flag: path}).items())
    outcome = cli("train", "model.onnx", "--data", "data.npz", "--loss", "mse", *outputs)
    outcome.assert_refused(message)
    assert not outcome.out


@pytest.mark.parametrize("target", ["real.onnx", "store/real.onnx"])
def test_a_link_stays_a_link_and_both_paths_load(tmp_path, target):
    (tmp_path / "store").mkdir()
    link = tmp_path / "latest.onnx"
    link.symlink_to(target)
    for value in (1, 2):
        save(filled(value), link)
        assert link.is_symlink() and values_in(link, tmp_path / target) == {value}


@pytest.mark.parametrize("edit", ["", "the best so far"])
def test_a_copy_of_the_model_keeps_its_data_file(tmp_path, edit):
    save(filled(1), tmp_path / "tuned.onnx")
    copy = onnx.load(tmp_path / "tuned.onnx", load_external_data=False)
    copy.doc_string = edit
    onnx.save(copy, tmp_path / "best.onnx")
    for value in (2, 3):
        save(filled(value), tmp_path / "tuned.onnx")
    assert values_in(tmp_path / "best.onnx") == {1}


def test_writers_of_one_path_never_mix(tmp_path):
    def write(value):
        save(filled(value), tmp_path / "out.onnx")
        save_in_folder({"a.onnx": filled(value), "b.onnx": filled(value)}, tmp_path / "both")

    with ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            list(pool.map(write, range(4)))
            assert len(values_in(tmp_path / "out.onnx")) == 1
            assert len(values_in(*tmp_path.glob("both/*.onnx"))) == 1
            assert (len(names_in(tmp_path)), len(names_in(tmp_path / "both"))) == (3, 4)


def test_a_live_writers_files_are_not_cleared_away(tmp_path):
    with written_aside(tmp_path / "slow") as aside:
        aside.write_text("kept")
        save(filled(1), tmp_path / "quick.onnx")
    assert (tmp_path / "slow").read_text() == "kept"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("names", [["a.onnx"], ["a.onnx", "b.onnx"]])
def test_a_kill_at_any_rename_is_cleared_up_by_the_next_writer(tmp_path, names):
    new = dict.fromkeys(names, filled(2))
    for fatal in itertools.count():
        save_in_folder(dict.fromkeys(names, filled(1)), tmp_path)
        if not is_killed_at_rename(fatal, lambda: save_in_folder(new, tmp_path)):
            break
        (value,) = {float(load(tmp_path / name).stored["w1"].numpy()[0, 0]) for name in names}
        run(tmp_path / "a.onnx", x=regression()["x"])
        check_writable(tmp_path / "other")
        assert len(names_in(tmp_path)) == 2 * len(names)
        assert values_in(*tmp_path.glob("*.onnx")) == {value}
    assert fatal > 2 and values_in(*tmp_path.glob("*.onnx")) == {2}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("has_links", [True, False])
def test_files_come_change_and_go_all_at_once(tmp_path, monkeypatch, has_links):
    old = {
        "changed": b"1",
        "sub/changed": b"1",
        "gone": b"1",
        "notes": b"mine",
        "sub/notes": b"mine",
    }
    changes = {"changed": b"2", "sub/changed": b"2", "gone": None, "sub/added": b"2"}
    new = {name: data for name, data in (old | changes).items() if data}
    folder, seen = tmp_path / "folder", []
    contents = {
        folder / name: data and (lambda path, data=data: path.write_bytes(data))
        for name, data in changes.items()
    }
    if not has_links:
        monkeypatch.setattr(Path, "symlink_to", lambda *_: os.mkdir(tmp_path))  # an OSError
    for fatal in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "sub").mkdir(parents=True)
        for name, data in old.items():
            (folder / name).write_bytes(data)
        if not is_killed_at_rename(fatal, lambda: save_together(folder, contents)):
            break
        found = visible_files(folder)
        check_writable(folder / "other")
        seen.append(visible_files(folder))
        assert found == seen[-1] if has_links else found.items() <= seen[-1].items()
        assert not any(path.is_symlink() or path.name[0] == "." for path in folder.rglob("*"))
    assert old in seen and new in seen and all(each in (old, new) for each in seen)
    assert visible_files(folder) == new


def test_a_folder_of_models_replaces_nothing_else(tmp_path):
    (tmp_path / "b.onnx").write_text("notes")
    with pytest.raises(onnxgrad.UsageError, match="not a model"):
        save_in_folder({"a.onnx": filled(1), "b.onnx": filled(1)}, tmp_path)
    assert names_in(tmp_path) == ["b.onnx"]


@pytest.mark.parametrize("in_one_file", [True, False])
def test_many_weights_need_few_open_files(tmp_path, in_one_file):
    import resource

    count, path = 300, tmp_path / "m.onnx"
    nodes = " ".join(f"h{i + 1} = Add(h{i}, w{i})" for i in range(count))
    weights = {f"w{i}": np.full(300, i, np.float32) for i in range(count)}
    model = parse(f"g (float[n, 300] h0) => (float[n, 300] h{count}) {{ {nodes} }}", **weights)
    onnx.save(model, path, save_as_external_data=True, all_tensors_to_one_file=in_one_file)
    limits, in_use = resource.getrlimit(resource.RLIMIT_NOFILE), len(os.listdir("/proc/self/fd"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + 240, limits[1]))
    try:
        trainer = onnxgrad.Trainer(path, "mse", train="*")
        trainer.set_trainable("w1*")
        trainer.save(tmp_path / "out.onnx")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert values_in(tmp_path / "out.onnx") == set(range(count))


@pytest.fixture
def source(tmp_path):
    onnx.save(mlp(hidden=6000), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    return tmp_path / "m.onnx", tmp_path / "m.data"


@pytest.mark.parametrize("change", ["replaced", "deleted", "appended to"])
def test_a_trainer_outlives_its_data_file(tmp_path, source, change):
    model, data = source
    trainer, x = onnxgrad.Trainer(model, "mse", train="b2"), regression()["x"]
    trainer.step(regression())
    expected, size = trainer.predict(x)["y"], data.stat().st_size
    if change != "appended to":
        data.unlink()
    if change != "deleted":
        with data.open("ab") as file:
            file.write(bytes(size))
    trainer.save(tmp_path / "out.onnx")
    assert_allclose(run(tmp_path / "out.onnx", x=x)["y"], expected, atol=1e-5)


@pytest.mark.parametrize("held", [0, 64])
def test_a_data_file_that_is_written_over_is_refused(tmp_path, monkeypatch, source, held):
    monkeypatch.setattr(loading, "_MOST_HELD_FILES", held)
    model, data = source
    os.utime(data, (0, 0))
    trainer, original = onnxgrad.Trainer(model, "mse", train="b2"), data.read_bytes()
    trainer.step(regression())
    before = trainer.predict(regression()["x"])["y"]
    data.write_bytes(bytes(len(original)))
    assert_array_equal(trainer.predict(regression()["x"])["y"], before)
    with pytest.raises(onnxgrad.ModelError, match="written over"):
        trainer.save(tmp_path / "out.onnx")
    data.write_bytes(original)
    trainer.save(tmp_path / "out.onnx")
    assert_array_equal(initializers(tmp_path / "out.onnx")["w1"], initializers(model)["w1"])
