"""Finds the origin of a gradient that has no mark: from its graph, or from its variable's backward passes."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from lossscale import _gradients, _private, _variables
from lossscale._gradients import Gradient
from lossscale._provenance import marks
from lossscale._provenance.origin import UNKNOWN, Origin, Scaling, carries_origin, merge_origins, propagate_origin
from lossscale._variables import Variable


class _GraphWalk:
    """Evaluates `propagate_origin` over the operations that traced tensors depend on."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self._variables = variables
        self._origins: dict[int, Origin | None] = {}
        self._captures: dict[tf.Graph, dict[int, tf.Tensor]] = {}
        self._weight_handles: set[int] | None = None

    def find_origin(self, root: tf.Tensor) -> Origin | None:
        stack: list[tuple[tf.Tensor, list[tf.Tensor] | None]] = [(root, None)]
        while stack:
            tensor, inputs = stack.pop()
            if inputs is not None:
                self._origins[id(tensor)] = self._combine_inputs(tensor, inputs)
            elif id(tensor) not in self._origins:
                origin = marks.get_origin(tensor)
                self._origins[id(tensor)] = origin  # Also ends a cycle through a variable.
                if origin is None and tf.is_symbolic_tensor(tensor) and carries_origin(tensor):
                    inputs = self._get_inputs(tensor)
                    stack += [(tensor, inputs), *((value, None) for value in inputs)]
        return self._origins[id(root)]

    def _get_capture(self, tensor: tf.Tensor) -> tf.Tensor | None:
        if tensor.graph not in self._captures:
            self._captures[tensor.graph] = _private.graphs.get_external_captures(tensor.graph)
        return self._captures[tensor.graph].get(id(tensor))

    def _is_weight(self, handle: tf.Tensor) -> bool:
        if self._weight_handles is None:
            copies = [copy for variable in self._variables for copy in _variables.get_copies(variable)]
            self._weight_handles = {id(getattr(copy, "handle", None)) for copy in copies}
        return id(handle) in self._weight_handles or id(self._get_capture(handle)) in self._weight_handles

    def _get_inputs(self, tensor: tf.Tensor) -> list[tf.Tensor]:
        if tensor.dtype == tf.resource:
            return [] if self._is_weight(tensor) else _private.graphs.get_assigned_values(tensor.consumers())
        captured = None if tensor.op.inputs else self._get_capture(tensor)
        return list(tensor.op.inputs) if captured is None else [captured]

    def _combine_inputs(self, tensor: tf.Tensor, inputs: list[tf.Tensor]) -> Origin | None:
        origins = [self._origins[id(value)] for value in inputs]
        if tensor.dtype == tf.resource:
            if self._is_weight(tensor):
                return None
            assigned = [origin for origin in origins if origin is not None]
            return merge_origins([*assigned, UNKNOWN], is_sum=False).replace(is_complete=False)
        if tensor.op.type == "Placeholder" and not inputs:
            return UNKNOWN
        return propagate_origin(tensor.op.type, origins)


def resolve_origins(
    gradients: Sequence[Gradient],
    variables: Sequence[Variable],
    weights: Sequence[Variable],
    unscale_serial: int | None,
) -> list[Origin]:
    """Returns the origin of each gradient, or `UNKNOWN`.

    Args:
        gradients: the gradients, or None where one is missing.
        variables: their variables, or nothing if those are not known.
        weights: the trained variables, whose values are no gradients.
        unscale_serial: the serial of the first result of an eager `unscale` since the last step.
    """
    walk = _GraphWalk(weights)
    guesses: dict[Origin, Origin] = {}
    origins = []
    for index, gradient in enumerate(gradients):
        tensor = _gradients.get_values(gradient)
        origin = UNKNOWN if gradient is None else marks.get_origin(tensor) or walk.find_origin(tensor)
        if origin is None or (gradient is not None and origin.scaling is Scaling.UNKNOWN and not origin.recordings):
            is_eager = not tf.is_symbolic_tensor(tensor)
            serial = _private.tensorflow.get_serial(tensor) if is_eager else None
            backward_pass = _choose_backward_pass(variables[index], serial) if variables else None
            if unscale_serial is not None and serial is not None and serial > unscale_serial:
                origin = Origin(Scaling.UNSCALED, is_complete=False)  # It has passed through NumPy since.
            elif backward_pass is None:
                origin = UNKNOWN
            else:
                if backward_pass not in guesses:
                    guesses[backward_pass] = _guess_origin(backward_pass, variables, walk)
                origin = guesses[backward_pass]
        origins.append(origin)
    return origins


def _choose_backward_pass(variable: Variable, serial: int | None) -> Origin | None:
    """Returns the latest backward pass for `variable` that is older than the tensor with `serial`."""
    passes = marks.get_backward_passes(variable)
    older = [origin for origin in passes if serial is None or origin.serial <= serial]
    return older[-1] if older else None


def _guess_origin(backward_pass: Origin, variables: Sequence[Variable], walk: _GraphWalk) -> Origin:
    recording = backward_pass.recordings[0]
    if recording.graph is None and tf.executing_eagerly():
        return backward_pass.replace(is_complete=False)
    if recording.graph is None:  # This describes only the call that is traced.
        return (marks.thread_state.argument_origin or backward_pass).drop_tensors()
    # Gradients leave a function as its results, or through variables.
    graph = recording.graph
    exits = [*getattr(graph, "outputs", ()), *_private.graphs.get_assigned_values(graph.get_operations())]
    origins = [walk.find_origin(tensor) for tensor in _filter_by_shape(exits, variables)]
    gradients = [o for o in origins if o and o.scaling not in (Scaling.UNKNOWN, Scaling.SCALED_LOSS, Scaling.SCALE)]
    if gradients:
        return merge_origins(gradients, is_sum=False).drop_tensors()
    if backward_pass.scaling is Scaling.NOT_SCALED:
        return UNKNOWN
    # `tf.vectorized_map` replaces the operations that carry the marks.
    return Origin(Scaling.UNSCALED, is_complete=False) if recording.was_unscaled else backward_pass.drop_tensors()


def _filter_by_shape(tensors: Iterable[Any], variables: Iterable[Variable]) -> list[tf.Tensor]:
    shapes = {tuple(variable.shape) for variable in variables}
    return [t for t in tensors if isinstance(t, tf.Tensor) and t.shape.rank is not None and tuple(t.shape) in shapes]
