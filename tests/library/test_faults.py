"""Faults that users of loss scaling report. Unless a test says otherwise: w = 1, SGD at 0.1, the default scale."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import lossscale
from tests.support.harness import (
    INF,
    NAN,
    all_plans,
    assert_close,
    compute_float16_loss,
    compute_loss_with_gradient,
    dynamic,
    parametrize_harness,
    sgd,
)

everywhere = parametrize_harness(["one", "two"])
traced = parametrize_harness(["one", "two"], ["function"])


def create_problem(harness, jit="auto", inner=None, scale=lambda: "dynamic", value=1.0):
    w, optimizer = harness.create_variable(value), harness.create_wrapper(inner or sgd(), scale, jit)
    return w, optimizer, harness.create_step(optimizer, [w])


@all_plans
@parametrize_harness(["two"])
def test_nan_on_the_second_replica_only(harness, jit):
    w, optimizer, step = create_problem(harness, jit)
    step([1.0, NAN])
    assert (harness.read(w), harness.read(optimizer.dynamic_scale)) == (1, 16384)


@all_plans
@parametrize_harness(["two"])
def test_finite_gradients_whose_sum_overflows(harness, jit):
    w, optimizer, step = create_problem(harness, jit, scale=dynamic(1))
    step([3e38, 3e38])
    assert (harness.read(w), harness.read(optimizer.skipped_steps)) == (1, 1)


@all_plans
@parametrize_harness(["one"])
def test_large_finite_elements_are_not_an_overflow(harness, jit):
    w, _, step = create_problem(harness, jit, sgd(1e-30), dynamic(1), [0.0, 0.0])
    step([[3e38, 3e38]])
    assert_close(harness.read(w), [-3e8, -3e8])


@all_plans
@parametrize_harness(["one"])
def test_overflow_while_unscaling(harness, jit):
    w, optimizer = (
        harness.create_variable([1.0, 1.0]),
        harness.create_wrapper(sgd(), dynamic(0.25, min_scale=0.125), jit),
    )
    optimizer.scale_loss(1.0)
    harness.compile_step(lambda g: optimizer.apply([g], [w]))([[3e38, -3e38]])
    assert_close(harness.read(w), [1, 1])


@all_plans
@parametrize_harness(["two", "central"])
def test_clipping_sees_the_sum(harness, jit):
    w, _, step = create_problem(harness, jit, sgd(1.0, global_clipnorm=1.0), value=[0.0, 0.0])
    step([[3, 0], [0, 4]])
    assert_close(harness.read(w), [-0.6, -0.8])


@parametrize_harness(["one"], ["eager", "function", "xla"])
def test_long_run_of_nan_stops_at_the_minimum_and_warns(harness):
    w, optimizer, step = create_problem(harness)

    def run():
        for _ in range(200):
            step([NAN])
        return int(optimizer.skipped_steps)

    with pytest.warns(RuntimeWarning, match=f"at its floor.*{w.path}") as warning_records:
        assert run() == 200
    assert sum("floor" in str(warning.message) for warning in warning_records) == 1
    assert harness.read(optimizer.loss_scale()) == 1
    step([1.0])
    assert_close(harness.read(w), 0.9)


@all_plans
@traced
def test_growth_stops_at_the_maximum(harness, jit):
    w, optimizer, step = create_problem(harness, jit, scale=dynamic(increment_period=1))
    for _ in range(130):
        step(harness.place_on_last_replica(0.0))
    step(harness.place_on_last_replica(1.0))
    assert harness.read(optimizer.dynamic_scale) == 2**24
    assert_close(harness.read(w), 0.9)


@traced
def test_scale_goes_below_one_for_a_large_true_gradient(harness):
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(sgd(1e-5), dynamic(min_scale=2**-4))
    step = harness.compile_step(lambda g: optimizer.minimize(lambda: compute_float16_loss(w, g), [w]))
    for _ in range(17):
        step(harness.place_on_last_replica(1e5))
    assert (harness.read(optimizer.dynamic_scale), harness.read(optimizer.iterations)) == (0.5, 1)
    assert_close(harness.read(w), 0, atol=1e-3)


@all_plans
@everywhere
def test_skip_does_not_advance_the_schedule(harness, jit):
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([0, 1], [0.1, 0.01, 0.001])
    w, optimizer, step = create_problem(harness, jit, sgd(schedule))
    skipped = []
    for gradient in (1.0, NAN, 1.0):
        step(harness.place_on_last_replica(gradient))
        skipped.append(bool(harness.read(optimizer.last_step_skipped)))
    assert_close(harness.read(w), 0.89)
    assert (harness.read(optimizer.iterations), skipped) == (2, [False, True, False])


@parametrize_harness(["one"], ["graph"])
@pytest.mark.parametrize(
    "options", [{"gradient_accumulation_steps": 2}, {"use_ema": True, "ema_overwrite_frequency": 2}]
)
def test_periodic_updates_that_a_v1_graph_would_never_take_raise(harness, options):
    with pytest.raises(ValueError, match="never reaches"):
        create_problem(harness, inner=sgd(**options))[2]([1.0])


@all_plans
@parametrize_harness(["one", "two"], ["eager", "function", "xla"])
def test_accumulation_passes_over_a_skip(harness, jit):
    w, _, step = create_problem(harness, jit, sgd(gradient_accumulation_steps=2))
    for gradient in (1.0, NAN, 3.0):
        step(harness.place_on_last_replica(gradient))
    assert_close(harness.read(w), 0.8)


@pytest.mark.parametrize("dtype, wide", [("float16", "float32"), ("bfloat16", "float32"), ("float64", "float64")])
def test_half_precision_loss_before_the_optimizer_is_built(harness, dtype, wide):
    scaled = harness.create_wrapper(sgd()).scale_loss(tf.constant(4, dtype))
    assert (float(scaled), scaled.dtype) == (131072, wide)


def test_loss_never_scaled(harness):
    w, optimizer, _ = create_problem(harness)
    with pytest.raises(ValueError, match="scale_loss"):
        optimizer.apply_gradients([(tf.constant(1.0), w)])
    assert (harness.read(w), harness.read(optimizer.iterations), optimizer.built) == (1, 0, False)


@pytest.mark.parametrize("wrapper", [lossscale.LossScaleOptimizer, keras.optimizers.LossScaleOptimizer])
def test_wrapper_around_a_wrapper(wrapper):
    with pytest.raises(ValueError, match="unscaled twice"):
        lossscale.LossScaleOptimizer(wrapper(keras.optimizers.SGD()))


@pytest.mark.parametrize("value", [0, -1, NAN, INF, 1e39, True, "8"])
def test_bad_scale_or_period(value):
    for make in (lossscale.FixedLossScale, lossscale.DynamicLossScale, lossscale.LogMaxLossScale):
        with pytest.raises(ValueError, match="loss_scale must be"):
            make(value)
    with pytest.raises(ValueError, match="increment_period"):
        lossscale.DynamicLossScale(increment_period=value)
    for name in ("initial_scale", "dynamic_growth_steps"):
        with pytest.raises(ValueError, match=name):
            lossscale.LossScaleOptimizer(keras.optimizers.SGD(), **{name: value})


@all_plans
@everywhere
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_missing_gradient_is_untouched_and_sparse_stays_sparse(harness, jit):
    seen = {}

    class Spy(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            seen[variable.shape.rank] = isinstance(gradient, tf.IndexedSlices)
            super().update_step(gradient, variable, learning_rate)

    variables = unused, table, dense = [harness.create_variable(v) for v in (1.0, [[1.0], [1.0]], [1.0])]
    optimizer = harness.create_wrapper(lambda: Spy(0.1), jit=bool(jit))
    harness.compile_step(lambda g: optimizer.minimize(lambda: g * (tf.gather(table, [1]) + dense), variables))(
        harness.place_on_last_replica(1.0)
    )
    assert (harness.read(unused), seen) == (1, {2: True, 1: False})
    assert_close(harness.read(table), [[1], [0.9]])
    assert_close(harness.read(dense), [0.9])


@all_plans
@everywhere
@pytest.mark.parametrize("rows", [[NAN, 1.0], [3e38, 3e38]], ids=["nan_first", "sum_overflows"])
def test_sparse_duplicates(harness, jit, rows):
    table, optimizer = harness.create_variable([[1.0], [1.0]]), harness.create_wrapper(sgd(), dynamic(1), jit)
    step = harness.compile_step(lambda g: optimizer.minimize(lambda: tf.gather(table, [0, 0]) * g[:, None], [table]))
    step(harness.place_on_last_replica(rows))
    step(harness.place_on_last_replica([1.0, 2.0]))
    assert_close(harness.read(table), [[0.7], [1]])
    assert harness.read(optimizer.skipped_steps) == 1


@all_plans
@traced
def test_exclude_from_weight_decay_on_the_wrapper(harness, jit):
    kept, decayed, optimizer = (
        harness.create_variable(1.0),
        harness.create_variable(1.0),
        harness.create_wrapper(sgd(weight_decay=0.5), jit=jit),
    )
    optimizer.exclude_from_weight_decay([kept])
    harness.create_step(optimizer, [kept, decayed])(
        harness.place_on_last_replica(0.0), harness.place_on_last_replica(0.0)
    )
    assert_close([harness.read(kept), harness.read(decayed)], [1, 0.95])


@all_plans
@parametrize_harness(["one", "two"], ["eager", "function", "xla"])
def test_every_dtype_in_one_step(harness, jit):
    with harness.scope():
        variables = [
            tf.Variable(tf.ones([2], dtype))
            for dtype in ("float32", "float64", "bfloat16", "float16", "complex64", "complex128")
        ]
    optimizer = harness.create_wrapper(sgd(0.25), dynamic(1024), jit)

    def run_replica(g):
        scaled = tf.fill([2], optimizer.scale_loss(g[0]))
        gradients = [
            tf.cast(tf.complex(scaled, scaled * g[1]) if v.dtype.is_complex else scaled, v.dtype) for v in variables
        ]
        optimizer.apply(gradients, variables)

    step = harness.compile_step(run_replica)
    step(harness.place_on_last_replica([1.0, NAN]))
    assert optimizer.overflowed_variables() == ["Variable"] * 2
    step(harness.place_on_last_replica([1.0, 2.0]))
    assert [complex(harness.read(v)[0]) for v in variables] == [0.75] * 4 + [0.75 - 0.5j] * 2


@pytest.mark.parametrize("name", ["get_scaled_loss", "get_unscaled_gradients"])
def test_keras_2_methods_name_their_successors(harness, name):
    with pytest.raises(AttributeError, match=r"scale_loss.*unscale"):
        getattr(harness.create_wrapper(sgd()), name)


@all_plans
@parametrize_harness(["one"])
def test_clipping_manually(harness, jit):
    w, optimizer = harness.create_variable([0.0, 0.0]), harness.create_wrapper(sgd(1.0), jit=jit)

    def run_replica(g):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(compute_loss_with_gradient(w, g))
        clipped, _ = tf.clip_by_global_norm(optimizer.unscale(tape.gradient(loss, [w])), 1.0)
        return optimizer.apply_unscaled(zip(clipped, [w]))

    step = harness.compile_step(run_replica)
    step([[3, 4]])
    step([[3, NAN]])
    assert_close(harness.read(w), [-0.6, -0.8])
    assert harness.read(optimizer.loss_scale()) == 16384


def test_a_moving_scale_has_one_owner():
    scale = lossscale.DynamicLossScale()
    first = lossscale.LossScaleOptimizer(keras.optimizers.SGD(), scale)
    with pytest.raises(ValueError, match="already belongs to a LossScaleOptimizer"):
        lossscale.LossScaleOptimizer(keras.optimizers.SGD(), first.loss_scale)
    with pytest.raises(ValueError, match="already belongs to a LossScaleOptimizer"):
        lossscale.LossScaleGradientTape(scale)
    taped = lossscale.LossScaleGradientTape(lossscale.DynamicLossScale()).loss_scale
    with pytest.raises(ValueError, match="already belongs to a LossScaleGradientTape"):
        lossscale.LossScaleOptimizer(keras.optimizers.SGD(), taped)


@traced
def test_hysteresis_counts_overflows_that_are_not_in_a_row(harness):
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(sgd(1e-6), dynamic(1024, hysteresis=2))
    step = harness.compile_step(lambda g: optimizer.minimize(lambda: compute_float16_loss(w, g), [w]))
    for gradient in [1.0, 100.0] * 5:
        step(harness.place_on_last_replica(gradient))
    assert (harness.read(optimizer.dynamic_scale), harness.read(optimizer.skipped_steps)) == (512, 2)


@all_plans
@traced
def test_moving_average_passes_over_a_skip(harness, jit):
    w, optimizer, step = create_problem(harness, jit, sgd(use_ema=True, ema_momentum=0.5))
    for gradient in (1.0, NAN, 1.0):
        step(harness.place_on_last_replica(gradient))
    optimizer.finalize_variable_values([w])
    assert_close(harness.read(w), np.mean([0.9, 0.8]))
