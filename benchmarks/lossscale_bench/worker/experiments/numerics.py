"""The worker of `numerics`: trains each task under each dtype policy and loss scale, and searches for a cure."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

import lossscale
from lossscale_bench import protocol
from lossscale_bench.analysis import advice
from lossscale_bench.analysis.advice import CureResult, Recipe, Run
from lossscale_bench.cases import DEFAULT_POLICY, NUMERICS, REFERENCE_POLICY, SCALES
from lossscale_bench.errors import UsageError
from lossscale_bench.worker import entry, model_tree, task
from lossscale_bench.worker.channel import Channel
from lossscale_bench.worker.devices import Devices
from lossscale_bench.worker.experiments import trainers, training
from lossscale_bench.worker.experiments.cure_search import CureModel, CureSearch
from lossscale_bench.worker.experiments.task_sources import FileSource, FunctionSource, TaskSource
from lossscale_bench.worker.saved_model import SavedModel, get_root_cause
from lossscale_bench.worker.steps import train_step


def work(job: protocol.NumericsJob, channel: Channel) -> None:
    Devices(job.device_type, 1)
    tf.config.experimental.enable_tensor_float_32_execution(False)
    sources: list[TaskSource] = [FunctionSource(name, NUMERICS, "numerics") for name in job.tasks]
    if job.saved:
        sources.append(FileSource(SavedModel.from_files(job.saved).check()))
    for source in sources:
        if source.name not in job.finished_tasks:
            _TaskStudy(source, job, channel).run()


class _TaskStudy:
    """One task's training runs and its cure search. The advice so far is sent after each run."""

    def __init__(self, source: TaskSource, job: protocol.NumericsJob, channel: Channel) -> None:
        self._source = source
        self._job = job
        self._channel = channel
        self._runs: list[Run] = []
        self._search: CureSearch | None = None
        self._search_step_count = 0
        self._remaining_progress = float(job.advice_runs)
        self._non_finite_starts: dict[tuple[str, int | None], Run] = {}
        self._stored_runs = {
            (run["dtype_policy"], run["loss_scaling"], run["seed"], run["trial"]): run
            for run in job.completed
            if run["task"] == source.name
        }
        template = self._load_task(REFERENCE_POLICY, 0)
        if template.feed and template.gain:
            raise UsageError(f"The key gain of {source.name} requires the key loss, and its model is compiled instead.")
        try:
            self._info = train_step.inspect_train_step(template) if template.feed else None
        except (TypeError, ValueError, NotImplementedError) as error:
            raise self._make_untrainable_error(get_root_cause(error)) from error
        self._note = template.note
        self._layer_names = None
        if isinstance(template.model, keras.Layer):
            self._layer_names = [layer.name for layer in model_tree.list_leaf_layers(template.model)]

    def _make_untrainable_error(self, cause: str) -> UsageError:
        return UsageError(f"{self._source.name} cannot be trained on its data, even in float32: {cause}")

    def run(self) -> None:
        for seed, (policy, scaling) in itertools.product(range(self._job.seeds), self._job.settings):
            self._runs.append(self._get_run(policy, scaling, seed))
            if len(self._runs) == 1 and self._layer_names is not None:
                self._start_search(self._layer_names)
            self._send_advice(finished=False)
        if self._search is not None:
            self._search.run(self._runs)
        self._send_advice(finished=True)
        self._channel.send(protocol.Started(f"{self._source.name}, advice"))
        self._channel.send(protocol.Progress(self._remaining_progress))

    def _get_run(self, policy: str, scaling: str, seed: int) -> Run:
        """Returns the stored run, or trains. No scale helps a model whose initial loss is not finite."""
        initial_state = policy, None if self._source.has_fixed_weights else seed
        run = self._stored_runs.get((policy, scaling, seed, None))
        if run is None:
            self._channel.send(protocol.Started(f"{self._source.name}, {policy}, {scaling}, seed {seed}"))
            run = self._non_finite_starts.get(initial_state) or self._train_setting(policy, scaling, seed)
            run = run | {"task": self._source.name, "note": self._note}
            run |= {"dtype_policy": policy, "loss_scaling": scaling, "seed": seed}
            self._channel.send(protocol.TrainingFinished(run))
        if run["starts_non_finite"]:
            self._non_finite_starts[initial_state] = run
        return run

    def _train_setting(self, policy: str, scaling: str, seed: int) -> Run:
        spec = SCALES.get(scaling)
        create_scale = functools.partial(getattr(lossscale, spec.kind), **spec.trained) if spec else None
        run, _, _ = self._train(policy, seed, (), create_scale)
        if policy == REFERENCE_POLICY and run["error"]:
            raise self._make_untrainable_error(run["error"])
        return run

    def _train(
        self, policy: str, seed: int, keep_float32: Sequence[str], create_scale: trainers.CreateScale
    ) -> tuple[Run, task.Task, Any]:
        """Returns the run, the trained task, and the batch that is most likely to show a fault."""
        copy = self._load_task(policy, seed, keep_float32) if self._info else None
        loaded = self._load_task(policy, seed, keep_float32)

        def create_trainer() -> trainers.Trainer:
            if copy and self._info:
                return trainers.TrainStepTrainer(loaded, copy, self._info, create_scale)
            return trainers.LossTrainer(loaded, create_scale)

        step_count = self._job.steps or loaded.steps
        run, suspect_batch = training.train_task(loaded, create_trainer, seed, step_count, policy == REFERENCE_POLICY)
        return run, loaded, suspect_batch

    def _load_task(self, policy: str, seed: int, keep_float32: Sequence[str] = ()) -> task.Task:
        keras.backend.clear_session()  # Layers then get the same names each time, as in a new process.
        return self._source.load_task(policy, seed, keep_float32)

    def _send_advice(self, finished: bool) -> None:
        format_code = functools.partial(self._source.format_code, self._info)
        fields = advice.build_advice(self._runs, self._search.state if self._search else None, format_code)
        if not finished and not fields["cure_verdict"]:
            fields["code"] = None
        fields["optimizer_count"] = len(self._info.uses) if self._info else 1
        fields["unscaled_optimizers"] = self._info.unscaled_paths if self._info else []
        self._channel.send(protocol.AdviceUpdated(self._source.name, {**fields, "finished": finished}))

    def _report_search_step(self, text: str) -> None:
        """The number of search steps is unknown, so each takes a smaller fraction of the remaining progress."""
        self._search_step_count += 1
        advance = self._remaining_progress / (self._search_step_count + 6)
        self._remaining_progress -= advance
        self._channel.send(protocol.Started(f"{self._source.name}, advice: {text}"))
        self._channel.send(protocol.Progress(advance))

    def _start_search(self, layer_names: list[str]) -> None:
        self._report_search_step("curing the first batch")
        loaded = self._load_task(DEFAULT_POLICY, 0)
        first_cure = self._cure_model(loaded, training.BatchSource(loaded).get_first_batch())
        is_scaled = not (self._info and self._info.unscaled_paths)
        self._search = CureSearch(advice.SearchState(layer_names, first_cure, is_scaled), self._get_trial)

    def _cure_model(self, loaded: task.Task, batch: Any) -> CureResult:
        try:
            result = self._source.cure_model(loaded, batch)
        except Exception as error:  # A model's own code may not support mixed dtypes.
            return CureResult("error", None, f"cure failed: {entry.describe_error(error)}")
        before = result.before
        working_scales = result.diagnosis.scales
        return CureResult(
            cause=before.cause,
            layer=None if before.layer in (None, loaded.model) else before.name,
            answer=before.answer.splitlines()[0],
            keep=tuple(result.keep_float32),
            maximum_exponent=round(math.log2(working_scales[1])) if working_scales else None,
        )

    def _get_trial(self, recipe: Recipe, seed: int) -> tuple[Run, CureModel]:
        self._send_advice(finished=False)
        if run := self._stored_runs.get((DEFAULT_POLICY, "dynamic", seed, repr(recipe))):
            return run, lambda: self._run_trial(recipe, seed)[1]()  # A cure needs the run's final weights.
        run, cure_model = self._run_trial(recipe, seed)
        keys = {"dtype_policy": DEFAULT_POLICY, "loss_scaling": "dynamic", "seed": seed, "trial": repr(recipe)}
        self._channel.send(protocol.TrainingFinished({"task": self._source.name, **keys, **run}))
        return run, cure_model

    def _run_trial(self, recipe: Recipe, seed: int) -> tuple[Run, CureModel]:
        assert self._search is not None
        self._report_search_step(f"trial {self._search.trial_count}, seed {seed}")
        create_scale = None
        if self._search.state.is_scaled:
            create_scale = functools.partial(lossscale.DynamicLossScale, 2.0**recipe.start, min_scale=2.0**recipe.floor)
        run, loaded, suspect_batch = self._train(DEFAULT_POLICY, seed, recipe.keep, create_scale)

        def cure_model() -> CureResult:
            self._report_search_step("curing a batch that failed")
            return self._cure_model(loaded, suspect_batch)

        return run, cure_model
