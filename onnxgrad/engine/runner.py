"""The engine's face: the models, their state, and the graphs that run on it, each made once."""

from __future__ import annotations

import functools
import gc
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..compile.target import Target
from ..errors import UsageError
from ..files.tensor_files import as_json
from ..graph.garbage import collector_paused
from ..graph.names import Patterns, quoted, select, spellings
from ..model.language.inputs import LABELS
from ..model.models import Models
from ..model.networks import master_dtype
from ..model.opened import ALONE
from ..objectives.batch import Form, RowAxis
from ..objectives.fingerprints import fingerprint_of
from ..objectives.named import LossLike, as_losses, name_of, next_token_among
from ..objectives.next_token import default_arrays, refused_keys, trace_next_token
from ..objectives.objective import Objective, ObjectiveFunction, trace_function, trace_losses
from ..objectives.row_weights import SAMPLE_WEIGHT
from ..rows.batches import BatchSpec, forms_of
from .by_hand import ByHand
from .cutter import Cutter, Runs
from .decoder_graphs import Decoding
from .evaluator import Evaluator, Found, means_over
from .generator import Generator
from .optim.groups import Cohort, cohorts_of, optimizers_by_weight
from .optim.update import Update
from .per_sample import PerSample
from .predictor import Predictor
from .ranks import Group
from .state import State
from .step import Step
from .stepper import Stepper

_WORTH_FREEING_BYTES = 32 << 20


@dataclass(frozen=True)
class Settings:
    loss: LossLike
    objective: ObjectiveFunction | None  # takes the place of the loss
    update: Update
    accumulate: int
    ties: str
    recompute: bool
    target: Target
    threads: int | None
    group: Group


