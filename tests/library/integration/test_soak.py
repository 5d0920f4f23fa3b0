import gc

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

from tests.support.harness import INF, NAN, assert_close, dynamic, parametrize_harness


@pytest.mark.parametrize("jit", ["compiled", "gpu_plan"], indirect=True)
@parametrize_harness(["two"], ["function"])
def test_ten_thousand_steps_with_random_faults(harness, jit, record_property):
    random, steps = np.random.default_rng(0), 10_000
    gradients = random.normal(size=(steps, 2, 8)).astype(np.float32)
    faulty = random.uniform(size=steps) < 0.05
    for i in np.flatnonzero(faulty):
        gradients[i, random.integers(2), random.integers(8)] = random.choice([NAN, INF, -INF])
    w, optimizer = (
        harness.create_variable(np.ones(8)),
        harness.create_wrapper(keras.optimizers.Adam, dynamic(increment_period=10)),
    )
    step, memory = harness.create_step(optimizer, [w]), []
    for i, gradient in enumerate(gradients, 1):
        step(gradient)
        if i % 1000 == 0:
            assert all(np.isfinite(harness.read(v)).all() for v in [w, *optimizer.variables])  # And equal on both.
            gc.collect()
            memory.append((len(gc.get_objects()), psutil.Process().memory_info().rss))
        if i == 1:
            traces = step.function.experimental_get_tracing_count()
    expected, bare = keras.Variable(np.ones(8, np.float32)), keras.optimizers.Adam()
    bare.build([expected])
    bare_step = tf.function(lambda g: bare.apply([g], [expected]))
    for gradient in gradients[~faulty]:
        bare_step(tf.constant(gradient.sum(0)))
    assert_close(harness.read(w), expected.numpy(), 1e-4)
    assert (harness.read(optimizer.skipped_steps), step.function.experimental_get_tracing_count()) == (
        faulty.sum(),
        traces,
    )
    assert memory[-1][0] - memory[1][0] < 1000  # Python objects: a leak of one a step would be 8000.
    assert memory[-1][1] - memory[1][1] < 8 * 2**20  # Resident bytes: a leak of a kilobyte a step.
    record_property("resident_bytes", [rss for _, rss in memory])
    record_property("weight_error", float(np.abs(harness.read(w) - expected.numpy()).max()))
