"""Builds the step function of a case."""

import contextlib
import dataclasses
import functools
import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from lossscale_bench.cases import TIMED, Case
from lossscale_bench.errors import UnsupportedError
from lossscale_bench.worker import model_tree, release, task
from lossscale_bench.worker.counters import mock_driver
from lossscale_bench.worker.devices import Devices
from lossscale_bench.worker.saved_model import SavedModel
from lossscale_bench.worker.steps import fit_loop, optimizers, scaling, train_step


class ValidationBatch(NamedTuple):
    """The batch of a compiled model's first steps. It is fixed because the model's data may be shuffled."""

    batch: Any = None  # None for the data's first batch.
    step_count: int | None = None  # None for all steps.


def load_task(case: Case, saved: SavedModel | None = None) -> task.Task:
    keras.mixed_precision.set_global_policy(case.policy)
    if saved:
        loaded = saved.load_for_timing(case.policy)
    else:
        loaded = task.load_task(case.workload, TIMED, case.size, seed=None, full_size=case.rehearsed)
    loaded.batch_size = case.batch_size or loaded.batch_size
    if loaded.feed:
        loaded.feed = loaded.feed.with_batch_size(case.batch_size)
    return loaded


@functools.cache
def _inspect_custom_train_step(case: Case, saved: SavedModel | None) -> train_step.TrainStepInfo:
    return train_step.inspect_train_step(load_task(case, saved))


def inspect_train_step(case: Case, loaded: task.Task, saved: SavedModel | None) -> train_step.TrainStepInfo:
    """Returns the optimizers that the compiled model of `loaded` applies. A custom step is traced on another copy."""
    if not model_tree.has_custom_train_step(loaded.model):
        return train_step.inspect_train_step(loaded)
    info = _inspect_custom_train_step(dataclasses.replace(case.get_unscaled(), mode="fit", optimizer="own"), saved)
    gc.collect()  # The copy would count towards this step's memory.
    return info


def _copy_to_each_device(array: np.ndarray) -> Callable[[], tf.Tensor]:
    """Stores `array` in a variable, so that each device has its own copy and no compiler can constant-fold it.

    TensorFlow places an int32 variable on the host, where a step that is compiled for a GPU cannot read it.
    """
    variable = tf.Variable(array.astype(np.int64) if array.dtype == np.int32 else array, trainable=False)
    dtype = tf.as_dtype(array.dtype)
    return lambda: tf.cast(tf.convert_to_tensor(variable), dtype)


def _store_batch(batch: Any) -> Callable[[], Any]:
    readers = tf.nest.map_structure(lambda part: _copy_to_each_device(np.asarray(part)), batch)
    return lambda: tf.nest.map_structure(lambda read: read(), readers)


