"""`model.fit` as a step function."""

import queue
import threading
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lossscale_bench.cases import Case
from lossscale_bench.worker import release, task


class _LossModel(keras.Model):
    """Gives Keras's default `train_step` the loss and variables of a task."""

    def __init__(self, compute_task_loss: Callable[[Any], tf.Tensor], loaded: task.Task) -> None:
        super().__init__(name="task", dtype="float32", autocast=False)
        self._compute_task_loss = compute_task_loss
        self._get_task_variables = lambda: loaded.variables
        self.inner = loaded.model  # Keras checks whether XLA supports each of its layers.
        self.built = True

    @property
    def trainable_weights(self) -> list[Any]:
        return self._get_task_variables()

    trainable_variables = trainable_weights

    def call(self, batch: Any) -> tf.Tensor:
        return self._compute_task_loss(batch)

    def compute_loss(self, x: Any = None, y: Any = None, y_pred: Any = None, *args: Any, **kwargs: Any) -> tf.Tensor:
        return y_pred


def build_fit_from_loss(loaded: task.Task, optimizer: Any, case: Case) -> "FitLoop":
    """Runs Keras's default step on the task's loss, always with the same batch. Call it in the strategy's scope."""

    def compute_task_loss(batch: Any) -> tf.Tensor:
        return loaded.loss(loaded.model, batch if loaded.example_count else loaded.data, task.compute_local_mean)

    model = _LossModel(compute_task_loss, loaded)
    if release.is_keras_2():
        model.compile(optimizer)  # Keras 2 does not use XLA by default, and wraps no optimizer of a float32 model.
    else:
        # By default Keras would wrap an unscaled optimizer, and would not use XLA on a CPU.
        jit_compile = True if case.rehearsed and case.whole_step_in_xla else "auto"
        model.compile(optimizer, auto_scale_loss=False, jit_compile=jit_compile)
    indices = np.tile(np.arange(loaded.batch_size), case.devices)
    batch = loaded.get_rows(indices) if loaded.example_count else np.zeros([case.devices], np.float32)
    with tf.device("CPU:0"):
        dataset = tf.data.Dataset.from_tensors((batch,)).repeat()
    return FitLoop(model, dataset)


class _BeforeEachStep(keras.callbacks.Callback):
    """It does not override `on_train_batch_end`, since Keras would then wait for the loss after each step."""

    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__()
        self._action = action
        self._supports_tf_logs = True  # Otherwise Keras 2 copies each step's logs to the host.

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._action()


class FitLoop:
    """One infinite call of `fit`, in a thread that blocks between calls of `run`. So its set-up is not timed."""

    def __init__(self, model: keras.Model, dataset: tf.data.Dataset) -> None:
        """`model` must be compiled, and `dataset` infinite."""
        self.graph: tf.Graph | None = None  # Of one step, once it is traced.
        self.thread = threading.Thread(target=self._fit, daemon=True)
        self._model = model
        self._dataset = dataset
        self._remaining_steps = 0
        self._requests: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._responses: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        train_step = model.train_step

        def record_graph(batch: Any) -> Any:
            self.graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
            return train_step(batch)

        vars(model).update(train_step=record_graph, train_function=None)

    @property
    def is_compiled(self) -> bool:
        return bool(self._model.jit_compile)

    def start(self) -> None:
        """Returns when `fit` is about to take its first step."""
        self.thread.start()
        self._wait_for_response()

    def run(self, step_count: int) -> None:
        if step_count:
            self._requests.put(step_count)
            self._wait_for_response()

    def close(self) -> None:
        """Ends `fit`, and with it the thread that refers to the model."""
        self._requests.put(0)

    def _wait_for_response(self) -> None:
        if error := self._responses.get():
            self._responses.put(error)
            raise error

    def _wait_for_request(self) -> None:
        if not self._remaining_steps:
            self._responses.put(None)
            self._remaining_steps = self._requests.get()
            if not self._remaining_steps:
                raise GeneratorExit
        self._remaining_steps -= 1

    def _fit(self) -> None:
        try:
            callback = _BeforeEachStep(self._wait_for_request)
            self._model.fit(self._dataset, steps_per_epoch=2**31 - 1, verbose=0, shuffle=False, callbacks=[callback])
            raise RuntimeError("fit returned before its infinite dataset ended")
        except BaseException as error:
            self._responses.put(error)
