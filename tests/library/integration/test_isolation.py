"""Code that a wrapper does not train is left alone."""

import gc
import inspect
import re
import sys
from pathlib import Path

import keras
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import lossscale

ROOT = Path(__file__).parents[3]
REPLACED = {
    "GradientTape.__enter__",
    "GradientTape.__exit__",
    "GradientTape.gradient",
    "LossScaleOptimizer.apply",
    "LossScaleOptimizer.scale_loss",
}


def list_replaced_callables():
    """Returns the functions and methods of TensorFlow and Keras whose code is the library's."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(("tensorflow.", "keras.src"))]
    owners = [*modules, *(value for module in modules for value in list(vars(module).values()) if type(value) is type)]
    owners += [keras.optimizers.LossScaleOptimizer, tf.Variable, *type(tf.Variable(0.0)).__mro__]
    library = str(Path(lossscale.__file__).parent)
    return {
        f"{owner.__name__}.{name}"
        for owner in {id(owner): owner for owner in owners}.values()
        for name, value in list(vars(owner).items())
        if type(value) is type(list_replaced_callables) and value.__code__.co_filename.startswith(library)
    }


@pytest.fixture(scope="module")
def optimizer():
    """A wrapper that has taken one eager step, with state, a sparse gradient and manual unscaling."""
    model = keras.Sequential([keras.Input([1]), keras.layers.Embedding(4, 2), keras.layers.BatchNormalization()])
    optimizer = lossscale.LossScaleOptimizer(keras.optimizers.Adagrad())
    with tf.GradientTape() as tape:
        loss = optimizer.scale_loss(tf.reduce_sum(model(tf.constant([[0], [1]]), training=True) ** 3))
    gradients = optimizer.unscale(tape.gradient(loss, model.trainable_weights))
    optimizer.apply_unscaled(zip(gradients, model.trainable_weights))
    gc.collect()  # Frees the wrappers of other tests that never took a step.
    return optimizer


def test_only_the_documented_callables_stay_replaced(optimizer):
    with tf.GradientTape():
        assert list_replaced_callables() == REPLACED
    manual = (ROOT / "docs/library.md").read_text()
    assert set(re.findall(r"^\| `(?:tf|keras\.optimizers)\.(\w+\.\w+)` \|", manual, re.MULTILINE)) == REPLACED


def test_no_operation_callback_outlives_a_step(optimizer):
    float(optimizer.loss_scale())
    assert context.context().op_callbacks == []


def test_unrelated_scatter_under_a_tape_runs_no_library_code(optimizer):
    table, files = tf.Variable(tf.zeros([4, 2]), trainable=False), set()
    with tf.GradientTape():
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        table.scatter_nd_add([[0]], [[1.0, 1.0]])
        sys.setprofile(None)
    assert inspect.getfile(type(table)) in files
    assert [name for name in files if name.startswith(str(Path(lossscale.__file__).parent))] == []


def test_unrelated_graph_gains_no_operation(optimizer, monkeypatch):
    def list_operation_types():
        model = keras.Sequential([keras.Input([1]), keras.layers.BatchNormalization()])

        def compute_gradients(x):
            with tf.GradientTape() as tape:
                loss = model(x, training=True)
            return tape.gradient(loss, model.trainable_weights)

        graph = tf.function(compute_gradients).get_concrete_function(tf.ones([2, 1])).graph
        return [operation.type for operation in graph.get_operations()]

    patched = list_operation_types()
    for name in ("__enter__", "__exit__", "gradient"):
        monkeypatch.setattr(tf.GradientTape, name, getattr(tf.GradientTape, name).__wrapped__)
    assert list_operation_types() == patched
