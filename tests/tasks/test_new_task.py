"""A task is one file: how its data is read, its loss and its metric. Nothing else is edited."""

import numpy as np
import pytest

from onnxgrad import SGD, Trainer
from onnxgrad.data import readers
from onnxgrad.data.sources import Source, mark_of_array, mark_of_rows

from ..support import normal, parse

MODEL = parse("g (float[n, 3] past) => (float[n, 1] y) { y = MatMul(past, w) }", w=normal(3, 1))
SERIES = np.sin(np.arange(43, dtype="f") / 2)


class Windows(Source):
    """Each value of a series, from the three before it."""

    def __init__(self, series):
        self.windows = np.lib.stride_tricks.sliding_window_view(series, 4)
        self.metadata = {"window": "3"}

    def __len__(self):
        return len(self.windows)

    def batch(self, indices, noise=None):
        return {"past": self.windows[indices, :3], "target": self.windows[indices, 3:]}

    def fingerprint(self, chosen):
        return [*mark_of_rows(chosen), mark_of_array(self.windows)]


class SeriesReader:
    def reads(self, data):
        return str(data).endswith(".series")

    def example(self, data, models):
        return Windows(SERIES).sample(1)

    def source(self, data, reading):
        return Windows(np.loadtxt(data, "f"))


def worst_error(outputs, data):
    return np.abs(outputs["y"] - data["target"]).max()


@pytest.fixture
def series(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_readers", list(readers._readers))
    readers.register(SeriesReader())
    np.savetxt(tmp_path / "sine.series", SERIES)
    return tmp_path / "sine.series"


def forecaster():
    return Trainer(MODEL, "mse", SGD(0.1), metrics={"worst": worst_error})


def test_it_trains_as_gradient_descent_does(series, tmp_path):
    trainer, w = forecaster(), normal(3, 1)
    past, target = Windows(SERIES).batch(np.arange(40)).values()
    for _ in range(3):
        w = w - 0.1 * 2 * past.T @ (past @ w - target) / 40
    history = trainer.fit(series, 3, 40, validation=series)
    np.testing.assert_allclose(trainer.predict(series)["y"], past @ w, atol=1e-5)
    assert history[-1]["val_worst"] == pytest.approx(np.abs(past @ w - target).max(), rel=1e-4)
    trainer.save(tmp_path / "tuned.onnx")
    assert b"window" in (tmp_path / "tuned.onnx").read_bytes()


def test_it_is_split_shuffled_and_resumed(series, tmp_path):
    options = {"batch_size": 7, "validation_split": 0.2}
    forecaster().fit(series, 1, checkpoint=tmp_path / "c", **options)
    resumed = forecaster().fit(series, 3, checkpoint=tmp_path / "c", **options)
    assert resumed == forecaster().fit(series, 3, **options)
