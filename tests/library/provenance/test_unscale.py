"""Gradients that pass through the user's hands between `unscale` and the step."""

import threading

import numpy as np
import pytest
import tensorflow as tf

from tests.support.harness import (
    assert_close,
    compiled_and_plain,
    compute_float16_loss,
    dynamic,
    parametrize_harness,
    sgd,
)

EDITS = {
    "by_value": lambda gradients: [tf.clip_by_value(g, -1, 1) for g in gradients],
    "by_norm": lambda gradients: [tf.clip_by_norm(g, 1) for g in gradients],
    "by_global_norm": lambda gradients: tf.clip_by_global_norm(gradients, 1)[0],
    "zeroing": lambda gradients: [tf.where(tf.math.is_finite(g), g, 0) for g in gradients],
    "sign": lambda gradients: list(map(tf.sign, gradients)),
}
every_edit = pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)


def compute_scaled_gradients(optimizer, variables, gradient):
    with tf.GradientTape() as tape:
        loss = optimizer.scale_loss(sum(compute_float16_loss(v, gradient) for v in variables))
    return tape.gradient(loss, variables)


@every_edit
@parametrize_harness(["one"], ["eager", "function"])
def test_unscaled_gradients_given_to_apply_gradients(harness, edit):
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(sgd(), jit=False)
    step = harness.compile_step(
        lambda g: optimizer.apply(edit(optimizer.unscale(compute_scaled_gradients(optimizer, [w], g))), [w])
    )
    with pytest.raises(ValueError, match="would be unscaled twice"):
        step([1.0])
    assert harness.read(w) == 1


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("use", ["as_they_are", "copied", "clipped_by_the_true_norm"])
@parametrize_harness(["one", "two"], ["eager", "function"])
def test_unscaling_only_to_log_is_silent(harness, use):
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(sgd(), jit=False)

    def run_replica(g):
        gradients = compute_scaled_gradients(optimizer, [w], g)
        norm = tf.linalg.global_norm(optimizer.unscale(gradients))
        factor = {"copied": 1.0, "clipped_by_the_true_norm": 1 / tf.maximum(norm, 1.0)}.get(use)
        optimizer.apply(gradients if factor is None else [g * factor for g in gradients], [w])
        return norm

    assert harness.compile_step(run_replica)(harness.place_on_last_replica(1.0))[-1] == 1
    assert_close(harness.read(w), 0.9)


def assert_skips_a_hidden_overflow(harness, edit, jit):
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(sgd(), jit=jit)

    def run_replica(g):
        result = optimizer.apply_unscaled(
            zip(edit(optimizer.unscale(compute_scaled_gradients(optimizer, [w], g))), [w])
        )
        return result if harness.mode == "graph" else None

    step = harness.compile_step(run_replica)
    step(harness.place_on_last_replica(8.0))
    assert harness.read_all([w, optimizer.dynamic_scale]) == [1, 16384]
    assert optimizer.overflowed_variables() == [w.path]
    step(harness.place_on_last_replica(1.0))
    assert_close(harness.read(w), 0.9)


@compiled_and_plain
@parametrize_harness(["one", "two", "central"])
def test_an_overflow_that_clipping_hides_is_skipped(harness, jit):
    assert_skips_a_hidden_overflow(harness, EDITS["by_value"], jit)


@every_edit
def test_no_edit_hides_an_overflow(harness, edit):
    assert_skips_a_hidden_overflow(harness, edit, False)


def test_an_overflow_in_one_of_several_accumulated_batches_is_skipped(harness):
    a, b, optimizer = (
        harness.create_variable(1.0),
        harness.create_variable(1.0),
        harness.create_wrapper(sgd(), jit=False),
    )
    batches = [EDITS["by_value"](optimizer.unscale(compute_scaled_gradients(optimizer, [a, b], g))) for g in (8.0, 1.0)]
    optimizer.apply_unscaled(zip(map(tf.add_n, zip(*batches)), [a, b]))
    assert harness.read_all([a, b, optimizer.dynamic_scale]) == [1, 1, 16384]


def test_a_loss_is_unscaled_by_its_own_scale_when_another_thread_has_moved_it(harness):
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(sgd(), dynamic(8, increment_period=1))
    gradients = compute_scaled_gradients(optimizer, [w], 1.0)
    other = threading.Thread(target=lambda: optimizer.apply(compute_scaled_gradients(optimizer, [w], 2.0), [w]))
    other.start()
    other.join()
    assert harness.read(optimizer.dynamic_scale) == 16
    optimizer.apply(gradients, [w])
    assert_close(harness.read(w), 0.7)


@compiled_and_plain
def test_steps_from_two_threads(harness, jit):
    variables, optimizer = (
        [harness.create_variable(0.0), harness.create_variable(0.0)],
        harness.create_wrapper(sgd(1.0), dynamic(1, 7), jit),
    )
    optimizer.build(variables)

    def train(variable, gradient):
        for _ in range(40):
            optimizer.minimize(lambda: variable * gradient, [variable])

    threads = [threading.Thread(target=train, args=pair) for pair in zip(variables, (1.0, 2.0))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_equal(harness.read_all([*variables, optimizer.iterations]), [-40, -80, 80])
