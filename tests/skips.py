"""With STRICT_SKIPS=1, as in CI, a skipped test fails unless no set-up could have made it run."""

import os

import pytest

# The reasons that lie in the processor, or in the installed versions of onnx and onnxruntime.
EXCUSED = (
    "not for this processor",
    "Product is for x86-64 only",
    "the forward model has no float16 kernels",
    "the installed onnx is older than the operator",
    "older onnxruntime:",
)
NO_TORCH = "could not import 'torch'"


def _fail_if_skipped(report, excused):
    if os.environ.get("STRICT_SKIPS") == "1" and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(excused):
            report.outcome = "failed"
            report.longrepr = f"STRICT_SKIPS allows no skip for this reason: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    # REQUIRED_PROVIDERS says which devices must start.
    return report if item.get_closest_marker("gpu") else _fail_if_skipped(report, EXCUSED)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    # Every run collects every file, but only `make test-torch` has PyTorch. It checks the import.
    return _fail_if_skipped((yield), (*EXCUSED, NO_TORCH))
