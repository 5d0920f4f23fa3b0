"""Checks that each device computes correct results, before a sweep spends hours on it."""

import numpy as np
import tensorflow as tf

from lossscale_bench import protocol
from lossscale_bench.errors import UsageError
from lossscale_bench.worker.channel import Channel


def _run_operation(x: tf.Tensor) -> tf.Tensor:
    """The kernel of a cast is precompiled in the wheel."""
    return tf.cast(x, tf.float16)


def _run_xla_function(x: tf.Tensor) -> tf.Tensor:
    """XLA links a power from libdevice."""
    return tf.function(lambda x: x**x, jit_compile=True, autograph=False)(x)


def check_devices(job: protocol.DeviceCheckJob, channel: Channel) -> None:
    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)
    tf.config.set_soft_device_placement(False)
    x = np.arange(1, 5, dtype=np.float32)
    checks = (("a plain operation", _run_operation, x), ("an XLA function", _run_xla_function, x**x))
    for name, compute, expected in checks:
        for device in job.devices:
            channel.send(protocol.Started(f"{name} on {device}"))
            with tf.device(device):
                actual = compute(tf.constant(x)).numpy()
            if not np.allclose(actual, expected, rtol=1e-3):
                raise UsageError(f"the result was {actual.tolist()}, but {expected.tolist()} was expected")
