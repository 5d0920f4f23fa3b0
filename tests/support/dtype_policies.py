"""Sets Keras's global dtype policy for a test."""

import contextlib

import keras
import pytest


@contextlib.contextmanager
def use_policy(name):
    keras.config.set_dtype_policy(name)
    keras.utils.set_random_seed(0)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


@pytest.fixture(autouse=True)
def use_mixed_policy():
    """Applies to every test of a module that imports it."""
    with use_policy("mixed_float16"):
        yield
