"""Training that test_gpu.py runs in a process of its own, on whatever devices that has."""

import keras
import numpy as np
import tensorflow as tf

import lossscale


def _through_float16(w, gradient):
    return tf.cast(tf.cast(w, tf.float16), tf.float32) * gradient


def run_overflowing_steps(strategy, jit, xla):
    """Three steps whose gradient, on the last replica alone, is NaN, too large for the scale, and 1."""
    with strategy.scope():
        w, scale = keras.Variable(np.ones(4096, np.float32)), lossscale.DynamicLossScale()
        optimizer = lossscale.LossScaleOptimizer(keras.optimizers.SGD(0.1), jit_compile=jit)
        optimizer.build([w])

    def on_replica(g):
        optimizer.minimize(lambda: _through_float16(w, g), [w])
        with lossscale.LossScaleGradientTape(scale) as tape:
            loss = _through_float16(w, g)
        return tape.gradient(loss, w), tape.finite

    inner = tf.function(on_replica, jit_compile=True) if xla else on_replica
    step = tf.function(lambda g: strategy.experimental_local_results(strategy.run(inner, (g,))))

    def on_the_last(g):
        return strategy.experimental_distribute_values_from_function(
            lambda at: tf.constant(g if at.replica_id_in_sync_group == at.num_replicas_in_sync - 1 else 0.0)
        )

    finite = [bool(step(on_the_last(g))[0][1]) for g in (float("nan"), 8.0, 1.0)]
    copies = strategy.experimental_local_results(w.value)
    return {
        "devices": [copy.device.partition("device:")[2] for copy in copies],
        "finite": finite,
        "weights": [float(bound(copy.numpy())) for copy in copies for bound in (np.min, np.max)],
        "scales": [float(optimizer.loss_scale()), float(scale())],
    }


def fit_an_embedding(epochs):
    model = keras.Sequential(
        [keras.Input([1], dtype="int32"), keras.layers.Embedding(9, 4), keras.layers.Dense(1, dtype="mixed_float16")]
    )
    model.compile(lossscale.LossScaleOptimizer(keras.optimizers.Adam(0.05)), "mse")
    history = model.fit(np.arange(8)[:, None] % 4, np.ones([8, 1, 1]), epochs=epochs, verbose=0).history
    return {"losses": history["loss"], "compiled": bool(model.jit_compile)}


def get_embedding_plan(rule, deterministic):
    """The plan of a step that runs, in a function that is not compiled."""
    if deterministic:
        tf.config.experimental.enable_op_determinism()
    table, optimizer = keras.Variable(tf.ones([32000, 8])), lossscale.LossScaleOptimizer(keras.optimizers.get(rule))
    step = tf.function(lambda rows: optimizer.minimize(lambda: tf.gather(table, rows) ** 2, [table]), autograph=False)
    step(tf.range(512))
    tf.test.experimental.sync_devices()
    return optimizer.plan.run


def get_sgd_and_tape_plan():
    w, scale = keras.Variable(tf.ones([8])), lossscale.DynamicLossScale()
    optimizer = lossscale.LossScaleOptimizer(keras.optimizers.SGD())

    def step():
        optimizer.minimize(lambda: w * w, [w])
        with lossscale.LossScaleGradientTape(scale) as tape:
            loss = w * w
        return tape.gradient(loss, w)

    for run in (step, tf.function(step, autograph=False)):
        run()
        tf.test.experimental.sync_devices()
    return str(optimizer.plan)


def run_all_checks(epochs):
    """None where TensorFlow sees no GPU."""
    if not tf.config.list_physical_devices("GPU"):
        return None
    strategy = tf.distribute.MirroredStrategy()
    ways = [("auto", False), ("auto", True), (False, False)]
    return {
        "computes": float(tf.reduce_sum(tf.constant([2.0, 4.0]) * 2)) == 12,
        "overflows": [run_overflowing_steps(strategy, *way) for way in ways],
        "fit": fit_an_embedding(epochs),
    }