class Step:
    """One case, ready to run, with its own variables, optimizers and, in graph mode, session."""

    def __init__(
        self,
        case: Case,
        devices: Devices,
        saved: SavedModel | None = None,
        validation_batch: ValidationBatch | None = None,
    ) -> None:
        self.case = case
        self.step_count = 0
        self.fit: fit_loop.FitLoop | None = None
        self.operation: Any = None  # What the session runs, in graph mode.
        self.optimizers: list[scaling.ScaledOptimizer] = []
        self._v1_graph = tf.Graph() if case.mode == "graph" else None
        self._traced_graph = self._v1_graph
        self._session: Any = None
        self._run_once: Callable[[], Any] | None = None
        release.check_case_support(case)
        with self._enter_graph():
            self._strategy = devices.get_strategy()
            with devices.enter_scope(self._strategy):
                self.task = load_task(case, saved)
            info = inspect_train_step(case, self.task, saved) if self.task.feed else None
            with devices.enter_scope(self._strategy):
                if info:
                    self._wrap_model_optimizers(info)
                    self._set_up_train_step(validation_batch or ValidationBatch(), is_saved=saved is not None)
                else:
                    self._set_up_loss_step()
                # sync_devices raises in a v1 graph and across hosts. Reading a variable also waits for its device.
                self._sync_variables = self._strategy.experimental_local_results(tf.Variable(0.0, trainable=False))
        if mock_driver.is_active() and not self.is_one_program:
            self._unroll_for_mock_driver()

    def _unroll_for_mock_driver(self) -> None:
        """Outside XLA, a loop reads its condition from the GPU, and the mock driver does not compute it."""
        if names := model_tree.unroll_recurrent_loops(self.task.model):
            remark = f"{', '.join(names)} counted with unroll=True, since the mock driver cannot run a loop"
            self.task.note = f"{self.task.note}; {remark}" if self.task.note else remark

    def _add_optimizer(self, variables: Sequence[Any], create_own: Callable[[], Any] | None) -> scaling.ScaledOptimizer:
        in_xla_replicas = self.case.needs_help_across_gpus
        with optimizers.disable_variable_aggregation() if in_xla_replicas else contextlib.nullcontext():
            family = optimizers.create_family(self.case.optimizer, variables, create_own)
            family.densifies_gradients = in_xla_replicas
            self.optimizers.append(scaling.add_loss_scaling(self.case, family))
        return self.optimizers[-1]

    def _set_up_loss_step(self) -> None:
        loaded = self.task
        scaled = self._add_optimizer(loaded.variables, loaded.optimizer)
        if self.case.mode == "fit":
            self.fit = fit_loop.build_fit_from_loss(loaded, scaled.family.optimizer, self.case)
            return
        read_batch = _store_batch(loaded.get_rows(np.arange(loaded.batch_size)))
        self._replica_step = lambda: scaled.minimize(
            lambda: loaded.loss(loaded.model, read_batch(), task.compute_local_mean)
        )

    def _wrap_model_optimizers(self, info: train_step.TrainStepInfo) -> None:
        """The cases of a compiled model differ only in the loss scaling of the optimizers that it applies."""
        if self.case.gradient_type == "gradient_tape":
            raise UnsupportedError("a compiled model's train_step makes its own tape")
        if self.case.optimizer not in ("own", "keras_adam"):
            raise UnsupportedError("a compiled Keras 3 model takes only a Keras 3 optimizer")
        model = self.task.model
        info.build_model(self.task)
        if self.case.mode != "fit" and self.task.feed:
            train_step.build_metrics(model, self.task.feed.first_batch, self._strategy)
        for use in info.uses:
            original = use.get_optimizer(model)
            scaled = self._add_optimizer(use.get_variables(model), functools.partial(use.get_optimizer, model))
            model_tree.replace_optimizer(model, original, scaled.family.optimizer)

    def _set_up_train_step(self, validation_batch: ValidationBatch, is_saved: bool) -> None:
        case = self.case
        model = self.task.model
        feed = self.task.feed
        assert feed is not None
        model.steps_per_execution = 1
        batch = feed.first_batch if validation_batch.batch is None else validation_batch.batch
        if validation_batch.step_count is None:  # On a CPU, the data would count towards the step's memory.
            self.task.data = ()
            feed.discard_data()
        if case.mode != "fit":
            read_batch = _store_batch(batch)
            self._replica_step = lambda: model.train_step(read_batch())
            return
        # A file stores the `jit_compile` that Keras chose on the machine that compiled the model.
        if case.devices > 1:
            model.jit_compile = False  # As `compile` chooses under a strategy. Before 3.16, loading does not.
        elif case.whole_step_in_xla and (case.rehearsed or (is_saved and mock_driver.is_active())):
            model.jit_compile = not model.run_eagerly
        self.fit = fit_loop.FitLoop(model, feed.create_stream_after(batch, validation_batch.step_count, case.devices))

    @property
    def graph(self) -> tf.Graph | None:
        """The graph of one step, or None in eager mode."""
        return self.fit.graph if self.fit else self._traced_graph

    @property
    def is_one_program(self) -> bool:
        """Whether XLA compiles a replica's whole step."""
        return self.fit.is_compiled if self.fit else self.case.mode == "xla"

    @property
    def wrappers(self) -> list[Any]:
        """The case's instances of `lossscale.LossScaleOptimizer`."""
        return [scaled.wrapper for scaled in self.optimizers if scaled.wrapper is not None]

    @property
    def weights(self) -> list[Any]:
        """The variables that the optimizers update, each once."""
        return list({id(each): each for scaled in self.optimizers for each in scaled.family.variables}.values())

    def _enter_graph(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._v1_graph is None else self._v1_graph.as_default()

    def prepare(self) -> None:
        """Traces the step. This counts towards the time of the first step."""
        keras.mixed_precision.set_global_policy(self.case.policy)
        try:
            self._trace()
        except TypeError as error:
            self._check_stock_support(error)
            raise

    def _check_stock_support(self, error: TypeError) -> None:
        if self.case.implementation == "stock" and "IndexedSlices" in str(error).rpartition("TypeError")[2]:
            raise UnsupportedError(
                f"the {self.case.loss_scaling} scale of Keras {keras.__version__} raises TypeError on sparse "
                "gradients (tf.IndexedSlices), such as an embedding's"
            ) from error

    def _trace(self) -> None:
        if self.fit:
            self._stop_fit = weakref.finalize(self, self.fit.close)
            self.fit.start()
            return
        autograph = self.task.feed is not None  # A custom train_step may rely on it.

        def run_replica() -> None:
            self._replica_step()

        replica_step = run_replica
        if self.case.mode == "xla":
            replica_step = tf.function(run_replica, jit_compile=True, autograph=autograph)

        def run_replicas() -> Any:
            self._distribute(replica_step)
            return None if self._v1_graph is None else tf.constant(True)  # A session needs a tensor to fetch.

        if self.case.mode == "eager":
            self._run_once = run_replicas
        elif self._v1_graph is None:
            function = tf.function(run_replicas, autograph=autograph).get_concrete_function()
            self._run_once = function
            self._traced_graph = function.graph
        else:
            with self._enter_graph():
                self._create_session(run_replicas)

    def _distribute(self, function: Callable[[], Any]) -> Any:
        return self._strategy.run(function) if self.case.devices > 1 else function()

    def _create_session(self, run_replicas: Callable[[], Any]) -> None:
        if self.optimizers[0].family.needs_function:
            self.operation = tf.function(run_replicas, autograph=False)().op
        else:
            self.operation = tf.group(self._strategy.experimental_local_results(self._distribute(self._replica_step)))
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True, gpu_options={"allow_growth": True})
        config.device_count.update({"GPU": 0, self.case.device_type: self.case.devices})
        self._session = tf.compat.v1.Session(config=config)
        self._session.run(tf.compat.v1.global_variables_initializer())
        self._sync_session = self._session.make_callable([copy.read_value() for copy in self._sync_variables])
        self._run_once = self._session.make_callable(self.operation)

    def close(self) -> None:
        """Afterwards only the step itself refers to its variables."""
        if self.fit and self.fit.thread.is_alive():
            self._stop_fit()
            self.fit.thread.join()
        if self._session:
            self._session.close()

    def launch(self, step_count: int) -> None:
        """Runs `step_count` steps without waiting for the devices."""
        try:
            if self.fit:
                self.fit.run(step_count)
            else:
                assert self._run_once is not None
                for _ in range(step_count):
                    self._run_once()
        except TypeError as error:
            self._check_stock_support(error)
            raise
        self.step_count += step_count

    def run(self, step_count: int) -> None:
        """Runs `step_count` steps, and waits until the devices have finished them."""
        self.launch(step_count)
        if self._v1_graph is not None:
            self._sync_session()
        elif self.case.hosts > 1:
            for variable in self._sync_variables:
                variable.numpy()
        else:
            tf.test.experimental.sync_devices()

    def get_local_copies(self, variable: Any) -> Sequence[tf.Variable]:
        copies: Sequence[tf.Variable] = self._strategy.experimental_local_results(task.get_tf_variable(variable))
        return copies

    def read(self, get_values: Callable[[], list[Any]], replica: int = 0) -> list[np.ndarray]:
        """Returns one replica's copy of each variable or tensor."""
        with self._enter_graph():
            values = [self.get_local_copies(value)[replica] for value in get_values()]
            return [value.numpy() for value in values] if self._v1_graph is None else list(self._session.run(values))

    def write(self, values: Sequence[np.ndarray], variables: Sequence[Any] | None = None) -> None:
        """Assigns `values` to `variables`, by default `weights`, on every replica."""
        assignments = [
            (copy, value)
            for variable, value in zip(self.weights if variables is None else variables, values, strict=True)
            for copy in self.get_local_copies(variable)
        ]
        if self._v1_graph is not None:
            feeds = {copy.initializer.inputs[1]: value for copy, value in assignments}
            self._session.run([copy.initializer for copy, _ in assignments], feeds)
        else:
            for copy, value in assignments:
                copy.assign(value)
