"""Times the first step of `fit` and a steady one, with no loss scaling, with Keras's wrapper and with lossscale.

usage: python -m peers.first_step [--mock_gpu] MODEL...

A MODEL is small, batch_norm, encoder or a name in `keras.applications`. Each implementation gets a fresh process, and
prints one line of JSON. On a CPU the policy is float32, since float16 arithmetic there would hide the update. With
--mock_gpu the step is compiled for an H100 under the mock CUDA driver, which also counts its launches.
"""

import concurrent.futures
import json
import multiprocessing
import os
import resource
import statistics
import sys
import time
from typing import Any

from lossscale_bench.runner import mock_cuda
from lossscale_bench.worker.counters import mock_driver

_STEADY_STEP_COUNT = 300
_STEADY_SECONDS = 5.0


def get_cpu_seconds() -> float:
    """Of this process, and of the assembler that XLA starts."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(model_name: str, implementation: str) -> dict[str, Any]:
    import keras
    import tensorflow as tf

    from peers import keras_models

    if mock_driver.is_active():
        mock_driver.set_predicates("1")
        keras.config.set_dtype_policy("mixed_float16")
    model, batch = keras_models.build_compile_time_model(model_name)
    model.compile(keras_models.build_optimizer(implementation, initial_scale=2.0), "mse", auto_scale_loss=False)
    iterator = iter(tf.data.Dataset.from_tensors(batch).repeat())
    tf.function(tf.square, jit_compile=True)(tf.ones([2]))  # XLA's start-up is no cost of an implementation.

    def measure_step_seconds() -> float:
        start = time.perf_counter()
        model.train_function(iterator)
        tf.test.experimental.sync_devices()
        return time.perf_counter() - start

    start_cpu_seconds = get_cpu_seconds()
    model.make_train_function()
    result = {"model": model_name, "implementation": implementation, "first_step_seconds": measure_step_seconds()}
    result["first_step_cpu_seconds"] = get_cpu_seconds() - start_cpu_seconds
    if mock_driver.is_active():
        return result | {"launches": mock_driver.count_steady_step(measure_step_seconds)["launches"]}
    samples: list[float] = []
    while len(samples) < _STEADY_STEP_COUNT and sum(samples) < _STEADY_SECONDS:
        samples.append(measure_step_seconds())
    return result | {"steady_step_seconds": statistics.median(samples)}


def main(arguments: list[str]) -> None:
    model_names = [argument for argument in arguments if argument != "--mock_gpu"]
    if not model_names or any(name.startswith("-") for name in model_names):
        sys.exit(__doc__)
    if "--mock_gpu" in arguments:
        os.environ.update(mock_cuda.get_environment(1))
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for model_name in model_names:
            for implementation in ("bare", "stock", "lossscale"):
                print(json.dumps(pool.submit(measure, model_name, implementation).result()), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
