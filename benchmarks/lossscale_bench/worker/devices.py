"""A worker's devices. They are fixed when TensorFlow initializes, so each device count needs its own process."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from lossscale_bench.errors import UsageError
from lossscale_bench.worker import cuda

_FIRST_REGION_BYTES = 2**28


class Devices:
    def __init__(self, device_type: str, count: int, hosts: int = 1) -> None:
        self.device_type = device_type
        self.count = count
        self.hosts = hosts
        local_count = count // hosts
        gpus = tf.config.list_physical_devices("GPU")[:local_count] if device_type == "GPU" else []
        if device_type == "GPU" and len(gpus) < local_count:
            message = f"TensorFlow {tf.__version__} sees {len(gpus)} GPUs here, and {local_count} are needed."
            if missing := cuda.list_missing_libraries():
                message += f" It cannot load {', '.join(missing)}."
            raise UsageError(message)
        tf.config.set_visible_devices(gpus, "GPU")
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
        if device_type == "CPU":
            cpu = tf.config.list_physical_devices("CPU")[0]
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * local_count)
        self.names = [f"{device_type}:{index}" for index in range(local_count)]
        # The cluster's strategy must be created before any other operation.
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy() if hosts > 1 else None

    def get_strategy(self) -> tf.distribute.Strategy:
        """Returns the default strategy for one device. Eager code shares one, since a second can abort collectives."""
        if self.count == 1:
            return tf.distribute.get_strategy()
        if not tf.executing_eagerly():
            # A v1 graph does not order the default cross-device collectives, and on GPUs they deadlock.
            nccl = tf.distribute.NcclAllReduce() if self.device_type == "GPU" else None
            return tf.distribute.MirroredStrategy(self.names, nccl)
        self._strategy = self._strategy or tf.distribute.MirroredStrategy(self.names)
        return self._strategy

    def enter_scope(self, strategy: tf.distribute.Strategy) -> contextlib.AbstractContextManager[Any]:
        return strategy.scope() if self.count > 1 else contextlib.nullcontext()

    def average_over_hosts(self, value: float) -> float:
        """Returns the mean of `value`, so that all hosts make the same decision. It is also a barrier."""
        if self.hosts == 1:
            return value
        strategy = self.get_strategy()
        return float(strategy.reduce("MEAN", strategy.run(lambda: tf.constant(value, tf.float32)), axis=None))

    def _list_allocator_devices(self, include_cpu: bool) -> list[str]:
        """The logical CPUs share one allocator, which keeps statistics only with `TF_CPU_ALLOCATOR_USE_BFC`."""
        if self.device_type == "GPU":
            return self.names
        return self.names[:1] if include_cpu else []

    def reserve_memory(self, include_cpu: bool = False) -> None:
        """Starts each allocator with one large region. It pads allocations to fill small ones, and counts that."""
        for name in self._list_allocator_devices(include_cpu):
            with tf.device(name):
                tf.zeros([_FIRST_REGION_BYTES // 4])

    def get_allocated_bytes(self, include_cpu: bool = False) -> dict[str, int]:
        names = self._list_allocator_devices(include_cpu)
        return {name: tf.config.experimental.get_memory_info(name)["current"] for name in names}

    def measure_peak_bytes(self, action: Callable[[], None], before: Mapping[str, int] | None = None) -> int | None:
        """Returns the peak allocation of any device during `action`, minus `before`. A CPU requires `before`.

        The peak since the process started would include the scratch space of autotuning, and other cases.
        """
        names = self._list_allocator_devices(include_cpu=bool(before))
        if not names:
            return None
        for name in names:
            tf.config.experimental.reset_memory_stats(name)
        action()
        peaks = {name: tf.config.experimental.get_memory_info(name)["peak"] for name in names}
        return max(int(peak) - (before or {}).get(name, 0) for name, peak in peaks.items())
