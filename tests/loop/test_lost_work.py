"""A run neither takes another's checkpoint for its own nor loses what it has reached."""

import numpy as np
import pytest

from onnxgrad import SGD, DataError, NonFiniteError, Notice, Trainer, UsageError

from ..models import assert_same_weights, initializers, mlp, regression


def objective_with(power):
    def objective(op, model, batch):
        return (abs(model(batch["x"])["y"] - batch["target"]) ** power).mean()

    return objective


def test_an_objective_is_known_by_its_graph(tmp_path):
    def fit(power, epochs):
        trainer = Trainer(mlp(), objective=objective_with(power))
        return trainer.fit(regression(), epochs, checkpoint=tmp_path / "c")

    fit(2, 1)
    with pytest.raises(DataError, match="a run with other losses"):
        fit(3, 2)
    assert len(fit(2, 2)) == 2


def test_a_penalty_that_moves_to_another_weight_makes_another_run(tmp_path):
    def fit(name):
        def objective(op, model, batch):
            return objective_with(2)(op, model, batch) + (model.weights[name] ** 2).sum()

        Trainer(mlp(), objective=objective).fit(regression(), 1, checkpoint=tmp_path / "c")

    fit("w1")
    with pytest.raises(DataError, match="a run with other losses"):
        fit("w2")


def test_a_program_that_runs_again_keeps_the_file_of_its_first_stage(tmp_path):
    def program():
        trainer = Trainer(mlp(), "mse")
        for epochs, name in ((1, "first.onnx"), (3, "second.onnx")):
            trainer.fit(regression(), epochs, checkpoint=tmp_path / "c")
            trainer.set_trainable(train="*")
            trainer.save(tmp_path / name)

    program()
    first = (tmp_path / "first.onnx").read_bytes()
    (tmp_path / "second.onnx").unlink()
    with pytest.warns(Notice) as notices:
        program()
    assert any("first.onnx stays as it is" in str(each.message) for each in notices)
    assert (
        first == (tmp_path / "first.onnx").read_bytes() != (tmp_path / "second.onnx").read_bytes()
    )
    (tmp_path / "first.onnx").unlink()
    with pytest.warns(Notice), pytest.raises(UsageError, match="has gone past this call"):
        program()


def test_a_run_that_diverges_goes_back_to_its_best_epoch(tmp_path):
    trainer, data, kept = Trainer(mlp(), "mse", SGD(0.01)), regression(), []

    def spoil(entry):
        kept.append(trainer.weights)
        trainer.set_weights({name: np.full_like(x, 1e30) for name, x in kept[0].items()})

    with pytest.raises(NonFiniteError):
        trainer.fit(data, 3, validation=data, keep_best=True, on_epoch=spoil)
    trainer.save(tmp_path / "best.onnx")
    assert_same_weights(initializers(tmp_path / "best.onnx"), kept[0])


def test_more_epochs_than_were_asked_for_are_not_saved(tmp_path):
    Trainer(mlp(), "mse").fit(regression(), 4, checkpoint=tmp_path / "c")
    trainer = Trainer(mlp(), "mse")
    with pytest.warns(Notice, match="already trained 4 epochs"):
        trainer.fit(regression(), 3, checkpoint=tmp_path / "c")
    with pytest.raises(UsageError, match="holds later weights"):
        trainer.save(tmp_path / "three.onnx")
