"""Workloads and tasks that go wrong, each in its own way."""

import os
import signal
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import lossscale

MINIMIZE = lossscale.LossScaleOptimizer.minimize


def fine(*middle):
    x = np.random.default_rng(0).normal(size=(64, 2)).astype(np.float32)
    model = keras.Sequential([keras.Input([2]), *middle, keras.layers.Dense(1, dtype="float32", name="last")], name="m")
    return {
        "model": model,
        "data": x,
        "loss": lambda model, x, reduce: reduce(tf.square(model(x, training=True) - x[:, :1])),
    }


def only_when_scaled(action):
    lossscale.LossScaleOptimizer.minimize = lambda *args: action(MINIMIZE, *args)
    return fine()


def crashes():
    return only_when_scaled(lambda *_: os.kill(os.getpid(), signal.SIGKILL))


def half_step():
    return only_when_scaled(lambda minimize, self, loss, variables: minimize(self, lambda: loss() / 2, variables))


def skips():
    def sometimes_nan(minimize, self, loss, variables):
        return minimize(
            self, lambda: loss() * tf.where((self.iterations == 2) & (self.skipped_steps == 0), np.nan, 1.0), variables
        )

    return only_when_scaled(sometimes_nan)


def waits():
    """Leaves its process id in the file `pid`, and blocks while a file `block` exists."""
    Path("pid").write_text(str(os.getpid()))
    while Path("block").exists():
        time.sleep(0.1)
    return fine()


def no_data():
    return {"model": None, "loss": None}


def dropout():
    return fine(keras.layers.Dropout(0.5))


def batch_norm():
    return fine(keras.layers.BatchNormalization(name="norm"))


def diverges():
    return {**fine(), "optimizer": lambda: keras.optimizers.SGD(1e30)}


def dies_on_the_second_host():
    if '"index": 1' in os.environ.get("TF_CONFIG", ""):
        os.kill(os.getpid(), signal.SIGKILL)
    return fine()