class Runner:
    def __init__(self, models: Models, settings: Settings, seed: int, quiet: bool = False) -> None:
        self.models, self.settings = models, settings
        stored = models.stored("weights"), models.stored("statistics")
        self._optimizers = optimizers_by_weight(
            settings.update.optimizer, models.spelled, stored[0], quiet
        )
        slots = list(dict.fromkeys(s for each in self._optimizers.values() for s in each.slots))
        dtype = master_dtype(models.networks.values())
        self.state = State(*stored, slots, dtype, settings.target, seed)
        self.stepper: Stepper | None = None  # an objective has to wait for its first batch
        self.goal: object = name_of(settings.objective)  # what a checkpoint knows the run by
        self.weighed: dict[str, RowAxis] | None = None  # once a batch has had `sample_weight`
        self._forms: Mapping[str, Form] | None = None  # of an objective's first batch
        self.unreached: Sequence[str] = ()  # the weights that the loss leaves out
        self.graph_mark: list[int] = []  # what a checkpoint knows the user's own code by
        self._forget_sessions()

    def _forget_sessions(self) -> None:
        self._predictors: dict[object, Predictor] = {}
        self._generator: Generator | None = None
        self._by_hand: ByHand | None = None
        self._per_sample: PerSample | None = None

    @collector_paused()
    def start(self, like: Runner | None = None) -> Runner:
        """Named losses need no batch, so their problems are reported at once.

        A runner that takes another's place is for batches `like` that one's.
        """
        if like:
            self.weighed, self._forms = like.weighed, like._forms
        if self.settings.objective is None or self._forms is not None:
            objective, spec = self._traced(self.weighed)
            self._start(objective, like.stepper.spec if like and like.stepper else spec)
        return self

    def _traced(self, weighed: dict[str, RowAxis] | None) -> tuple[Objective, BatchSpec]:
        if self.settings.objective is not None:
            assert self._forms is not None
            objective = trace_function(self.models.networks, self.settings.objective, self._forms)
            return objective, BatchSpec.of_objective(objective.types, self._forms)
        losses = as_losses(self.settings.loss, self.models.adapted[ALONE].head_output)
        self.goal = [loss.described for loss in losses]
        network, defaults = self.models.networks[ALONE], {}
        refused = network.with_defaults | refused_keys(network)
        if loss := next_token_among(losses):
            objective = trace_next_token(network, self.models.folders[ALONE].config, loss, weighed)
            defaults = default_arrays(network, loss)
            refused |= {"target": f"next_token reads '{LABELS}', which are not shifted"}
        else:
            objective = trace_losses(network, losses, weighed)
        more = {"labels": objective.labels, "refused": refused, "defaults": defaults}
        return objective, BatchSpec.of_model(objective.types, objective.targets, **more)

    def stepper_for(self, example: Any) -> Stepper:
        """The step is made for the first batch, and again for the first with `sample_weight`."""
        if self.stepper is None:
            self._forms = forms_of(example)
            try:
                return self._start(*self._traced(None))
            except BaseException:
                self._forms = None
                raise
        spec = self.stepper.spec
        if isinstance(example, Mapping) and SAMPLE_WEIGHT in example and self._could_weigh(spec):
            arrays = spec.as_arrays({k: x for k, x in example.items() if k != SAMPLE_WEIGHT})
            spec.check_ranks(arrays)
            self.stepper.cutter.find_rows(arrays)
            self._weigh_rows(dict(spec.with_rows), spec.fixed_rows)
        return self.stepper

    def _could_weigh(self, spec: BatchSpec) -> bool:
        return SAMPLE_WEIGHT not in spec.types and self.settings.objective is None

    def _weigh_rows(self, axes: dict[str, RowAxis], fixed_rows: int | None) -> None:
        """From now on the step takes `sample_weight`, with ones for a batch that lacks it."""
        assert self.stepper
        objective, spec = self._traced(axes)
        spec.harmless = self.stepper.spec.harmless
        spec.weigh_rows(axes, fixed_rows)
        step = replace(self.stepper.step, objective=objective)
        self.weighed = axes
        self._step_with(step, self._cutter(step, spec))

    def step_without_weights(self) -> Step:
        step = self.stepper_for(None).step
        return step if self.weighed is None else replace(step, objective=self._traced(None)[0])

    def _start(self, objective: Objective, spec: BatchSpec) -> Stepper:
        """Check the objective, and leave the weights that it does not reach out of the state."""
        own, state = self.settings, self.state
        step = Step(
            objective,
            self.models.networks,
            self.cohorts,
            own.ties,
            own.recompute,
            state.seed,
            own.target,
        )
        reached = set(step.reached_weights())
        calls = (node.attributes for node in objective.nodes("Call"))
        self.models = self.models.narrowed(
            reached, state.values(), {a["key"] for a in calls if a["original"]}
        )
        self.state = state.narrowed(reached)
        self.graph_mark = fingerprint_of(objective, state.layout.shapes)
        stated = self.models.request.stated
        known = dict.fromkeys([*(stated.unreached if stated else ()), *state.layout.shapes])
        self.unreached = [name for name in known if name not in reached]
        step = replace(step, networks=self.models.networks, cohorts=self.cohorts)
        if state.weights.size * step.dtype.itemsize > _WORTH_FREEING_BYTES:
            gc.collect()  # traced graphs are cyclic, and hold the file's copy of the weights
        return self._step_with(step, self._cutter(step, spec))

    def _cutter(self, step: Step, spec: BatchSpec) -> Cutter:
        own, state = self.settings, self.state
        self._evaluator = Evaluator(step, state, own.threads)
        predictor = functools.cache(lambda: Predictor(step.networks[ALONE], state, own.threads, ()))
        runs = Runs(self._evaluator.sums_and_counts, lambda x: predictor().outputs_of(x))
        return Cutter(step, spec, own.group, runs, own.accumulate, self.models.opening.is_earlier)

    def _step_with(self, step: Step, cutter: Cutter) -> Stepper:
        own = self.settings
        self._forget_sessions()
        self.stepper = Stepper(step, cutter, self.state, own.group, own.accumulate, own.threads)
        return self.stepper

    @property
    def cohorts(self) -> list[Cohort]:
        optimizers = {name: self._optimizers[name] for name in self.state.layout.shapes}
        return cohorts_of(self.settings.update, optimizers, self.state.started)

    def keys_to_read(self, keys: list[str]) -> list[str]:
        """Those of a file's arrays that the step takes."""
        if self.stepper is None:
            return keys
        spec = self.stepper.spec
        weights = [SAMPLE_WEIGHT] if SAMPLE_WEIGHT in keys and self._could_weigh(spec) else []
        return spec.check_keys([key for key in keys if key not in weights]) + weights

    @property
    def by_hand(self) -> ByHand:
        self._by_hand = self._by_hand or ByHand(self.state, self.cohorts, self.settings.threads)
        return self._by_hand

    def per_sample(self, example: Any) -> PerSample:
        stepper = self.stepper_for(example)
        self._per_sample = self._per_sample or PerSample(stepper)
        return self._per_sample

    def means_over(self, batches: Iterable[Any]) -> dict[str, float]:
        objective = self.stepper_for(None).step.objective
        return means_over(batches, self._evaluated, objective, self.settings.group)

    def _evaluated(self, given: Any) -> Found:
        cutter = self.stepper_for(given).cutter
        return self._evaluator.run(given, cutter)

    def predictor(self, key: str, outputs: Patterns | None = None) -> Predictor:
        networks = self.models.networks
        if key not in networks:
            known = "only one" if ALONE in networks else quoted(networks)
            raise UsageError(f"there is no model '{key}': the trainer has {known}")
        model, wanted = networks[key].model, None
        if outputs is not None:
            values = spellings([*model.outputs, *model.inner_values])
            wanted = tuple(select(outputs, values, "output or inner value"))
            if not wanted:
                raise UsageError("`outputs` names no value")
        if (key, wanted) not in self._predictors:
            others = {entry.name for each in networks.values() for entry in each.model.inputs}
            others.update(self.stepper.spec.types if self.stepper else ())
            self._predictors[key, wanted] = Predictor(
                networks[key], self.state, self.settings.threads, others, wanted
            )
        return self._predictors[key, wanted]

    def generator(self) -> Generator:
        if ALONE not in self.models.folders:
            raise UsageError(
                "generate needs one language model: give its folder, or use the loss next_token"
            )
        models, layout = self.models, self.state.layout
        parts = models.folders[ALONE], models.networks[ALONE], models.adapted[ALONE].adapters
        decoding = Decoding(*parts, layout.dtype, layout.target.device)
        self._generator = self._generator or Generator(decoding, self.state, self.settings.threads)
        return self._generator

    @property
    def origin(self) -> dict[str, Any]:
        origin = self.models.origin | {"optimizer": type(self.settings.update.optimizer).__name__}
        as_in_a_file: dict[str, Any] = json.loads(as_json(origin))
        return as_in_a_file

    def check_weights(self) -> None:
        """Before they are written, so that a spoilt run never replaces a good file."""
        if updating := self.stepper or self._by_hand:
            updating.watch.check()

    @property
    def slot_scales(self) -> dict[str, Mapping[str, float]]:
        return {name: self._optimizers[name].slot_scales for name in self.state.layout.shapes}

    @property
    def weighed_rows(self) -> list[Any] | None:
        """For `restart`: where `sample_weight` meets the rows, once a batch has had it."""
        return (
            [self.weighed, self.stepper.spec.fixed_rows] if self.stepper and self.weighed else None
        )

    def restart(self, weighed_rows: Sequence[Any] | None) -> None:
        """After the state was loaded, since the sessions hold the old seed and batch shapes."""
        self._by_hand = None
        if self.stepper:
            step = replace(self.stepper.step, seed=self.state.seed, cohorts=self.cohorts)
            self._step_with(step, self.stepper.cutter)
            axes, fixed_rows = weighed_rows or (None, None)
            if axes and self._could_weigh(self.stepper.spec):  # ones as weights round differently
                self._weigh_rows({name: RowAxis(*rows) for name, rows in axes.items()}, fixed_rows)
