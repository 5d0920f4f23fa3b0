"""Checks a workload's own optimizer or `train_step`, whose update rule is unknown, against its unscaled step.

The weights alone are not enough, since Adam's first update is the same for any multiple of the gradient. So each kind
of slot is compared too, separately for each optimizer.
"""

import contextlib
import dataclasses
import gc
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lossscale_bench.cases import REFERENCE_POLICY, Case
from lossscale_bench.errors import UnsupportedError, UsageError
from lossscale_bench.worker import task
from lossscale_bench.worker.steps import case_step
from lossscale_bench.worker.validation import adam_step, expectation
from lossscale_bench.worker.validation.expectation import Arrays, Expectation, WrongStepError

BuildStep = Callable[[Case, case_step.ValidationBatch], case_step.Step]
_MAXIMUM_STEP_COUNT = 32  # A schedule may start at 0, and an optimizer may accumulate gradients before it updates.


class VariableGroup(NamedTuple):
    """The weights of one optimizer, or its slots of one `kind`, as `indices` into the step's state."""

    kind: str
    indices: list[int]


def _list_state(step: case_step.Step) -> list[Any]:
    return [*step.weights, *(each for scaled in step.optimizers for each in scaled.family.get_state_variables())]


def _group_state(step: case_step.Step) -> list[VariableGroup]:
    indices = {id(variable): index for index, variable in enumerate(_list_state(step))}
    groups: list[VariableGroup] = []
    for scaled in step.optimizers:
        by_kind = {"weights": [indices[id(variable)] for variable in scaled.family.variables]}
        for variable in scaled.family.get_state_variables():
            if len(variable.shape):  # The scalars are counters and learning rates.
                kind = re.findall("[a-zA-Z]+", task.get_variable_path(variable))[-1]
                by_kind.setdefault(kind, []).append(indices[id(variable)])
        groups += [VariableGroup(*item) for item in by_kind.items()]
    return groups


def _read_changes(step: case_step.Step, before: Arrays, replica: int = 0) -> Arrays:
    after = step.read(lambda: _list_state(step), replica)
    return [np.float32(new) - old for new, old in zip(after, before, strict=True)]


def _run_from_state(step: case_step.Step, state: Arrays, step_count: int) -> Arrays:
    step.write(state, _list_state(step))
    step.run(step_count)
    return _read_changes(step, state)


class BareStepResult:
    """The unscaled step in one policy, taken twice from the same state with different random numbers."""

    def __init__(self, case: Case, batch: Any, build_step: BuildStep) -> None:
        with contextlib.closing(build_step(case.get_unscaled(), case_step.ValidationBatch(batch))) as step:
            step.prepare()
            self.initial_state = step.read(lambda: _list_state(step))
            self.weight_count = len(step.weights)
            self.names = [task.get_variable_path(variable) for variable in _list_state(step)]
            self.groups = _group_state(step)
            weight_groups = [group for group in self.groups if group.kind == "weights"]
            while step.step_count < _MAXIMUM_STEP_COUNT:
                step.run(1)
                self.changes: Arrays = _read_changes(step, self.initial_state)
                has_moved = [any(self.changes[index].any() for index in group.indices) for group in weight_groups]
                if all(has_moved):
                    break
            if not any(has_moved):
                raise WrongStepError(
                    f"the bare step moved no weight in {step.step_count} steps, so none can be checked"
                )
            self.validation_batch = case_step.ValidationBatch(batch, step.step_count)
            self.repeated_changes = _run_from_state(step, self.initial_state, step.step_count)


def run_bare_step(case: Case, batch: Any, build_step: BuildStep) -> BareStepResult:
    """Uses float32, unless the model only runs or fits in memory in the policy of `case`."""
    try:
        return BareStepResult(dataclasses.replace(case, policy=REFERENCE_POLICY), batch, build_step)
    except Exception as error:
        if case.policy == REFERENCE_POLICY or isinstance(error, WrongStepError | UnsupportedError | UsageError):
            raise
    gc.collect()
    return BareStepResult(case, batch, build_step)


class CustomStepReference:
    """The changes that the first steps make in one policy. It has the interface of `AdamReference`."""

    def __init__(self, case: Case, bare: BareStepResult, build_step: BuildStep, examples: int | None) -> None:
        self.validation_batch = bare.validation_batch
        self.examples = examples
        self._bare = bare
        self._step_count = bare.validation_batch.step_count or 1
        self._checks: list[tuple[VariableGroup, Expectation]] = []
        gc.collect()  # Frees the device memory of the previous step.
        with contextlib.ExitStack() as stack:
            steps: list[case_step.Step] = []

            def draw_rounded(seed: int) -> Arrays:
                if not steps:
                    step = build_step(case.get_unscaled(), case_step.ValidationBatch(self.validation_batch.batch))
                    steps.append(stack.enter_context(contextlib.closing(step)))
                    step.prepare()
                weights = adam_step.jitter_weights(bare.initial_state[: bare.weight_count], case, seed)
                return _run_from_state(steps[0], [*weights, *bare.initial_state[bare.weight_count :]], self._step_count)

            def draw_groups(seed: int) -> list[Arrays]:
                changes = draw_rounded(seed)
                return [self._select_changes(changes, group) for group, _ in self._checks]

            is_exact = case.policy == REFERENCE_POLICY and case.device_type == "CPU"
            rounded = bare.repeated_changes if is_exact else draw_rounded(0)
            if not all(np.isfinite(changes).all() for changes in rounded):
                raise WrongStepError(
                    f"the bare step is not finite in {case.policy}. `lossscale numerics` finds the cause"
                )
            self._create_checks(rounded)
            expectation.sample_until_bounded([each for _, each in self._checks], draw_groups)

    def _create_checks(self, rounded: Arrays) -> None:
        bare = self._bare
        for group in bare.groups:
            samples = [self._select_changes(each, group) for each in (bare.changes, bare.repeated_changes, rounded)]
            has_changed = [any(map(np.any, sample)) for sample in samples]
            # The changes of a moving average follow from those of the weights, and are smaller than the jitter.
            if (group.kind == "weights" and has_changed[0]) or (group.kind != "average" and all(has_changed)):
                names = [bare.names[index] for index in group.indices]
                self._checks.append((group, Expectation(samples[0], samples[1], samples[2], names, 1)))

    def _select_changes(self, changes: Arrays, group: VariableGroup) -> Arrays:
        """Takes the square root for a slot that holds squares, which would otherwise double every relative error."""
        bare = self._bare
        selected = [changes[index] for index in group.indices]
        if group.kind != "weights" and all((bare.initial_state[i] + bare.changes[i] >= 0).all() for i in group.indices):
            return [np.asarray(np.sign(change) * np.sqrt(np.abs(change))) for change in selected]
        return selected

    def initialize_step(self, step: case_step.Step) -> None:
        step.write(self._bare.initial_state, _list_state(step))

    def check_first_step(self, step: case_step.Step) -> None:
        """Checks every replica of this host."""
        step.run(self._step_count - step.step_count)
        for replica in range(step.case.devices // step.case.hosts):
            changes = _read_changes(step, self._bare.initial_state, replica)
            for group, expected in self._checks:
                try:
                    expected.check(self._select_changes(changes, group))
                except WrongStepError as error:
                    message = f"{error}, judged by the change of its {group.kind} in the bare step"
                    if step.task.feed and step.case.loss_scaling != "none":
                        message += ". A train_step must call the scale_loss of each optimizer inside its tape"
                    raise WrongStepError(message) from None
