"""Every case of the table, against finite differences of the forward model on onnxruntime."""

import functools

import numpy as np
import onnx
import pytest

import onnxgrad

from ..cases import all_cases
from ..support import assert_close, numeric_gradient, runner, slopes_along

pytestmark = pytest.mark.parametrize("case", all_cases(), ids=repr)

TOLERANCE = {np.float16: 3e-2, np.float32: 4e-3, np.float64: 1e-6}


def best_dtype(case):
    return np.float64 if not case.single and case.runs_in(np.float64) else np.float32


def random_like(case, arrays, purpose):
    rng = case.rng(purpose)
    return {n: np.asarray(rng.uniform(-1, 1, a.shape), a.dtype) for n, a in arrays.items()}


@functools.cache
def reference(case):
    """Seeds, and the numeric gradients that they give."""
    dtype = best_dtype(case)
    model, point = case.model(dtype)
    forward = runner(model)
    outputs = {name: y for name, y in forward(point).items() if y.dtype.kind == "f"}
    seeds = {n: s if s.ndim else np.ones_like(s) for n, s in random_like(case, outputs, 1).items()}
    return seeds, {name: numeric_gradient(forward, point, seeds, name) for name in point}


def differentiated(case, dtype, **form):
    """The forward model, its gradient model, and the feeds of each."""
    model, feeds = case.model(dtype, **form)
    seeds, expected = reference(case)
    result = onnxgrad.add_gradients(model, wrt=list(expected))
    outputs = runner(model)(feeds)
    wanted = {x.name for x in result.graph.input}
    given = {f"{name}_seed": seed.astype(outputs[name].dtype) for name, seed in seeds.items()}
    return model, result, feeds, feeds | {name: s for name, s in given.items() if name in wanted}


def check_gradients(case, dtype, **form):
    model, result, feeds, seeded = differentiated(case, dtype, **form)
    onnx.checker.check_model(result)
    got = runner(result)(seeded)
    tolerance = max(TOLERANCE[dtype], TOLERANCE[best_dtype(case)])
    for name, y in runner(model)(feeds).items():
        assert_close(got[name].astype(float), y.astype(float), tolerance / 10, name)
    for name, gradient in reference(case)[1].items():
        assert got[f"{name}_grad"].dtype == dtype
        assert_close(got[f"{name}_grad"], gradient, tolerance, f"{name}_grad")


def test_static_shapes(case):
    check_gradients(case, np.float32)


def test_dynamic_shapes(case):
    check_gradients(case, best_dtype(case), dynamic=True)


def test_settings_fed_at_run_time(case):
    check_gradients(case, np.float32, dynamic=True, stored=False)


def test_half_precision(case):
    if not case.runs_in(np.float16):
        pytest.skip("the forward model has no float16 kernels")
    check_gradients(case, np.float16)


def test_forward_mode(case):
    dtype = best_dtype(case)
    model, point = case.model(dtype, dynamic=True)
    direction = random_like(case, point, 2)
    tangents = {f"{name}_tangent": v for name, v in direction.items()}
    got = runner(onnxgrad.add_tangents(model))(point | tangents)
    for name, slope in slopes_along(runner(model), point, direction).items():
        assert_close(got[f"{name}_tangent"], slope, TOLERANCE[dtype], name)


@pytest.mark.parametrize(
    "dynamic", [pytest.param(False, marks=pytest.mark.slow), True], ids=["static", "dynamic"]
)
def test_second_order(case, dynamic):
    """A Hessian-vector product is the slope of the gradient, which the tests above vouch for."""
    dtype = best_dtype(case)
    _, first, point, seeded = differentiated(case, dtype, dynamic=dynamic)
    direction = random_like(case, point, 3)
    direction = {name: v if v.ndim else np.ones_like(v) for name, v in direction.items()}
    second = onnxgrad.add_gradients(first, of=[f"{name}_grad" for name in point], wrt=list(point))
    vectors = {f"{name}_grad_seed": v for name, v in direction.items() if v.ndim}
    got = runner(second)(seeded | vectors)
    slopes = slopes_along(runner(first), seeded, direction)
    for name in point:
        assert_close(got[f"{name}_grad2"], slopes[f"{name}_grad"], 2 * TOLERANCE[dtype], name)


def test_on_a_gpu(case, gpu):
    model, feeds = case.model(np.float32, dynamic=True)
    seeds, expected = reference(case)
    seeded = feeds | {f"{name}_seed": seed.astype(np.float32) for name, seed in seeds.items()}
    _, got = onnxgrad.value_and_grad(model, wrt=list(expected), provider=gpu)(seeded)
    for name, gradient in expected.items():
        assert_close(got[name], gradient, TOLERANCE[np.float32], name)
