"""What a worker determines about a workload before it times anything: what runs, and which check applies."""

import gc
from collections.abc import Callable
from typing import Any

import keras

from lossscale_bench import protocol
from lossscale_bench.cases import TIMED, Case
from lossscale_bench.worker import entry, model_tree, task
from lossscale_bench.worker.channel import Channel
from lossscale_bench.worker.devices import Devices
from lossscale_bench.worker.saved_model import SavedModel
from lossscale_bench.worker.steps import case_step
from lossscale_bench.worker.validation import adam_step, custom_step

Reference = adam_step.AdamReference | custom_step.CustomStepReference
DescribeTask = Callable[[Case, task.Task], None]


def inspect_workloads(job: protocol.InspectionJob, channel: Channel) -> None:
    """Reports whether each workload has a step and an optimizer. If one cannot be built, its cases report why."""
    Devices("CPU", 1)
    keras.mixed_precision.set_global_policy(job.policy)
    if job.saved:
        SavedModel.from_files(job.saved).check()
    for name in job.workloads:
        channel.send(protocol.Started(name))
        try:
            loaded = task.load_task(name, TIMED)
        except Exception as error:
            entry.describe_error(error)
        else:
            channel.send(protocol.WorkloadInspected(name, loaded.feed is not None, loaded.has_optimizer))


def _get_optimizer_name(optimizer: Any) -> str:
    return type(model_tree.unwrap_optimizer(optimizer)).__name__


def describe_step(case: Case, loaded: task.Task, saved: SavedModel | None = None) -> str:
    """Returns what runs, for the tables of a user's workload."""
    optimizer = f"our {case.optimizer}"
    if not loaded.feed:
        if case.optimizer == "own" and loaded.optimizer:
            optimizer = f"its own {_get_optimizer_name(loaded.optimizer())}"
        return f"its loss in our step, with {optimizer}"
    if case.optimizer == "own":
        uses = case_step.inspect_train_step(case, loaded, saved).uses
        optimizer = f"its own {' and '.join(_get_optimizer_name(use.get_optimizer(loaded.model)) for use in uses)}"
    step = "its own train_step" if model_tree.has_custom_train_step(loaded.model) else "Keras's train_step"
    return f"{step} with its own loss and metrics and {optimizer}, in batches of {loaded.feed.batch_size}"


class ReferenceFactory:
    """Creates the reference of each policy. They share the float32 step."""

    def __init__(self, devices: Devices, saved: SavedModel | None) -> None:
        self._devices = devices
        self._saved = saved
        self._bare_result: custom_step.BareStepResult | None = None

    def _build_step(self, case: Case, validation_batch: case_step.ValidationBatch) -> case_step.Step:
        return case_step.Step(case, self._devices, self._saved, validation_batch)

    def create_reference(self, case: Case, describe_task: DescribeTask | None = None) -> Reference:
        """`describe_task(case, loaded)` is called with the case's task, before any step runs."""
        gc.collect()  # Frees the device memory of the previous policy's reference.
        loaded = case_step.load_task(case, self._saved)
        if describe_task:
            describe_task(case, loaded)
        if case.optimizer != "own" and not loaded.feed:
            return adam_step.AdamReference(case, loaded)
        batch = loaded.feed.first_batch if loaded.feed else None
        examples = None
        if loaded.feed or loaded.example_count:
            examples = (loaded.feed or loaded).batch_size * case.devices
        del loaded
        gc.collect()
        if self._bare_result is None:
            self._bare_result = custom_step.run_bare_step(case, batch, self._build_step)
        return custom_step.CustomStepReference(case, self._bare_result, self._build_step, examples)
