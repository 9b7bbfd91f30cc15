"""Classifying a folder of images, which are read as the records of the models say."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...data.readers import ModelRecords, Reading
from ...errors import UsageError, notify
from ...files.model import Model
from ...graph.values import Tensor
from ...objectives.objective import Objective
from ...rows.batches import Batch
from .configs import folder_classes, folder_record, named_record
from .folders import is_image_folder
from .options import Images
from .records import (
    OWN,
    PREPROCESSING,
    ClassNames,
    Record,
    exporter_classes,
    exporter_record,
    own_classes,
    own_record,
)
from .source import IMAGE, ImageSet, ModelImages, example_for_objective


class ImageReader:
    def reads(self, data: Any) -> bool:
        return isinstance(data, Images) or is_image_folder(data)

    def example(self, data: Any, models: Iterable[Model]) -> Batch:
        return example_for_objective(models)

    def source(self, data: Any, reading: Reading) -> ImageSet:
        images = _with_records(data if isinstance(data, Images) else Images(data), reading)
        source = ImageSet(images, reading.spec)
        if reading.objective:
            _refuse_a_second_normalization(reading.objective, images)
        if reading.is_scored and (in_training := reading.trained_on.get(PREPROCESSING)):
            _tell_of_overrides(source.metadata[PREPROCESSING], in_training, images)
        return source


def _with_records(images: Images, reading: Reading) -> ModelImages:
    models, trained_on = reading.models.values(), reading.trained_on
    if images.preprocessor is False:
        records = []
    elif images.preprocessor is not None:
        records = [named_record(Path(images.preprocessor))]
    else:
        records = [r for model in models if (r := own_record(trained_on) or _record_of(model))]
    if names := own_classes(trained_on):  # a file may learn other classes, but a run keeps its own
        classes: ClassNames | None = ClassNames(names, OWN, binding=True)
    elif reading.has_new_head or images.classes is not None:
        classes = None
    else:
        each = (_classes_of(model, images, reading.is_scored) for model in models)
        classes = next(filter(None, each), None)
    return ModelImages(**vars(images), records=records, known_classes=classes)


def _record_of(model: ModelRecords) -> Record | None:
    """Our own record comes first, since it tells what the weights last trained on."""
    in_file = own_record(model.metadata) or exporter_record(model.metadata)
    return in_file or (folder_record(model.path) if model.path else None)


def _classes_of(model: ModelRecords, images: Images, is_scored: bool) -> ClassNames | None:
    metadata, path = model
    if names := own_classes(metadata):
        return ClassNames(names, OWN, binding=is_scored)
    if names := exporter_classes(metadata):  # they stay in the saved file, so they must stay true
        return ClassNames(names, "the model's metadata", binding=True)
    if path and images.preprocessor is not False and (found := folder_classes(path)):
        return ClassNames(found[0], str(found[1]), binding=is_scored)
    return None


def _refuse_a_second_normalization(objective: Objective, images: ModelImages) -> None:
    """A publisher's record tells what the model takes, which an objective may make by itself."""
    published = [record for record in images.records if record.source != OWN]
    is_settled = images.preprocessor or (images.mean is not None and images.std is not None)
    if not published or is_settled:
        return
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
