"""One training run of `numerics`."""

import math
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from lossscale_bench.analysis.advice import Run
from lossscale_bench.worker import task
from lossscale_bench.worker.experiments.trainers import Trainer
from lossscale_bench.worker.saved_model import get_root_cause
from lossscale_bench.worker.steps import data_feed

_PROBE_COUNT = 11
_MAXIMUM_EVALUATION_BATCHES = 64
_LATE_EVALUATION_COUNT = 5  # In the last tenth of a run.
_MAXIMUM_SHUFFLED_ROWS = 10**5  # With more, a shuffle takes longer than a step.
# What a model's code raises if it does not support the policy's dtypes.
_DTYPE_ERRORS = (TypeError, ValueError, tf.errors.InvalidArgumentError, tf.errors.NotFoundError)


class BatchSource:
    """The batches of a task. The data stays in host memory."""

    def __init__(self, loaded: task.Task) -> None:
        self._feed = loaded.feed
        self._data = loaded.feed.data if loaded.feed else loaded.data
        self._batch_size = loaded.batch_size
        self._is_dataset = bool(loaded.feed and loaded.feed.is_dataset)
        self._row_count = 0 if self._is_dataset else loaded.example_count

    def _select_rows(self, indices: np.ndarray) -> Any:
        return data_feed.copy_to_host(tf.nest.map_structure(lambda array: array[indices], self._data))

    def get_first_batch(self) -> Any:
        if self._feed and self._is_dataset:
            return self._feed.first_batch
        return self._select_rows(np.arange(min(self._batch_size, self._row_count)))

    def list_evaluation_batches(self) -> list[Any]:
        if self._feed and self._is_dataset:
            batch_count = sum(1 for _ in self._data.take(_MAXIMUM_EVALUATION_BATCHES))
            return list(self._feed.create_stream(1).take(batch_count))
        indices = np.arange(self._row_count)
        if self._row_count > _MAXIMUM_EVALUATION_BATCHES * self._batch_size:
            indices = np.random.default_rng(0).permutation(indices)[: _MAXIMUM_EVALUATION_BATCHES * self._batch_size]
        return [self._select_rows(part) for part in np.array_split(indices, math.ceil(len(indices) / self._batch_size))]

    def iterate_batches(self, seed: int) -> Iterator[Any]:
        """Yields infinitely many batches: a dataset's own, or random rows of the arrays."""
        if self._feed and self._is_dataset:
            yield from self._feed.create_stream(1)
        random = np.random.default_rng(seed)
        whole = self.get_first_batch() if self._batch_size >= self._row_count else None
        while True:
            if whole is not None:
                yield whole
            elif self._row_count < _MAXIMUM_SHUFFLED_ROWS:
                yield self._select_rows(random.permutation(self._row_count)[: self._batch_size])
            else:
                yield self._select_rows(random.integers(self._row_count, size=self._batch_size))


def _create_untrained_run(error: str = "") -> Run:
    return {
        "start_loss": math.nan,
        "final_loss": math.nan,
        "late_losses": [math.nan] * _LATE_EVALUATION_COUNT,
        "losses": [],
        "scales": [],
        "skipped": [],
        "probes": [],
        "error": error,
        "starts_non_finite": not error,
    }


def train_task(
    loaded: task.Task, create_trainer: Callable[[], Trainer], seed: int, step_count: int, is_reference: bool
) -> tuple[Run, Any]:
    """Returns the run, and the batch that is most likely to show a fault.

    Unless `is_reference` is set, a model whose loss is not finite before the first step is not trained. If the model's
    code raises in the policy's dtypes, the run holds that error.
    """
    try:
        trainer = create_trainer()
        with trainer.install():
            return _run_training(loaded, trainer, seed, step_count, is_reference)
    except _DTYPE_ERRORS as error:
        traceback.print_exc()
        return _create_untrained_run(get_root_cause(error)), BatchSource(loaded).get_first_batch()


def _run_training(
    loaded: task.Task, trainer: Trainer, seed: int, step_count: int, is_reference: bool
) -> tuple[Run, Any]:
    source = BatchSource(loaded)
    evaluation_batches = source.list_evaluation_batches()
    row_counts = [int(data_feed.count_rows(batch)) for batch in evaluation_batches]
    non_finite_batches: list[Any] = []

    def evaluate_loss() -> float:
        losses = trainer.evaluate_losses(evaluation_batches)
        non_finite_batches[:] = [batch for batch, loss in zip(evaluation_batches, losses) if not math.isfinite(loss)]
        # ReLU can turn NaN into 0, so a finite loss does not imply finite weights.
        if not all(np.isfinite(variable.numpy()).all() for variable in loaded.variables):
            return math.nan
        return float(np.average(losses, weights=row_counts))

    start_loss = evaluate_loss()
    if non_finite_batches and not is_reference:
        return _create_untrained_run(), non_finite_batches[0]
    probed_steps = set(np.linspace(0, step_count - 1, _PROBE_COUNT).astype(int)) if is_reference and seed == 0 else ()
    evaluated_steps = [step_count - 1 - index * (step_count // 40) for index in range(_LATE_EVALUATION_COUNT)]
    run: Run = {"start_loss": start_loss, "error": "", "starts_non_finite": False}
    run |= {name: [] for name in ("late_losses", "losses", "scales", "skipped", "probes")}
    suspect_batch = evaluation_batches[0]
    for step, batch in zip(range(step_count), source.iterate_batches(seed)):
        gain = tf.constant(loaded.gain(step / max(step_count - 1, 1)) if loaded.gain else 1, tf.float32)
        if step in probed_steps:
            run["probes"] += [{"step": step, **row} for row in trainer.count_exponents(batch, gain)]
        for name, value in zip(("losses", "scales", "skipped"), trainer.run_step(batch, gain), strict=True):
            run[name].append(float(value))
        if run["skipped"][-1]:
            suspect_batch = batch
        run["late_losses"] += [evaluate_loss() for _ in range(evaluated_steps.count(step))]
    run["final_loss"] = run["late_losses"][-1]
    return run, non_finite_batches[0] if non_finite_batches else suspect_batch
