"""Finds why a float16 model fails, cures it, and changes its dtype policy."""

from collections.abc import Callable, Iterable
from typing import Any

import keras

from lossscale._diagnosis.analysis import diagnose_step
from lossscale._diagnosis.inputs import create_inputs, run_exclusively
from lossscale._diagnosis.results import Diagnosis, LayerRange, ScaleRange
from lossscale._policies import commit, tree, weights_file
from lossscale._repair.cure import cure_model
from lossscale._repair.result import Cure

__all__ = ["Cure", "Diagnosis", "LayerRange", "ScaleRange", "cure", "diagnose", "set_policy"]

weights_file.install_entry()


def diagnose(
    model: keras.Layer,
    x: Any,
    y: Any = None,
    *,
    loss: Callable[[Any, Any], Any] | str | None = None,
    sample_weight: Any = None,
) -> Diagnosis:
    """Runs one training step in the model's policy and in float32, and reports what fails, where, and the remedy.

    It runs the model's own `train_step` if there is one. Weights, statistics, seeds, metrics, policies and optimizers
    are left unchanged, also if it raises. An unbuilt model is built. Calls from several threads run one at a time.
    Other threads may use other models meanwhile, but not this one.

    >>> big = keras.layers.Rescaling(1000, dtype="mixed_float16", name="big")
    >>> diagnosis = diagnose(keras.Sequential([keras.Input([1]), big]), [[100.0]])
    >>> diagnosis.cause, diagnosis.layer.name
    ('forward', 'big')

    Args:
        model: a Keras 3 model or layer. It is called as `fit` calls it.
        x: one batch of inputs: an array or tensor, or a list or dict of them.
        y: its targets, if it has any.
        loss: `loss(y, outputs)`, or the name of a Keras loss, to use with the model's `call` instead of its own loss
            or `train_step`. Its mean is added to `model.losses`. With no loss at all, only the forward pass is checked.
        sample_weight: the batch's weights, as in `fit`. A `loss` function must then return a loss for each example.
    """
    return run_exclusively(diagnose_step, create_inputs(model, x, y, loss, sample_weight))


def cure(
    model: keras.Layer,
    x: Any,
    y: Any = None,
    *,
    loss: Callable[[Any, Any], Any] | str | None = None,
    sample_weight: Any = None,
) -> Cure:
    """Finds every fault on one batch, and keeps as few layers in float32 as cure them, in place.

    It also resets a dynamic loss scale that the fault has lowered, or that has fallen too low for this batch. It
    changes no layer in a healthy model, if no choice of layers helps, or if it is interrupted. The change persists as
    that of `set_policy` does. Progress goes to standard error, or to the `lossscale` logger after
    `keras.config.disable_interactive_logging()`.

    >>> big = keras.layers.Rescaling(1000, dtype="mixed_float16", name="big")
    >>> result = cure(keras.Sequential([keras.Input([1]), big]), [[100.0]])
    >>> result.keep_float32, result.diagnosis.cause
    (['big'], 'none')

    Args:
        model: a Keras 3 model or layer in a mixed policy. Its own `train_step` runs if it has one.
        x: one batch of inputs: an array or tensor, or a list or dict of them.
        y: its targets, if it has any.
        loss: a loss to use instead of the model's own, as in `diagnose`.
        sample_weight: the batch's weights, as in `fit`.
    """
    return run_exclusively(cure_model, create_inputs(model, x, y, loss, sample_weight))


def set_policy(model: keras.Layer, policy: str, *, keep_float32: Iterable[str | type[keras.Layer]] = ()) -> None:
    """Changes the dtype policy of a built model in place, and keeps its weights.

    The change survives saving, loading, exporting and cloning, also for sublayers and in the models that contain this
    one. Import `lossscale` before loading such a model. In a model that is already mixed, float32 layers stay in
    float32. Every `tf.function` that has captured the model's variables is traced again on its next call.

    >>> model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1), keras.layers.Dense(1, name="head")])
    >>> set_policy(model, "mixed_float16", keep_float32=["head"])
    >>> [layer.compute_dtype for layer in model.layers]
    ['float16', 'float32']

    Args:
        model: a Keras 3 model or layer whose variables are float32.
        policy: "float32", "mixed_float16" or "mixed_bfloat16".
        keep_float32: the layers that compute in float32, with their sublayers. A name selects every layer of that
            name at any depth, and a class or its name every layer of that class. A path such as "block_2/attention"
            selects one, and a pattern such as "*/attention" all that match. In a path, "Dense#0" is the first `Dense`
            at that level. End an entry with "/." to exclude the sublayers.
    """
    tree.check_model(model)
    if policy not in ("float32", "mixed_float16", "mixed_bfloat16"):
        raise ValueError(f'policy must be "float32", "mixed_float16" or "mixed_bfloat16", got {policy!r}.')
    with commit.POLICY_LOCK:
        commit.set_policy(model, policy, [keep_float32] if isinstance(keep_float32, str | type) else keep_float32)
