"""A user's own step, optimizers and data in `run`, and their correctness check. The steps run in this process."""

import contextlib
import dataclasses
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import lossscale
from examples import gan_model, my_training
from lossscale_bench.errors import UnsupportedError, UsageError
from lossscale_bench.worker import devices, model_tree, release, task
from lossscale_bench.worker.steps import case_step, data_feed, offloading, train_step
from lossscale_bench.worker.validation import adam_step, references
from lossscale_bench.worker.validation.expectation import WrongStepError
from tests.support.run_factory import BARE

HOST = devices.Devices("CPU", 1)
X = np.arange(10, dtype=np.float32)[:, None]
ROWS = tf.data.Dataset.from_tensor_slices(X)


def create_case(function, implementation="bare", mode="fit", **fields):
    scaling = "none" if implementation == "bare" else "dynamic"
    defaults = {"workload": f"{function.__module__}:{function.__name__}", "optimizer": "own", "loss_scaling": scaling}
    return dataclasses.replace(BARE, implementation=implementation, mode=mode, **defaults | fields)


def create_reference(case):
    return references.ReferenceFactory(HOST, None).create_reference(case)


@contextlib.contextmanager
def run_checked_step(case, reference):
    with contextlib.closing(case_step.Step(case, HOST, validation_batch=reference.validation_batch)) as step:
        step.prepare()
        reference.initialize_step(step)
        step.run(1)
        reference.check_first_step(step)
        yield step


def create_training_task():
    return my_training.task(width=32)


def test_the_users_step_and_optimizer_run_and_a_missing_scale_shows_in_adams_slots(monkeypatch):
    case = create_case(create_training_task, "lossscale_plain")
    reference = create_reference(case)
    assert (reference.validation_batch.step_count, reference.examples) == (2, 128)  # The schedule starts at 0.
    with run_checked_step(case, reference) as step:
        step.run(20)  # Past the end of the dataset.
        adam_step.check_nothing_was_skipped(step)
        model = step.task.model
        assert (type(model.optimizer.inner_optimizer), int(model.optimizer.iterations)) == (keras.optimizers.AdamW, 22)
        assert int(model.mean_loss.count) == 22  # Only its own train_step updates that.
        assert model.hidden[0].compute_dtype == "float16"
        assert references.describe_step(case, step.task).startswith("its own train_step with its own loss")
    monkeypatch.setattr(keras.optimizers.LossScaleOptimizer, "scale_loss", lambda _, loss: loss)
    unscaled = run_checked_step(create_case(create_training_task, "stock", "eager"), reference)
    with pytest.raises(WrongStepError, match=r"momentum.*scale_loss"), unscaled:
        pass


def test_both_optimizers_of_a_gan_are_wrapped_and_checked(monkeypatch):
    case = create_case(gan_model.task, "lossscale_plain", "eager")
    reference = create_reference(case)
    with run_checked_step(case, reference) as step:
        step.run(2)
        model = step.task.model
        assert step.wrappers == [model.discriminator_optimizer, model.generator_optimizer]
        assert [int(wrapper.iterations) for wrapper in step.wrappers] == [3, 3]
        assert step.wrappers[0].loss_scale is not step.wrappers[1].loss_scale
        assert not model.optimizer.built  # Keras's default, which the step never applies.
    step = case_step.Step(create_case(gan_model.task, "stock", "eager"), HOST, None, reference.validation_batch)
    monkeypatch.setitem(vars(step.task.model.generator_optimizer), "scale_loss", lambda loss: loss)
    step.prepare()
    reference.initialize_step(step)
    with pytest.raises(WrongStepError, match=r"0\.5\d* times as large.*momentum|0\.4\d* times as large.*momentum"):
        reference.check_first_step(step)


