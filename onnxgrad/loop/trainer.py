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
from .datasets import batches_to_predict, dataset_for, first_batch
from .exclusive import Exclusive, exclusive
from .exports import export_run
from .fit import fit
from .history import History
from .metrics import Metric, check_metrics, figures_of
from .plans import Callback, Plan
from .stages import Stages


class Trainer(Exclusive):
    """Trains the weights of ONNX models on onnxruntime. See docs/training.md.

    It minimizes a named `loss` (default: `cross_entropy`) or an `objective`, which is a function
    `(op, model, batch)`. With an objective, `model` may be a dict of files. See docs/objectives.md.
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
        """Give other values to any of `weights` and `statistics`. The optimizer's state stays."""
        if not isinstance(values, Mapping):
            raise UsageError("set_weights takes a dict from names to arrays, like `weights`")
        state = self._runner.state
        state.set_values(checked_weights(values, self._runner.models, state.values()))

    @exclusive
    def set_trainable(self, train: Patterns | None = None, freeze: Patterns | None = None) -> None:
        """Choose anew what trains, as the constructor's options of these names do.

        All values stay, and so does the optimizer's state of the weights that go on. The model's
        file is read again.
        """
        self._stages.choose(train, freeze)

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """What trains, without copying it. A tied pair is listed once."""
        return dict(self._runner.state.layout.shapes)

    @property
    def history(self) -> History:
        """All epochs so far, those before a checkpoint included."""
        return self._stages.progress.epochs.since(0)

    @property
    def best_epoch(self) -> int | None:
        """That with the lowest validation loss in the latest `fit`, if it had validation data."""
        progress = self._stages.progress
        return None if progress.best_loss is None else progress.best_epoch

    @exclusive
    def step(self, batch: Any) -> float:
        """Train on one batch, a dict of arrays. Returns the loss before."""
        return self._runner.stepper_for(batch).take(batch)

    @exclusive
    def gradients(self, batch: Any, *, per_sample: bool = False) -> tuple[Any, dict[str, Array]]:
        """The loss of a batch and its gradient in each weight. Nothing changes.

        With `per_sample`, both have a first axis of rows, and are what each row would give alone.
        """
        if per_sample:
            return self._runner.per_sample(batch).run(batch)
        stepper = self._runner.stepper_for(batch)
        return self._runner.by_hand.gradients(stepper, batch)

    @exclusive
    def apply_gradients(self, gradients: Mapping[str, Any]) -> None:
        """Clip these gradients and update with them, as `step` does with its own."""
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
        """Train for `epochs` more epochs, and return their history.

        With `checkpoint`, the run resumes from that file if it exists, and `epochs` counts from
        the very start. It is written after each epoch, on Ctrl-C, and every minute or every
        `checkpoint_every` batches.

        It stops once the validation loss has not fallen for `patience` epochs, and with
        `keep_best` it ends on the weights for which that was lowest. With "or_start", those that
        the call began with compete too.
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
        """The mean `loss` with Dropout off, and the metrics or a classifier's `accuracy`."""
        dataset = dataset_for(self._runner, data, batch_size, self._stages.progress.metadata, True)
        return figures_of(self._runner, dataset, self._metrics)

    @exclusive
    def predict(
        self,
        inputs: Any,
        batch_size: int | None = None,
        *,
        model: str | None = None,
        outputs: Patterns | None = None,
    ) -> dict[str, Array]:
        """The model's outputs by name, with Dropout off. By default all rows run at once.

        Of a dict of models, the one whose key is `model` runs, or else all, with `<key>/` before
        each output's name. `outputs` picks other values by names or globs, inner ones too.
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
        """Each row's most likely next tokens, up to an end token. See docs/language-models.md.

        `inputs` is rows of token ids, or a dict of the model's inputs.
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
        """The time of one step by operator, on a batch or the first batch of a data set."""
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

        A language model's folder is written as a folder. For a dict of models, `path` is a
        folder, which gets `<key>.onnx` or `<key>/` for each. With `inference`, the file has
        Dropout off and uses its running statistics, as `predict` does. A language model's folder
        also gets `files`, by their paths in it. None leaves out a file of the source.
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

        `base` gets the original model with inputs for them. With no adapter active, it answers
        as the original does.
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
        if self._stages.may_write(path) and self._group.rank == 0:
            self._stages.save(check_writable(path, self._runner.models.files))

    @exclusive
    def load_checkpoint(self, path: PathLike) -> None:
        self._stages.load(Checkpoint.read(Path(path)))

    @exclusive
    def export(
        self, folder: PathLike, example: Any = None, *, shared_weights: bool = False
    ) -> None:
        """Write a training step and the current state, for any onnxruntime to carry on.

        An objective that has seen no batch yet needs one as `example`. The step takes
        `sample_weight` if `example` holds it. With `shared_weights`, the frozen weights lie once,
        in a data file that all three graphs name.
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
