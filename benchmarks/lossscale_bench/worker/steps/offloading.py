"""Moves the variables of idle steps to host memory, for cases that fit on the GPUs only one at a time."""

from typing import Any

import tensorflow as tf

from lossscale_bench.worker.steps.case_step import Step

_MINIMUM_ELEMENT_COUNT = 2**10


def is_out_of_memory(error: Exception) -> bool:
    """A copy to a full device raises `InternalError`."""
    is_failed_copy = isinstance(error, tf.errors.InternalError) and "Dst tensor is not initialized" in str(error)
    return is_failed_copy or isinstance(error, tf.errors.ResourceExhaustedError)


def _list_large_variables(step: Step) -> list[tf.Variable]:
    variables = [*getattr(step.task.model, "variables", ()), *step.weights]
    for scaled in step.optimizers:
        variables += scaled.family.get_state_variables()
    copies = {id(copy): copy for variable in variables for copy in step.get_local_copies(variable)}
    return [copy for copy in copies.values() if (copy.shape.num_elements() or 0) >= _MINIMUM_ELEMENT_COUNT]


def _replace_buffer(variable: tf.Variable, value: Any) -> None:
    """Unlike `assign`, the raw operation takes a value of another shape."""
    with tf.device(variable.device):
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.constant(value, variable.dtype))


class StepOffloader:
    """Keeps the weights and optimizer slots of at most one step on the devices."""

    def __init__(self) -> None:
        self._resident: Step | None = None
        self._host_values: dict[Step, list[tuple[tf.Variable, Any]]] = {}

    def offload_resident(self) -> None:
        step = self._resident
        self._resident = None
        if step is None or step.case.mode == "graph":  # A session owns its variables.
            return
        self._host_values[step] = [(variable, variable.numpy()) for variable in _list_large_variables(step)]
        for variable, _ in self._host_values[step]:
            _replace_buffer(variable, [])

    def make_resident(self, step: Step) -> bool:
        """Returns whether the variables of `step` had to be copied back."""
        if step is self._resident:
            return False
        self.offload_resident()
        self._resident = step
        values = self._host_values.pop(step, [])
        for variable, value in values:
            _replace_buffer(variable, value)
        return bool(values)
