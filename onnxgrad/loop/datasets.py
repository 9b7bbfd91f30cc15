"""From what a user passes as data to the batches that a trainer's step or model takes."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.arrays import read_arrays
from ..data.datasets import USUAL_BATCH_SIZE, Dataset
from ..data.examples import Examples, ExampleSource, padding_refused
from ..data.readers import ModelRecords, Reading, reader_of
from ..data.recognition import recognized, with_example
from ..data.sources import Source
from ..engine.predictor import Predictor
from ..engine.runner import Runner
from ..errors import notify
from ..model.opened import by_key
from ..objectives.objective import LOSS
from ..rows.batches import BatchSpec
from .checkpoints import Checkpoint
from .plans import Plan
from .stages import Stages


def dataset_for(
    runner: Runner, data: Any, batch_size: int, trained_on: Mapping[str, str], is_scored: bool
) -> Dataset:
    """For the step. The first data that an objective sees is what it is traced on."""
    if reader := reader_of(data):
        models = [network.model for network in runner.models.networks.values()]
        stepper = runner.stepper_for(reader.example(data, models))
        reading = _reading(runner, stepper.spec, runner.models.adapted, trained_on, is_scored)
        own = stepper.step.objective if runner.settings.objective else None
        data = reader.source(data, replace(reading, objective=own))
    else:
        if isinstance(data, str | os.PathLike):
            data = read_arrays(data, runner.keys_to_read)
        example = data = recognized(data, runner.stepper.spec if runner.stepper else None)
        if runner.stepper is None or isinstance(data, Examples):
            example, data = with_example(data)
        stepper = runner.stepper_for(example)
    dataset = Dataset.of(data, stepper.spec, batch_size, stepper.cutter.find_rows)
    if isinstance(dataset.source, ExampleSource) and batch_size > 1:
        _check_padding_is_left_out(runner, dataset.source)
    return dataset


def _check_padding_is_left_out(runner: Runner, source: ExampleSource) -> None:
    """A model without a mask may pool over the padding, and an objective may count it."""
    if not (found := source.padded_two_ways()):
        return
    less, more, keys = found
    loss, again, padded = (runner.means_over([batch])[LOSS] for batch in (less, less, more))
    nodes = (node for each in runner.models.networks.values() for node in each.model.nodes)
    # Dynamic quantization rounds by the range of the whole batch, padding included.
    is_rough = loss != again or any("DynamicQuantize" in node.op_type for node in nodes)
    slack = 8 * abs(loss - again) + 1e-6
    if not math.isclose(loss, padded, rel_tol=0.05 if is_rough else 1e-3, abs_tol=slack):
        raise padding_refused(keys)


def _reading(
    runner: Runner,
    spec: BatchSpec,
    keys: Iterable[str],
    trained_on: Mapping[str, str],
    is_scored: bool,
) -> Reading:
    request, records = runner.models.request, {}
    for key in keys:
        entries, given = (
            runner.models.adapted[key].base.proto.metadata_props,
            by_key(request.given)[key],
        )
        path = Path(given) if isinstance(given, os.PathLike) else None
        records[key] = ModelRecords({entry.key: entry.value for entry in entries}, path)
    return Reading(spec, records, trained_on, request.head is not None, is_scored)


def datasets_for_fit(
    stages: Stages, data: Any, validation: Any, plan: Plan, saved: Checkpoint | None
) -> tuple[Dataset, Dataset | None]:
    runner, trained_on, size = stages.runner, stages.progress.metadata, plan.batch_size
    if saved:  # a program that runs again passes its earlier calls, which may have read otherwise
        saved.check_model(runner.origin)
        latest = saved.progress.metadata or trained_on
        trained_on = saved.progress.metadata_by_epochs.get(str(plan.epochs), latest)
    dataset, held_out = dataset_for(runner, data, size, trained_on, is_scored=False), None
    if validation is not None:
        held_out = dataset_for(runner, validation, size, trained_on | dataset.metadata, True)
    ready = all(each is None or each.rows is None for each in (dataset, held_out))
    if ready and size != USUAL_BATCH_SIZE and not isinstance(data, Mapping | str | os.PathLike):
        notify("batch_size has no effect on batches that are made already")
    if plan.validation_split is not None:
        dataset, held_out = dataset.split(plan.validation_split, (saved or runner.state).seed)
    return _without_lone_row(runner, dataset), held_out and for_evaluation(runner, held_out)


def _without_lone_row(runner: Runner, dataset: Dataset) -> Dataset:
    """Batch statistics may need more than the one row that is left for the last batch."""
    rows, size, cutter = dataset.rows or 0, dataset.batch_size, runner.stepper_for(None).cutter
    if not (rows > size > 1 and rows % size == 1 and runner.state.statistics.size):
        return dataset
    last = next(dataset.batches(skip=rows // size))
    return replace(dataset, joins_lone_row=not cutter.takes_lone_row(last))


def for_evaluation(runner: Runner, dataset: Dataset) -> Dataset:
    """Rows that meet go in one batch, since the figures would depend on how they are cut."""
    rows, cutter = dataset.rows or 0, runner.stepper_for(None).cutter
    if rows > dataset.batch_size and cutter.needs_all_rows(lambda: next(dataset.batches()), rows):
        return replace(dataset, batch_size=rows)
    return dataset


def is_one_batch(data: Any, batch_size: int | None) -> bool:
    """For a call that takes one batch unless it is given a size. Examples are never one."""
    is_examples = reader_of(data) or isinstance(recognized(data, None), Source | Examples)
    return batch_size is None and not (is_examples or _is_list_of_dicts(data))


def _is_list_of_dicts(data: Any) -> bool:
    """Any other list may be the arrays of one batch."""
    return isinstance(data, list) and bool(data) and isinstance(data[0], Mapping)


def first_batch(stages: Stages, data: Any, batch_size: int | None) -> Any:
    if is_one_batch(data, batch_size):
        return data
    size, trained_on = batch_size or USUAL_BATCH_SIZE, stages.progress.metadata
    return next(dataset_for(stages.runner, data, size, trained_on, is_scored=False).batches())


def batches_to_predict(
    stages: Stages, key: str, predictor: Predictor, data: Any, batch_size: int | None
) -> Iterable[Any]:
    spec = predictor.spec
    if reader := reader_of(data):
        data = reader.source(
            data, _reading(stages.runner, spec, [key], stages.progress.metadata, False)
        )
    elif isinstance(data, str | os.PathLike) and batch_size is not None:
        data = read_arrays(data, spec.check_keys)
    elif batch_size is not None or not isinstance(data, list) or _is_list_of_dicts(data):
        data = recognized(data, spec)
    if (isinstance(data, Mapping) and batch_size is None) or is_one_batch(data, batch_size):
        return [data]
    size = USUAL_BATCH_SIZE if batch_size is None else batch_size
    dataset = Dataset.of(data, spec, size, predictor.find_rows)
    if isinstance(dataset.source, ExampleSource):  # no trial shows that padding changes nothing
        return dataset.source.unpadded_batches(size)
    return dataset.batches()
