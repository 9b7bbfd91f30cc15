"""The trainer: the one object that users hold."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..autodiff.backward import check_ties
from ..compile.target import Target
from ..compile.targets import target_for
from ..data.datasets import USUAL_BATCH_SIZE
from ..engine.given_values import checked_gradients, checked_weights
from ..engine.optim.optimizers import AdamW, Optimizer, optimizer_named
from ..engine.optim.update import Update
from ..engine.profiles import Timing
from ..engine.ranks import group_for
from ..engine.runner import Runner, Settings
from ..engine.step_profile import profile_step
from ..errors import NonFiniteError, UsageError, notify
from ..export.adapters import save_adapter
from ..files.inference_mode import for_inference
from ..files.outputs import check_writable
from ..files.reader import PathLike
from ..graph.names import Patterns
from ..graph.types import Array
from ..model.adapters.head import Head
from ..model.adapters.lora import LoRA
from ..model.language.inputs import MASK, TOKENS
from ..model.models import Models
from ..model.opened import ALONE, ModelsLike, prefix_of, save_all
from ..model.requests import Request
from ..model.weights.detaches import StopGradient
from ..model.weights.ties import with_tied_copies
from ..objectives.named import LossLike, next_token_among
from ..objectives.objective import ObjectiveFunction
from ..runtime.session import available_cores
from .checkpoints import Checkpoint
from .datasets import batches_to_predict, dataset_for, first_batch, for_evaluation
from .exclusive import Exclusive, exclusive
from .exports import export_run
from .fit import fit
from .history import History
from .metrics import Metric, check_metrics, figures_of
from .plans import Callback, Plan
from .stages import Stages


class Trainer(Exclusive):
    """Trains the weights of ONNX models on onnxruntime. See docs/training.md.

    Args:
        model: A path to a file or to a language model's folder, or an `onnx.ModelProto`. With an
            objective, it may be a dict of those.
        loss: A name, a `Loss`, a function `(op, prediction, target)`, or a list of those to add up.
            Without an objective, the default is `"cross_entropy"`.
        optimizer: An optimizer, or the name of one with its defaults. By default `AdamW()`.
        train: Names or globs of the weights to train. By default the model's real weights, or with
            `lora` only the adapters and the head.
        freeze: Names or globs of weights to leave as they are.
        clip_norm: The limit to which the global norm of the gradients is clipped.
        accumulate: The number of batches whose gradients go into one update.
        provider: Where it trains: `"cpu"`, `"cuda"`, `"cuda:N"` or `"webgpu"`.
        threads: The number of CPU threads. By default it follows from the cores.
        random_seed: Decides the order of the data, the Dropout masks and the first values of new
            weights.
        ties: How ReduceMax and ReduceMin treat tied elements: `"split"` shares the gradient among
            them, and `"all"` gives it to each.
        head: A `Head` to add to the model.
        lora: `LoRA` adapters to add to the model.
        training_mode: True turns Dropout and batch statistics on, and False turns them off. By
            default they are as in the file.
        tie_embeddings: Whether a matrix and its stored transpose train as one weight.
        recompute: Saves memory by keeping fewer activations, and computing the rest again in the
            backward pass.
        tf32: Lets CUDA multiply in TensorFloat-32, which is less precise.
        distributed: Shares each batch among the ranks of an MPI job.
        objective: A function `(op, model, batch)` to minimize in place of `loss`. See
            docs/objectives.md.
        stop_gradient: Names or globs of values that pass no gradient on, beside the stops that the
            exporter recorded. False ignores those, and gives the file's own derivative.
        metrics: By name, functions `(outputs, data)` that give one number for a whole data set,
            such as F1. `evaluate` and validation report them. See docs/data.md.
    """

    def __init__(
        self,
        model: ModelsLike,
        loss: LossLike | None = None,
        optimizer: Optimizer | str | None = None,
        train: Patterns | None = None,
        freeze: Patterns | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        provider: str | Target = "cpu",
        threads: int | None = None,
        random_seed: int = 0,
        *,
        ties: str = "split",
        head: Head | None = None,
        lora: LoRA | None = None,
        training_mode: bool | None = None,
        tie_embeddings: bool = True,
        recompute: bool = False,
        tf32: bool = False,
        distributed: bool = False,
        objective: ObjectiveFunction | None = None,
        stop_gradient: StopGradient = None,
        metrics: Mapping[str, Metric] | None = None,
    ) -> None:
        self._metrics = dict(metrics or {})
        check_metrics(self._metrics, distributed)
        _check_options(clip_norm, accumulate, threads, random_seed, ties)
        _check_goal(model, loss, objective)
        if not isinstance(optimizer, Optimizer):
            optimizer = AdamW() if optimizer is None else optimizer_named(optimizer)()
        group = self._group = group_for(distributed)
        rank = None
        if group.local_size > 1:  # ranks on one machine share its cores and its GPUs
            threads, rank = (
                threads or max(available_cores() // group.local_size, 1),
                group.local_rank,
            )
        chosen = target_for(provider, tf32, to_train=True, rank=rank)
        super().__init__(survives_fork=threads == 1 and chosen.survives_fork)
        settings = Settings(
            "cross_entropy" if loss is None else loss,
            objective,
            Update(optimizer, clip_norm),
            accumulate,
            ties,
            recompute,
            chosen,
            threads and int(threads),
            group,
        )
        request = Request(
            model,
            head,
            lora,
            train,
            freeze,
            tie_embeddings,
            training_mode,
            int(random_seed),
            stop_gradient,
            next_token_among(loss) is not None,
        )
        runner = Runner(Models.of(request), settings, int(random_seed))
        own = runner.origin, random_seed
        if any(other != own for other in group.gather(own)):
            raise UsageError("all ranks must have the same model, options and random_seed")
        self._stages = Stages(runner.start())

    @property
    def _runner(self) -> Runner:
        return self._stages.runner

    @property
    @exclusive
    def weights(self) -> dict[str, Array]:
        """A copy of each trained weight, by its name in the file."""
        state = self._runner.state
        try:
            self._runner.check_weights()
        except NonFiniteError as error:  # they are still given, so that one can look at them
            notify(str(error))
        values = with_tied_copies(state.layout.read(state.weights), self._runner.models.tied)
        return {name: np.array(array, order="C") for name, array in values.items()}

    @property
    @exclusive
    def statistics(self) -> dict[str, Array]:
        """A copy of each running statistic that training updates, such as BatchNormalization's."""
        state = self._runner.state
        values = state.statistics_layout.read(state.statistics)
        return {name: np.array(array, order="C") for name, array in values.items()}

    @exclusive
    def set_weights(self, values: Mapping[str, Any]) -> None:
        """Give other values to any of `weights` and `statistics`. The optimizer's state stays.

        Args:
            values: A dict from names to arrays.
        """
        if not isinstance(values, Mapping):
            raise UsageError("set_weights takes a dict from names to arrays, like `weights`")
        state = self._runner.state
        state.set_values(checked_weights(values, self._runner.models, state.values()))

    @exclusive
    def set_trainable(self, train: Patterns | None = None, freeze: Patterns | None = None) -> None:
        """Replace the choice of weights that train.

        All values stay, and so does the optimizer's state of the weights that go on training. The
        model's file is read again.

        Args:
            train: Names or globs of the weights to train. By default the model's real weights, or
                with `lora` only the adapters and the head.
            freeze: Names or globs of weights to leave as they are.
        """
        self._stages.choose(train, freeze)

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight that trains, by name. A tied pair is listed once."""
        return dict(self._runner.state.layout.shapes)

    @property
    def history(self) -> History:
        """A dict of figures for each epoch so far, those before a checkpoint included."""
        return self._stages.progress.epochs.since(0)

    @property
    def is_overtaken(self) -> bool:
        """Internal. Whether the latest `fit` found its checkpoint at a later call of `fit`."""
        return self._stages.is_overtaken

    @property
    def best_epoch(self) -> int | None:
        """The epoch with the lowest validation loss in the latest `fit`, or None without any."""
        progress = self._stages.progress
        return None if progress.best_loss is None else progress.best_epoch

    @exclusive
    def step(self, batch: Any) -> float:
        """Train on one batch.

        Args:
            batch: A dict from the model's input names, and `target`, to arrays.

        Returns:
            The batch's loss before the update.
        """
        return self._runner.stepper_for(batch).take(batch)

    @exclusive
    def gradients(self, batch: Any, *, per_sample: bool = False) -> tuple[Any, dict[str, Array]]:
        """Compute a batch's loss and gradients, and change nothing. See docs/by-hand.md.

        Args:
            batch: A dict from the model's input names, and `target`, to arrays.
            per_sample: Gives the results a first axis of rows, with what each row would give alone.

        Returns:
            The loss, and a dict with the gradient of each weight that trains.
        """
        if per_sample:
            return self._runner.per_sample(batch).run(batch)
        stepper = self._runner.stepper_for(batch)
        return self._runner.by_hand.gradients(stepper, batch)

    @exclusive
    def apply_gradients(self, gradients: Mapping[str, Any]) -> None:
        """Clip these gradients and update with them, as `step` does with its own.

        Args:
            gradients: A dict with an array for each name in `weight_shapes`.
        """
        runner = self._runner
        if runner.settings.accumulate > 1 or runner.state.pending:
            raise UsageError(
                "apply_gradients updates at once: use accumulate=1, and add up gradients yourself"
            )
        runner.by_hand.apply(checked_gradients(gradients, runner.models, runner.state.layout))

    @exclusive
    def fit(
        self,
        data: Any,
        epochs: int = 3,
        batch_size: int = USUAL_BATCH_SIZE,
        validation: Any = None,
        *,
        shuffle: bool = True,
        checkpoint: PathLike | None = None,
        checkpoint_every: int | None = None,
        progress: bool | None = None,
        on_epoch: Callback | None = None,
        on_step: Callback | None = None,
        validation_split: float | None = None,
        patience: int | None = None,
        keep_best: bool | Literal["or_start"] = False,
        log: PathLike | None = None,
    ) -> History:
        """Train for some epochs. See docs/loop.md.

        Args:
            data: A dict of arrays, a file or folder, `Examples`, `Images`, or ready batches. See
                docs/data.md.
            epochs: How many more epochs to train. With `checkpoint`, it counts from the very start
                of the run.
            batch_size: The number of rows in a batch.
            validation: Data to evaluate after each epoch.
            shuffle: Whether each epoch takes the rows in a new order.
            checkpoint: A file from which the run resumes if it exists. It is written after each
                epoch, on Ctrl-C, and every minute.
            checkpoint_every: Writes the checkpoint after this many batches, and not every minute.
            progress: Whether to draw a progress bar. By default only in a terminal.
            on_epoch: Called with a dict of figures after each epoch.
            on_step: Called with a dict of figures after each batch.
            validation_split: The share of `data` to hold out, in place of `validation`.
            patience: Stops after this many epochs in a row that did not lower the validation loss.
            keep_best: Ends on the weights with the lowest validation loss. With `"or_start"`, those
                that the call began with compete too.
            log: A file to which the figures of each batch and epoch are added as lines of JSON.

        Returns:
            A list with a dict of figures for each epoch. Its `plot(path)` draws the losses.
        """
        plan = Plan(
            epochs,
            batch_size,
            shuffle,
            checkpoint,
            checkpoint_every,
            progress,
            on_epoch,
            on_step,
            patience,
            keep_best,
            log,
            validation_split,
        )
        plan.check(has_validation=validation is not None)
        return fit(self._stages, data, validation, plan, self._metrics)

    @exclusive
    def evaluate(self, data: Any, batch_size: int = USUAL_BATCH_SIZE) -> dict[str, float]:
        """Measure the model on some data, with Dropout off.

        Args:
            data: Data in any form that `fit` takes.
            batch_size: The number of rows in a batch.

        Returns:
            The mean `loss`, and an objective's metrics or a classifier's `accuracy`.
        """
        dataset = dataset_for(self._runner, data, batch_size, self._stages.progress.metadata, True)
        return figures_of(self._runner, for_evaluation(self._runner, dataset), self._metrics)

    @exclusive
    def predict(
        self,
        inputs: Any,
        batch_size: int | None = None,
        *,
        model: str | None = None,
        outputs: Patterns | None = None,
    ) -> dict[str, Array]:
        """Run the model with its present weights, and with Dropout off.

        Args:
            inputs: One batch, or `Images`. With `batch_size`, data in any form that `fit` takes.
            batch_size: The number of rows in one run. By default arrays run all at once.
            model: For a dict of models, the key of the one to run. By default all run, and each
                output's name has `<key>/` before it.
            outputs: Names or globs of other values to return, inner ones too.

        Returns:
            The outputs by name.
        """
        keys = self._runner.models.networks
        if model is None and ALONE not in keys:
            if outputs is not None:
                raise UsageError(f"say whose `outputs` they are, as in model='{next(iter(keys))}'")
            each = {key: self.predict(inputs, batch_size, model=key) for key in keys}
            return {prefix_of(key) + name: y for key in keys for name, y in each[key].items()}
        predictor = self._runner.predictor(model or ALONE, outputs)
        return predictor.run(
            batches_to_predict(self._stages, model or ALONE, predictor, inputs, batch_size)
        )

    @exclusive
    def generate(
        self, inputs: Any, max_new_tokens: int = 20, *, attention_mask: Any = None
    ) -> Array:
        """Continue prompts by greedy decoding. See docs/language-models.md.

        Args:
            inputs: Rows of token ids, or a dict of the model's inputs.
            max_new_tokens: The most tokens to add to a row.
            attention_mask: 1 at each token of a prompt, and 0 at its padding.

        Returns:
            Each row's new tokens, up to an end token.
        """
        if max_new_tokens < 1:
            raise UsageError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
        given = dict(inputs) if isinstance(inputs, Mapping) else {TOKENS: inputs}
        if (
            attention_mask is not None
            and given.setdefault(MASK, attention_mask) is not attention_mask
        ):
            raise UsageError(f"'{MASK}' was given twice")
        return self._runner.generator().run(given, max_new_tokens)

    @exclusive
    def profile(self, data: Any, batch_size: int | None = None) -> list[Timing]:
        """Time one step by operator.

        Args:
            data: A batch, or a data set whose first batch is used.
            batch_size: The number of rows to take from a data set.

        Returns:
            A list of named tuples `(operator, nodes, milliseconds)`.
        """
        given = first_batch(self._stages, data, batch_size)
        stepper = self._runner.stepper_for(given)
        return profile_step(stepper, stepper.spec.conformed(given))

    @exclusive
    def save(
        self,
        path: PathLike,
        *,
        inference: bool = False,
        files: Mapping[str, bytes | None] | None = None,
    ) -> None:
        """Write the user's own graph with the trained values, and any head or adapters.

        Args:
            path: The file to write. For a language model's folder it is a folder, and for a dict
                of models a folder that gets `<key>.onnx` or `<key>/` for each.
            inference: Whether the file has Dropout off and uses its running statistics, as
                `predict` does.
            files: For a language model's folder, other contents by their paths in it. None leaves
                out a file of the source.
        """
        self._runner.check_weights()
        if self._stages.may_write(path) and self._group.rank == 0:
            models = self._runner.models.with_trained(self._runner.state.values())
            models = {
                key: each.described(self._stages.progress.metadata) for key, each in models.items()
            }
            save_all(
                {k: m.changed(for_inference) if inference else m for k, m in models.items()},
                path,
                files,
            )

    @exclusive
    def save_adapter(self, path: PathLike, base: PathLike | None = None) -> None:
        """Write the LoRA weights alone, in onnxruntime's adapter format.

        Args:
            path: The adapter file to write.
            base: Where to write the original model with inputs for the adapter. With no adapter
                active, it answers as the original does.
        """
        models = self._runner.models
        if ALONE not in models.adapted:
            raise UsageError("an adapter file serves one model: use `save` for a dict of them")
        self._runner.check_weights()
        if self._stages.may_write(path) and self._group.rank == 0:
            parts = (
                models.adapted[ALONE],
                models.folders.get(ALONE),
                self._stages.resting | self._runner.state.values(),
            )
            save_adapter(*parts, path, base)

    @exclusive
    def save_checkpoint(self, path: PathLike) -> None:
        """Write the weights, the optimizer's state and the progress. See docs/checkpoints.md.

        Args:
            path: The file to write.
        """
        if self._stages.may_write(path) and self._group.rank == 0:
            self._stages.save(check_writable(path, self._runner.models.files))

    @exclusive
    def load_checkpoint(self, path: PathLike) -> None:
        """Take on the weights, the optimizer's state and the progress of a checkpoint.

        Args:
            path: A checkpoint of the same model and kind of optimizer.
        """
        self._stages.load(Checkpoint.read(Path(path)))

    @exclusive
    def export(
        self, folder: PathLike, example: Any = None, *, shared_weights: bool = False
    ) -> None:
        """Write a training step and the current state, for any onnxruntime to carry on.

        See docs/export.md.

        Args:
            folder: The folder to write.
            example: A batch. An objective that has seen none yet needs it. The step takes
                `sample_weight` if this batch holds it.
            shared_weights: Stores the frozen weights once, in a data file that all three graphs
                refer to.
        """
        if self._stages.may_write(folder):
            export_run(self._stages, Path(folder), example, shared_weights)


def _check_options(
    clip_norm: float | None, accumulate: int, threads: int | None, seed: int, ties: str
) -> None:
    if clip_norm is not None and not clip_norm > 0:
        raise UsageError(f"clip_norm must be above 0, not {clip_norm}")
    if accumulate < 1 or (threads is not None and threads < 1):
        raise UsageError("accumulate and threads must be at least 1")
    if not 0 <= seed < 2**32:
        raise UsageError(f"random_seed must be from 0 to 2**32 - 1, not {seed}")
    check_ties(ties)


def _check_goal(
    model: ModelsLike, loss: LossLike | None, objective: ObjectiveFunction | None
) -> None:
    if objective is None and isinstance(model, Mapping):
        raise UsageError("a dict of models needs an `objective`, which says how they are used")
    if objective is not None and loss is not None:
        raise UsageError(
            "give a loss or an objective, not both: an objective calls onnxgrad.losses itself"
        )
    if objective is not None and not callable(objective):
        raise UsageError(f"an objective is a function (op, model, batch), not {objective!r}")
