"""Times a training step with no loss scaling, with Keras's wrapper and with lossscale.

usage: python -m peers.keras_step_time MODEL:MODE...

Prints one line of JSON for each argument. The modes are fit, function, xla, eager, function_tape and xla_tape. Each
argument gets a process. All compile at once, and then they are timed one at a time.
"""

import concurrent.futures
import json
import multiprocessing
import os
import sys
from typing import Any

import keras
import tensorflow as tf

import lossscale
from peers import keras_models, timing

MODES = ("fit", "function", "xla", "eager", "function_tape", "xla_tape")
_INITIAL_SCALE = 128.0  # Low enough that no step overflows.


class Runner:
    """One implementation's model and step. Calling it runs `step_count` steps."""

    def __init__(self, model_name: str, mode: str, implementation: str) -> None:
        keras.utils.set_random_seed(1)
        self._model, batch = keras_models.build_model(model_name)
        self._batch = tuple(map(tf.constant, batch))
        optimizer = keras_models.build_optimizer("bare" if mode.endswith("tape") else implementation, _INITIAL_SCALE)
        self._adam = getattr(optimizer, "inner_optimizer", optimizer)
        self._step_count = 0
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self._model.compile(optimizer, loss, auto_scale_loss=False)
        optimizer.build(self._model.trainable_variables)

        self._argument: Any = self._batch
        self._step = self._model.train_step
        if mode.endswith("tape"):
            self._scale = None if implementation == "bare" else lossscale.DynamicLossScale(_INITIAL_SCALE)
            self._step = self._run_tape_step
        if mode == "fit":
            self._model.make_train_function()
            self._argument = iter(tf.data.Dataset.from_tensors(self._batch).repeat())
            self._step = self._model.train_function
        elif mode != "eager":
            self._step = tf.function(self._step, jit_compile=mode.startswith("xla"))

    def _run_tape_step(self, batch: tuple[tf.Tensor, tf.Tensor]) -> None:
        variables = self._model.trainable_variables
        with tf.GradientTape() if self._scale is None else lossscale.LossScaleGradientTape(self._scale) as tape:
            loss = self._model.loss(batch[1], self._model(batch[0], training=True))
        self._adam.apply(tape.gradient(loss, variables), variables)

    def __call__(self, step_count: int) -> None:
        for _ in range(step_count):
            self._step(self._argument)
        tf.test.experimental.sync_devices()
        self._step_count += step_count

    def count_skipped_steps(self) -> int:
        return self._step_count - int(self._adam.iterations)


def measure(model_name: str, mode: str, barrier: Any, lock: Any) -> dict[str, Any]:
    try:
        keras.config.set_dtype_policy("mixed_float16")
        runners, peak_bytes = {}, {}
        for implementation in ("bare", "lossscale") if mode.endswith("tape") else ("bare", "stock", "lossscale"):
            held_bytes = tf.config.experimental.get_memory_info("GPU:0")["current"]
            runners[implementation] = Runner(model_name, mode, implementation)
            runners[implementation](3)
            tf.config.experimental.reset_memory_stats("GPU:0")
            runners[implementation](2)
            peak_bytes[implementation] = tf.config.experimental.get_memory_info("GPU:0")["peak"] - held_bytes
    finally:  # A process that fails must not block the others.
        barrier.wait()
    with lock:
        step_seconds = timing.measure_interleaved(runners)
    return {
        "model": model_name,
        "mode": mode,
        "gpu": tf.config.experimental.get_device_details(tf.config.list_physical_devices("GPU")[0])["device_name"],
        "software": f"TensorFlow {tf.__version__}, Keras {keras.__version__}",
        "step_seconds": step_seconds,
        "peak_bytes": peak_bytes,
        "skipped_steps": {name: runner.count_skipped_steps() for name, runner in runners.items()},
    }


def main(arguments: list[str]) -> None:
    cases = [argument.split(":") for argument in arguments]
    if not cases or any(len(case) != 2 or case[1] not in MODES for case in cases):
        sys.exit(__doc__)
    if not tf.config.list_physical_devices("GPU"):
        sys.exit("This benchmark needs a GPU, and TensorFlow sees none.")
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"  # The processes share the GPU.
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, concurrent.futures.ProcessPoolExecutor(len(cases), context) as pool:
        barrier, lock = manager.Barrier(len(cases)), manager.Lock()
        futures = [pool.submit(measure, model_name, mode, barrier, lock) for model_name, mode in cases]
        for future in concurrent.futures.as_completed(futures):
            if future.exception() is None:
                print(json.dumps(future.result()), flush=True)
        for future in futures:
            future.result()


if __name__ == "__main__":
    main(sys.argv[1:])
