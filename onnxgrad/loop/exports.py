"""A run's step and state, as an exported folder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.datasets import with_example
from ..data.images.folders import is_image_folder
from ..data.images.options import Images
from ..engine.step import Step
from ..errors import UsageError
from ..export.folders import write_folder
from ..model.opened import own_values
from ..model.weights.grids import find_grids, with_float_copies
from ..objectives.row_weights import SAMPLE_WEIGHT
from .datasets import as_batches
from .run import Run


def export_run(run: Run, folder: Path, example: Any, shared_weights: bool) -> None:
    if run.settings.accumulate > 1:
        raise UsageError("an exported step updates on every batch: export with accumulate=1")
    if example is None and run.stepper is None:
        raise UsageError("the objective has seen no batch yet: pass one as `example`")
    models = [network.model for network in run.models.networks.values()]
    batch = None if example is None else with_example(example, models)[0]
    if run.stepper and (isinstance(example, Images) or is_image_folder(example)):
        batch = next(run.dataset(as_batches(run, example, 1)[0], 1).batches())
    stepper = run.stepper_for(batch)
    if batch is not None:
        stepper.spec.check_ranks(stepper.spec.as_arrays(batch))
    run.check_weights()
    if run.settings.group.rank == 0:
        is_weighted = isinstance(batch, Mapping) and SAMPLE_WEIGHT in batch
        step = stepper.step if is_weighted else run.step_without_weights()
        state, optimizer = run.state, run.settings.update.optimizer
        slots = {slot: state.layout.read(buffer) for slot, buffer in state.slots.items()}
        values = state.values() | run.resting
        write_folder(
            folder,
            _with_resting(step, run),
            values,
            slots,
            state.step,
            optimizer,
            run.origin,
            shared_weights,
        )


def _with_resting(step: Step, run: Run) -> Step:
    """Weights that trained and are frozen now pass through the state, for `apply` to find them."""
    networks = {}
    for key, network in step.networks.items():
        names = list(own_values(key, run.resting))
        grids = {n: grid for n, grid in find_grids(network.model).items() if n in set(names)}
        networks[key] = replace(
            network,
            model=with_float_copies(network.model, grids, unread=True),
            statistics=[*network.statistics, *names],
            grids={**network.grids, **grids},
        )
    return replace(step, networks=networks)
