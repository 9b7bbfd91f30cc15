"""Where the tracker says that rows do not meet in a case of the table, changing one shows it."""

import numpy as np
import pytest

from onnxgrad.autodiff.backward import Engine
from onnxgrad.convert.exporter import interface_of
from onnxgrad.files.reader import load
from onnxgrad.graph.builder import Builder
from onnxgrad.model.networks import BoundNetwork, Network
from onnxgrad.rows.tracker import Rows, RowTracker

from ..cases import all_cases
from ..support import runner


def claims(model, feeds):
    """Each input and axis on which rows provably stay apart, with an output and its rows."""
    op, source = Builder(), load(model)
    inputs, engine = interface_of(op, source).inputs, Engine(op, quiet=True)
    values = BoundNetwork(engine, Network(source, None), np.dtype(np.float32), None)(inputs)
    for name, x in feeds.items():
        for axis in np.flatnonzero(np.array(x.shape) > 1).tolist():
            tracker = RowTracker(engine, [], x.shape[axis], False, {inputs[name]: Rows(axis)})
            found = tracker.follow([values[output] for output in source.outputs])
            for output, rows in zip(source.outputs, found, strict=True):
                if not (rows.trouble or rows.pooled):
                    yield name, axis, output, rows


@pytest.mark.filterwarnings("ignore")
def test_no_rule_claims_too_much():
    proofs = 0
    for case in all_cases():
        if "training_mode" in case.nodes or "DynamicQuantize" in case.nodes:
            continue  # the tracker is given evaluation mode, and passes over rounding
        if not case.runs_in(np.float32):
            continue
        model, feeds = case.model()
        forward = runner(model)
        before = forward(feeds)
        for name, axis, output, rows in claims(model, feeds):
            changed = feeds[name].copy()
            changed.swapaxes(0, axis)[-1] *= -0.7 if changed.min() < 0 else 0.9
            old, new = before[output], forward(feeds | {name: changed})[output]
            if rows.axis is not None:
                owners = np.arange(old.shape[rows.axis]) // rows.inner % changed.shape[axis]
                old, new = (
                    np.compress(owners < changed.shape[axis] - 1, y, rows.axis) for y in (old, new)
                )
            np.testing.assert_allclose(new, old, atol=1e-5, err_msg=f"{case}: {name}, axis {axis}")
            proofs += 1
    assert proofs > 500
