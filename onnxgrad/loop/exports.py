"""A run's step and state, as an exported folder."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.arrays import read_arrays
from ..data.recognition import with_example
from ..engine.step import Step
from ..errors import UsageError
from ..export.folders import write_folder
from ..graph.types import Array
from ..model.opened import own_values
from ..model.weights.grids import find_grids, with_float_copies
from ..objectives.row_weights import SAMPLE_WEIGHT
from .datasets import first_batch, is_one_batch
from .stages import Stages


def export_run(stages: Stages, folder: Path, example: Any, shared_weights: bool) -> None:
    runner, metadata = stages.runner, stages.progress.metadata
    if runner.settings.accumulate > 1:
        raise UsageError("an exported step updates on every batch: export with accumulate=1")
    if example is None and runner.stepper is None:
        raise UsageError("the objective has seen no batch yet: pass one as `example`")
    if isinstance(example, str | os.PathLike) and is_one_batch(example, None):
        example = read_arrays(example)
    batch = None if example is None else with_example(first_batch(stages, example, None))[0]
    stepper = runner.stepper_for(batch)
    if batch is not None:
        stepper.spec.check_ranks(stepper.spec.as_arrays(batch))
    runner.check_weights()
    if runner.settings.group.rank == 0:
        is_weighted = isinstance(batch, Mapping) and SAMPLE_WEIGHT in batch
        step = stepper.step if is_weighted else runner.step_without_weights()
        state, optimizer = runner.state, runner.settings.update.optimizer
        slots = {slot: state.layout.read(buffer) for slot, buffer in state.slots.items()}
        write_folder(
            folder,
            _with_resting(step, stages.resting),
            state.values() | stages.resting,
            slots,
            state.step,
            optimizer,
            runner.origin | ({"metadata": metadata} if metadata else {}),
            shared_weights,
        )


def _with_resting(step: Step, resting: Mapping[str, Array]) -> Step:
    """Weights that trained and are frozen now pass through the state, for `apply` to find them."""
    networks = {}
    for key, network in step.networks.items():
        names = list(own_values(key, resting))
        grids = {n: grid for n, grid in find_grids(network.model).items() if n in set(names)}
        networks[key] = replace(
            network,
            model=with_float_copies(network.model, grids, unread=True),
            statistics=[*network.statistics, *names],
            grids={**network.grids, **grids},
        )
    return replace(step, networks=networks)
