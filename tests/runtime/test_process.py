"""What onnxgrad asks of onnxruntime for the whole process."""

import os
import subprocess
import sys

import pytest

from onnxgrad.files.reader import load
from onnxgrad.runtime.session import Session

from ..models import mlp

# A stand-in for onnxruntime, so that nothing is sent when the test leaves telemetry on.
STAND_IN = """
import os
print("imported with", os.environ.get("ORT_DISABLE_TELEMETRY"))
def disable_telemetry_events(): print("disabled")
"""


@pytest.mark.parametrize(
    ("first", "given", "said"),
    [
        ("onnxgrad", None, ["imported with 1", "disabled"]),
        ("onnxruntime", None, ["imported with None", "disabled"]),
        ("onnxgrad", "0", ["imported with 0"]),
    ],
)
def test_telemetry_is_off_unless_the_user_has_chosen(tmp_path, first, given, said):
    (tmp_path / "onnxruntime.py").write_text(STAND_IN)
    env = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    env |= {"ORT_DISABLE_TELEMETRY": given} if given else {}
    code = f"import sys; sys.path.insert(0, sys.argv[1]); import {first}, onnxgrad.runtime"
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path], env=env, text=True)
    assert printed.splitlines() == said


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="needs a set of cores")
def test_threads_stay_on_the_cores_that_were_given():
    cores, earlier = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
    os.sched_setaffinity(0, {min(cores)})
    try:
        session = Session(load(mlp()))
        assert session.inputs and set(os.listdir("/proc/self/task")) <= earlier
    finally:
        os.sched_setaffinity(0, cores)
