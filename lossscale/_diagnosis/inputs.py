"""A model with its batch, and how one step runs on them."""

import concurrent.futures
import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import tensorflow as tf

from lossscale import _variables
from lossscale._diagnosis import batch, isolation, step
from lossscale._diagnosis.step import Objective, StepResult, Update
from lossscale._policies import assignment, commit, tree

_Result = TypeVar("_Result")


@dataclasses.dataclass
class DiagnosisInputs:
    """What `diagnose` and `cure` work on.

    Attributes:
        data: the batch as `train_step` receives it.
        uses_train_step: whether the model's own `train_step` runs, rather than its `call` and `compute_loss`.
        optimizer: the optimizer of a step that is not the model's own.
        nonfinite_description: where the batch holds NaN or infinity, or None.
        note: why a custom `train_step` does not run, as text for the answer.
    """

    model: keras.Layer
    x: Any
    y: Any
    data: Any
    compute_loss: batch.LossFunction
    uses_train_step: bool
    optimizer: Any
    nonfinite_description: str | None
    note: str = ""

    def isolate_model(self) -> contextlib.AbstractContextManager[None]:
        return isolation.isolate_model(self.model, includes_trainable=self.uses_train_step)

    @property
    def has_call(self) -> bool:
        return type(self.model).call is not keras.Model.call

    def call_model(self, training: bool = True) -> Any:
        # As in `fit`, a model whose `call` has no such parameter is not told that it is training.
        if (
            isinstance(self.model, keras.Model)
            and "training" not in inspect.signature(type(self.model).call).parameters
        ):
            return self.model(self.x)
        return self.model(self.x, training=training)

    def run_step(self, records_gradients: bool = True) -> StepResult:
        """Runs one step without its update. Call it inside `isolate_model`."""
        if self.uses_train_step:
            return step.run_train_step(self.model, self.data)
        weights = list(map(_variables.get_tf_variable, self.model.trainable_weights))
        tape = tf.GradientTape(persistent=True)
        with tape if records_gradients else contextlib.nullcontext():
            if records_gradients:
                tape.watch(weights)
            loss = self.compute_loss(self.call_model())
        if loss is None:
            return StepResult()
        updates = [] if self.optimizer is None else [Update(self.optimizer, weights)]
        return StepResult([Objective(tape, loss, weights, self.optimizer)], updates)


def create_inputs(
    model: keras.Layer, x: Any, y: Any, loss: Any, sample_weight: Any, optimizer: Any = None
) -> DiagnosisInputs:
    """Validates the arguments, and builds `model` if it is not built. `optimizer` defaults to the model's."""
    tree.check_model(model)
    if not tf.executing_eagerly():
        raise RuntimeError("diagnose and cure read values. Call them in eager code, outside tf.function.")
    arguments = {"x": x, "y": y, "sample_weight": sample_weight}
    arguments = {name: batch.convert_to_tensors(name, value) for name, value in arguments.items()}
    inputs = DiagnosisInputs(
        model,
        arguments["x"],
        arguments["y"],
        data=keras.utils.pack_x_y_sample_weight(**arguments),
        compute_loss=batch.build_loss_function(model, loss, **arguments),
        uses_train_step=loss is None and step.has_custom_train_step(model),
        optimizer=getattr(model, "optimizer", None) if optimizer is None else optimizer,
        nonfinite_description=batch.describe_nonfinite_values(**arguments),
    )
    if loss is not None and step.has_custom_train_step(model):
        inputs.note = "\nThe model's own train_step did not run, because loss= was given."
    with commit.POLICY_LOCK:
        build_model(inputs)
    return inputs


def run_exclusively(function: Callable[[DiagnosisInputs], _Result], inputs: DiagnosisInputs) -> _Result:
    """Calls `function(inputs)` under the policy lock, and outside any strategy's scope, where no step can run."""
    global_policy = keras.config.dtype_policy()

    def call_function() -> _Result:
        keras.config.set_dtype_policy(global_policy)  # It is thread-local.
        with commit.POLICY_LOCK:
            return function(inputs)

    if not tf.distribute.has_strategy():
        return call_function()
    with concurrent.futures.ThreadPoolExecutor(1) as executor:  # A scope cannot be left, but belongs to one thread.
        return executor.submit(call_function).result()


def build_model(inputs: DiagnosisInputs) -> None:
    """Builds the layers that the step uses. An error is left for the passes, which either report it or raise it."""
    layers = tree.get_descendants(inputs.model) if inputs.uses_train_step else tree.get_paths(inputs.model)
    if all(layer.built for layer in layers):
        return
    with contextlib.suppress(Exception):
        _run_for_building(inputs)
        return
    # An operation without a 16-bit kernel would leave the layers behind it unbuilt.
    with contextlib.suppress(Exception), assignment.widen_layers(inputs.model):
        _run_for_building(inputs)


def _run_for_building(inputs: DiagnosisInputs) -> None:
    if inputs.uses_train_step:
        with inputs.isolate_model():
            step.run_train_step(inputs.model, inputs.data, is_building=True)
    else:
        with isolation.restore_variables(inputs.model):
            inputs.call_model(training=False)
