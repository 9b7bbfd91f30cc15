"""Ten steps of each job, with changing batch sizes, against PyTorch's stored losses and weights."""

import numpy as np
import pytest

from onnxgrad.rows.batches import flattened

from ..models import assert_same_weights, initializers
from ..references.jobs import ARCHITECTURES, OBJECTIVES
from ..support import HAS_BLOCKED_KERNELS, run_folder

pytestmark = pytest.mark.filterwarnings("error::onnxgrad.Notice")

FORMS = {"transformer": {"gelu", "single run"}, "gradient_penalty": {"silu"}, "ctc": {"hoisted"}}
FORMS["residual"] = {"blocked", "pool"} if HAS_BLOCKED_KERNELS else set()


def saved_values(trainer, job, folder):
    if isinstance(job.files, str):
        trainer.save(folder / "tuned.onnx")
        return initializers(folder / "tuned.onnx")
    trainer.save(folder / "tuned")
    assert_same_weights(
        initializers(folder / "tuned/teacher.onnx"), initializers(job.model["teacher"])
    )
    return {f"student/{name}": x for name, x in initializers(folder / "tuned/student.onnx").items()}


@pytest.mark.parametrize("job", OBJECTIVES + ARCHITECTURES, ids=repr)
def test_training_resuming_and_exporting(tmp_path, job, forms, native):
    (losses, weights), batches, trainer = job.expected(), job.batches(), job.trainer()
    trainer.export(tmp_path / "folder", example=batches[0])
    found = [trainer.step(batch) for batch in batches[:5]]
    trainer.save_checkpoint(tmp_path / "checkpoint")
    found += [trainer.step(batch) for batch in batches[5:]]
    np.testing.assert_allclose(found, losses, atol=1e-4)
    assert_same_weights(saved_values(trainer, job, tmp_path), weights, 1e-4)

    assert FORMS.get(job.name, set()) <= forms

    resumed = job.trainer(random_seed=7)
    with pytest.warns(UserWarning, match="its own random seed"):
        resumed.load_checkpoint(tmp_path / "checkpoint")
    assert [resumed.step(batch) for batch in batches[5:]] == found[5:]
    assert_same_weights(resumed.weights, trainer.weights)

    exported, state = run_folder(tmp_path / "folder", map(flattened, batches))
    np.testing.assert_allclose(exported, losses, atol=1e-4)
    assert_same_weights({n: state[n] for n in trainer.weights}, trainer.weights, 1e-4)


@pytest.mark.parametrize("job", OBJECTIVES + ARCHITECTURES, ids=repr)
def test_in_stages_and_with_recomputation(monkeypatch, job):
    """The path of a large model, in its general session."""
    monkeypatch.setattr("onnxgrad.engine.stepper.MOST_SINGLE_RUN_VALUES", 0)
    monkeypatch.setattr("onnxgrad.engine.stepper.MOST_SPECIALIZED", 0)
    (losses, weights), trainer = job.expected(), job.trainer(recompute=True)
    np.testing.assert_allclose([trainer.step(batch) for batch in job.batches()], losses, atol=1e-4)
    assert_same_weights(trainer.weights, {name: weights[name] for name in trainer.weights}, 1e-4)
