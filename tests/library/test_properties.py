"""Random settings and gradients against the plain model of the rules."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import lossscale
from tests.support import reference_scale
from tests.support.harness import INF, NAN, assert_close, compute_float16_loss

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=15)
rules = st.fixed_dictionaries(
    {
        "initial_loss_scale": st.sampled_from([1, 8, 64]),
        "increment_period": st.integers(1, 4),
        "multiplier": st.sampled_from([2, 4]),
        "backoff": st.sampled_from([0.5, 0.125]),
        "min_scale": st.sampled_from([0.25, 1]),
        "max_scale": st.sampled_from([64, 256]),
        "hysteresis": st.integers(1, 3),
    }
)
gradients = st.sampled_from([0.0, 1.0, -3.0, 512.0, 4096.0, 2.0**17])


@seeded
@given(
    rules,
    st.lists(gradients | st.sampled_from([NAN, INF]), min_size=8, max_size=30),
    st.sampled_from([False, False, "auto"]),
)
@pytest.mark.filterwarnings("ignore:The last")
def test_wrapper(rule, steps, jit):
    w, expected = keras.Variable(0.0), reference_scale.Dynamic(**rule)
    optimizer = lossscale.LossScaleOptimizer(
        keras.optimizers.SGD(0.5, 0.5), lossscale.DynamicLossScale(**rule), jit_compile=jit
    )
    weight = velocity = applied = 0
    for gradient in steps:
        optimizer.minimize(lambda: compute_float16_loss(w, gradient), [w])  # noqa: B023
        finite = abs(gradient * expected.scale) <= 65504
        if np.isfinite(gradient):  # Otherwise the loss is not finite, which leaves the scale as it is.
            expected.step(finite)
        if finite:
            velocity = 0.5 * velocity - 0.5 * gradient
            weight, applied = weight + velocity, applied + 1
        assert (float(optimizer.loss_scale()), bool(optimizer.last_step_skipped)) == (expected.scale, not finite)
    assert_close(w.numpy(), weight, atol=0.05)
    assert (int(optimizer.iterations), int(optimizer.skipped_steps)) == (applied, len(steps) - applied)


@seeded
@given(rules, st.lists(gradients, min_size=5, max_size=15))
def test_tape(rule, steps):
    w, scale, expected = tf.Variable(1.0), lossscale.DynamicLossScale(**rule), reference_scale.Dynamic(**rule)
    for gradient in steps:
        with lossscale.LossScaleGradientTape(scale) as tape:
            loss = compute_float16_loss(w, gradient)
        actual = float(tape.gradient(loss, w))
        finite = expected.tape(lambda value: abs(gradient * value) <= 65504)  # noqa: B023
        assert (actual, bool(tape.finite), float(scale())) == (gradient if finite else 0, finite, expected.scale)


def run_rule(scale, peaks, limit=65504):
    """The scale used at each step, and which steps overflowed, for gradients of the given sizes."""

    def step(carry, peak):
        finite = peak * carry[0]["scale"] <= limit
        return scale.next_state(carry[0], finite, peak), carry[0]["scale"], ~finite

    start = {name: tf.convert_to_tensor(v) for name, v in scale.state.items()}, scale(), tf.constant(False)
    _, used, overflowed = tf.function(lambda: tf.scan(step, tf.constant(peaks, tf.float32), start), autograph=False)()
    return used.numpy(), overflowed.numpy()


def test_log_max_overflows_no_more_often_than_asked_and_wastes_little_range():
    peaks = 2 ** np.random.default_rng(0).normal(-3, 1.5, 20_000)
    used, overflowed = run_rule(lossscale.LogMaxLossScale(overflow_probability=0.01), peaks)
    assert 0 < overflowed.mean() <= 0.01
    assert np.all(np.log2(used) % 1 == 0)
    assert np.median(np.log2(used)) >= np.log2(65504) + 3 - 2.33 * 1.5 - 2


def test_log_max_settles_on_the_power_of_two_below_the_limit():
    used, _ = run_rule(lossscale.LogMaxLossScale(1), [0.0] * 3 + [3.0] * 2000)
    assert (used[3], used[-1]) == (1, 2**14)


def test_log_max_learns_of_an_overflow_that_it_cannot_see():
    _, overflowed = run_rule(lossscale.LogMaxLossScale(), [1.0] * 3000, limit=100)
    assert overflowed[500:].sum() <= 4


def test_log_max_follows_a_thousandfold_drift_with_a_quarter_of_the_skips():
    peaks = 2 ** (np.linspace(0, 10, 4000) + np.random.default_rng(1).normal(0, 0.5, 4000))
    skips = [run_rule(scale, peaks)[1].sum() for scale in (lossscale.LogMaxLossScale(), lossscale.DynamicLossScale())]
    assert skips[1] >= 10
    assert skips[0] <= skips[1] / 4
