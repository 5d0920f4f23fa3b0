"""No step is silently wrong by the scale: it is right, or refused before anything changes. w = 1, and SGD at 0.25."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import lossscale
from tests.support.harness import INF, assert_close, dynamic, parametrize_harness, sgd

all_modes = parametrize_harness(["one", "two"], ["eager", "function", "xla"])

NOT_SCALED = "do not come from a loss that this optimizer has scaled"
UNSCALED_TWICE = r"come from unscale\(\), and would be unscaled twice"
STILL_SCALED = "come from a scaled loss, and apply_unscaled"


def create_problem(harness, count=1, scale=None):
    return harness.create_wrapper(sgd(0.25), scale or dynamic(8, increment_period=1), False), *(
        harness.create_variable(1.0) for _ in range(count)
    )


def compute_gradients(variables, g, scale=lambda loss: loss):
    with tf.GradientTape() as tape:
        loss = scale(tf.add_n([v * g for v in variables]))
    return tape.gradient(loss, variables)


def clip_gradients(gradients):
    return [tf.clip_by_value(g, -1e6, 1e6) for g in gradients]


def discard_scaled_loss(optimizer, w, g):
    with tf.GradientTape() as tape:
        loss = w * g
        optimizer.scale_loss(loss)
    return tape.gradient(loss, [w])


def compute_with_scaling_tape(optimizer, w, g, scale=lossscale.FixedLossScale(4)):  # noqa: B008
    with lossscale.LossScaleGradientTape(scale) as tape:
        loss = w * g
    return tape.gradient(loss, [w])


# Each gives gradients, and names the method that must refuse them and its error message.
INVALID_LOOPS = {
    "never_scaled": (lambda optimizer, w, g: compute_gradients([w], g), "apply", NOT_SCALED),
    "never_scaled_and_edited": (lambda optimizer, w, g: clip_gradients(compute_gradients([w], g)), "apply", NOT_SCALED),
    "scaled_loss_discarded": (discard_scaled_loss, "apply", NOT_SCALED),
    "our_tape": (compute_with_scaling_tape, "apply", "come from a LossScaleGradientTape, and would be unscaled twice"),
    "unscaled": (
        lambda optimizer, w, g: optimizer.unscale(compute_gradients([w], g, optimizer.scale_loss)),
        "apply",
        UNSCALED_TWICE,
    ),
    "unscaled_and_clipped": (
        lambda optimizer, w, g: clip_gradients(optimizer.unscale(compute_gradients([w], g, optimizer.scale_loss))),
        "apply",
        UNSCALED_TWICE,
    ),
    "unscaled_twice": (
        lambda optimizer, w, g: optimizer.unscale(optimizer.unscale(compute_gradients([w], g, optimizer.scale_loss))),
        "unscaled",
        UNSCALED_TWICE,
    ),
    "unscaled_and_never_scaled": (
        lambda optimizer, w, g: optimizer.unscale(compute_gradients([w], g)),
        "unscaled",
        NOT_SCALED,
    ),
    "still_scaled": (lambda optimizer, w, g: compute_gradients([w], g, optimizer.scale_loss), "unscaled", STILL_SCALED),
    "still_scaled_and_clipped": (
        lambda optimizer, w, g: clip_gradients(compute_gradients([w], g, optimizer.scale_loss)),
        "unscaled",
        STILL_SCALED,
    ),
    "scaled_by_hand": (
        lambda optimizer, w, g: compute_gradients([w], g, lambda x: x * optimizer.loss_scale()),
        "unscaled",
        STILL_SCALED,
    ),
}


def apply(optimizer, method, gradients, variables):
    optimizer.apply(gradients, variables) if method == "apply" else optimizer.apply_unscaled(zip(gradients, variables))


@pytest.mark.parametrize("produce, method, message", INVALID_LOOPS.values(), ids=INVALID_LOOPS)
@all_modes
def test_an_invalid_step_raises_also_after_a_right_one(harness, produce, method, message):
    optimizer, w = create_problem(harness)
    harness.create_step(optimizer, [w])(harness.place_on_last_replica(1.0))
    before = harness.read_all([w, *optimizer.variables])
    with pytest.raises(ValueError, match=message):
        harness.compile_step(lambda g: apply(optimizer, method, produce(optimizer, w, g), [w]))(
            harness.place_on_last_replica(1.0)
        )
    assert harness.read_all([w, *optimizer.variables]) == before


@pytest.mark.parametrize("name", ["never_scaled", "unscaled_and_clipped", "still_scaled_and_clipped"])
@pytest.mark.parametrize("producer, consumer", [(True, False), (False, True), (True, True)])
def test_an_invalid_step_across_two_functions(harness, name, producer, consumer):
    (optimizer, w), (produce, method, message) = create_problem(harness), INVALID_LOOPS[name]
    first, second = lambda g: produce(optimizer, w, g), lambda gradients: apply(optimizer, method, gradients, [w])
    with pytest.raises(ValueError, match=message):
        (tf.function(second) if consumer else second)((tf.function(first) if producer else first)(tf.constant(1.0)))
    assert harness.read(w) == 1


def test_logging_the_scale_is_not_scaling(harness):
    optimizer, w = create_problem(harness)
    float(optimizer.loss_scale())
    with pytest.raises(ValueError, match=NOT_SCALED):
        optimizer.apply(clip_gradients(compute_gradients([w], 1.0)), [w])


def test_unscaled_gradients_that_went_through_numpy_or_a_variable(harness):
    (optimizer, w), total = create_problem(harness), tf.Variable(0.0)
    for edit in (lambda g: np.clip(g, -1, 1), lambda g: (total.assign_add(g), total)[1]):
        with pytest.raises(ValueError, match=UNSCALED_TWICE):
            optimizer.apply(map(edit, optimizer.unscale(compute_gradients([w], 1.0, optimizer.scale_loss))), [w])


@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
def test_a_loss_that_was_scaled_only_for_an_earlier_step_in_another_function(harness, mode):
    optimizer, w = create_problem(harness)
    step = lambda gradients: optimizer.apply(gradients, [w])  # noqa: E731
    step = step if mode == "eager" else tf.function(step, jit_compile=mode == "xla")
    step(tf.function(lambda g: compute_gradients([w], g, optimizer.scale_loss))(tf.constant(1.0)))
    plain = tf.function(lambda g: compute_gradients([w], g))(tf.constant(1.0))
    if mode == "xla":  # It cannot raise.
        step(plain)
        assert optimizer.last_step_skipped
    else:
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=NOT_SCALED):
            step(plain)
    assert harness.read_all([w, optimizer.iterations]) == [0.75, 1]


def accumulate_scaled(optimizer, w, g):
    total = 0.0
    for _ in range(2):
        (gradients,) = compute_gradients([w], g / 2, optimizer.scale_loss)
        total += gradients
        optimizer.unscale([gradients])  # To log it.
    optimizer.apply([total], [w])


def accumulate_unscaled(optimizer, w, g):
    optimizer.apply_unscaled(
        [(sum(optimizer.unscale(compute_gradients([w], g / 2, optimizer.scale_loss))[0] for _ in range(2)), w)]
    )


def read_scale_before_tape(optimizer, w, g):
    scale = optimizer.loss_scale()
    optimizer.apply(compute_gradients([w], g, lambda loss: loss * scale), [w])


def pass_scale_as_output_gradient(optimizer, w, g):
    with tf.GradientTape() as tape:
        loss = w * g
    optimizer.apply(tape.gradient(loss, [w], optimizer.loss_scale()), [w])


def scale_inside_scaling_tape(optimizer, w, g):
    with lossscale.LossScaleGradientTape(lossscale.FixedLossScale(4)) as tape:
        loss = optimizer.scale_loss(w * g)
    optimizer.apply(tape.gradient(loss, [w]), [w])


def differentiate_plain_loss(optimizer, w, g):
    optimizer.apply_unscaled(zip(discard_scaled_loss(optimizer, w, g), [w]))


VALID_LOOPS = {
    "accumulated": accumulate_scaled,
    "accumulated_unscaled": accumulate_unscaled,
    "edited": lambda optimizer, w, g: optimizer.apply(
        clip_gradients(compute_gradients([w], g, optimizer.scale_loss)), [w]
    ),
    "by_hand": lambda optimizer, w, g: optimizer.apply(
        compute_gradients([w], g, lambda loss: loss * optimizer.loss_scale()), [w]
    ),
    "by_keras_name": lambda optimizer, w, g: optimizer.apply(
        compute_gradients([w], g, lambda loss: loss * optimizer.dynamic_scale), [w]
    ),
    "read_before_the_tape": read_scale_before_tape,
    "as_output_gradients": pass_scale_as_output_gradient,
    "gradient_scaled_by_hand": lambda optimizer, w, g: optimizer.apply(
        [compute_gradients([w], g)[0] * optimizer.loss_scale()], [w]
    ),
    "divided_by_hand": lambda optimizer, w, g: optimizer.apply_unscaled(
        [(compute_gradients([w], g, optimizer.scale_loss)[0] / optimizer.loss_scale(), w)]
    ),
    "inside_our_tape": scale_inside_scaling_tape,
    "plain_loss": differentiate_plain_loss,
}


@pytest.mark.parametrize("loop", VALID_LOOPS.values(), ids=VALID_LOOPS)
@all_modes
def test_valid_loops(harness, loop):
    optimizer, w = create_problem(harness)
    step = harness.compile_step(lambda g: loop(optimizer, w, g))
    for _ in range(3):
        step(harness.place_on_last_replica(1.0))
    assert harness.read_all([w, optimizer.loss_scale()]) == [0.25, 64]


@parametrize_harness(["one"], ["eager", "function"])
def test_loss_scaled_in_a_function_inside_the_tape(harness):
    optimizer, w = create_problem(harness)
    scale = tf.function(optimizer.scale_loss)
    step = harness.compile_step(lambda g: optimizer.apply(compute_gradients([w], g, scale), [w]))
    for _ in range(3):
        step([1.0])
    assert harness.read(w) == 0.25


def test_a_fixed_scale_that_is_read_once(harness):
    optimizer, w = create_problem(harness, scale=lambda: lossscale.FixedLossScale(8))
    scale = optimizer.loss_scale()
    for _ in range(20):
        optimizer.apply(compute_gradients([w], 1.0, lambda loss: loss * scale), [w])
        float(optimizer.loss_scale())
    assert harness.read(w) == -4


@pytest.mark.parametrize("xla", [False, True])
def test_accumulating_in_variables_with_the_step_in_a_branch(harness, xla):
    (optimizer, w), total = create_problem(harness), tf.Variable(0.0)

    @tf.function(jit_compile=xla)
    def step(applies):
        total.assign_add(compute_gradients([w], 0.5, optimizer.scale_loss)[0])
        if applies:
            optimizer.apply([total], [w])
            total.assign(0.0)

    for i in range(6):
        step(tf.constant(i % 2 == 1))
    assert harness.read(w) == 0.25


@pytest.mark.parametrize("edit", [list, clip_gradients], ids=["as_they_are", "edited"])
@pytest.mark.parametrize("first", [1.0, INF], ids=["grows", "shrinks"])
@parametrize_harness(["one", "two"])
def test_one_loss_applied_in_two_calls(harness, edit, first):
    optimizer, a, b = create_problem(harness, 2)
    optimizer.build([a, b])

    def run_replica(g):
        gradients = compute_gradients([a, b], g, optimizer.scale_loss)
        done = optimizer.apply([gradients[0] * first], [a])
        with tf.control_dependencies([done] if harness.mode == "graph" else []):
            done = optimizer.apply(edit(gradients[1:]), [b])
        return done if harness.mode == "graph" else None

    harness.compile_step(run_replica)(harness.place_on_last_replica(1.0))
    assert harness.read_all([a, b]) == [0.75 if first == 1 else 1, 0.75]


@pytest.mark.parametrize("consumer", ["eager", "function", "xla"])
@parametrize_harness(["one", "two"], ["function"])
def test_gradients_made_in_one_function_and_applied_in_two_others(harness, consumer):
    if consumer == "xla" and harness.replicas > 1:
        pytest.skip("XLA around a whole step fails on several logical CPUs")
    optimizer, a, b = create_problem(harness, 2)
    optimizer.build([a, b])
    produce = tf.function(
        lambda: harness.strategy.run(lambda: compute_gradients([a, b], 1 / harness.replicas, optimizer.scale_loss))
    )

    def create_step(v):
        return lambda g: harness.strategy.run(lambda g: apply(optimizer, "apply", [g], [v]), (g,))

    steps = [create_step(a), create_step(b)]
    if consumer != "eager":
        steps = [tf.function(step, jit_compile=consumer == "xla", autograph=False) for step in steps]
    for _ in range(3):
        for step, gradients in zip(steps, produce()):
            step(gradients)
            float(optimizer.loss_scale())
    assert harness.read_all([a, b, optimizer.loss_scale()]) == [0.25, 0.25, 8 * 2**6]


def test_gradients_of_different_steps_in_one_call(harness):
    optimizer, a, b, c = create_problem(harness, 3)
    optimizer.build([a, b, c])
    old = compute_gradients([a], 1.0, optimizer.scale_loss)
    optimizer.minimize(lambda: c * 1, [c])
    optimizer.apply(old + compute_gradients([b], 1.0, optimizer.scale_loss), [a, b])
    assert harness.read_all([a, b]) == [0.75, 0.75]


class ScalingTapeModel(keras.Model):
    def __init__(self, also_scales):
        super().__init__(dtype="mixed_float16")
        self.w, self.also_scales = self.add_weight(shape=(), initializer="ones"), also_scales
        self.scale = lossscale.DynamicLossScale(8)

    def call(self, x):
        return x

    def train_step(self, data):
        with lossscale.LossScaleGradientTape(self.scale) as tape:
            loss = self.optimizer.scale_loss(self.w * 1) if self.also_scales else self.w * 1
        self.optimizer.apply_gradients(zip(clip_gradients(tape.gradient(loss, [self.w])), [self.w]))
        return {}


@pytest.mark.parametrize("eager", [False, True])
def test_our_tape_under_the_wrapper_that_keras_adds(eager):
    def fit(also_scales=False, **options):
        model = ScalingTapeModel(also_scales)
        model.compile(keras.optimizers.SGD(0.1), run_eagerly=eager, **options)
        model.fit(np.ones([1, 1]), verbose=0)
        return float(model.w.numpy())

    with pytest.raises(ValueError, match="auto_scale_loss=False"):
        fit()
    assert_close([fit(auto_scale_loss=False), fit(also_scales=True)], [0.9, 0.9])


@parametrize_harness(["one"], ["eager", "function"])
def test_values_that_overwrite_their_variable_are_not_unscaled(harness):
    optimizer, w, statistic = create_problem(harness, 2)
    statistic.overwrite_with_gradient = True

    @tf.custom_gradient
    def product(w, statistic):
        return w * statistic, lambda upstream: (upstream, tf.constant(5.0))

    def run_replica(_):
        with lossscale.LossScaleGradientTape(lossscale.FixedLossScale(8)) as ours, tf.GradientTape() as plain:
            loss = product(tf.identity(w), tf.identity(statistic))
            scaled = optimizer.scale_loss(loss)
        return ours.gradient(loss, [w, statistic]), optimizer.unscale(plain.gradient(scaled, [w, statistic]))

    assert harness.compile_step(run_replica)([0.0]) == (([1, 5], [1, 5]),)
