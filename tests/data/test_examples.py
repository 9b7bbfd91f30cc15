"""Examples that are read one at a time. The oracle is NumPy on each example alone."""

import numpy as np
import pytest

from onnxgrad import SGD, DataError, Examples, Trainer, UsageError, losses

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


POOLING = parse(
    """g (float[n, t, 4] x) => (float[n, 3] y) {
        m = ReduceMean<keepdims=0>(x, one) y = MatMul(m, w) }""",
    w=W,
    one=np.array([1]),
)
CLASSIFIED = [{"x": item["x"], "target": 1} for item in ITEMS]


def test_padding_that_a_model_pools_over_is_refused_unless_it_is_asked_for():
    with pytest.raises(DataError, match="'x' differ in shape, and the loss would count"):
        Trainer(POOLING).evaluate(CLASSIFIED)
    logits = np.array([item["x"].sum(0) / 5 @ W for item in ITEMS])
    loss = Trainer(POOLING).evaluate(Examples(CLASSIFIED, {"x": 0}))["loss"]
    assert loss == pytest.approx(np.mean(np.logaddexp.reduce(logits, 1) - logits[:, 1]), rel=1e-5)


def test_an_objective_is_told_how_to_pad_its_targets():
    def objective(op, model, batch):
        return losses.cross_entropy(model(batch["x"])["y"], batch["target"])

    items = [item | {"target": item["target"].astype(int)} for item in ITEMS]
    trainer = Trainer(TAGGER, objective=objective)
    with pytest.raises(DataError, match="the loss would count the padding"):
        trainer.evaluate(Examples(items))
    loss = trainer.evaluate(Examples(items, {"target": -100}))["loss"]
    assert loss == pytest.approx(expected_loss(), rel=1e-5)


def test_predict_gives_what_each_example_gives_alone():
    inputs = [{"x": item["x"]} for item in ITEMS]
    expected = [item["x"].mean(0) @ W for item in ITEMS]
    np.testing.assert_allclose(Trainer(POOLING).predict(inputs)["y"], expected, atol=1e-5)
    for y, item in zip(Trainer(TAGGER).predict(inputs, 2)["y"], ITEMS, strict=True):
        np.testing.assert_allclose(
            y, np.pad(item["x"], [(0, 5 - len(item["x"])), (0, 0)]) @ W, atol=1e-5
        )


def test_a_column_is_read_by_position_whatever_its_index():
    class Labelled:
        def __array__(self, dtype=None, copy=None):
            return np.array([0, 1, 2, 0])

        def __getitem__(self, label):
            return 2

    data = {"x": [item["x"] for item in ITEMS], "target": Labelled()}
    logits = np.array([item["x"].mean(0) @ W for item in ITEMS])
    expected = np.mean(np.logaddexp.reduce(logits, 1) - logits[range(4), [0, 1, 2, 0]])
    assert Trainer(POOLING).evaluate(data, 1)["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_loader_that_also_has_an_index_gives_ready_batches():
    x, target = normal(8, 4), normal(8, 3)

    class Loader:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return x[index], target[index]

        def __iter__(self):
            return iter([(x[:4], target[:4]), (x[4:], target[4:])])

    loss = Trainer(FLAT, "mse").evaluate(Loader())["loss"]
    assert loss == pytest.approx(np.mean((x @ W - target) ** 2), rel=1e-5)


def test_labels_must_be_as_many_as_their_examples_positions():
    data = {"x": [normal(3, 4), normal(2, 4)], "target": [[1, 2], [1, 2, 1]]}
    with pytest.raises(DataError, match="has 2 entries in 'target' for 3 in 'x'"):
        Trainer(TAGGER).evaluate(data)
