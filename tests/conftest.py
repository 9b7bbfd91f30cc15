import functools
import gc
import os
import pkgutil
import re
import signal
import sys
from dataclasses import dataclass

import onnxruntime as ort
import pytest

from onnxgrad import RunError
from onnxgrad.autodiff.rules import Rule
from onnxgrad.cli import main
from onnxgrad.compile.cpu.block_probe import block_size
from onnxgrad.compile.cpu.scaled_sums import _works_in_place
from onnxgrad.runtime.library import library_for
from onnxgrad.runtime.providers import Provider, choose_provider

from . import skips


def pytest_configure(config):
    config.pluginmanager.register(skips)

    # Tests run side by side, so an idle thread that spins takes the core of another test.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for the workers, which start later
    create = ort.SessionOptions.__init__

    def without_spinning(options):
        create(options)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")

    ort.SessionOptions.__init__ = without_spinning


def pytest_collection_finish():
    # The collected tests stay to the end, and the garbage collector need not walk them.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(params=[pytest.param("torch", marks=pytest.mark.torch)])
def torch(request):
    """PyTorch. A test that takes it is left to `make test-torch`."""
    return pytest.importorskip(request.param)


@pytest.fixture
def ctrl_c():
    """Presses Ctrl-C when called, even if the tests run as a background job, which ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield functools.partial(signal.raise_signal, signal.SIGINT)
    signal.signal(signal.SIGINT, before)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def assert_refused(self, pattern):
        assert self.status == 2, self
        assert self.err.count("error:") == 1 and "unexpected" not in self.err, self.err
        assert re.search(pattern, self.err), self.err


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command line in this process."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["onnxgrad", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code or 0, *capsys.readouterr())

    return call


@functools.cache
def why_missing(provider):
    try:
        choose_provider(provider)
    except RunError as error:
        return str(error)


def started(provider):
    if provider != "cpu" and (reason := why_missing(provider)):
        is_required = provider in os.environ.get("REQUIRED_PROVIDERS", "").split()
        (pytest.fail if is_required else pytest.skip)(reason)
    return provider


GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "webgpu")]


@pytest.fixture(params=GPUS)
def gpu(request):
    """Each provider with memory of its own. One that does not start is skipped."""
    return started(request.param)


@pytest.fixture(params=GPUS[1:])
def webgpu(request):
    return started(request.param)


@pytest.fixture(params=["cpu", *GPUS])
def provider(request):
    return started(request.param)


# Each of these is called only to make its form.
FAST_FORMS = {
    "winograd": "onnxgrad.compile.cpu.winograd.Winograd.lower",
    "patches": "onnxgrad.compile.cpu.patches.lower",
    "blocked": "onnxgrad.compile.cpu.blocked.lower",
    "pool": "onnxgrad.compile.cpu.pools.add_back",
    "unpool": "onnxgrad.compile.cpu.pools._unpooled",
    "depthwise": "onnxgrad.compile.cpu.depthwise.lower",
    "flipped": "onnxgrad.compile.cpu.flipped.lower",
    "scaled sum": "onnxgrad.compile.cpu.scaled_sums._scaled_sum",
    "fused transposes": "onnxgrad.compile.cpu.transposed_matmul._fused",
    "single run": "onnxgrad.engine.single_run.SingleRunProgram._update",
    "pointwise product": "onnxgrad_rules.vision.conv_gradients._by_product",
    "gathered patches": "onnxgrad_rules.vision.conv_gradients._by_gathering_patches",
    "routed pool": "onnxgrad_rules.vision.pool_routing._Axis.route",
    "steps in bulk": "onnxgrad_rules.nn.recurrent_in_bulk._Steps.backwards",
    "chunked logits": "onnxgrad.objectives.chunks.Chunker._of_rows",
    "short table": "onnxgrad_rules.tensor.indexing.rows_product",
    "hoisted": "onnxgrad_rules.control.loops._over_all_trips",
    "chain": "onnxgrad.compile.cpu.library.chains._results_of",
}


@pytest.fixture(params=["native", "standard"])
def native(request, monkeypatch):
    """Runs a test with the operator library and without it, and says which."""
    if request.param == "standard":
        monkeypatch.setenv("ONNXGRAD_NATIVE", "0")
    elif library_for(Provider()) is None:
        pytest.skip("the operator library is not built")
    return request.param == "native"


@pytest.fixture
def forms(monkeypatch):
    """Collects the names of the fast forms, and of the fusion rules, that a test comes to use.

    A self-test that fails switches its form off, and the values alone would still be right.
    """
    used, call = set(), Rule.call
    block_size(), _works_in_place()  # the self-tests use the forms too, and are run only once

    def watch(name, path):
        function = pkgutil.resolve_name(path)

        def noting(*arguments, **keywords):
            used.add(name)
            return function(*arguments, **keywords)

        monkeypatch.setattr(path, noting)

    def noting_fusions(rule, *arguments, **keywords):
        result = call(rule, *arguments, **keywords)
        if rule.kind == "fusion" and result is not None:
            used.add(rule.function.__name__)
        return result

    for name, path in FAST_FORMS.items():
        watch(name, path)
    monkeypatch.setattr(Rule, "call", noting_fusions)
    return used
