"""Building and running test models, and finite differences as the oracle."""

import itertools
import json
import os
import platform
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from safetensors.numpy import load_file

from onnxgrad.runtime.versions import is_older_than

ort.set_default_logger_severity(4)

HAS_BLOCKED_KERNELS = platform.machine().lower() in ("x86_64", "amd64")
IS_OLD_RUNTIME = is_older_than("1.32")


def needs_new_runtime(reason):
    """Marks a test whose model an older onnxruntime fails on, even without onnxgrad."""
    return pytest.mark.skipif(IS_OLD_RUNTIME, reason=f"older onnxruntime: {reason}")


def skip_on_old_runtime(applies, reason):
    """As `needs_new_runtime`, for some of a test's parameters."""
    if IS_OLD_RUNTIME and applies:
        pytest.skip(f"older onnxruntime: {reason}")


def parse(text, opset=21, ir_version=10, domains=None, **weights):
    """A model from ONNX's text syntax, with arrays as initializers."""
    opsets = ", ".join(f'"{name}": {v}' for name, v in {"": opset, **(domains or {})}.items())
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{opsets}]>\n{text}")
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def session(model):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # a second thread would spin on the core of another test
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"])


def runner(model):
    """A function from a dict of inputs to a dict of outputs, on plain onnxruntime."""
    loaded = session(model)
    names = [output.name for output in loaded.get_outputs()]
    return lambda feeds: dict(zip(names, loaded.run(None, feeds), strict=True))


def run(model, **feeds):
    return runner(model)(feeds)


def run_folder(folder, batches):
    """What a client does. Returns the losses and the last state."""
    manifest, state = (
        json.loads((folder / "manifest.json").read_text()),
        load_file(folder / "state.safetensors"),
    )
    step, losses = runner(folder / "train.onnx"), []
    for batch in batches:
        results = step({name: batch[name] for name in manifest["batch"]} | state)
        losses.append(results[manifest["loss"]])
        state |= {name: results[output] for name, output in manifest["state"].items()}
    return losses, state


def is_killed_at_rename(count, action):
    """Runs `action` in a child that dies before that rename. False if it makes fewer."""
    if (child := os.fork()) == 0:
        renames = itertools.count()
        sys.addaudithook(
            lambda event, _: event == "os.rename" and next(renames) == count and os._exit(9)
        )
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 9


def visible_files(folder):
    """What any other program finds in a folder."""
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    return {n: p.read_bytes() for n, p in files.items() if p.is_file() and ".onnxgrad-" not in n}


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def operators_in(model):
    def within(graph):
        for node in graph.node:
            yield node.op_type
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from within(attribute.g)

    return list(within(model.graph))


def step_for(dtype):
    return 1e-6 if dtype == np.float64 else 2e-3


def slopes_along(function, point, direction):
    """Central differences of every float output of `function`."""
    step = step_for(next(iter(direction.values())).dtype)

    def moved(by):
        shifted = {n: np.asarray(point[n] + by * v, v.dtype) for n, v in direction.items()}
        return function(point | shifted)

    above, below = moved(step), moved(-step)
    return {
        name: (y.astype(np.float64) - below[name]) / (2 * step)
        for name, y in above.items()
        if isinstance(y, np.ndarray) and y.dtype.kind == "f"
    }


def numeric_gradient(function, point, seeds, name):
    """The gradient of the seeded outputs in one input, an element at a time."""
    gradient = np.zeros(point[name].shape)
    for index in np.ndindex(gradient.shape):
        unit = np.zeros_like(point[name])
        unit[index] = 1
        slopes = slopes_along(function, point, {name: unit})
        gradient[index] = sum((slopes[output] * seed).sum() for output, seed in seeds.items())
    return gradient


def assert_close(got, expected, tolerance, what="", floor=1.0):
    """Equal in shape, and in value to a fraction of the largest expected magnitude."""
    expected = np.asarray(expected)
    assert got.shape == expected.shape, what
    assert np.isfinite(expected).all(), f"{what}: the oracle is not finite"
    limit = tolerance * max(float(np.abs(expected).max(initial=0)), floor)
    np.testing.assert_allclose(got, expected, rtol=0, atol=limit, equal_nan=False, err_msg=what)
