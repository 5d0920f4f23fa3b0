"""Finite gradients that would overflow inside the optimizer."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.support.harness import all_plans, assert_close, dynamic, parametrize_harness, sgd
from tests.support.optimizer_factories import KERAS, OTHERS

K = keras.optimizers


def assert_survives(harness, optimizer, w, gradients):
    step = harness.create_step(optimizer, [w])
    for gradient in gradients:
        step(harness.place_on_last_replica(np.full(w.shape, gradient)))
        assert all(np.isfinite(value).all() for value in harness.read_all([w, *optimizer.variables]))
    skipped = harness.read(optimizer.skipped_steps)
    step(harness.place_on_last_replica(np.ones(w.shape)))
    assert harness.read(optimizer.skipped_steps) == skipped
    return step


@all_plans
@parametrize_harness(["one", "two"])
def test_adam_with_a_gradient_whose_square_overflows(harness, jit):
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(lambda: K.Adam(0.1), dynamic(2), jit)
    assert_survives(harness, optimizer, w, [2e19])
    assert_close(harness.read(w), 0.9, 1e-4)


@all_plans
@parametrize_harness(["one", "two"])
def test_float16_variable_whose_norm_overflows(harness, jit):
    w, optimizer = (
        harness.create_variable(1.0, dtype="float16"),
        harness.create_wrapper(sgd(global_clipnorm=1.0), dynamic(2), jit),
    )
    assert_survives(harness, optimizer, w, [300.0])
    assert harness.read(w) <= 0.901  # Where XLA keeps the square in float32, the first step is taken too.


MORE = {
    "momentum": lambda: K.SGD(10.0, momentum=0.9),
    "clipnorm": lambda: K.SGD(0.1, clipnorm=1.0),
    "global_clipnorm": lambda: K.Adam(0.1, global_clipnorm=1.0),
    "accumulate": lambda: K.SGD(0.1, gradient_accumulation_steps=3),
    "legacy_momentum": lambda: tf_keras.optimizers.legacy.SGD(10.0, momentum=0.9),
}


@pytest.mark.parametrize("make", [*KERAS.values(), *OTHERS.values(), *MORE.values()], ids=[*KERAS, *OTHERS, *MORE])
def test_every_optimizer_at_every_size(harness, make):
    sizes = [size for size in (3e38, -3e38, 1e30, 2e19, 1.8e19, 1e17) for _ in range(3)]
    assert_survives(
        harness, harness.create_wrapper(make, dynamic(1), False), harness.create_variable(np.ones([2, 2])), sizes
    )


@pytest.mark.parametrize("make", [lambda: K.Adam(0.1, epsilon=1e-3), lambda: K.SGD(0.5, 0.9)], ids=["adam", "momentum"])
@pytest.mark.parametrize("jit", ["plain", "gpu_plan"], indirect=True)
def test_float16_slots_at_every_size(harness, jit, make):
    w, optimizer = harness.create_variable([1.0, 1.0], dtype="float16"), harness.create_wrapper(make, dynamic(1), jit)
    step = harness.create_step(optimizer, [w])
    for gradient in (300, 6e4, 6e4, 6e4, -6e4, 1):
        step([[gradient, 1]])
        assert all(np.isfinite(value).all() for value in harness.read_all([w, *optimizer.variables]))
    assert 0 < harness.read(optimizer.skipped_steps) < 6


@all_plans
@parametrize_harness(["one"], ["function", "xla"])
def test_a_value_that_is_finite_only_in_float32(harness, jit):
    """XLA may drop a cast to float16 and back, so the check can meet a value that the variable cannot hold."""
    w, optimizer = harness.create_variable(1.0, dtype="float16"), harness.create_wrapper(sgd(1.0), dynamic(1), jit)
    harness.compile_step(lambda g: optimizer.apply_unscaled([(tf.cast(g, tf.float16), w)]))([1e5])
    assert harness.read_all([w, optimizer.skipped_steps]) == [1, 1]