class TwoPartModel(keras.Model):
    """Its optimizers are in a tuple and on a submodel, and a cached tf.function applies them."""

    def __init__(self):
        super().__init__()
        self.first = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
        self.first.compile(keras.optimizers.SGD(0.5))
        self.second = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        self.pair = (keras.optimizers.Adam(), keras.optimizers.SGD(0.25))
        self.alias = {"second": self.pair[1]}

    def call(self, x):
        return self.first(x) + self.second(x)

    @tf.function
    def update_parts(self, x):
        for layer, optimizer in ((self.first, self.first.optimizer), (self.second, self.alias["second"])):
            with tf.GradientTape() as tape:
                loss = optimizer.scale_loss(tf.reduce_mean(tf.cast(layer(x), tf.float32)))
            optimizer.apply_gradients(zip(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights))

    def train_step(self, x):
        self.update_parts(x)
        return {}


def create_two_part_task():
    model = TwoPartModel()
    model.compile()
    return {"model": model, "data": (X, None), "batch_size": 10}


@pytest.mark.parametrize("implementation", ["stock", "lossscale_plain"])
def test_optimizers_are_found_in_containers_and_submodels(implementation):
    step = case_step.Step(create_case(create_two_part_task, implementation, "tf_function"), HOST)
    step.prepare()
    step.run(1)
    model = step.task.model
    assert [weight.item() for weight in model.get_weights()] == pytest.approx([-0.5 * 4.5, -0.25 * 4.5], rel=1e-3)
    assert model.pair[1] is model.alias["second"]
    assert type(model.pair[0]) is keras.optimizers.Adam
    for optimizer in (model.first.optimizer, model.pair[1]):
        assert isinstance(optimizer, lossscale.LossScaleOptimizer) == (implementation != "stock")
        assert type(optimizer.inner_optimizer) is keras.optimizers.SGD


@pytest.mark.parametrize(
    "update, message",
    [
        (lambda model: None, "applies no optimizer"),
        (lambda model: keras.optimizers.SGD().apply([tf.ones([1, 1])], model.weights[:1]), "not an attribute"),
    ],
)
def test_a_step_whose_optimizer_cannot_be_wrapped_is_rejected(update, message):
    loaded = case_step.load_task(create_case(create_float32_task))
    loaded.model.train_step = lambda batch: update(loaded.model)
    with pytest.raises(UsageError, match=message):
        train_step.inspect_train_step(loaded)


def create_sgd_task():
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])

    def compute_loss(model, batch, reduce):
        return reduce(tf.cast(model(batch), tf.float32))

    fields = {"batch_size": 10, "loss": compute_loss, "optimizer": lambda: keras.optimizers.SGD(0.5)}
    return {"model": model, "data": X, **fields}


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_workloads_optimizer_takes_the_steps(mode):
    case = create_case(create_sgd_task, "lossscale_plain", mode)
    with run_checked_step(case, create_reference(case)) as step:
        assert step.read(lambda: step.weights)[0].item() == pytest.approx(-0.5 * X.mean(), rel=1e-3)
        assert references.describe_step(case, step.task) == "its loss in our step, with its own SGD"


def test_a_step_that_is_skipped_for_a_nan_loss_voids_the_case():
    step = case_step.Step(create_case(create_sgd_task, "lossscale_plain", "eager"), HOST)
    step.task.loss = lambda model, batch, reduce: reduce(model(batch)) * np.nan
    step.prepare()
    step.run(1)
    with pytest.raises(WrongStepError, match="void: a step was skipped"):
        adam_step.check_nothing_was_skipped(step)


def create_float32_task():
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, dtype="float32")])
    model.compile("sgd", "mse")
    return {"model": model, "data": (X, X)}


def test_a_model_that_sets_its_own_policy_is_timed_in_the_requested_one():
    loaded = case_step.load_task(create_case(create_float32_task, policy="mixed_bfloat16"))
    assert loaded.model.layers[0].compute_dtype == "bfloat16"
    with pytest.raises(UnsupportedError, match="its own tape"):
        case_step.Step(create_case(create_float32_task, mode="eager", gradient_type="gradient_tape"), HOST)


