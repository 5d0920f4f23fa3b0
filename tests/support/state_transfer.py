"""The ways in which saved state reaches another model, and the optimizers to compare."""

import keras
import tensorflow as tf


def leave_unwrapped(inner):
    return inner


def wrap_in_stock(inner):
    return keras.optimizers.LossScaleOptimizer(inner, initial_scale=64.0)


def create_checkpoint(model):
    return tf.train.Checkpoint(weight=model.weights[0], optimizer=model.optimizer)


def get_values(optimizer):
    return [v.numpy() for v in optimizer.variables]


def load_by_weights_file(saved, model, directory):
    saved.save_weights(directory / "m.weights.h5")
    model.load_weights(directory / "m.weights.h5")


def load_by_keras_file(saved, model, directory):
    saved.save(directory / "m.keras")
    model.load_weights(directory / "m.keras")


def load_by_checkpoint(saved, model, directory):
    create_checkpoint(model).read(create_checkpoint(saved).write(str(directory / "c"))).expect_partial()


def load_by_lists(saved, model, directory):
    model.set_weights(saved.get_weights())
    model.optimizer.set_weights(get_values(saved.optimizer))


def load_by_dict(saved, model, directory):
    store = {}
    saved.optimizer.save_own_variables(store)
    model.set_weights(saved.get_weights())
    model.optimizer.load_own_variables(store)


TRANSFERS = [load_by_weights_file, load_by_keras_file, load_by_checkpoint, load_by_lists, load_by_dict]
