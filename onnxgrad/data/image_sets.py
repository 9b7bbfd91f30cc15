"""The images of a folder as the batches that a model and its loss take."""

from __future__ import annotations

import json
import os
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ..errors import DataError, notify
from ..files.model import Model
from ..graph.names import quoted
from ..graph.types import FLOAT32, FLOATS, Array, type_from_proto
from ..runtime.sweeps import available_cores
from .batches import Batch, BatchSpec
from .image_files import WHOLE, check_headers, read_pixels
from .image_folders import list_images
from .image_inputs import ImageInput
from .images import Images

IMAGE, TARGET = "image", "target"  # the keys that an objective reads
CLASSES, PREPROCESSING = "classes", "preprocessing"  # in a saved model's metadata
_LEAST_OF_A_SIDE = 0.7  # that a random crop keeps
_MOST_BATCHES_AHEAD = 4


def example_for_objective(models: Iterable[Model]) -> Batch:
    """Only the keys, types and ranks count. They are the models' own, where those agree."""
    types = [type_from_proto(entry.type) for model in models for entry in model.inputs]
    forms = {(of.dtype, len(of.shape)) for of in types if of.shape}
    dtype, rank = forms.pop() if len(forms) == 1 else (FLOAT32, 4)
    return {IMAGE: np.zeros((1,) * rank, dtype), TARGET: np.zeros(1, np.int64)}


class ImageSet:
    def __init__(self, images: Images, spec: BatchSpec) -> None:
        self._images, self._folder = images, Path(images.folder)
        self.classes, self._files, labels = list_images(self._folder)
        self.labels = np.array(labels, np.int64)
        self._name, target = _keys(spec)
        self._targets = {target: self._target_of_each_class(target, spec)} if target else {}
        check_headers(self._files)  # fail now rather than an hour in
        self._input = ImageInput.of(self._name, spec.types[self._name], images, self._files)

    def _target_of_each_class(self, name: str, spec: BatchSpec) -> Array:
        """An index; or for a loss on floats, a one-hot row or a yes or no."""
        of, count = spec.types[name], len(self.classes)
        sizes = [dim if isinstance(dim, int) else None for dim in (of.shape or ())[1:]]
        one_hot = of.dtype in FLOATS and len(sizes) == 1 and sizes != [1]
        labels = next((each for each in spec.labels if each.name == name), None)
        if not one_hot and any(size not in (1, None) for size in sizes):
            raise DataError(
                f"a folder gives one class for each image, but the loss expects '{name}' of shape"
                f" {list(of.shape or ())}. If the classes are not on the last axis, set class_axis"
            )
        known = sizes[0] if one_hot else 2 if of.dtype in FLOATS else labels and labels.classes
        remedy = f"Head({count}, replace=True) or --head {count} --replace-head gives it {count}"
        told = (
            f"{self._folder} has {count} classes, {quoted(self.classes)}, but the model has {known}"
        )
        if known and count > known:
            raise DataError(f"{told}: {remedy}")
        if known and count < known:
            notify(f"{told}: {remedy}")
        if one_hot:
            return np.eye(count, known or count, dtype=of.dtype)
        return np.arange(count).astype(of.dtype).reshape(count, *[1] * len(sizes))

    @property
    def metadata(self) -> dict[str, str]:
        return {CLASSES: json.dumps(self.classes), PREPROCESSING: json.dumps(self._input.described)}

    @property
    def mark(self) -> int:
        """By names and lengths, which last when the folder is moved or copied."""
        files = [(f.relative_to(self._folder).as_posix(), os.path.getsize(f)) for f in self._files]
        noise = bool(self._images.flip), bool(self._images.crop)
        return zlib.crc32(json.dumps([files, self.metadata, noise]).encode())

    def blank_batch(self, indices: Array) -> Batch:
        pixels = np.zeros((len(indices), *self._input.shape), self._input.dtype)
        targets = {name: each[self.labels[indices]] for name, each in self._targets.items()}
        return {self._name: pixels, **targets}

    def batches(self, groups: Iterable[Array], noise: Sequence[int] | None) -> Iterator[Batch]:
        """The next few are decoded while the caller works on this one."""
        ahead = min(available_cores(), _MOST_BATCHES_AHEAD)
        pool, pending = ThreadPoolExecutor(ahead), deque[Future[Batch]]()
        try:
            for indices in groups:
                pending.append(pool.submit(self._batch, indices, noise))
                if len(pending) > ahead:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _batch(self, indices: Array, noise: Sequence[int] | None) -> Batch:
        batch, form = self.blank_batch(indices), self._input
        for row, index in zip(batch[self._name], indices, strict=True):
            part, flipped = self._changes(index, noise)
            pixels = read_pixels(self._files[index], form.size, form.channels, part)
            row[...] = form.row(pixels[:, ::-1] if flipped else pixels)
        return batch

    def _changes(self, index: int, noise: Sequence[int] | None) -> tuple[Sequence[float], bool]:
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
