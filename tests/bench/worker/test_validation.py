"""The correctness check passes correct steps, however they were rounded, and fails wrong ones."""

import dataclasses
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from lossscale_bench.worker import task
from lossscale_bench.worker.steps import case_step, optimizers
from lossscale_bench.worker.validation import adam_step
from lossscale_bench.worker.validation.expectation import WrongStepError, compute_norm
from tests.support.run_factory import BARE

layers = keras.layers
MODELS = ["create_deep_classifier", "create_classifier", "create_dropout_classifier", "create_float16_classifier"]


def create_classifier(hidden_layers=None):
    random = np.random.default_rng(0)
    data = random.normal(size=(16, 32)).astype(np.float32), random.integers(300, size=16)

    def compute_loss(model, batch, reduce):
        logits = tf.cast(model(batch[0], training=True), tf.float32)
        return reduce(tf.nn.sparse_softmax_cross_entropy_with_logits(batch[1], logits))

    model = keras.Sequential([keras.Input([32]), *(hidden_layers or [layers.Dense(32, "tanh")]), layers.Dense(300)])
    return {"model": model, "data": data, "loss": compute_loss, "batch_size": 16}


def create_normalized_layers(block_count, width):
    """Each batch normalization of a new network amplifies a small difference, as in ResNet-50."""
    blocks = [(layers.Dense(width), layers.BatchNormalization(), layers.ReLU()) for _ in range(block_count)]
    return [layer for block in blocks for layer in block]


def create_deep_classifier():
    return create_classifier(create_normalized_layers(24, 32))


def create_dropout_classifier():
    return create_classifier([layers.Dense(32, "tanh"), layers.Dropout(0.3)])


def create_float16_classifier():
    return create_classifier([layers.Dense(32, "tanh"), layers.Lambda(lambda x: x * tf.constant(2, tf.float16))])


def create_chaotic_regressor():
    """With its narrow head, rounding changes the norm of every gradient by 10% or more."""
    random = np.random.default_rng(0)
    model = keras.Sequential([keras.Input([16]), *create_normalized_layers(28, 16), layers.Dense(1)])

    def compute_loss(model, batch, reduce):
        return reduce(tf.square(tf.cast(model(batch[0], training=True), tf.float32) - batch[1]))

    data = random.normal(size=(64, 16)).astype(np.float32), random.normal(size=(64, 1)).astype(np.float32)
    return {"model": model, "data": data, "loss": compute_loss, "batch_size": 64}


def create_case(name, **fields):
    return dataclasses.replace(BARE, workload=f"{__name__}:{name}", **fields)


def compute_gradients(loaded, scale=1.0, batch=None):
    batch = batch or tf.nest.map_structure(tf.constant, loaded.data)
    gradients = optimizers.compute_gradients(
        lambda: scale * loaded.loss(loaded.model, batch, task.compute_local_mean), loaded.variables
    )
    return [gradient / scale for gradient in gradients]


@functools.cache
def create_reference(name, replica_count=1):
    """Returns the reference, and correct gradients that it has not seen: each scale rounds differently."""
    case = create_case(name, devices=replica_count)
    reference = adam_step.AdamReference(case)
    loaded = case_step.load_task(case)
    samples = [compute_gradients(loaded, scale) for scale in (1.0, 3.0, 5.0)]
    return reference, [[gradient.numpy() * replica_count for gradient in sample] for sample in samples]


def check_adam_step(reference, gradients, frozen_index=None):
    """Checks Adam's first step on `gradients`, computed by the formula of the paper."""
    weights = [
        weight if index == frozen_index else weight - 1e-3 * gradient / (np.abs(gradient) + 3.2e-6)
        for index, (weight, gradient) in enumerate(zip(reference.weights, gradients))
    ]
    reference.check([0.1 * gradient for gradient in gradients], weights)


@pytest.mark.parametrize("name", MODELS)
def test_correct_steps_pass(name):
    reference, samples = create_reference(name)
    for gradients in samples:
        check_adam_step(reference, gradients)


def test_a_more_precise_step_passes_although_it_is_far_from_the_float16_one():
    reference, (rounded, *_) = create_reference("create_deep_classifier")
    loaded = case_step.load_task(create_case("create_deep_classifier", policy="float32"))
    batch = tf.constant(loaded.data[0].astype(np.float16), tf.float32), tf.constant(loaded.data[1])
    precise = [gradient.numpy() for gradient in compute_gradients(loaded, batch=batch)]
    assert compute_norm(precise[0] - rounded[0]) > 0.4 * compute_norm(rounded[0])
    check_adam_step(reference, precise)


def test_in_a_chaotic_model_every_rounding_passes_and_every_factor_of_2_fails():
    case = create_case("create_chaotic_regressor")
    reference = adam_step.AdamReference(case)
    loaded = case_step.load_task(case)
    compute = tf.function(lambda: compute_gradients(loaded), autograph=False)
    norms = []
    for seed in range(100, 140):
        for variable, value in zip(loaded.variables, adam_step.jitter_weights(reference.weights, case, seed)):
            variable.assign(value)
        gradients = [gradient.numpy() for gradient in compute()]
        norms.append(compute_norm(np.concatenate([gradient.ravel() for gradient in gradients])))
        check_adam_step(reference, gradients)
        for factor in (0.5, 2.0, -1.0):
            with pytest.raises(WrongStepError, match="another gradient"):
                check_adam_step(reference, [gradient * factor for gradient in gradients])
    assert max(norms) > 2 * min(norms)  # So the total norm cannot detect the factor.


@pytest.mark.parametrize("factor", [0.5, 2.0, -1.0, np.nan])
@pytest.mark.parametrize("name", MODELS)
def test_a_wrong_factor_fails(name, factor):
    reference, (gradients, *_) = create_reference(name)
    with pytest.raises(WrongStepError, match="another gradient"):
        check_adam_step(reference, [gradient * factor for gradient in gradients])


@pytest.mark.parametrize("name", MODELS)
def test_a_skipped_variable_fails(name):
    reference, (gradients, *_) = create_reference(name)
    for index in range(len(gradients)):
        if name == "create_deep_classifier" and index % 4 == 1:
            continue  # The gradient of a bias before batch normalization is only rounding error.
        with pytest.raises(WrongStepError, match="no gradient for"):
            check_adam_step(reference, [*gradients[:index], np.zeros_like(gradients[index]), *gradients[index + 1 :]])
        with pytest.raises(WrongStepError, match="moved by 0,"):
            check_adam_step(reference, gradients, frozen_index=index)


@pytest.mark.parametrize(
    "name, replica_count",
    [("create_classifier", 2), ("create_dropout_classifier", 2), ("create_classifier", 16)],
)
def test_a_missing_replica_fails(name, replica_count):
    reference, (gradients, *_) = create_reference(name, replica_count)
    check_adam_step(reference, gradients)
    with pytest.raises(WrongStepError, match="times as large"):
        check_adam_step(reference, [gradient * (replica_count - 1) / replica_count for gradient in gradients])


def test_a_factor_in_one_small_variable_fails():
    reference, (gradients, *_) = create_reference("create_classifier")
    with pytest.raises(WrongStepError, match=r"another gradient for .*bias"):
        check_adam_step(reference, [gradients[0], gradients[1] / 2, *gradients[2:]])
