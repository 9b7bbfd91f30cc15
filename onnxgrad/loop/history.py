"""What training has done so far, and its picture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import UsageError
from ..files.outputs import check_writable
from ..files.reader import PathLike
from ..files.writer import written_aside
from ..graph.types import Array


class Epochs:
    """The figures of each finished epoch as a table, which a checkpoint writes as it is."""

    TENSORS = ("values", "present")

    def __init__(self, names: Sequence[str] = (), *tensors: Array) -> None:
        self.names = list(names)
        self._values: Array = tensors[0] if tensors else np.zeros((0, 0))
        self._present: Array = tensors[1] if tensors else np.zeros((0, 0), bool)
        self._count = len(self._values)

    def __len__(self) -> int:
        return self._count

    @property
    def tensors(self) -> dict[str, Array]:
        return {"values": self._values[: len(self)], "present": self._present[: len(self)]}

    def append(self, figures: Mapping[str, float]) -> None:
        self.names += [name for name in figures if name not in self.names]
        rows, columns = self._values.shape
        room = (0, rows + 1 if len(self) == rows else 0), (0, len(self.names) - columns)
        if np.any(room):
            self._values, self._present = np.pad(self._values, room), np.pad(self._present, room)
        self._values[len(self)] = [figures.get(name, 0) for name in self.names]
        self._present[len(self)] = [name in figures for name in self.names]
        self._count += 1

    def since(self, first: int) -> History:
        """The entries after so many epochs."""
        rows = zip(*(x[first:].tolist() for x in self.tensors.values()), strict=True)
        return History(
            {"epoch": epoch} | {n: x for n, x, has in zip(self.names, *row, strict=True) if has}
            for epoch, row in enumerate(rows, first + 1)
        )


class History(list[dict[str, float]]):
    """A dict for each epoch: `epoch`, `loss` and the metrics, and for validation `val_<name>`."""

    def plot(self, path: PathLike) -> None:
        """Draw the loss curves into a .png, .svg or .pdf file."""
        figure = blank_figure(path)
        axes = figure.subplots()
        for key, label in (("loss", "training"), ("val_loss", "validation")):
            if points := [(entry["epoch"], entry[key]) for entry in self if key in entry]:
                axes.plot(*zip(*points, strict=True), marker=".", label=label)
        axes.set(xlabel="epoch", ylabel="loss")
        axes.xaxis.get_major_locator().set_params(integer=True)
        if self:
            axes.legend()
        with written_aside(check_writable(path)) as aside:
            figure.savefig(aside)


def blank_figure(path: PathLike) -> Any:
    """A figure to be saved at `path`. Raises now if that will not work."""
    if check_writable(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"cannot draw to {path}: name a .png, .svg or .pdf file")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError("drawing needs matplotlib: run `pip install matplotlib`") from None
    return Figure(figsize=(6, 4), layout="constrained")
