"""Two MultiWorkerMirroredStrategy processes on loopback. Run as a module, this file is one of them."""

import json
import os
import socket
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import lossscale
from tests.support.epoch_metrics import compute_epoch_metrics
from tests.support.harness import NAN, assert_close, compute_float16_loss, compute_loss_with_gradient

SCALES = {
    "fixed": lambda: lossscale.FixedLossScale(64),
    "dynamic": lossscale.DynamicLossScale,
    "logmax": lossscale.LogMaxLossScale,
}


def wrapper(strategy, rank, scale, jit, eager):
    with strategy.scope():
        w = keras.Variable([0.0, 0.0])
        optimizer = lossscale.LossScaleOptimizer(
            keras.optimizers.SGD(1.0, global_clipnorm=1.0), scale(), jit_compile=jit
        )

    def step(g):
        strategy.run(lambda: optimizer.minimize(lambda: compute_loss_with_gradient(w, g), [w]))

    step = step if eager else tf.function(step)
    step(tf.constant([[1.0, 1.0], [1.0, NAN]][rank]))
    after_nan = [*w.numpy().tolist(), float(optimizer.loss_scale()), int(optimizer.skipped_steps)]
    step(tf.constant([[3.0, 0.0], [0.0, 4.0]][rank]))
    return after_nan + w.numpy().tolist()


def tape(strategy, rank):
    with strategy.scope():
        w, scale = keras.Variable(1.0), lossscale.DynamicLossScale(1024)

    def run_replica():
        with lossscale.LossScaleGradientTape(scale) as tape:
            loss = compute_float16_loss(w, [1.0, 256.0][rank])
        return tape.gradient(loss, w), tape.finite

    return [*map(float, tf.function(lambda: strategy.run(run_replica))()), float(scale())]


def run_worker(rank):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    results = {
        f"{name}-{jit}": wrapper(strategy, rank, scale, jit, False)
        for name, scale in SCALES.items()
        for jit in ("auto", False)
    }
    results["dynamic-eager"] = wrapper(strategy, rank, lossscale.DynamicLossScale, "auto", True)
    results["tape"] = tape(strategy, rank)
    results["loss"] = float(strategy.run(lambda: lossscale.reduce_loss([[1.0], [3.0, 3.0, 3.0]][rank])))
    results["padded"] = (
        lossscale.gather(strategy.run(lambda: tf.fill([rank + 1, 2 - rank], rank + 1)), strategy).numpy().tolist()
    )
    rows = strategy.run(lambda: tf.ragged.constant([[[1.0], []], [[2.0, 3.0]]][rank]))
    results["ragged"] = lossscale.gather(rows, strategy).to_list()
    results["metrics"] = compute_epoch_metrics(strategy)
    print(json.dumps(results))


@pytest.fixture(scope="module")
def results():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}
    workers = []
    for rank in range(2):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
        environment = {**os.environ, "TF_CONFIG": config, "CUDA_VISIBLE_DEVICES": "-1"}
        command = [sys.executable, "-m", "tests.library.test_workers", str(rank)]
        workers.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
    try:
        return [json.loads(worker.communicate(timeout=400)[0].splitlines()[-1]) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.parametrize("case", [f"{name}-{jit}" for name in SCALES for jit in ("auto", False)] + ["dynamic-eager"])
def test_nan_on_the_second_worker_only(results, case):
    for found in results:
        assert_close(found[case], [0, 0, 64 if "fixed" in case else 16384, 1, -0.6, -0.8])


def test_tape_lowers_the_scale_on_both(results):
    assert [found["tape"] for found in results] == [[1, 1, 128], [256, 1, 128]]


def test_reduce_loss_and_gather(results):
    assert [found["loss"] for found in results] == [0.25, 2.25]
    for found in results:
        assert found["padded"] == [[1, 1], [2, 0], [2, 0]]
        assert found["ragged"] == [[1], [], [2, 3]]
        np.testing.assert_equal(*found["metrics"])


if __name__ == "__main__":
    run_worker(int(sys.argv[1]))
