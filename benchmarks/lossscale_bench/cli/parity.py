"""usage: lossscale parity [FLAGS]

Trains each task on one device and on several with the same global batches, uneven and empty shards included.
Exits 1 if they differ by more than the tolerance. A compiled model runs its own train_step.

Example: lossscale parity --task=my_model:task --devices=2,4 --out=parity
Example: lossscale parity --model=model.keras --data=data.npz
"""

from pathlib import Path
from typing import Any

from absl import flags

from lossscale_bench import cases
from lossscale_bench.cli import common, model_files, studies
from lossscale_bench.errors import UsageError

_TOLERANCES = {name: policy.tolerance for name, policy in cases.POLICIES.items()}


def define_flags(values: flags.FlagValues) -> None:
    studies.define_flags(values, timeout=600)
    flags.DEFINE_list(
        "task", list(cases.PARITY), "Built-in tasks, or module:function for your own.", flag_values=values
    )
    model_files.define_flags(values)
    text = "The device counts to compare with one. Default: 2, 4 on CPU; 2, 4 and all of the GPUs, as far as they go."
    flags.DEFINE_list("devices", None, text, flag_values=values)
    flags.DEFINE_enum("dtype_policy", "float32", list(_TOLERANCES), "The Keras dtype policy.", flag_values=values)
    text = "The largest error that passes. Default: " + ", ".join(f"{v:g} in {k}" for k, v in _TOLERANCES.items()) + "."
    flags.DEFINE_float("tolerance", None, text, 0, flag_values=values)
    flags.DEFINE_integer("steps", 32, "Training steps. The first 8 cover every kind of split.", 1, flag_values=values)


def _choose_devices(requested_type: str, given: list[int] | None) -> tuple[str, list[int], list[str]]:
    """Returns the device type, the device counts starting at 1, and notes for the report."""
    from lossscale_bench.runner import host

    device_type, available = host.get_available_devices(requested_type)
    notes = []
    if given is None and device_type == "GPU" and available < 2:
        if requested_type == "GPU":
            raise UsageError(
                f"parity needs 2 GPUs to compare with one, and this host has {available}. Try --device_type=CPU."
            )
        device_type = "CPU"
        notes.append("This host has only one GPU, so logical CPU devices were compared.")
    # Nothing is timed, so logical CPUs may outnumber the cores.
    counts = sorted({1, *(given or ([2, 4] if device_type == "CPU" else [2, min(4, available), available]))})
    if given:
        host.list_placements(device_type, counts)
    return device_type, counts, notes


def _plan_study(values: flags.FlagValues) -> tuple[dict[str, Any], list[str]]:
    saved = model_files.parse_model_files(values, "task")
    tasks = [Path(saved.model).stem] if saved else common.parse_task_names(values.task, list(cases.PARITY))
    given = common.parse_counts("devices", values.devices) if values["devices"].present else None
    if given == [1]:
        raise UsageError("--devices needs a count above 1 to compare with one device.")
    device_type, counts, notes = _choose_devices(values.device_type, given)
    tolerance = _TOLERANCES[values.dtype_policy] if values.tolerance is None else values.tolerance
    job = {
        "tasks": tasks,
        "saved": saved and saved.model_dump(),
        "counts": counts,
        "steps": values.steps,
        "device_type": device_type,
        "dtype_policy": values.dtype_policy,
        "tolerance": tolerance,
    }
    return job, notes


def main(values: flags.FlagValues) -> int:
    return studies.run_study("parity", values, _plan_study)
