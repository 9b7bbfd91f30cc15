"""The images of a folder as the batches that a model and its loss take."""

from __future__ import annotations

import json
import os
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...data.sources import Seed, Source, mark_of_rows
from ...errors import DataError, UsageError
from ...files.model import Model
from ...graph.names import quoted
from ...graph.types import FLOAT32, FLOATS, Array, Type, type_from_proto
from ...rows.batches import Batch, BatchSpec
from ...runtime.session import available_cores
from .classes import matched_classes
from .files import WHOLE, read_pixels
from .folders import list_images
from .inputs import ImageInput
from .options import Images
from .records import CLASSES, NO_RECORD, OWN, PREPROCESSING, ClassNames, Record

IMAGE, TARGET = "image", "target"  # the keys that an objective reads
_LEAST_OF_A_SIDE = 0.7  # that a random crop keeps
_MOST_BATCHES_AHEAD = 4


def example_for_objective(models: Iterable[Model]) -> Batch:
    """Only the keys, types and ranks count. They are the models' own, where those agree."""
    types = [type_from_proto(entry.type) for model in models for entry in model.inputs]
    forms = {(of.dtype, len(of.shape)) for of in types if of.shape}
    dtype, rank = forms.pop() if len(forms) == 1 else (FLOAT32, 4)
    return {IMAGE: np.zeros((1,) * rank, dtype), TARGET: np.zeros(1, np.int64)}


@dataclass(frozen=True, kw_only=True)
class ModelImages(Images):
    """The user's options, with what the records of a trainer's models say."""

    records: Sequence[Record] = ()
    known_classes: ClassNames | None = None


class ImageSet(Source):
    labels: Array

    def __init__(self, images: Images, spec: BatchSpec) -> None:
        if not isinstance(images, ModelImages):
            images = ModelImages(**vars(images))
        self._images, self._folder = images, Path(images.folder)
        self.classes, self._files, labels = list_images(self._folder)
        self._name, target = _keys(spec)
        self.labels, self._targets = np.array(labels, np.int64), dict[str, Array]()
        if target:
            scores = _count_of_scores(target, spec)
            self.classes, places = matched_classes(
                images, self.classes, images.known_classes, scores
            )
            self.labels = np.array(places, np.int64)[self.labels]
            self._targets = {target: _targets(spec.types[target], len(self.classes), scores)}
        elif images.known_classes and images.known_classes.source == OWN:
            self.classes = images.known_classes.names  # without labels, the scores keep their names
        self._input = self._agreed_input(spec.types[self._name], images.records or [NO_RECORD])
        self.metadata = self._metadata_with(self._input.described)

    def __len__(self) -> int:
        return len(self._files)

    def _agreed_input(self, wanted: Type, records: Sequence[Record]) -> ImageInput:
        """A batch has one array of images, however many models read it."""
        first, *others = (
            ImageInput.of(self._name, wanted, self._images, record, self._files)
            for record in records
        )
        for record, other in zip(records[1:], others, strict=True):
            if keys := [key for key, own in first.described.items() if other.described[key] != own]:
                raise UsageError(
                    f"{records[0].source} and {record.source} differ in {quoted(keys)}, and the"
                    " models get the same images: name the file to follow with"
                    " Images(preprocessor=...) or --preprocessor"
                )
        return first

    def _metadata_with(self, preprocessing: Mapping[str, Any]) -> dict[str, str]:
        return {CLASSES: json.dumps(self.classes), PREPROCESSING: json.dumps(preprocessing)}

    def fingerprint(self, chosen: Array | None) -> list[int]:
        """By names and lengths, which last when the folder is moved or copied."""
        files = [(f.relative_to(self._folder).as_posix(), os.path.getsize(f)) for f in self._files]
        noise = bool(self._images.flip), bool(self._images.crop)
        metadata = self._metadata_with(self._input.briefly_described)
        return [*mark_of_rows(chosen), zlib.crc32(json.dumps([files, metadata, noise]).encode())]

    def sample(self, rows: int) -> Batch:
        return self._blank_batch(np.arange(rows))

    def _blank_batch(self, indices: Array) -> Batch:
        pixels = np.zeros((len(indices), *self._input.shape), self._input.dtype)
        targets = {name: each[self.labels[indices]] for name, each in self._targets.items()}
        return {self._name: pixels, **targets}

    def batches(self, groups: Iterable[Array], noise: Seed) -> Iterator[Batch]:
        """The next few are decoded while the caller works on this one."""
        ahead = min(available_cores(), _MOST_BATCHES_AHEAD)
        pool, pending = ThreadPoolExecutor(ahead), deque[Future[Batch]]()
        try:
            for indices in groups:
                pending.append(pool.submit(self.batch, indices, noise))
                if len(pending) > ahead:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def batch(self, indices: Array, noise: Seed = None) -> Batch:
        batch, form = self._blank_batch(indices), self._input
        for row, index in zip(batch[self._name], indices, strict=True):
            part, flipped = self._changes(index, noise)
            pixels = read_pixels(
                self._files[index], form.geometry, form.channels, form.white_level, part
            )
            row[...] = form.row(pixels[:, ::-1] if flipped else pixels)
        return batch

    def _changes(self, index: int, noise: Seed) -> tuple[Sequence[float], bool]:
        """The part to keep and whether to mirror it. No other image's draws bear on these."""
        crop, flip = self._images.crop, self._images.flip
        if noise is None or not (crop or flip):
            return WHOLE, False
        draws = np.random.SeedSequence([*noise, int(index)]).generate_state(5) / 2**32
        sides = _LEAST_OF_A_SIDE + (1 - _LEAST_OF_A_SIDE) * draws[:2]
        corner = (1 - sides) * draws[2:4]
        return [*corner, *(corner + sides)] if crop else WHOLE, bool(flip and draws[4] < 0.5)


def _keys(spec: BatchSpec) -> tuple[str, str | None]:
    """Those of the images and of their classes, which a batch may not need."""
    needed = [name for name in spec.types if name not in spec.defaults]
    targets = [name for name in needed if name in ([TARGET] if spec.closed else spec.targets)]
    inputs = [name for name in needed if name not in targets]
    if len(inputs) != 1 or len(targets) > 1:
        raise DataError(
            f"a folder gives images and their classes, but a batch holds {quoted(needed)}"
        )
    return inputs[0], targets[0] if targets else None


def _row_shape(of: Type) -> list[int | None]:
    return [dim if isinstance(dim, int) else None for dim in (of.shape or ())[1:]]


def _is_one_hot(of: Type) -> bool:
    return of.dtype in FLOATS and len(_row_shape(of)) == 1 and _row_shape(of) != [1]


def _count_of_scores(target: str, spec: BatchSpec) -> int | None:
    """How many classes the model tells apart, if that is known."""
    of = spec.types[target]
    if _is_one_hot(of):
        return _row_shape(of)[0]
    if any(size not in (1, None) for size in _row_shape(of)):
        raise DataError(
            f"a folder gives one class for each image, but the loss expects '{target}' of shape"
            f" {list(of.shape or ())}. If the classes are not on the last axis, set class_axis"
        )
    if of.dtype in FLOATS:
        return 2
    return next((each.classes for each in spec.labels if each.name == target), None)


def _targets(of: Type, count: int, scores: int | None) -> Array:
    """That of each class: an index; or for a loss on floats, a one-hot row or a yes or no."""
    if _is_one_hot(of):
        return np.eye(count, scores or count, dtype=of.dtype)
    return np.arange(count).astype(of.dtype).reshape(count, *[1] * len(_row_shape(of)))
