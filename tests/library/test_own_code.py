"""Optimizers and scales that users write, which run through their public methods alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import lossscale
from tests.support.harness import (
    NAN,
    all_plans,
    assert_close,
    compiled_and_plain,
    compute_float16_loss,
    parametrize_harness,
    sgd,
)


class HandsOn(keras.optimizers.Optimizer):
    def __init__(self, inner):
        super().__init__(learning_rate=0.0)
        self.inner = inner

    def build(self, variables):
        self.inner.build(variables)
        super().build(variables)

    def apply(self, grads, trainable_variables=None):
        self.inner.apply(grads, trainable_variables)


class HalvesItsRate(keras.optimizers.SGD):
    def apply(self, grads, trainable_variables=None):
        self.learning_rate = self.learning_rate / 2
        super().apply(grads, trainable_variables)


class Doubles(keras.optimizers.SGD):
    def apply_gradients(self, grads_and_vars):
        return super().apply_gradients([(2 * g, v) for g, v in grads_and_vars])


class Signs(keras.optimizers.Optimizer):
    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, learning_rate * tf.sign(gradient))


class OlderDoubles(tf_keras.optimizers.SGD):
    def apply_gradients(self, grads_and_vars, **options):
        return super().apply_gradients([(2 * g, v) for g, v in grads_and_vars], **options)


def patched():
    optimizer = keras.optimizers.SGD(0.1)
    optimizer.apply = lambda grads, variables: keras.optimizers.SGD.apply(optimizer, [3 * g for g in grads], variables)
    return optimizer


# Each with the weight, from 1, after one and after two steps whose gradients add up to 0.75.
OWN_OPTIMIZERS = {
    "hands_on": (lambda: HandsOn(keras.optimizers.SGD(0.1, global_clipnorm=1.0)), [0.925, 0.85]),
    "hands_on_and_clips": (lambda: HandsOn(keras.optimizers.SGD(0.1, global_clipnorm=0.5)), [0.95, 0.9]),
    "halves_its_rate": (lambda: HalvesItsRate(1.0), [0.625, 0.4375]),
    "own_apply_gradients": (lambda: Doubles(0.1), [0.85, 0.7]),
    "own_rule": (lambda: Signs(0.25), [0.75, 0.5]),
    "patched": (patched, [0.775, 0.55]),
    "tf_keras": (lambda: OlderDoubles(0.1), [0.85, 0.7]),
}


@pytest.mark.parametrize("make, expected", OWN_OPTIMIZERS.values(), ids=OWN_OPTIMIZERS)
@pytest.mark.parametrize("jit", ["compiled", "gpu_plan"], indirect=True)
@parametrize_harness(["one", "two"], ["eager", "function", "xla"])
def test_own_optimizer(harness, jit, make, expected):
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(make, jit=jit)
    step, good, seen = harness.create_step(optimizer, [w]), [0.75] if harness.replicas == 1 else [0.25, 0.5], []
    for gradients in (good, harness.place_on_last_replica(NAN), good):
        step(gradients)
        seen.append(harness.read(w))
    assert_close(seen, [expected[0], *expected])
    assert harness.read_all([optimizer.skipped_steps, optimizer.dynamic_scale]) == [1, 16384]


@pytest.mark.parametrize("make, expected", OWN_OPTIMIZERS.values(), ids=OWN_OPTIMIZERS)
def test_own_optimizer_compiled_on_request(harness, make, expected):
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(make, jit=True)
    step = harness.create_step(optimizer, [w])
    for gradient in (0.75, NAN, 0.75):
        step([gradient])
    assert_close(harness.read(w), expected[1])
    assert optimizer.plan.run == ("plain" if make is patched else "compiled")  # A closure's values may change.


class Thirds(lossscale.LossScale):
    """Only the three documented methods."""

    def initial_state(self):
        return {"scale": 81}

    def next_state(self, state, finite, peak):
        return {"scale": tf.where(finite, state["scale"], state["scale"] / 3)}

    def get_config(self):
        return {}


class WithAConstructor(Thirds):
    def __init__(self, start=81.0):
        self.start = start

    def initial_state(self):
        return {"scale": self.start}


@pytest.mark.parametrize("make_scale", [Thirds, WithAConstructor])
@compiled_and_plain
@parametrize_harness(["one", "two"], ["eager", "function"])
def test_scale_with_only_the_documented_methods(harness, jit, make_scale):
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(sgd(), make_scale, jit)
    step = harness.create_step(optimizer, [w])
    step(harness.place_on_last_replica(NAN))
    step(harness.place_on_last_replica(1.0))
    assert_close(harness.read_all([w, optimizer.loss_scale()]), [0.9, 27])
    with harness.scope():
        loaded = harness.create_wrapper(sgd(), make_scale)
        loaded.set_weights(optimizer.get_weights())
    assert (harness.read(loaded.loss_scale()), loaded.get_config()["initial_scale"]) == (27, 81)


@pytest.mark.parametrize("jit", ["compiled", "gpu_plan"], indirect=True)
@parametrize_harness(["one"], ["eager", "function"])
def test_tape_with_a_scale_of_ones_own(harness, jit):
    w, scale = harness.create_variable(1.0), Thirds()

    def run_replica(g):
        with lossscale.LossScaleGradientTape(scale) as tape:
            loss = compute_float16_loss(w, g)
        return tape.gradient(loss, w)

    assert_close(harness.compile_step(run_replica)([1024.0]), [1024], 1e-3)
    assert float(scale()) * 1024 <= 65504


@all_plans
@parametrize_harness(["one"], ["eager", "function"])
def test_tape_retries_through_recompute_grad(harness, jit):
    w, scale = harness.create_variable(1.0), lossscale.DynamicLossScale()

    def run_replica(x):
        forward = tf.recompute_grad(lambda x: 4 * tf.cast(x, tf.float16) * tf.cast(w, tf.float16))
        with lossscale.LossScaleGradientTape(scale) as tape:
            loss = tf.cast(forward(x), tf.float32)
        return tape.gradient(loss, w), tape.finite

    np.testing.assert_equal([*harness.compile_step(run_replica)([2.0])[0], float(scale())], [8, True, 4096])
