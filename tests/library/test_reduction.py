import keras
import numpy as np
import pytest
import tensorflow as tf

from examples.short_last_batch import ExactModel, padded
from lossscale import gather, reduce_loss
from tests.support.epoch_metrics import compute_epoch_metrics
from tests.support.harness import INF, NAN, OLDEST_KERAS, assert_close, parametrize_harness, sgd


def shard(harness, batch, sizes):
    """This replica's rows of `batch`, when the replicas hold `sizes` rows."""
    index = tf.distribute.get_replica_context().replica_id_in_sync_group
    ends = tf.constant(np.cumsum([0, *sizes]), tf.int32)
    return tf.constant(batch, tf.float32)[ends[index] : ends[index + 1]]


@parametrize_harness(["two", "four"])
@pytest.mark.parametrize("weighted", [False, True])
def test_uneven_and_empty_shards_give_the_one_device_loss_and_gradient(harness, weighted):
    random, sizes, w = np.random.default_rng(0), [3, 0, 1, 2][: harness.replicas], harness.create_variable(2.0)
    x, weights = random.normal(size=(sum(sizes), 2, 3)), random.uniform(size=(sum(sizes), 2))

    def run_replica(_):
        with tf.GradientTape() as tape:
            loss = reduce_loss(w * w * shard(harness, x, sizes), shard(harness, weights, sizes) if weighted else None)
        return loss, tape.gradient(loss, w)

    mean = np.average(x, weights=np.broadcast_to(weights[..., None], x.shape) if weighted else None)
    assert_close(np.sum(harness.compile_step(run_replica)(harness.place_on_last_replica(0.0)), 0), [4 * mean, 4 * mean])


@parametrize_harness(["one", "two"])
def test_scalar_penalty_counts_once(harness):
    w, optimizer = harness.create_variable(1.0), harness.create_wrapper(sgd())

    def run_replica(x):
        def loss():
            return reduce_loss([x * w]) + reduce_loss(w * w)

        before = loss()
        with tf.control_dependencies([before] if harness.mode == "graph" else []):
            return before, optimizer.minimize(loss, [w])

    assert_close(sum(loss for loss, _ in harness.compile_step(run_replica)(harness.place_on_last_replica(0.0))), 1)
    assert_close(harness.read(w), 0.8)


@pytest.mark.parametrize(
    "losses, weights, value, gradient",
    [
        ([1.0, 2.0], [0, 0], 0, [0, 0]),
        ([1.0, INF], [1, 0], 1, [1, 0]),
        ([NAN, 3.0], [False, True], 3, [0, 1]),
        ([], None, 0, []),
    ],
)
def test_weight_0_counts_for_nothing(losses, weights, value, gradient):
    losses = tf.Variable(losses)
    with tf.GradientTape() as tape:
        loss = reduce_loss(losses, weights)
    assert (loss, list(tape.gradient(loss, losses))) == (value, gradient)


def test_denominator_for_accumulation():
    w = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        loss = reduce_loss(w * [1.0], denominator=4) + reduce_loss(w * [3.0, 3.0, 3.0], denominator=4)
    assert tape.gradient(loss, w) == 2.5


@parametrize_harness(["two"], ["function"])
def test_inside_a_branch_needs_a_denominator(harness):
    def branch(**options):
        return harness.compile_step(lambda x: tf.cond(x > 0, lambda: reduce_loss([x], **options), lambda: 0.0))

    assert sum(branch(denominator=2)([1.0, 3.0])) == 2
    with pytest.raises(RuntimeError, match="denominator"):
        branch()([1.0, 3.0])


def test_half_precision_is_summed_in_float32_and_ragged_padding_is_left_out():
    loss = reduce_loss(tf.fill([4], tf.constant(60000, tf.float16)))
    assert (loss, loss.dtype) == (60000, tf.float32)
    assert reduce_loss(tf.ragged.constant([[1.0], [2.0, 3.0]]), [2, 1]) == 1.75


@pytest.mark.parametrize("traced", [False, True])
def test_keras_mask_counts_as_weights(traced):
    def loss(x, weights=None):
        return reduce_loss(keras.layers.Masking(9.0)(x), weights)

    loss = tf.function(loss) if traced else loss
    assert loss(tf.constant([[[1.0], [9.0]]])) == 1
    assert loss(tf.constant([[[1.0], [9.0]], [[3.0], [3.0]]]), [2.0, 1.0]) == 2


