"""Examples that are read one at a time. The oracle is NumPy on each example alone."""

import numpy as np
import pytest

from onnxgrad import SGD, DataError, Examples, Trainer, UsageError

from ..support import normal, parse

W = normal(4, 3)
TAGGER = parse("g (float[n, t, 4] x) => (float[n, t, 3] y) { y = MatMul(x, w) }", w=W)
FLAT = parse("g (float[n, 4] x) => (float[n, 3] y) { y = MatMul(x, w) }", w=W)
ITEMS = [
    {"x": normal(n, 4, seed=n), "target": (np.arange(n) % 3).astype(np.uint8)} for n in (2, 5, 1, 3)
]


class Indexed:
    def __len__(self):
        return len(ITEMS)

    def __getitem__(self, index):
        return ITEMS[index]["x"], ITEMS[index]["target"]


def expected_loss():
    x, target = (np.concatenate([item[key] for item in ITEMS]) for key in ("x", "target"))
    return np.mean(np.logaddexp.reduce(x @ W, 1) - (x @ W)[np.arange(len(x)), target])


@pytest.mark.parametrize("batch_size", [1, 3, 4])
@pytest.mark.parametrize(
    "data",
    [ITEMS, Indexed(), Examples(ITEMS), {key: [item[key] for item in ITEMS] for key in ITEMS[0]}],
    ids=["list", "indexed", "explicit", "columns"],
)
def test_padding_adds_nothing_to_the_loss(data, batch_size):
    loss = Trainer(TAGGER).evaluate(data, batch_size)["loss"]
    assert loss == pytest.approx(expected_loss(), rel=1e-5)


def test_examples_are_shuffled_and_resumed_as_arrays_are(tmp_path):
    arrays = {"x": normal(10, 4), "target": normal(10, 3)}
    rows = list(zip(*arrays.values(), strict=True))
    Trainer(FLAT, "mse", SGD(0.1)).fit(rows, 1, 3, checkpoint=tmp_path / "c")
    resumed = Trainer(FLAT, "mse", SGD(0.1)).fit(rows, 2, 3, checkpoint=tmp_path / "c")
    assert resumed == Trainer(FLAT, "mse", SGD(0.1)).fit(arrays, 2, 3)
    with pytest.raises(DataError, match="a run with other data"):
        Trainer(FLAT, "mse", SGD(0.1)).fit(rows[::-1], 3, 3, checkpoint=tmp_path / "c")


def test_padding_that_the_loss_would_count_is_refused():
    items = [{"x": item["x"], "target": item["x"][:, :3]} for item in ITEMS]
    with pytest.raises(DataError, match="the loss would count the padding"):
        Trainer(TAGGER, "mse").evaluate(items)


def test_a_row_that_is_too_short_for_a_fixed_size_is_not_padded():
    with pytest.raises(DataError, match=r"takes exactly \[4\]"):
        Trainer(FLAT).fit({"x": [[1.0, 2, 3, 4], [1.0, 2, 3]], "target": [0, 1]})


def test_padding_for_an_unknown_key_is_refused():
    with pytest.raises(UsageError, match="padding names 'z'"):
        Trainer(TAGGER).fit(Examples(ITEMS, padding={"z": 1}))


@pytest.mark.parametrize("batch_size", [3, 10])
def test_a_metric_on_the_host_sees_all_rows_at_once(batch_size):
    def median_error(outputs, data):
        return np.median(np.abs(outputs["y"] - data["target"]))

    x, target = normal(10, 4), normal(10, 3)
    figures = Trainer(FLAT, "mse", metrics={"median": median_error}).evaluate(
        (x, target), batch_size
    )
    assert figures["median"] == pytest.approx(np.median(np.abs(x @ W - target)), rel=1e-5)
