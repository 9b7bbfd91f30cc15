"""Making data sets for a run, and keeping later images in step with those that it trained on."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..data.datasets import USUAL_BATCH_SIZE, Dataset
from ..data.image_folders import is_image_folder
from ..data.image_sets import CLASSES, PREPROCESSING
from ..data.images import Images
from ..errors import DataError, UsageError, notify
from ..graph.names import quoted
from .run import Run


class Reader:
    def __init__(self) -> None:
        self._images: Images | None = None  # the latest that were trained on

    def for_fit(
        self, run: Run, data: Any, validation: Any, split: float | None, batch_size: int
    ) -> tuple[Dataset, Dataset | None]:
        if validation is not None and split is not None:
            raise UsageError("give either validation or validation_split")
        dataset = self.dataset(run, data, batch_size)
        self._images = data if isinstance(data, Images) else self._images
        if split is not None:
            return dataset.split(split, run.state.seed)
        held_out = None
        if validation is not None:
            held_out = run.dataset(self._like_the_last(validation), batch_size)
            _compare(held_out, dataset.metadata)
        ready = all(each is None or each.rows is None for each in (dataset, held_out))
        is_arrays = isinstance(data, Mapping | str | os.PathLike)
        if ready and batch_size != USUAL_BATCH_SIZE and not is_arrays:
            notify("batch_size has no effect on batches that are made already")
        return dataset, held_out

    def dataset(self, run: Run, data: Any, batch_size: int) -> Dataset:
        dataset = run.dataset(self._like_the_last(data), batch_size)
        files = (each.base.proto for each in run.models.adapted.values())
        recorded = {e.key: e.value for proto in files for e in proto.metadata_props}
        _compare(dataset, {k: x for k, x in recorded.items() if k == PREPROCESSING} | run.metadata)
        return dataset

    def for_batches(self, data: Any, batch_size: int | None) -> tuple[Any, int | None]:
        """For a call that takes one batch unless it is given a size. Images are never one."""
        data = self._like_the_last(data)
        is_images = isinstance(data, Images) or is_image_folder(data)
        return data, USUAL_BATCH_SIZE if is_images and batch_size is None else batch_size

    def _like_the_last(self, data: Any) -> Any:
        """A bare folder gets the size, mean and std of the training images."""
        if self._images and is_image_folder(data):
            return replace(self._images, folder=data, flip=False, crop=False)
        return data


def _compare(dataset: Dataset, earlier: Mapping[str, str]) -> None:
    own = dataset.metadata
    if own and own[CLASSES] != earlier.get(CLASSES, own[CLASSES]):
        raise DataError(
            f"these images have the classes {quoted(dataset.classes or ())}, and those of the"
            f" training have {quoted(json.loads(earlier[CLASSES]))}: give both the same subfolders"
        )
    if own and own[PREPROCESSING] != earlier.get(PREPROCESSING, own[PREPROCESSING]):
        notify(
            f"these images are read as {own[PREPROCESSING]}, and the model was trained on"
            f" {earlier[PREPROCESSING]}"
        )
