"""usage: diagnosis_cost WORKLOAD FACTOR

Prints the cost of `diagnose` and of an eager pass, for one model in mixed_float16 at FACTOR times its batch size.
Peak memory never falls, so each size needs its own process, and the pass is measured first.
"""

import statistics
import sys
import time
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

import lossscale
from lossscale_bench.cases import TIMED
from lossscale_bench.runner import host
from lossscale_bench.worker import entry, task
from lossscale_bench.worker.devices import Devices


def measure_seconds(function: Callable[[], object]) -> tuple[float, float]:
    """Returns the median wall and CPU time of five calls, or of as many as start within ten seconds."""
    wall_times: list[float] = []
    cpu_times = []
    while len(wall_times) < 5 and sum(wall_times) < 10:
        wall_start = time.perf_counter()
        cpu_start = time.process_time()
        function()
        tf.test.experimental.sync_devices()
        wall_times.append(time.perf_counter() - wall_start)
        cpu_times.append(time.process_time() - cpu_start)
    return statistics.median(wall_times), statistics.median(cpu_times)


def main(workload: str, factor: int) -> None:
    devices = Devices("GPU" if tf.config.list_physical_devices("GPU") else "CPU", 1)
    keras.config.set_dtype_policy("mixed_float16")
    loaded_task = task.load_task(workload, TIMED)
    model = loaded_task.model
    x, y = loaded_task.get_rows(np.arange(loaded_task.batch_size * factor))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    diagnoses = []

    def measure_peak_bytes(function: Callable[[], None]) -> int:
        return devices.measure_peak_bytes(function) or entry.get_peak_bytes()

    def run_diagnosis() -> None:
        diagnoses.append(lossscale.diagnose(model, x, y))

    def compute_gradients() -> None:
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, y, model(x, training=True))
        tape.gradient(loss, model.trainable_weights)

    print(f"{loaded_task.note}, batch {len(x)}, on {devices.device_type} of {host.describe_host().summary}")
    idle_bytes = measure_peak_bytes(lambda: None)
    for label, function in [("eager forward and backward pass", compute_gradients), ("diagnose", run_diagnosis)]:
        wall_seconds, cpu_seconds = measure_seconds(function)
        megabytes = (measure_peak_bytes(function) - idle_bytes) / 1e6
        print(f"{label}: {wall_seconds:.2f} s, {cpu_seconds:.2f} s of CPU time, {megabytes:,.0f} MB above the model")
    print(diagnoses[0])


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("resnet50", "transformer") or not sys.argv[2].isdecimal():
        sys.exit("usage: diagnosis_cost resnet50|transformer FACTOR")
    main(sys.argv[1], max(int(sys.argv[2]), 1))
