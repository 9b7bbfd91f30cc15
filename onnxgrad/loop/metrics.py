"""The figures of a data set: the graph's own, and those that a function computes on the host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from ..data.datasets import Dataset
from ..engine.runner import Runner
from ..errors import UsageError
from ..graph.names import quoted
from ..model.opened import prefix_of
from ..objectives.objective import LOSS

# From the outputs and the data of all rows, each by name, to one number.
Metric: TypeAlias = Callable[[Mapping[str, Any], Mapping[str, Any]], float]


def check_metrics(metrics: Mapping[str, Metric], distributed: bool) -> None:
    if metrics and distributed:
        raise UsageError("metrics on the host need one process: return them from an objective")
    for name, function in metrics.items():
        if not callable(function):
            raise UsageError(f"the metric {name!r} is a function (outputs, data), not {function!r}")
        if not isinstance(name, str) or name in (LOSS, "epoch") or name.startswith("val_"):
            raise UsageError(f"the metric {name!r} needs another name: `fit` uses that one itself")


def figures_of(runner: Runner, dataset: Dataset, metrics: Mapping[str, Metric]) -> dict[str, float]:
    outputs, data = defaultdict[str, list[Any]](list), defaultdict[str, list[Any]](list)

    def noted(batches: Iterator[Any]) -> Iterator[Any]:
        for given in batches:
            yield given
            _note(runner, given, outputs, data)

    batches = dataset.batches()
    figures = runner.means_over(noted(batches) if metrics else batches)
    joined = [{name: _joined(x) for name, x in each.items()} for each in (outputs, data)]
    return figures | {name: float(function(*joined)) for name, function in metrics.items()}


def _note(
    runner: Runner, given: Any, outputs: dict[str, list[Any]], data: dict[str, list[Any]]
) -> None:
    """A model's float inputs are not kept, since a data set of them may not fit in memory."""
    spec, large = runner.stepper_for(given).spec, set[str]()
    batch = spec.conformed(given)
    if any(rows.axis for rows in spec.with_rows.values()):
        raise UsageError("metrics on the host need a model whose rows are on its first axis")
    for key in runner.models.networks:
        predictor = runner.predictor(key)
        if missing := [name for name in predictor.spec.types if name not in batch]:
            raise UsageError(
                f"metrics on the host run the model on each batch, which lacks {quoted(missing)}:"
                " return the metric from the objective instead"
            )
        inputs = {name: batch[name] for name in predictor.spec.types}
        large.update(name for name, x in inputs.items() if x.dtype.kind == "f")
        for name, y in predictor.run([inputs]).items():
            outputs[prefix_of(key) + name].append(y)
    for name in batch.keys() - large:
        data[name].append(np.array(batch[name]))  # a loader may use its buffers again


def _joined(parts: list[Any]) -> Any:
    """One array, or where batches were padded to different lengths, a list of rows."""
    arrays = [np.atleast_1d(part) for part in parts]
    if len({x.shape[1:] for x in arrays}) == 1:
        return np.concatenate(arrays)
    return [row for x in arrays for row in x]
