"""Making data sets for a run, with images read as its models' records say."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..data.datasets import USUAL_BATCH_SIZE, Dataset
from ..data.images.configs import folder_classes, folder_record, named_record
from ..data.images.folders import is_image_folder
from ..data.images.options import Images
from ..data.images.records import (
    OWN,
    PREPROCESSING,
    ClassNames,
    Record,
    exporter_classes,
    exporter_record,
    own_classes,
    own_record,
)
from ..data.images.source import IMAGE, ModelImages
from ..errors import UsageError, notify
from ..graph.values import Tensor
from ..model.opened import by_key
from .checkpoints import Checkpoint
from .plans import Plan
from .run import Run


def datasets_for_fit(
    run: Run, data: Any, validation: Any, plan: Plan
) -> tuple[Dataset, Dataset | None]:
    trained, batch_size = run.metadata, plan.batch_size
    if _are_images(data) and plan.checkpoint is not None and os.path.isfile(plan.checkpoint):
        saved = Checkpoint.read(Path(plan.checkpoint))
        saved.check_model(run.origin)
        # A program that runs again passes its earlier calls, which may have read images otherwise.
        latest = saved.about.get("metadata", trained)
        trained = saved.position.metadata_by_epochs.get(str(plan.epochs), latest)
    dataset, held_out = _dataset(run, data, batch_size, trained, to_train=True), None
    if validation is not None:
        held_out = _dataset(run, validation, batch_size, trained | dataset.metadata)
    ready = all(each is None or each.rows is None for each in (dataset, held_out))
    is_arrays = isinstance(data, Mapping | str | os.PathLike)
    if ready and batch_size != USUAL_BATCH_SIZE and not is_arrays:
        notify("batch_size has no effect on batches that are made already")
    return dataset, held_out


def checked_dataset(run: Run, data: Any, batch_size: int) -> Dataset:
    return _dataset(run, data, batch_size, run.metadata)


def as_batches(
    run: Run, data: Any, batch_size: int | None, model: str | None = None
) -> tuple[Any, int | None]:
    """For a call that takes one batch unless it is given a size. Images are never one."""
    if not _are_images(data):
        return data, batch_size
    keys = list(run.models.adapted) if model is None else [model]
    images = _with_records(run, data, keys, run.metadata, to_train=True)  # no score is reported
    return images, USUAL_BATCH_SIZE if batch_size is None else batch_size


def _are_images(data: Any) -> bool:
    return isinstance(data, Images) or is_image_folder(data)


def _dataset(
    run: Run, data: Any, batch_size: int, trained: Mapping[str, str], to_train: bool = False
) -> Dataset:
    """`trained` is what this run, or the checkpoint that it resumes, has recorded of its images."""
    if not _are_images(data):
        return run.dataset(data, batch_size)
    images = _with_records(run, data, list(run.models.adapted), trained, to_train)
    dataset = run.dataset(images, batch_size)
    _refuse_a_second_normalization(run, images)
    if not to_train and PREPROCESSING in trained:
        _tell_of_overrides(dataset.metadata[PREPROCESSING], trained[PREPROCESSING], images)
    return dataset


def _with_records(
    run: Run, data: Any, keys: Sequence[str], trained: Mapping[str, str], to_train: bool
) -> ModelImages:
    images = data if isinstance(data, Images) else Images(data)
    if images.preprocessor is False:
        records = []
    elif images.preprocessor is not None:
        records = [named_record(Path(images.preprocessor))]
    else:
        records = [r for key in keys if (r := own_record(trained) or _record_of(run, key))]
    if names := own_classes(trained):  # a file may be taught other classes, but a run keeps its own
        classes: ClassNames | None = ClassNames(names, OWN, binding=True)
    elif run.models.request.head or images.classes is not None:
        classes = None
    else:
        classes = next(
            filter(None, (_classes_of(run, key, images, to_train) for key in keys)), None
        )
    return ModelImages(**vars(images), records=records, known_classes=classes)


def _record_of(run: Run, key: str) -> Record | None:
    """Our own record comes first, since it tells what the weights last trained on."""
    metadata, path = _metadata_and_path(run, key)
    in_file = own_record(metadata) or exporter_record(metadata)
    return in_file or (folder_record(path) if path else None)


def _classes_of(run: Run, key: str, images: Images, to_train: bool) -> ClassNames | None:
    metadata, path = _metadata_and_path(run, key)
    if names := own_classes(metadata):
        return ClassNames(names, OWN, binding=not to_train)
    if names := exporter_classes(metadata):  # they stay in the saved file, so they must stay true
        return ClassNames(names, "the model's metadata", binding=True)
    if path and images.preprocessor is not False and (found := folder_classes(path)):
        return ClassNames(found[0], str(found[1]), binding=not to_train)
    return None


def _metadata_and_path(run: Run, key: str) -> tuple[dict[str, str], Path | None]:
    entries = run.models.adapted[key].base.proto.metadata_props
    given = by_key(run.models.request.given)[key]
    path = Path(given) if isinstance(given, os.PathLike) else None
    return {each.key: each.value for each in entries}, path


def _refuse_a_second_normalization(run: Run, images: ModelImages) -> None:
    """A publisher's record tells what the model takes, which an objective may make by itself."""
    published = [record for record in images.records if record.source != OWN]
    is_settled = images.preprocessor or (images.mean is not None and images.std is not None)
    if run.settings.objective is None or not published or is_settled:
        return
    objective = run.stepper_for(None).step.objective
    passed = [_source_of(x) for call in objective.nodes("Call") for x in call.operands]
    if not any(x is objective.interface.inputs.get(IMAGE) for x in passed):
        raise UsageError(
            f"the objective changes batch['{IMAGE}'] before a model gets it, and may already do"
            f" what {published[0].source} asks for. To follow that record, name it with"
            " Images(preprocessor=...) or --preprocessor. For plain pixels in 0..1, give"
            " preprocessor=False or --preprocessor none"
        )


def _source_of(x: Tensor) -> Tensor:
    """A call casts its operand, and checks its shape with a Reshape."""
    node = x.made_by("Cast", "Reshape")
    return _source_of(node.operands[0]) if node else x


def _tell_of_overrides(now: str, in_training: str, images: Images) -> None:
    """All else is inherited, so a difference is one that the user's options asked for."""
    own, earlier = json.loads(now), json.loads(in_training)
    follow_from_others = ("white_level", "jpeg_draft")
    changes = [
        f"{key} {own[key]} in place of {value}"
        for key, value in earlier.items()
        if own.get(key, value) != value and key not in follow_from_others
    ]
    if changes:
        notify(f"as their options ask, the images in {images.folder} get {', '.join(changes)}")
