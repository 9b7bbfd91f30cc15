"""Whether a call of `fit` is the same run as a checkpoint's, and so goes on where that stopped."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from ..data.datasets import Dataset
from ..engine.runner import Runner
from ..errors import DataError, notify
from ..files.tensor_files import as_json
from ..objectives.fingerprints import are_alike
from .checkpoints import Checkpoint
from .plans import Plan
from .progress import Progress
from .stages import Stages


class Course(NamedTuple):
    order: list[Any]  # what the order of an epoch's batches depends on
    run: dict[str, Any]  # the loss and the data
    graph: list[int]  # a fingerprint of what the user's own code was traced to

    @staticmethod
    def of(runner: Runner, dataset: Dataset, plan: Plan) -> Course:
        order = [dataset.rows, plan.batch_size, plan.shuffle]
        own = order, {"losses": runner.goal, "data": dataset.fingerprint}, runner.graph_mark
        return Course(*json.loads(as_json(own)))  # as it reads back from a checkpoint

    def has_graph_of(self, progress: Progress, call: int | None) -> bool:
        return are_alike(self.graph, progress.graphs.get(str(call), []))

    def _differences(self, progress: Progress) -> str:
        other = {key for key, value in (progress.run or {}).items() if self.run.get(key) != value}
        other |= set() if self.has_graph_of(progress, progress.call) else {"losses"}
        return " and ".join(sorted(other, reverse=True))

    def check_resumable(self, checkpoint: Checkpoint, epochs: int, is_own: bool) -> None:
        """A trainer may go on from its own checkpoint in another way, but only between epochs."""
        progress, path = checkpoint.progress, checkpoint.path
        other = self._differences(progress)
        if progress.batch and progress.order != self.order:
            raise DataError(
                "the unfinished epoch cannot resume: its rows, batch size and shuffling were"
                f" {progress.order}, and are now {self.order}"
            )
        if other and (progress.batch or progress.epoch >= epochs or not is_own):
            raise DataError(
                f"{path} belongs to a run with other {other}, so this one cannot resume from it:"
                " name another file as `checkpoint` (--checkpoint). To start from its weights on"
                " purpose, also call load_checkpoint first, or train the model that `onnxgrad apply`"
                " writes from it"
            )
        if progress.epoch >= epochs > 0:
            notify(f"{path} has already trained {progress.epoch} epochs, so nothing is left to do")

    def take_up(self, stages: Stages, dataset: Dataset, call: int) -> None:
        """An unfinished epoch goes on only with the same batches. A used iterator has lost some."""
        progress, earlier = stages.progress, stages.ready_batches
        is_same = (
            dataset.rows or earlier is None or (earlier is dataset.ready and dataset.repeatable)
        )
        if progress.order != self.order or self._differences(progress) or not is_same:
            progress.start_epoch()
        if progress.call not in progress.finished:
            progress.graphs.pop(str(progress.call), None)
        progress.order, progress.run, progress.call = self.order, self.run, call
        progress.graphs |= {str(call): self.graph} if self.graph else {}
        stages.ready_batches = dataset.ready
