"""Logs the loss scale, explains persistent skips, and cures the model that causes them."""

import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import tensorflow as tf

from lossscale import _checks
from lossscale._diagnosis.analysis import diagnose_step
from lossscale._diagnosis.inputs import DiagnosisInputs, create_inputs, run_exclusively
from lossscale._monitoring import explanation
from lossscale._monitoring.capture import BatchCapture
from lossscale._monitoring.series import Series, find_wrappers
from lossscale._repair.cure import cure_model
from lossscale.diagnosis import Cure, Diagnosis
from lossscale.optimizer import LossScaleOptimizer

_logger = logging.getLogger("lossscale")
_Result = TypeVar("_Result")


class LossScaleMonitor(keras.callbacks.Callback):
    """Logs the scale and the skipped steps, explains skips that persist, and optionally cures their cause.

    In `fit` it adds `loss_scale` and `skipped_steps` to the history; list it before callbacks that should see them.
    With several wrappers, the keys of all but `model.optimizer` start with the attribute's name, as in
    `generator_optimizer_loss_scale`. In a custom loop, create it before the step is traced and call `step` after each.

    >>> optimizer = LossScaleOptimizer(keras.optimizers.SGD(0.1))
    >>> monitor = LossScaleMonitor(optimizer, every=1)
    >>> w = keras.Variable(1.0)
    >>> _ = optimizer.minimize(lambda: w * w, [w])
    >>> monitor.step(), monitor.history
    (False, [{'step': 1, 'loss_scale': 32768.0, 'skipped_steps': 0}])

    Args:
        optimizer: the wrapper to watch. In `fit` the default is every wrapper in an attribute of the model or a layer.
        every: it polls the counters, and so waits for the device, once in this many steps and after each epoch.
        patience: skips persist once this many have occurred at a rate above one step in ten. The default leaves room
            for a new scale to fall from 2**15 to 1.
        stop_when_stuck: whether to stop after `patience` consecutive skips that no lower scale can prevent.
        log_dir: the directory for TensorBoard scalars, or None.
        batch: `(x, y)`, `(x, y, sample_weight)` or `(x,)`, to diagnose when skips persist. In `fit` the default is the
            batch of a skipped step.
        model: the model to diagnose. In `fit` the default is the one being trained.
        loss: the `loss` of `diagnose`.
        cure: whether to call `lossscale.cure` when skips persist, or after `patience` non-finite losses at any rate.
            Training then continues with the layers at fault in float32. In a custom loop it needs `model` and `batch`.

    Attributes:
        history: a record for each poll and wrapper. With several wrappers, the key "optimizer" holds the name.
        diagnosis: the latest explanation, which is also a warning of the `lossscale` logger, or None.
        found: the latest result of `diagnose`, or None.
        cures: the result of each cure that kept a layer or reset a scale.
        stuck: whether the last poll found `patience` consecutive skips that no lower scale can prevent.
    """

    def __init__(
        self,
        optimizer: LossScaleOptimizer | None = None,
        *,
        every: int = 10,
        patience: int = 20,
        stop_when_stuck: bool = False,
        log_dir: str | os.PathLike[str] | None = None,
        batch: tuple[Any, ...] | None = None,
        model: keras.Layer | None = None,
        loss: Any = None,
        cure: bool = False,
    ) -> None:
        super().__init__()
        if batch is not None and not (isinstance(batch, tuple) and len(batch) in (1, 2, 3)):
            raise ValueError("batch must be the tuple (x, y), (x, y, sample_weight), or (x,) if there are no targets.")
        self.every = _checks.validate_count("every", every)
        self.patience = _checks.validate_count("patience", patience)
        self.stop_when_stuck = stop_when_stuck
        self.cure = cure
        self.history: list[dict[str, Any]] = []
        self.diagnosis: str | None = None
        self.found: Diagnosis | None = None
        self.cures: list[Cure] = []
        self.stuck = False
        self._given_optimizer = optimizer
        self._given_batch = batch
        self._given_model = model
        self._loss = loss
        self._writer = None if log_dir is None else tf.summary.create_file_writer(os.fspath(log_dir))
        self._series: list[Series] = []
        self._recorded_steps: dict[Series, int] = {}
        self._capture: BatchCapture | None = None
        self._is_capturing = False
        self._has_new_series = False
        self._call_count = 0
        if optimizer is not None:
            _check_wrapper(optimizer)
            self._watch_wrappers({optimizer: "optimizer"})

    def step(self) -> bool:
        """Call it after each step of a custom loop, outside `tf.function`. Returns whether to stop."""
        if not self._series:
            raise ValueError("In a custom loop, pass the optimizer to the monitor: LossScaleMonitor(optimizer).")
        if not tf.executing_eagerly():
            raise RuntimeError("LossScaleMonitor.step reads values. Call it in eager code, after the traced step.")
        if self._given_batch is not None and self._given_model is None and self.model is None:
            raise ValueError("In a custom loop, a monitor with a batch also needs the model: pass model=.")
        if self.cure and self._given_batch is None and self._capture is None:
            raise ValueError("In a custom loop, cure=True needs a batch and the model: pass batch= and model=.")
        self._count_step()
        return self.stuck and self.stop_when_stuck

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        if self._given_optimizer is None:
            wrappers = find_wrappers(model)
            self._watch_wrappers({key: name for key, name in wrappers.items() if key.loss_scale.skip_nonfinite})

    def on_train_begin(self, logs: Any = None) -> None:
        if not self._series:
            _check_wrapper(next(iter(find_wrappers(self.model)), self.model.optimizer))
        if self._has_new_series and not all(series.counts_losses for series in self._series):
            self.model.make_train_function(force=True)  # An earlier trace would not count losses.
        self._has_new_series = False
        has_several_workers = isinstance(self.model.distribute_strategy, tf.distribute.MultiWorkerMirroredStrategy)
        if self.cure and has_several_workers:
            raise ValueError(
                "LossScaleMonitor(cure=True) does not support MultiWorkerMirroredStrategy, whose workers would keep "
                "different layers. Call lossscale.cure with the same batch on each worker before fit."
            )
        if not has_several_workers:
            self._capture = BatchCapture(self.model, self._count_skipped_steps)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._count_step()
        self._stop_if_stuck()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._poll_counters(is_recorded=True, is_epoch_end=True)
        if logs is not None:
            for series in self._series:
                logs.update(self._get_scalars(series))
        self._stop_if_stuck()

    def on_train_end(self, logs: Any = None) -> None:
        if self._capture is not None:
            self._capture.disarm()
        self._capture = None
        self._is_capturing = False

    def _watch_wrappers(self, names: dict[LossScaleOptimizer, str]) -> None:
        existing = {series.optimizer: series for series in self._series}
        if existing.keys() != names.keys():
            self._series = [existing.get(wrapper) or Series(wrapper, name) for wrapper, name in names.items()]
            self._recorded_steps = {series: series.latest.steps for series in self._series}
            self._has_new_series = True
            self._reset_cure_schedule()

    def _count_skipped_steps(self) -> int:
        return sum(series.read_skipped_steps() for series in self._series)

    def _count_step(self) -> None:
        self._call_count += 1
        is_due = self._call_count % self.every == 0
        if is_due or self._is_capturing:
            self._poll_counters(is_recorded=is_due, is_epoch_end=False)

    def _poll_counters(self, is_recorded: bool, is_epoch_end: bool) -> None:
        for series in self._series:
            series.update_reading()
            if is_recorded:
                self._record_reading(series)
        if is_recorded:
            self.stuck = any(series.latest.stalled_skips >= self.patience for series in self._series)
        if not self._is_capturing and all(series.latest is series.window_start for series in self._series):
            return  # No step has been skipped since the last poll.
        if self._is_cure_due(self.patience) and self._get_batches():
            self._try_cure()
        # Without a batch, an explanation waits for the next skipped step, unless none may come.
        can_wait = self._capture is not None and not is_epoch_end and not (self.stuck and self.stop_when_stuck)
        for series in self._series:
            is_ready = bool(self._get_batches()) or not (can_wait or series.is_explained)
            if not series.has_frequent_skips(0):
                series.start_window()
            elif series.skip_count >= self.patience and not series.is_diagnosed and is_ready:
                self._explain_skips(series, self._diagnose_batch())
        self._update_capture()

    def _update_capture(self) -> None:
        """Starts to capture halfway to `patience`, so that a batch is at hand when it is reached."""
        if self._capture is None:
            return
        is_undiagnosed = any(s.has_frequent_skips(self.patience / 2) and not s.is_diagnosed for s in self._series)
        self._is_capturing = (is_undiagnosed and self._given_batch is None) or self._is_cure_due(self.patience / 2)
        if self._is_capturing:
            self._capture.arm()
        else:
            self._capture.disarm()
            self._capture.batches = []

    def _get_scalars(self, series: Series) -> dict[str, float]:
        prefix = "" if len(self._series) == 1 or series.name == "optimizer" else f"{series.name}_"
        return {f"{prefix}loss_scale": series.latest.scale, f"{prefix}skipped_steps": series.latest.skipped_steps}

    def _record_reading(self, series: Series) -> None:
        reading = series.latest
        if reading.steps == self._recorded_steps[series]:
            return
        self._recorded_steps[series] = reading.steps
        record: dict[str, Any] = {"step": reading.steps, "loss_scale": reading.scale}
        record["skipped_steps"] = reading.skipped_steps
        if len(self._series) > 1:
            record["optimizer"] = series.name
        self.history.append(record)
        if self._writer is not None:
            _write_scalars(self._writer, self._get_scalars(series), reading.steps)

    def _get_batches(self) -> list[Any]:
        """Returns each replica's part of a skipped step's batch if one was captured, or else the given batch."""
        if self._capture is not None and self._capture.batches:
            return self._capture.batches
        return [] if self._given_batch is None else [self._given_batch]

    def _run_on_batch(self, function: Callable[[DiagnosisInputs], _Result], batch: Any) -> _Result:
        is_given = batch is self._given_batch
        model = self.model if self._given_model is None or not is_given else self._given_model
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch) if _is_packed(batch) else (batch, None, None)
        loss = self._loss if is_given or self._given_model is None else None
        inputs = create_inputs(model, x, y, loss, sample_weight, self._given_optimizer)
        if not is_given:
            inputs.data = batch
        return run_exclusively(function, inputs)

    def _diagnose_batch(self) -> str | None:
        """Sets `found`, and returns the text for the explanation, or None if there is no batch."""
        self.found = None
        try:
            for batch in self._get_batches():
                self.found = self._run_on_batch(diagnose_step, batch)
                if self.found.cause != "none":
                    break
        except Exception as error:  # It must not end a run that may still recover.
            return f"diagnose could not run on {self._batch_description}: {type(error).__name__}: {error}"
        return None if self.found is None else f"On {self._batch_description}, diagnose says: {self.found}"

    @property
    def _batch_description(self) -> str:
        return "a skipped step's batch" if self._capture is not None and self._capture.batches else "the batch given"

    def _explain_skips(self, series: Series, diagnosis_text: str | None) -> None:
        series.is_explained = True
        series.is_diagnosed = diagnosis_text is not None
        prefix = f"{series.name}: " if len(self._series) > 1 else ""
        suffix = diagnosis_text or "lossscale.diagnose(model, x, y) names the cause and the layer."
        self.diagnosis = f"{prefix}{explanation.explain_skips(series, self.found)}\n{suffix}"
        _logger.warning(self.diagnosis)

    def _get_totals(self) -> tuple[int, int]:
        """Returns the highest counts of skipped steps and of non-finite losses among the wrappers."""
        readings = [series.latest for series in self._series]
        skip_count = max((reading.skipped_steps for reading in readings), default=0)
        return skip_count, max((reading.nonfinite_losses for reading in readings), default=0)

    def _reset_cure_schedule(self) -> None:
        self._next_cure_skip_count, self._cured_loss_count = self._get_totals()
        self._failed_cure_count = 0

    def _is_cure_due(self, min_count: float) -> bool:
        if not self.cure:
            return False
        skip_count, loss_count = self._get_totals()
        has_frequent_skips = any(series.has_frequent_skips(min_count) for series in self._series)
        is_failing = has_frequent_skips or loss_count - self._cured_loss_count >= self.patience
        return is_failing and skip_count >= self._next_cure_skip_count

    def _try_cure(self) -> None:
        result = None
        try:
            for batch in self._get_batches():
                result = self._run_on_batch(cure_model, batch)
                self.found = result.before
                if result.before.cause != "none":
                    break
        except Exception as error:  # As in `_diagnose_batch`.
            _logger.warning("cure could not run on %s: %s: %s", self._batch_description, type(error).__name__, error)
        if result is None or not (result.keep_float32 or result.scale_resets):
            # Another batch may show a fault that this one does not. The backoff bounds the cost if none does.
            interval = 1 if result is not None and result.before.cause == "none" else self.patience
            self._next_cure_skip_count = self._get_totals()[0] + interval * 2**self._failed_cure_count
            self._failed_cure_count += 1
            return
        self.cures.append(result)
        self.diagnosis = (
            f"{self._get_totals()[0]} steps have been skipped, so the model was cured on {self._batch_description}, "
            f"and training continues.\n{result}"
        )
        _logger.warning(self.diagnosis)
        self.stuck = False
        for series in self._series:
            series.update_reading()
            series.start_window()
        self._reset_cure_schedule()

    def _stop_if_stuck(self) -> None:
        if self.stuck and self.stop_when_stuck and not self.model.stop_training:
            skip_count = max(series.latest.stalled_skips for series in self._series)
            _logger.warning("Stopping: %d consecutive steps were skipped, and no lower scale can help.", skip_count)
            self.model.stop_training = True


def _check_wrapper(optimizer: Any) -> None:
    if not isinstance(optimizer, LossScaleOptimizer):
        raise ValueError(
            f"LossScaleMonitor has nothing to watch: the optimizer is {type(optimizer).__module__}."
            f"{type(optimizer).__name__}, which does not scale the loss with lossscale. Wrap the plain optimizer in "
            "lossscale.LossScaleOptimizer."
        )
    if not optimizer.loss_scale.skip_nonfinite:
        raise ValueError("LossScaleMonitor has nothing to watch: with skip_nonfinite=False no step is checked.")


def _is_packed(batch: Any) -> bool:
    return isinstance(batch, tuple) and 1 <= len(batch) <= 3


def _write_scalars(writer: Any, scalars: dict[str, float], step: int) -> None:
    """`tf.summary.scalar` would need the tensorboard package, on which TensorFlow no longer depends."""
    with writer.as_default():
        for tag, value in scalars.items():
            summary = tf.compat.v1.Summary(value=[tf.compat.v1.Summary.Value(tag=tag, simple_value=value)])
            tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)
        tf.summary.flush()
