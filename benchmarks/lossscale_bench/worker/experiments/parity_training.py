"""One training run of `parity`, on the worker's devices."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import lossscale
from lossscale_bench.errors import UsageError
from lossscale_bench.worker import model_tree, task
from lossscale_bench.worker.devices import Devices
from lossscale_bench.worker.steps import data_feed, train_step

_SAMPLED_ELEMENT_COUNT = 2048  # Stored for each variable and step. The final weights are stored in full.
_RANDOMNESS_ROW_COUNT = 16


def reduce_naively(losses: Any, weights: Any = None) -> tf.Tensor:
    """The common mistake: a mean of per-replica means."""
    return task.compute_local_mean(losses, weights) / tf.distribute.get_replica_context().num_replicas_in_sync


def _sample_elements(array: Any) -> Any:
    flat = tf.reshape(array, [-1])
    return flat[:: max(1, math.ceil(flat.shape[0] / _SAMPLED_ELEMENT_COUNT))]


def _sample_gradient(gradient: Any, variable: Any) -> tf.Tensor:
    dense = tf.zeros(variable.shape) if gradient is None else tf.reshape(gradient, variable.shape)
    return tf.cast(_sample_elements(dense), tf.float32)


class ParityTraining:
    """Trains a task with its own reduction or with `reduce`, and records each step.

    Args:
        name: the task's name, for errors.
        load_task: builds the task under the current strategy.
        template: a disposable instance of the task, built without a strategy. It provides the batches.
        devices: the worker's devices.
        reduce: passed to the task's loss. A compiled model's `train_step` reduces by itself.
    """

    def __init__(
        self, name: str, load_task: Callable[[], task.Task], template: task.Task, devices: Devices, reduce: task.Reduce
    ) -> None:
        self._name = name
        self._template = template
        self._reduce = reduce
        self._device_count = devices.count
        self._strategy = devices.get_strategy()
        if template.feed and template.predict:
            raise UsageError(f"The key predict of {name} requires the key loss, and its model is compiled instead.")
        if template.variables_on_cpu and devices.count > 1:
            self._strategy = tf.distribute.experimental.CentralStorageStrategy(devices.names, "CPU:0")
        self._info = train_step.inspect_train_step(template) if template.feed else None
        self._recorder: train_step.TrainStepRecorder | None = None
        with devices.enter_scope(self._strategy):
            self._task = load_task()
            if self._info:
                self._wrap_model_optimizers(self._info)
            else:
                self._variables = self._task.variables
                self._wrappers = [lossscale.LossScaleOptimizer((self._task.optimizer or keras.optimizers.SGD)())]
                self._wrappers[0].build(self._variables)

    def _wrap_model_optimizers(self, info: train_step.TrainStepInfo) -> None:
        """An optimizer whose `scale_loss` the step does not call stays unwrapped."""
        model = self._task.model
        assert self._task.feed is not None
        info.build_model(self._task)
        train_step.build_metrics(model, self._task.feed.first_batch, self._strategy)
        self._wrappers = []
        for use in info.uses:
            optimizer = use.get_optimizer(model)
            if use.is_scaled:
                self._wrappers.append(lossscale.LossScaleOptimizer(optimizer))
                model_tree.replace_optimizer(model, optimizer, self._wrappers[-1])
                optimizer = self._wrappers[-1]
            if not optimizer.built:
                optimizer.build(use.get_variables(model))
        self._variables = list({id(each): each for use in info.uses for each in use.get_variables(model)}.values())
        self._recorder = train_step.TrainStepRecorder(model, unscale_gradients=True)

    def _iterate_batches(self, sizes: Sequence[int]) -> Iterator[Any]:
        if self._template.feed:
            return self._template.feed.iterate_batches(sizes)
        ends = itertools.accumulate(sizes)
        return (self._template.get_rows(np.arange(end - size, end)) for size, end in zip(sizes, ends))

    def _is_random(self) -> bool:
        """Whether two evaluations of one batch give different results."""
        template = self._template
        batch = data_feed.copy_to_host(next(self._iterate_batches([_RANDOMNESS_ROW_COUNT])))
        if template.feed:
            recorder = train_step.TrainStepRecorder(template.model, dry_run=True)
            with recorder.install():
                first, second = (recorder.run_step(batch).get_loss() for _ in range(2))
            return first is not None and bool(first != second)
        first, second = (template.loss(template.model, batch, task.compute_local_mean) for _ in range(2))
        if not tf.is_tensor(first) or first.shape.rank != 0:
            raise UsageError(
                f"The loss of {self._name} must return a scalar tensor. Pass the unreduced losses through reduce."
            )
        return bool(first != second)

    def _get_batch_spec(self) -> Any:
        feed = self._template.feed
        data = feed.data if feed else self._template.data
        parts = data.element_spec if feed and feed.is_dataset else data
        return tf.nest.map_structure(lambda part: tf.TensorSpec([None, *part.shape[1:]], part.dtype), parts)

    def _distribute(self, run_shard: Callable[[Any], Any], combine: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Returns a function of a global batch, which it splits as a distributed dataset does."""

        def run_replica(batch: Any) -> Any:
            context = tf.distribute.get_replica_context()
            row_count = -(-data_feed.count_rows(batch) // context.num_replicas_in_sync)
            start = row_count * context.replica_id_in_sync_group
            return run_shard(tf.nest.map_structure(lambda array: array[start : start + row_count], batch))

        return train_step.compile_step(
            self._task.model,
            lambda batch: combine(self._strategy.run(run_replica, (batch,))),
            input_signature=[self._get_batch_spec()],
        )

    def _sum_replicas(self, values: Any) -> Any:
        return tf.nest.map_structure(lambda value: self._strategy.reduce("SUM", value, axis=None), values)

    def _run_loss_step(self, shard: Any) -> tuple[tf.Tensor, tf.Tensor]:
        (optimizer,) = self._wrappers
        with tf.GradientTape() as tape:
            loss = self._task.loss(self._task.model, shard, self._reduce)
            scaled_loss = optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled_loss, self._variables)
        samples = tf.concat(list(map(_sample_gradient, optimizer.unscale(gradients), self._variables)), 0)
        optimizer.apply(gradients, self._variables)
        return loss, samples

    @tf.autograph.experimental.do_not_convert
    def _summarize_record(self, record: train_step.StepRecord) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns this replica's part of the loss and of each variable's gradient. Logged losses are no such parts."""
        losses = [tf.reduce_sum(tf.cast(loss, tf.float32)) for _, loss in record.losses if train_step.is_in_scope(loss)]
        samples = {id(task.get_tf_variable(each)): _sample_gradient(None, each) for each in self._variables}
        for _, variable, gradient in record.updates:
            if train_step.is_in_scope(gradient):
                samples[id(task.get_tf_variable(variable))] += _sample_gradient(gradient, variable)
        return tf.add_n([tf.zeros([]), *losses]), tf.concat(list(samples.values()), 0)

    def _run_train_step(self, shard: Any) -> tuple[tf.Tensor, tf.Tensor]:
        assert self._recorder is not None
        summary: tuple[tf.Tensor, tf.Tensor] = self._summarize_record(self._recorder.run_step(shard))
        return summary

    def run(self, batch_sizes: list[int]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the arrays of the trace, and the fields of `store.studies.Trace` that describe it."""
        batches = list(self._iterate_batches(batch_sizes))
        is_random = self._device_count == 1 and self._is_random()
        step = self._distribute(self._run_train_step if self._recorder else self._run_loss_step, self._sum_replicas)
        history: list[tuple[Any, ...]] = []
        with self._recorder.install() if self._recorder else contextlib.nullcontext():
            for batch in batches:
                loss, gradients = step(batch)
                weights = [_sample_elements(variable.numpy()) for variable in self._variables]
                history.append((loss.numpy(), gradients.numpy(), np.concatenate(weights)))
        arrays = dict(zip(("losses", "gradients", "weights"), map(np.array, zip(*history))))
        arrays["final"] = np.concatenate([np.ravel(variable.numpy()) for variable in self._variables])
        arrays["owners"] = np.concatenate([np.full(len(sample), index) for index, sample in enumerate(weights)])
        notes = [self._task.note]
        if self._info and self._info.unscaled_paths:
            notes.append(f"{', '.join(self._info.unscaled_paths)} gets no scaled loss, so that loss is not compared")
        fields = {
            "variables": [task.get_variable_path(variable) for variable in self._variables],
            "batch_sizes": batch_sizes,
            "is_random": is_random,
            "unsynchronized": [
                layer.name
                for layer in model_tree.list_leaf_layers(self._task.model)
                if isinstance(layer, keras.layers.BatchNormalization) and not layer.synchronized
            ],
            "skipped_steps": max((int(wrapper.skipped_steps) for wrapper in self._wrappers), default=0),
            "note": "; ".join(filter(None, notes)),
            "epoch": self._evaluate_epoch(batch_sizes[0]) if self._task.predict else {},
        }
        return arrays, fields

    def _evaluate_epoch(self, batch_size: int) -> dict[str, float]:
        """Returns loss, precision and recall over all data: of the gathered predictions, or a naive mean of shards."""
        loaded = self._task
        is_exact = self._reduce is not reduce_naively
        predict = loaded.predict
        assert predict is not None

        def evaluate_shard(shard: Any) -> Any:
            return loaded.loss(loaded.model, shard, self._reduce), tuple(predict(loaded.model, shard))

        def combine(result: Any) -> Any:
            loss, predictions = result
            if is_exact:
                return self._sum_replicas(loss), [lossscale.gather(predictions, self._strategy)]
            return self._sum_replicas(loss), self._strategy.experimental_local_results(predictions)

        evaluate = self._distribute(evaluate_shard, combine)
        batches = np.split(np.arange(loaded.example_count), range(batch_size, loaded.example_count, batch_size))
        losses, batch_shards = zip(*(evaluate(loaded.get_rows(indices)) for indices in batches))
        pairs = [[part.numpy() == 1 for part in shard] for shards in batch_shards for shard in shards]
        if is_exact:
            pairs = [[np.concatenate(parts) for parts in zip(*pairs)]]
        rates = [
            [(labels & predicted).sum() / max(positives.sum(), 1) for positives in (predicted, labels)]
            for labels, predicted in pairs
            if len(labels)
        ]
        precision, recall = np.mean(rates, 0)
        epoch_loss = np.average(losses, weights=list(map(len, batches)))
        return {"epoch_loss": float(epoch_loss), "precision": float(precision), "recall": float(recall)}
