"""Holding out a share of arrays and of sequences."""

import numpy as np
import pytest

from onnxgrad import DataError, UsageError
from onnxgrad.data.arrays import read_arrays
from onnxgrad.data.datasets import Dataset
from onnxgrad.data.sequences import Sequences
from onnxgrad.graph.types import INT64, Symbol, Type
from onnxgrad.rows.batches import BatchSpec, RowOrder

ROWS = np.arange(10)[:, None]


def dataset(data, must_stay=None):
    spec = BatchSpec.of_model({"x": Type(INT64, (Symbol.fresh(), Symbol.fresh()))})
    return Dataset.of(data, spec, 32 if must_stay else 3, lambda _: RowOrder(must_stay))


def rows_of(data, **options):
    return [int(row[0]) for batch in data.batches(**options) for row in batch["x"]]


@pytest.mark.parametrize("kind", ["mapped", "sequences"])
def test_each_row_is_on_one_side(kind, tmp_path):
    np.save(tmp_path / "x.npy", ROWS)
    data = dataset(
        read_arrays(tmp_path)
        if kind == "mapped"
        else Sequences([{"x": x} for x in ROWS], {"x": 0}, 0)
    )
    training, held_out = data.split(0.3, 0)
    assert (training.rows, training.length, held_out.rows, data.rows) == (7, 3, 3, 10)
    assert sorted(rows_of(training, shuffle=[0, 0]) + rows_of(held_out)) == list(range(10))
    assert rows_of(held_out) == rows_of(data.split(0.3, 0)[1]) != rows_of(data.split(0.3, 1)[1])
    assert training.fingerprint not in (data.split(0.3, 1)[0].fingerprint, data.fingerprint)
    assert data.metadata == {}


@pytest.mark.parametrize(
    "fraction, message",
    [
        (0.01, "none of 10 rows to validate"),
        (0.99, "to train on"),
        (1, "below 1"),
        (np.nan, "not nan"),
    ],
)
def test_an_empty_side_is_refused(fraction, message):
    with pytest.raises((DataError, UsageError), match=message):
        dataset({"x": ROWS}).split(fraction, 0)


def test_ready_batches_and_rows_that_meet_are_refused():
    for data in (dataset([{"x": ROWS}]), dataset({"x": ROWS}, "they are a graph's nodes")):
        with pytest.raises(UsageError, match="pass the held-out data"):
            data.split(0.5, 0)