@pytest.mark.parametrize("mode", ["eager", "tf_function", "fit"])
def test_the_fixed_scale_of_keras_is_unsupported_on_sparse_gradients(mode):
    fields = {"workload": "tests.support.token_workload:task", "optimizer": "keras_adam", "loss_scaling": "fixed"}
    step = case_step.Step(create_case(create_sgd_task, "stock", mode, **fields), HOST)
    with contextlib.closing(step), pytest.raises(UnsupportedError, match=r"fixed scale of Keras .* sparse gradients"):  # noqa: PT012
        step.prepare()
        step.run(1)


def test_lossscale_is_unsupported_on_an_older_release(monkeypatch):
    assert release.import_lossscale() is lossscale
    monkeypatch.setattr(tf, "__version__", "2.16.2")
    with pytest.raises(UnsupportedError, match=r"requires TensorFlow 2\.17 and Keras 3\.6.* TensorFlow 2\.16\.2"):
        case_step.Step(create_case(create_sgd_task, "lossscale"), HOST)


@pytest.mark.parametrize("version", ["2.14.0", "3.5.0"])
def test_several_devices_are_unsupported_only_where_keras_omits_the_all_reduce(monkeypatch, version):
    case = create_case(create_sgd_task, devices=2)
    monkeypatch.setattr(keras, "__version__", version)
    release.check_case_support(case)
    monkeypatch.setattr(keras, "__version__", "3.4.1")
    with pytest.raises(UnsupportedError, match=r"Keras 3\.4\.1 do not sum the replicas' gradients"):
        release.check_case_support(case)


def test_offloading_frees_an_idle_step_and_does_not_change_its_values():
    fields = {"workload": "dense", "size": 1, "optimizer": "keras_adam"}
    first, second, resident = (
        case_step.Step(create_case(create_sgd_task, mode="eager", **fields), HOST) for _ in range(3)
    )
    offloader = offloading.StepOffloader()
    for step in (first, second, resident):
        step.prepare()
    for step in (first, second, first):
        offloader.make_resident(step)
        step.run(1)
    resident.run(2)
    assert task.get_tf_variable(second.weights[0]).numpy().size == 0
    np.testing.assert_array_equal(first.weights[0].numpy(), resident.weights[0].numpy())


def test_only_recurrent_layers_that_cudnn_cannot_run_are_unrolled():
    loops = keras.layers.Bidirectional(keras.layers.LSTM(2, activation="relu", return_sequences=True))
    cudnn = keras.layers.SimpleRNN(2)
    cudnn.supports_jit = False  # As on a GPU for a default LSTM or GRU.
    assert len(model_tree.unroll_recurrent_loops(keras.Sequential([loops, cudnn]))) == 2
    assert (loops.forward_layer.unroll, loops.backward_layer.unroll, cudnn.unroll) == (True, True, False)


@pytest.mark.parametrize(
    "data, batch_size, replica_count, expected",
    [
        (X, 4, 1, [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1]]),
        ((X[:2].astype(np.float64),), 4, 2, [[0, 1] * 4] * 3),
        (ROWS.batch(4), None, 1, [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 2, 3]]),
        (ROWS.repeat().batch(4), None, 1, [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1]]),
        (ROWS.batch(4), 1, 2, [[0, 1], [2, 3], [4, 5]]),
    ],
)
def test_batches_are_full_and_never_end(data, batch_size, replica_count, expected):
    feed = data_feed.DataFeed(data, "m:f", batch_size)
    stream = feed.create_stream_after(feed.first_batch, 1, replica_count)
    first, *rest = (batch.numpy().ravel() for batch in itertools.islice(stream, 4))
    assert ([batch.tolist() for batch in rest], feed.batch_size * replica_count) == (expected, len(expected[0]))
    assert (first.tolist(), first.dtype) == (expected[0][: feed.batch_size] * replica_count, np.float32)


@pytest.mark.parametrize("data, message", [(tf.data.Dataset.range(3), "not batched"), (ROWS.batch(2).take(0), "empty")])
def test_an_unusable_dataset_is_rejected(data, message):
    with pytest.raises(UsageError, match=message):
        _ = data_feed.DataFeed(data, "m:f", None).first_batch
