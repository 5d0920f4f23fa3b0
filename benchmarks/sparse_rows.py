"""Does the cost of scaling a sparse gradient follow the rows or the table? SGD on 100 rows, in one process.

The sweep cannot tell: its Adam rewrites a whole table on every step, with or without scaling.
"""

import math
import random
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import lossscale
from lossscale_bench.analysis import intervals
from lossscale_bench.runner import host
from lossscale_bench.worker import timing


def create_step_runner(size: int, wrap: Callable[[Any], Any]) -> Callable[[int], None]:
    table = tf.Variable(tf.ones([size, 8]))
    rows = np.linspace(0, size - 1, 100).astype(np.int64)
    optimizer = wrap(keras.optimizers.SGD())
    optimizer.build([table])

    @tf.function
    def run_step() -> None:
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_sum(tf.gather(table, rows)))
        optimizer.apply(tape.gradient(loss, [table]), [table])

    def run_steps(step_count: int) -> None:
        for _ in range(step_count):
            run_step()
        tf.test.experimental.sync_devices()

    run_steps(1)
    return run_steps


if __name__ == "__main__":
    sizes = (50_000, 5_000_000)
    wraps: dict[str, Any] = {"bare": lambda inner: inner, "lossscale": lossscale.LossScaleOptimizer}
    runs = {f"{name} {size}": create_step_runner(size, wrap) for size in sizes for name, wrap in wraps.items()}
    timings = timing.Timer(40, math.inf, random.Random(0)).measure_interleaved(runs)
    print(host.describe_host().summary)
    for size in sizes:
        bare, scaled = (np.array(timings[f"{name} {size}"].seconds) * 1e6 for name in wraps)
        added = intervals.estimate_median(list(scaled - bare))
        print(
            f"{size:>9,} rows: bare {np.median(bare):.0f} us, scaling adds {added.value:.0f} +- "
            f"{2 * added.error:.0f} us"
        )
