"""Two local MPI ranks against one process."""

import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest

from ..models import assert_same_weights, classification, initializers, mlp

ROOT = Path(__file__).parents[2]
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
pytestmark = pytest.mark.skipif(not MPIEXEC, reason="no mpiexec")


def on_two_ranks(*arguments):
    command = [MPIEXEC, "-n", "2", sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.fixture
def job(tmp_path):
    data = classification(43)  # batches of 7, so shares are uneven and the last leaves a rank idle
    data["target"][::5] = -100
    onnx.save(mlp(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **data)
    files = [
        tmp_path / "model.onnx",
        "--data",
        tmp_path / "data.npz",
        "--validation",
        tmp_path / "data.npz",
    ]
    return [
        "train",
        *files,
        *"--loss cross_entropy --batch-size 7 --lr 0.02 --clip-norm 0.5".split(),
    ]


def test_two_ranks_train_as_one_process(tmp_path, cli, job):
    alone = cli(*job, "-o", tmp_path / "one.onnx")
    together = on_two_ranks("-m", "onnxgrad", *job, "-o", tmp_path / "two.onnx", "--distributed")
    assert together.returncode == 0, together.stderr
    assert together.stdout.replace("two.onnx", "one.onnx") == alone.out
    assert_same_weights(
        initializers(tmp_path / "two.onnx"), initializers(tmp_path / "one.onnx"), 1e-5
    )


def test_an_error_on_every_rank_is_printed_once(tmp_path, job):
    done = on_two_ranks(
        "-m", "onnxgrad", *job, "-o", tmp_path / "out.onnx", "--distributed", "--train", "nope"
    )
    assert done.returncode == 2
    assert done.stderr.count("error:") == 1


@pytest.mark.parametrize("failure", ["raise ValueError", "sys.exit(0)", "os._exit(3)"])
def test_a_rank_that_ends_stops_the_job(tmp_path, job, failure):
    script = f"""
        import os, sys, numpy, onnxgrad
        from mpi4py import MPI
        trainer = onnxgrad.Trainer(sys.argv[1], distributed=True)
        for step in range(5):
            trainer.step(dict(numpy.load(sys.argv[2])))
            if step == 2 and MPI.COMM_WORLD.rank == 1:
                {failure}
        print("finished")
    """
    done = on_two_ranks(
        "-c", textwrap.dedent(script), tmp_path / "model.onnx", tmp_path / "data.npz"
    )
    assert done.returncode != 0
    assert "finished" not in done.stdout


@pytest.mark.slow
def test_objectives_on_two_ranks_match_pytorch():
    """Rows are shared out unless they meet, in which case the first rank takes them all."""
    script = f"""
        import sys, warnings, numpy, onnxgrad
        sys.path.insert(0, {str(ROOT)!r})
        from onnxgrad.engine.gradient_program import GradientProgram
        from tests.references.jobs import ARCHITECTURES, OBJECTIVES, ROWS
        run, taken = GradientProgram.run, []
        GradientProgram.run = lambda self, part, shares: taken.append(part.rows) or run(self, part, shares)
        for job in OBJECTIVES + ARCHITECTURES:
            with warnings.catch_warnings(record=True) as notices:
                trainer, (losses, weights) = job.trainer(distributed=True), job.expected()
                numpy.testing.assert_allclose([trainer.step(b) for b in job.batches()], losses, atol=1e-4)
            for name, found in trainer.weights.items():
                numpy.testing.assert_allclose(found, weights[name], atol=1e-4)
            if sum(taken) == sum(ROWS):
                print(job, len(notices))
            taken.clear()
    """
    done = on_two_ranks("-c", textwrap.dedent(script))
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["contrastive 1", "residual 1"]


def test_a_bad_row_on_one_rank_raises_on_both_and_the_job_goes_on():
    script = f"""
        import sys, onnxgrad
        sys.path.insert(0, {str(ROOT)!r})
        from tests.models import language_model, tokens
        trainer, bad = onnxgrad.Trainer(language_model(), distributed=True), tokens()
        bad["ids"][-1] = 99
        try:
            trainer.step(bad)
        except onnxgrad.Error as error:
            sys.stdout.write(f"{{'99' in str(error)}} {{trainer.step(tokens()) > 0}}\\n")
    """
    assert on_two_ranks("-c", textwrap.dedent(script)).stdout.split() == ["True"] * 4
