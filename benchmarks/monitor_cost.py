"""usage: monitor_cost [WIDTH]

Prints what `LossScaleMonitor(cure=True)` adds to `fit` on a healthy model of three dense layers, in mixed_float16.
Epochs with and without it alternate, each on its own model, and the result is the median of their ratios.
"""

import statistics
import sys
import time

import keras
import numpy as np
import tensorflow as tf

import lossscale

STEPS_PER_EPOCH = 200
REPETITION_COUNT = 30
BATCH_SIZE = 32


def build_model(width: int) -> keras.Model:
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(width, "relu"), keras.layers.Dense(width, "relu"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([width]), *layers])
    model.compile(lossscale.LossScaleOptimizer(keras.optimizers.Adam(), lossscale.DynamicLossScale(2**8)), "mse")
    return model


def time_epoch(model: keras.Model, dataset: tf.data.Dataset, callbacks: list[keras.callbacks.Callback]) -> np.ndarray:
    """Returns the wall time and the CPU time in seconds."""
    model.fit(dataset.take(1), shuffle=False, verbose=0, callbacks=callbacks)  # Traces, and warms the caches.
    start = np.array([time.perf_counter(), time.process_time()])
    model.fit(dataset, shuffle=False, verbose=0, callbacks=callbacks)
    return np.array([time.perf_counter(), time.process_time()]) - start


def main(width: int) -> None:
    keras.config.set_dtype_policy("mixed_float16")
    x = np.random.default_rng(0).normal(size=(BATCH_SIZE, width)).astype(np.float32)
    dataset = tf.data.Dataset.from_tensors((x, np.sin(x[:, :1]))).repeat(STEPS_PER_EPOCH)
    plain_model = build_model(width)
    monitored_model = build_model(width)
    monitor = lossscale.LossScaleMonitor(cure=True)
    pairs = [
        (time_epoch(plain_model, dataset, []), time_epoch(monitored_model, dataset, [monitor]))
        for _ in range(REPETITION_COUNT)
    ]
    for index, clock in enumerate(("wall", "CPU")):
        step_seconds = statistics.median(plain[index] for plain, _ in pairs) / STEPS_PER_EPOCH
        low, median, high = statistics.quantiles(monitored[index] / plain[index] - 1 for plain, monitored in pairs)
        print(f"{clock} time: {step_seconds * 1e3:.2f} ms a step")
        print(f"  the monitor adds {median:+.1%}, with quartiles of {low:+.1%} and {high:+.1%}")


if __name__ == "__main__":
    if len(sys.argv) > 2 or not all(map(str.isdecimal, sys.argv[1:])):
        sys.exit("usage: monitor_cost [WIDTH]")
    main(int(sys.argv[1]) if len(sys.argv) == 2 else 64)
