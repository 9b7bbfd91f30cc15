"""`sample_weight`: a named loss as a weighted mean over the rows of a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..errors import UsageError
from ..graph.builder import Builder
from ..graph.types import DType, Symbol, Type
from ..graph.values import Tensor
from .arguments import as_tensor
from .batch import RowAxis
from .means import mean_of
from .named import Loss

SAMPLE_WEIGHT = "sample_weight"
FIRST = RowAxis(0)


class RowWeights:
    """Each row's weight multiplies what it adds to a loss's sum, and to its count."""

    def __init__(
        self, op: Builder, inputs: dict[str, Tensor], axes: Mapping[str, RowAxis], dtype: DType
    ) -> None:
        """`axes` says where the other inputs and the targets have their rows."""
        self._op, self._axes = op, axes
        first = next((name for name in inputs if name in axes), None)
        if first is None:
            raise UsageError(f"'{SAMPLE_WEIGHT}' needs rows, and the model's inputs have none")
        self._rows = op.vector([op.dim(inputs[first], axes[first].axis)])
        self.input = op.placeholder(Type(dtype, (Symbol.fresh(),)), SAMPLE_WEIGHT)
        fair = (self.input >= 0) & (self.input < float("inf"))
        complaint = f"'{SAMPLE_WEIGHT}' must be finite, and cannot be negative"
        self._weights = op.checked(self.input, fair, complaint)

    def named_loss(
        self,
        function: Callable[..., Tensor],
        loss: Loss,
        prediction: Tensor,
        target: Tensor,
        key: str,
        options: Mapping[str, Any],
    ) -> Tensor:
        op, rows = self._op, self._axes.get(key, FIRST)
        each = function(prediction, target, **options, reduction="none")
        if each.shape is None:
            raise UsageError(f"'{SAMPLE_WEIGHT}' needs a prediction whose rank is known")
        if loss.kind == "ctc":
            lengths = op.sum(op.cast(~op.Equal(target, loss.ignore_index), each.dtype), [1])
            return self._evenly(each / op.Max(lengths, 1), FIRST)
        if loss.kind == "dice":
            self._need_rows_first("dice")
            return self._evenly(each, FIRST)
        if loss.takes_labels:
            return self.of_labels(each, target, loss, rows)
        if loss.class_axis not in (None, -1):  # the loss has moved the classes to the end
            rows = rows._replace(
                axis=rows.axis - ((loss.class_axis or 0) % prediction.rank < rows.axis)
            )
        if loss.kind == "kl_div":
            return self._evenly(each, rows, op.scalar(op.dim(each, rows.axis)))
        return self._evenly(each, rows)

    def of_labels(self, each: Tensor, labels: Tensor, loss: Loss, rows: RowAxis) -> Tensor:
        """A label counts for its class's weight, and for nothing if it is ignored."""
        op, ignored = self._op, self._op.Equal(labels, loss.ignore_index)
        counts = op.cast(~ignored, each.dtype)
        if loss.class_weights is not None:
            weights = as_tensor(op, loss.class_weights, each.dtype)
            counts *= op.Gather(weights, op.Clip(labels, 0, len(loss.class_weights) - 1))
        total, count = (op.sum(x * self._spread(x, rows)) for x in (each, counts))
        return mean_of(total, count)

    def own_loss(self, values: Tensor, what: str) -> Tensor:
        """The mean of values that the model or the user's function has computed."""
        if not values.shape or (values.shape[0] == 1 and self._rows.const is None):
            raise UsageError(
                f"'{SAMPLE_WEIGHT}' needs a loss for each row, and {what} has joined the rows"
            )
        self._need_rows_first(what)
        return self._evenly(values, FIRST)

    def _need_rows_first(self, what: str) -> None:
        if any(rows != FIRST for rows in self._axes.values()):
            raise UsageError(
                f"'{SAMPLE_WEIGHT}' cannot weigh {what}, since this model's rows are not on its"
                " first axis: write an objective that applies it"
            )

    def _evenly(self, each: Tensor, rows: RowAxis, count: Tensor | None = None) -> Tensor:
        """The weighted mean, for a loss in which every row has the same number of terms."""
        op = self._op
        count = op.cast(op.Size(each) if count is None else count, each.dtype)
        share = count / op.cast(op.Size(self.input), each.dtype)
        total = op.sum(each * self._spread(each, rows))
        return mean_of(total, op.sum(op.cast(self._weights, each.dtype) * share))

    def _spread(self, x: Tensor, rows: RowAxis) -> Tensor:
        """The weights in a shape that broadcasts to that of `x`, which may have several entries a row."""
        op = self._op
        entries, given = (
            op.vector([size]) for size in (op.dim(x, rows.axis), op.dim(self.input, 0))
        )
        fits = op.Equal(given, self._rows) & op.Equal(entries % op.Max(given, 1), 0)
        fits = fits if rows.interleaved else fits | op.Equal(given, entries)
        complaint = f"'{SAMPLE_WEIGHT}' does not have one number for each row"
        weights = op.checked(op.cast(self._weights, x.dtype), fits, complaint)
        each = entries // op.Max(given, 1)
        if rows.interleaved:
            table = op.Expand(weights, op.vector([each, given]))
        else:
            table = op.Expand(op.Unsqueeze(weights, [1]), op.vector([given, each]))
        return op.reshape(table, [entries, *[1] * (x.rank - 1 - rows.axis)])