@pytest.mark.parametrize("shapes", [([2], [2, 1]), ([None], [None, None]), (None, None)], ids=str)
def test_weights_with_a_further_axis_of_size_1(shapes):
    loss = tf.function(reduce_loss, [tf.TensorSpec(shape) for shape in shapes])
    assert loss([1.0, 4.0], [[2.0], [1.0]]) == reduce_loss([1.0, 4.0], [[2], [1]]) == 2
    if shapes[0] != [2]:
        with pytest.raises(tf.errors.InvalidArgumentError, match="leading axes"):
            loss([1.0, 4.0], tf.ones([2, 2]))


@parametrize_harness(["two"], ["eager", "function"])
def test_gather_joins_ragged_and_sparse_shards(harness):
    def joined():
        rows = gather(harness.strategy.run(ragged_shard), harness.strategy)
        return rows, gather(harness.strategy.run(lambda: ragged_shard().to_sparse()), harness.strategy)

    rows, sparse = tf.function(joined)() if harness.mode == "function" else joined()
    assert rows.to_list() == tf.RaggedTensor.from_sparse(sparse).to_list() == [[0], [0, 1], [0, 1, 2]]


def ragged_shard():
    index = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int32)
    return tf.ragged.range(tf.range(index + 1, 2 * index + 2))


def test_bad_input():
    with pytest.raises(ValueError, match=r"\(3,\) and \(2, 3\)"):
        reduce_loss(tf.ones([2, 3]), tf.ones([3]))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[3\] \[2 3\]"):
        tf.function(reduce_loss, [tf.TensorSpec([None, 3]), tf.TensorSpec([None])])(tf.ones([2, 3]), tf.ones([3]))
    for denominator in (0, -2, NAN):
        with pytest.raises(ValueError, match=f"above 0, got {denominator}"):
            reduce_loss([1.0], denominator=denominator)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"above 0, got\] \[0"):
        tf.function(lambda d: reduce_loss([1.0], denominator=d))(tf.constant(0))
    with pytest.raises(ValueError, match="batch axis"):
        gather(tf.constant(1.0), tf.distribute.get_strategy())


@parametrize_harness(["four"])
def test_gather_pads_nests_and_skips_empty_shards(harness):
    def run_replica():
        index = tf.distribute.get_replica_context().replica_id_in_sync_group
        shape = tf.constant([[1, 1], [0, 9], [2, 3], [1, 2]])[index]
        return {"ids": tf.fill(shape, index), "rest": (tf.fill(shape[:1], index > 0),)}

    def joined():
        return gather(harness.strategy.run(run_replica), harness.strategy, pad_value=-1)

    found = harness.fetch(tf.function(joined)() if harness.mode == "function" else joined())
    np.testing.assert_equal(found["ids"], [[0, -1, -1], [2, 2, 2], [2, 2, 2], [3, 3, -1]])
    np.testing.assert_equal(found["rest"][0], [False, True, True, True])


@parametrize_harness(["four"], ["function"])
def test_epoch_precision_and_recall(harness):
    gathered, one_device = compute_epoch_metrics(harness.strategy)
    assert gathered == one_device


@parametrize_harness(["two"], ["function"])
@pytest.mark.parametrize("rows, batch_size", [(1, 1), (3, 3), (5, 4)])
def test_fit_with_a_short_last_batch(harness, rows, batch_size):
    x, weight, losses = np.arange(1, rows + 1, dtype=np.float32)[:, None], 1.0, []
    with harness.scope():
        inputs = keras.Input([1])
        model = ExactModel(inputs, keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")(inputs))
        model.compile(harness.create_wrapper(sgd(0.01)), keras.losses.MeanSquaredError(reduction=None))
    dataset = tf.data.Dataset.from_tensor_slices((x, x * 0)).batch(batch_size)
    history = model.fit(padded(dataset, 2) if batch_size % 2 else dataset, shuffle=False, verbose=0)
    for start in range(0, rows, batch_size):
        batch = x[start : start + batch_size]
        losses += list((weight * batch) ** 2)
        weight -= 0.01 * 2 * weight * np.mean(batch**2)
    assert_close(harness.read(model.weights[0]), [[weight]])
    if not OLDEST_KERAS:  # Its Mean metric is wrong on several replicas.
        assert_close(history.history["loss"], [np.mean(losses)])
