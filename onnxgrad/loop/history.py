"""What training has done so far, and its picture."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import UsageError
from ..files.outputs import check_writable
from ..files.reader import PathLike
from ..files.writer import written_aside
from ..objectives.objective import LOSS


@dataclass
class Position:
    """How far `fit` has come."""

    epoch: int = 0  # finished epochs
    batch: int = 0  # finished batches of the next one
    loss_sum: float = 0.0
    rows: int = 0
    order: list[Any] | None = None  # what the order of that epoch's batches depends on
    metric_sums: dict[str, float] = field(default_factory=dict)
    run: dict[str, Any] | None = None  # the loss and the data of the latest `fit`
    mass: float | None = None  # what its losses weigh together. None: as much as its rows
    stage: int = 0  # how often the trained weights had been chosen anew
    watched: list[Any] | None = None  # what the validation losses below were measured on
    best_epoch: int = 0
    best_loss: float | None = None
    first_epoch: int = 0  # from which the best one is sought
    call: int | None = None  # a mark of the latest call of `fit`
    finished: list[int] = field(default_factory=list)  # those of the calls that came to their end
    # What each call of `fit` with a checkpoint recorded of its data, by its `epochs`.
    metadata_by_epochs: dict[str, dict[str, str]] = field(default_factory=dict)
    log_size: int | None = None  # the bytes in the log by then
    source: object = None  # its ready batches, which a checkpoint cannot hold

    def start_epoch(self) -> None:
        self.batch, self.rows, self.loss_sum, self.metric_sums = 0, 0, 0.0, {}
        self.mass = None

    def add_batch(self, figures: Mapping[str, float], rows: int, mass: float) -> None:
        self.mass = (self.rows if self.mass is None else self.mass) + mass
        self.rows, self.batch = self.rows + rows, self.batch + 1
        for name, value in figures.items():
            if name == LOSS:
                self.loss_sum += value * mass
            else:
                self.metric_sums[name] = self.metric_sums.get(name, 0) + value * rows

    @property
    def means(self) -> dict[str, float]:
        """Of the loss and the metrics, in this epoch so far."""
        mass = self.rows if self.mass is None else self.mass
        metrics = {name: total / self.rows for name, total in self.metric_sums.items()}
        return {LOSS: self.loss_sum / mass if mass else 0.0, **metrics}

    def forget_best(self) -> None:
        self.first_epoch, self.best_epoch, self.best_loss = self.epoch, self.epoch, None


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
