"""Making data sets for a run, and keeping later images in step with those that it trained on."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from ..data.datasets import USUAL_BATCH_SIZE, Dataset
from ..data.image_folders import is_image_folder
from ..data.image_sets import CLASSES, PREPROCESSING
from ..data.images import Images
from ..errors import DataError, notify
from .run import Run


def datasets_for_fit(
    run: Run, data: Any, validation: Any, batch_size: int
) -> tuple[Dataset, Dataset | None]:
    dataset, held_out = run.dataset(_read_as(_known(run), data), batch_size), None
    if validation is not None:
        held_out = run.dataset(_read_as(_known(run) | dataset.metadata, validation), batch_size)
        _compare(held_out, dataset.metadata)
    ready = all(each is None or each.rows is None for each in (dataset, held_out))
    is_arrays = isinstance(data, Mapping | str | os.PathLike)
    if ready and batch_size != USUAL_BATCH_SIZE and not is_arrays:
        notify("batch_size has no effect on batches that are made already")
    return dataset, held_out


def checked_dataset(run: Run, data: Any, batch_size: int) -> Dataset:
    dataset = run.dataset(_read_as(_known(run), data), batch_size)
    _compare(dataset, _known(run))
    return dataset


def as_batches(run: Run, data: Any, batch_size: int | None) -> tuple[Any, int | None]:
    """For a call that takes one batch unless it is given a size. Images are never one."""
    data = _read_as(_known(run), data)
    return data, USUAL_BATCH_SIZE if isinstance(data, Images) and batch_size is None else batch_size


def check_images(run: Run, dataset: Dataset) -> None:
    """Before training. A file may be taught other classes, but one run keeps to its own."""
    known = _known(run)
    earlier = None if run.metadata else known.pop(CLASSES, None)
    if earlier and dataset.classes and json.loads(earlier) != dataset.classes:
        notify(f"the model's classes {earlier} become {dataset.metadata[CLASSES]}")
    _compare(dataset, known)


def _known(run: Run) -> dict[str, str]:
    """What this run has recorded of its images, or else an earlier run in the model's file."""
    files = [each.base.proto for each in run.models.adapted.values()]
    recorded = {entry.key: entry.value for proto in files for entry in proto.metadata_props}
    keys = [PREPROCESSING] if run.models.request.head else [PREPROCESSING, CLASSES]
    try:  # other tools may use these keys for something else
        _images_like(recorded[PREPROCESSING], "")
        own = {key: json.dumps(json.loads(recorded[key])) for key in keys if key in recorded}
    except (KeyError, TypeError, ValueError):
        own = {}
    return own | run.metadata


def _images_like(preprocessing: str, folder: Any) -> Images:
    form = json.loads(preprocessing)
    scaled = {} if form["divide_by"] == 1 else {"mean": form["mean"], "std": form["std"]}
    return Images(folder, form["size"], **scaled)


def _read_as(known: Mapping[str, str], data: Any) -> Any:
    """A bare folder gets the size, mean and std of the training images."""
    if not is_image_folder(data):
        return data
    return _images_like(known[PREPROCESSING], data) if PREPROCESSING in known else Images(data)


def _compare(dataset: Dataset, earlier: Mapping[str, str]) -> None:
    own = dataset.metadata
    if own and own[CLASSES] != earlier.get(CLASSES, own[CLASSES]):
        raise DataError(
            f"these images have the classes {own[CLASSES]}, and those of the training had"
            f" {earlier[CLASSES]}: give both the same subfolders"
        )
    if own and own[PREPROCESSING] != earlier.get(PREPROCESSING, own[PREPROCESSING]):
        notify(
            f"these images are read as {own[PREPROCESSING]}, and the model was trained on"
            f" {earlier[PREPROCESSING]}"
        )
