"""Checks that a case takes the correct Adam step. A wrong or skipped step could be faster."""

import contextlib
import dataclasses
import gc
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from lossscale_bench.cases import POLICIES, REFERENCE_POLICY, SCALE, Case
from lossscale_bench.worker import task
from lossscale_bench.worker.steps import case_step, optimizers
from lossscale_bench.worker.steps.optimizers import BETA_1, BETA_2, EPSILON, LEARNING_RATE
from lossscale_bench.worker.validation import expectation
from lossscale_bench.worker.validation.expectation import TOLERANCE, Arrays, Expectation, WrongStepError, compute_norm

# TensorFloat-32, the default for float32 products on GPUs since Ampere, has the precision of float16.
_TF32_SPACING = 2.0**-10


def jitter_weights(weights: Arrays, case: Case, seed: int = 0) -> Arrays:
    """Perturbs `weights` by up to half the spacing of the case's numbers, so that many round the other way."""
    spacing = POLICIES[case.policy].spacing
    if case.device_type == "GPU":
        spacing = max(spacing, _TF32_SPACING)
    random = np.random.default_rng(seed)
    return [
        np.asarray(weight * (1 + spacing * (random.random(weight.shape, np.float32) - 0.5)), weight.dtype)
        for weight in weights
    ]


def _run_backward_pass(loaded: task.Task, batch: Any) -> list[Any]:
    return optimizers.compute_gradients(
        lambda: loaded.loss(loaded.model, batch, task.compute_local_mean), loaded.variables
    )


class AdamReference:
    """The workload's gradient from a plain tape on one device, and Adam's update rule in NumPy."""

    validation_batch = case_step.ValidationBatch(step_count=1)

    def __init__(self, case: Case, loaded: task.Task | None = None) -> None:
        loaded = loaded or case_step.load_task(case)
        self.examples = loaded.batch_size * case.devices if loaded.example_count else None
        self.weights = [variable.numpy() for variable in loaded.variables]
        self._names = [task.get_variable_path(variable) for variable in loaded.variables]
        # The variables whose update need not follow Adam's rule alone.
        self._irregular = {index for index, each in enumerate(loaded.variables) if each.constraint is not None}

        # With no scale, this loses at least as much to underflow as any case does.
        rounded = self._compute_gradients(loaded, jitter_weights(self.weights, case))
        exact, repeated = self._compute_exact_gradients(case, loaded)
        self._expectation = Expectation(exact, repeated, rounded, self._names, case.devices)
        # Further samples are needed only for a noisy model, and then there are enough to pay for a trace.
        traced = _run_backward_pass if case.mode == "eager" else tf.function(_run_backward_pass, autograph=False)
        expectation.sample_until_bounded(
            [self._expectation],
            lambda seed: [self._compute_gradients(loaded, jitter_weights(self.weights, case, seed), traced)],
        )

    def _compute_exact_gradients(self, case: Case, loaded: task.Task) -> list[Arrays]:
        """Returns two float32 gradients, or those of `loaded` if the model only runs or fits in its own policy."""
        if case.policy != REFERENCE_POLICY:
            with contextlib.suppress(Exception):
                in_float32 = case_step.load_task(dataclasses.replace(case, policy=REFERENCE_POLICY))
                return [self._compute_gradients(in_float32, self.weights) for _ in range(2)]
            in_float32 = None  # type: ignore[assignment]
            gc.collect()
        return [self._compute_gradients(loaded, self.weights) for _ in range(2)]

    def _compute_gradients(
        self, loaded: task.Task, weights: Arrays, run_backward_pass: Callable[..., list[Any]] = _run_backward_pass
    ) -> Arrays:
        for variable, value in zip(loaded.variables, weights, strict=True):
            variable.assign(value)
        batch = tf.nest.map_structure(tf.constant, loaded.get_rows(np.arange(loaded.batch_size)))
        gradients = run_backward_pass(loaded, batch)
        for index, (gradient, variable) in enumerate(zip(gradients, loaded.variables)):
            # Optimizers differ in how they square a sparse gradient's repeated rows, and a layer may write its weights.
            if isinstance(gradient, tf.IndexedSlices) or not np.array_equal(variable.numpy(), weights[index]):
                self._irregular.add(index)
        return [
            np.zeros_like(weight) if gradient is None else tf.convert_to_tensor(gradient).numpy()
            for gradient, weight in zip(gradients, weights)
        ]

    def initialize_step(self, step: case_step.Step) -> None:
        step.write(self.weights)

    def check_first_step(self, step: case_step.Step) -> None:
        """Checks every replica of this host."""
        (scaled,) = step.optimizers
        checked: Arrays = []
        for replica in range(step.case.devices // step.case.hosts):
            moments = step.read(scaled.family.get_first_moments, replica)
            weights = step.read(lambda: step.weights, replica)
            if not checked or not all(map(np.array_equal, checked, [*moments, *weights])):
                self.check(moments, weights)
                checked = [*moments, *weights]

    def check(self, first_moments: Arrays, weights: Arrays) -> None:
        """Adam's first update is the same for any multiple of the gradient, but its first moment is not."""
        gradients = [moment / (1 - BETA_1) for moment in first_moments]
        self._expectation.check(gradients)
        for index, (gradient, old, new) in enumerate(zip(gradients, self.weights, weights, strict=True)):
            actual = new - old
            expected = -LEARNING_RATE * gradient / (np.abs(gradient) + EPSILON / (1 - BETA_2) ** 0.5)
            tolerance = TOLERANCE * compute_norm(expected) + compute_norm(np.spacing(old) * (gradient != 0))
            if index in self._irregular:
                is_correct = 0 < compute_norm(actual) < np.inf or compute_norm(expected) <= tolerance
            else:
                is_correct = compute_norm(actual - expected) <= tolerance
            if not is_correct:
                raise WrongStepError(
                    f"wrong step: {self._names[index]} moved by {compute_norm(actual):.3g}, "
                    f"not {compute_norm(expected):.3g}"
                )


def _read_scalar(step: case_step.Step, get_value: Callable[[], object]) -> float:
    return float(step.read(lambda: [get_value()])[0])


def check_nothing_was_skipped(step: case_step.Step) -> None:
    """A timed scale never grows, so an overflow leaves it lower. A skip for a NaN loss shows in the counters."""
    for scaled in step.optimizers:
        if scaled.get_scale and (scale := _read_scalar(step, scaled.get_scale)) != SCALE:
            raise WrongStepError(f"void: a step was skipped or retried, and the scale fell to {scale:g}")
        inner = scaled.family.inner
        # A workload's optimizer may have earlier steps, accumulate gradients, or be applied twice a step.
        if hasattr(inner, "iterations") and step.case.optimizer != "own" and not step.task.feed:
            applied_count = _read_scalar(step, lambda: inner.iterations)  # noqa: B023
            if applied_count != step.step_count:
                raise WrongStepError(f"void: a step was skipped: {applied_count:g} of {step.step_count} were applied")
    for wrapper in step.wrappers:
        if skipped_count := _read_scalar(step, lambda: wrapper.skipped_steps):  # noqa: B023
            raise WrongStepError(f"void: a step was skipped: {skipped_count:g} of {step.step_count} were not applied")
    if not all(np.isfinite(weights).all() for weights in step.read(lambda: step.weights)):
        raise WrongStepError("void: the weights are no longer finite")
