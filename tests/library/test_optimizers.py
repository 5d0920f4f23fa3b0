"""Every optimizer, wrapped on several replicas, against the same optimizer bare on one device."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import lossscale
from lossscale._step import stacks
from tests.support.harness import (
    NAN,
    Harness,
    Negated,
    assert_close,
    compiled_and_plain,
    dynamic,
    parametrize_harness,
    sgd,
)
from tests.support.optimizer_factories import KERAS, LEGACY, OTHERS, V1, K

OPTIONS = {
    "clipnorm": lambda: K.Adam(0.1, clipnorm=0.5),
    "clipvalue": lambda: K.SGD(0.1, clipvalue=0.5),
    "decay": lambda: K.AdamW(0.1, weight_decay=0.5, amsgrad=True),
    "average": lambda: K.SGD(0.1, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2),
    "accumulate": lambda: K.Adam(0.1, gradient_accumulation_steps=2, global_clipnorm=0.5),
    "schedule": lambda: K.SGD(K.schedules.ExponentialDecay(0.1, 1, 0.5), momentum=0.9, nesterov=True),
}
if hasattr(K, "MultiOptimizer"):
    OPTIONS["multi"] = lambda: K.MultiOptimizer(K.OptimizerMap(K.Adam(0.1, clipnorm=0.5), {"bias": K.SGD(0.1)}))
MORE_SLOTS = {
    "centered": lambda: K.RMSprop(0.1, momentum=0.5, centered=True),
    "shrinkage": lambda: K.Ftrl(0.1, l1_regularization_strength=0.1, l2_shrinkage_regularization_strength=0.1),
}
START = ([[1.0, 2.0], [-1.0, 0.5]], [0.5, -0.5])


def create_variables(harness, keras_3, **options):
    with harness.scope():
        make = keras.Variable if keras_3 else tf.Variable
        return [make(np.float32(value), name=name, **options) for name, value in zip(("kernel", "bias"), START)]


def assert_matches_bare(harness, make, jit, rtol=2e-5, **options):
    keras_3 = isinstance(make(), K.Optimizer)
    variables, optimizer = (
        create_variables(harness, keras_3, **options),
        harness.create_wrapper(make, dynamic(256, 2), jit),
    )
    step, random, sums = harness.create_step(optimizer, variables), np.random.default_rng(1), []
    for faulty in (True, False, False, True, False, False):
        gradients = [random.normal(size=(harness.replicas, *np.shape(value))).astype(np.float32) for value in START]
        if faulty:
            gradients[1][-1, 0] = NAN
        else:
            sums.append([g.sum(0) for g in gradients])
        step(*gradients)
    actual = harness.read_all(variables)
    assert harness.read(optimizer.skipped_steps) == 2
    harness.close()
    bare, expected = make(), create_variables(Harness(), keras_3, **options)
    for total in sums:
        bare.apply_gradients(list(zip(map(tf.constant, total), expected)))
    for value, variable in zip(actual, expected):
        assert_close(value, variable.numpy(), rtol, 2e-6)


@pytest.mark.parametrize("make", [*KERAS.values(), *OPTIONS.values()], ids=[*KERAS, *OPTIONS])
@pytest.mark.parametrize(
    "harness, jit",
    [(("function", "two"), "auto"), (("function", "two"), False), (("eager", "one"), "auto")],
    indirect=["harness"],
    ids=str,
)
def test_keras_3(harness, jit, make):
    assert_matches_bare(harness, make, jit)


@pytest.mark.parametrize(
    "make", [*KERAS.values(), *OPTIONS.values(), *MORE_SLOTS.values()], ids=[*KERAS, *OPTIONS, *MORE_SLOTS]
)
def test_many_small_variables_as_one_stack(make, monkeypatch):
    def train(optimizer):
        random = np.random.default_rng(2)
        variables = [keras.Variable(random.normal(size=size), dtype="float32") for size in (3, 2, 2, 2, 2)]
        for _ in range(3):
            optimizer.apply(
                [optimizer.scale_loss(tf.constant(random.normal(size=v.shape), tf.float32)) for v in variables],
                variables,
            )
        return np.hstack([v.numpy() for v in variables])

    updates, update = [], stacks._update_stack
    monkeypatch.setattr(stacks, "_update_stack", lambda *given: updates.append(len(given[1])) or update(*given))
    monkeypatch.setattr(tf, "__version__", "2.20.0")  # No XLA, which would take most of the time.
    assert_close(train(lossscale.LossScaleOptimizer(make())), train(make()), 2e-5, 2e-6)
    whole_variables = type(make()).__name__ in ("Adafactor", "Lamb", "Muon", "MultiOptimizer", "ScheduleFreeAdamW")
    assert updates == ([] if whole_variables else [4])


@parametrize_harness()
def test_stacks_beside_other_variables(harness):
    variables = [harness.create_variable(value) for value in (0.0, 1.0, [9.0], 2.0, 3.0)]
    step = harness.create_step(harness.create_wrapper(sgd(momentum=0.5)), variables)
    for fault in (0, NAN, 0):
        step(*(harness.place_on_last_replica(g) for g in (1.0, 2.0, [4.0], 3.0, 4.0 + fault)))
    assert_close(np.hstack(harness.read_all(variables)), [-0.25, 0.5, 8, 1.25, 2])


@pytest.mark.parametrize("make", OTHERS.values(), ids=OTHERS)
@compiled_and_plain
@parametrize_harness(["one", "two", "central"])
def test_tf_keras_and_v1(harness, jit, make):
    if harness.mode == "graph" and harness.replicas > 1 and make is OTHERS["tf_keras"]:
        with pytest.raises(ValueError, match="would lose its updates"):
            assert_matches_bare(harness, make, jit)
    elif make is OTHERS["legacy"] and isinstance(harness.strategy, tf.distribute.experimental.CentralStorageStrategy):
        assert_matches_bare(harness, lambda: LEGACY.Adam(0.1), jit)  # tf_keras itself refuses to clip there.
    else:
        assert_matches_bare(harness, make, jit)


@pytest.mark.parametrize("constraint", [keras.constraints.NonNeg(), Negated()], ids=["keras", "own"])
@parametrize_harness(["one", "two"], ["eager", "function"])
def test_constraint(harness, constraint):
    w, optimizer = harness.create_variable([0.0, 0.0]), harness.create_wrapper(sgd(1.0))
    w.constraint = constraint
    harness.create_step(optimizer, [w])(harness.place_on_last_replica([1.0, -1.0]))
    assert_close(harness.read(w), constraint(tf.constant([-1.0, 1.0])))


@compiled_and_plain
@parametrize_harness(["one", "two"], ["eager", "function", "xla"])
def test_sparse_and_dense_together(harness, jit):
    def train(harness, optimizer, rows):
        table, bias = variables = create_variables(harness, True)

        def run_replica(ids):
            with tf.GradientTape() as tape:
                loss = optimizer.scale_loss(tf.reduce_sum((tf.gather(table, tf.cast(ids, tf.int32)) + bias) ** 2))
            optimizer.apply(tape.gradient(loss, variables), variables)

        step = harness.compile_step(run_replica)
        for ids in rows:
            step(np.reshape(ids, (harness.replicas, len(ids) // harness.replicas)))
        return np.vstack(harness.read_all(variables))

    rows = [[0, 0], [1, 0, 1, 1], []][: 2 if harness.mode == "xla" else 3]
    assert_close(
        train(harness, harness.create_wrapper(lambda: K.Adam(0.1), jit=jit), rows),
        train(Harness(), K.Adam(0.1), rows),
        1e-4,
    )


@pytest.mark.parametrize("make", KERAS.values(), ids=KERAS)
@pytest.mark.parametrize("jit", ["gpu_plan"], indirect=True)
def test_every_optimizer_compiles_an_embedding_for_a_gpu(jit, make):
    def train(optimizer):
        table = keras.Variable(np.linspace(1, 2, 64).reshape(32, 2), dtype="float32", name="embeddings")
        optimizer.build([table])

        @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)], autograph=False)
        def step(rows):
            with tf.GradientTape() as tape:
                loss = optimizer.scale_loss(tf.gather(table, rows) ** 2)
            optimizer.apply(tape.gradient(loss, [table]), [table])

        for rows in ([3, 5, 5], [0, 5]):
            step(rows)
        return table.numpy()

    wrapper = lossscale.LossScaleOptimizer(make(0.1))
    assert_close(train(wrapper), train(make(0.1)), 2e-5, 2e-6)
    assert wrapper.plan.run == "compiled"


@compiled_and_plain
@parametrize_harness(["one", "two"], ["eager", "function"])
def test_overwrite_with_gradient_is_checked_but_not_unscaled(harness, jit):
    w, statistic, optimizer = (
        harness.create_variable(1.0),
        harness.create_variable(1.0),
        harness.create_wrapper(sgd(), jit=jit),
    )
    statistic.overwrite_with_gradient = True
    step = harness.compile_step(lambda g, value: optimizer.apply([optimizer.scale_loss(g), value], [w, statistic]))
    step(harness.place_on_last_replica(1.0), harness.place_on_last_replica(5.0))
    step(harness.place_on_last_replica(1.0), harness.place_on_last_replica(NAN))
    assert_close([harness.read(w), harness.read(statistic)], [0.9, 5])


@pytest.mark.parametrize("jit", ["compiled", "plain", "gpu_plan"], indirect=True)
def test_a_rate_that_is_a_variables_method(harness, jit):
    w, rate = harness.create_variable(1.0), tf.Variable(0.5)
    step = harness.create_step(harness.create_wrapper(sgd(rate.numpy), jit=jit), [w])
    step([1.0])
    rate.assign(0.25)
    step([1.0])
    assert harness.read(w) == 0.25


@pytest.mark.parametrize("late", [False, True])
def test_loss_scale_factor_is_replaced(harness, late):
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(sgd(loss_scale_factor=None if late else 8.0))
    if late:
        optimizer.inner_optimizer.loss_scale_factor = 8.0
    harness.create_step(optimizer, [w])([1.0])
    assert_close(harness.read(w), 0.9)


@pytest.mark.parametrize("make", [sgd(), lambda: V1.GradientDescentOptimizer(0.1)], ids=["keras", "v1"])
@parametrize_harness(["one", "two", "central"])
def test_global_step_counts_applied_steps(harness, make):
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(make)
    with harness.scope():
        global_step = tf.Variable(5, dtype=tf.int64, trainable=False)
    step = harness.compile_step(lambda g: optimizer.minimize(lambda: w * g, [w], global_step))
    for gradient in (1.0, NAN, 1.0):
        step(harness.place_on_last_replica(gradient))
    assert (harness.read(global_step), harness.read(optimizer.iterations)) == (7, 2)


@parametrize_harness(["one"], ["graph"])
def test_v1_program_with_a_loss_tensor(harness):
    w, g = tf.compat.v1.get_variable("w", initializer=1.0), tf.compat.v1.placeholder(tf.float32, [])
    train = lossscale.LossScaleOptimizer(V1.GradientDescentOptimizer(0.1)).minimize(w * g, [w])
    for gradient in (1.0, NAN):
        harness.fetch(train, {g: gradient})
    assert_close(harness.read(w), 0.9)


@pytest.mark.skipif("ScheduleFreeAdamW" not in KERAS, reason="this Keras has no ScheduleFreeAdamW")
@parametrize_harness(["one"], ["graph"])
def test_slots_that_a_v1_graph_would_leave_empty_raise(harness):
    with pytest.raises(ValueError, match="v1 graph never"):
        harness.create_step(harness.create_wrapper(K.ScheduleFreeAdamW), [harness.create_variable(1.0)])([1.0])


def set_max_norm(optimizer, w):
    w.constraint.max_value = 0.25


CHANGES = {
    "weight_decay": lambda optimizer, w: setattr(optimizer, "weight_decay", 0.5),
    "rate": lambda optimizer, w: setattr(optimizer, "learning_rate", 0.3),
    "schedule": lambda optimizer, w: setattr(optimizer, "learning_rate", K.schedules.ExponentialDecay(0.3, 1, 0.5)),
    "beta": lambda optimizer, w: setattr(optimizer, "beta_1", 0.1),
    "clipvalue": lambda optimizer, w: setattr(optimizer, "clipvalue", 0.01),
    "constraint": set_max_norm,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("retraced", [False, True], ids=["eager", "retraced"])
def test_setting_changed_after_the_first_step(change, retraced):
    def train(optimizer, change):
        w = keras.Variable([1.0])
        w.constraint = keras.constraints.MaxNorm(9)
        optimizer.build([w])
        for gradient in (1.0, -3.0):
            step = lambda g: optimizer.apply([optimizer.scale_loss(g)], [w])  # noqa: E731
            (tf.function(step, autograph=False) if retraced else step)(tf.constant([gradient]))
            change(optimizer, w)
        return w.numpy()

    expected = train(K.Adam(0.1), change)
    assert abs(expected - train(K.Adam(0.1), lambda *_: None)) > 1e-3
    assert_close(train(lossscale.LossScaleOptimizer(K.Adam(0.1)), change), expected)


@pytest.mark.parametrize("make", [K.SGD, LEGACY.SGD, V1.GradientDescentOptimizer], ids=["keras", "legacy", "v1"])
def test_callable_rate_is_called_on_every_eager_step(make):
    rates, w = [0.1], tf.Variable(1.0)
    optimizer = lossscale.LossScaleOptimizer(make(lambda: rates[-1]))
    for rate in (0.1, 0.2, 0.3):
        rates.append(rate)
        optimizer.minimize(lambda: w * 1, [w])
    assert_close(w.numpy(), 0.4)


@pytest.mark.parametrize(
    "make", [sgd(), LEGACY.Adam, V1.AdamOptimizer, tf_keras.optimizers.SGD], ids=["keras", "legacy", "v1", "tf_keras"]
)
def test_eager_steps_share_one_trace(make):
    table, optimizer = tf.Variable(tf.ones([9, 1])), lossscale.LossScaleOptimizer(make())
    for rows in range(1, 5):
        optimizer.minimize(lambda: tf.gather(table, tf.range(rows)), [table])  # noqa: B023
    assert len(optimizer._planner.traces) == 1


def test_a_setting_that_changes_on_every_step_stops_being_traced():
    w, optimizer, expected = keras.Variable(1.0), lossscale.LossScaleOptimizer(K.SGD(1.0)), 1.0
    for i in range(1, 13):
        optimizer.weight_decay = i / 100
        optimizer.minimize(lambda: w * 0, [w])
        expected *= 1 - i / 100
    assert_close(w.numpy(), expected)
    assert len(optimizer._planner.traces) == 8


def test_legacy_optimizer_meets_new_variables():
    a, b, optimizer = (
        tf.Variable(1.0, name="a"),
        tf.Variable(1.0, name="b"),
        lossscale.LossScaleOptimizer(LEGACY.SGD(0.1)),
    )
    optimizer.minimize(lambda: a * NAN, [a])
    optimizer.minimize(lambda: b * NAN, [b])
    assert optimizer.overflowed_variables() == ["b"]
    optimizer.minimize(lambda: a + b, [b, a])
    assert_close([a.numpy(), b.numpy()], [0.9, 0.9])
