"""usage: lossscale numerics [FLAGS]

Trains each task in float32, in mixed_float16 under each kind of scale, and in mixed_bfloat16, and shows the losses,
the scales and what underflows. A compiled model runs its own train_step. It says which policies train as well
as float32, and if float16 does not, which layers to keep in float32. With --model it also times each policy, and
recommends one for this host.

Example: lossscale numerics --model=model.keras --data=data.npz
Example: lossscale numerics --task=my_model:task --seeds=5 --out=numerics
"""

from typing import Any

from absl import flags

from lossscale_bench import cases
from lossscale_bench.cli import common, model_files, studies


def define_flags(values: flags.FlagValues) -> None:
    studies.define_flags(values, timeout=1800)
    flags.DEFINE_list(
        "task", list(cases.NUMERICS), "Built-in tasks, or module:function for your own.", flag_values=values
    )
    model_files.define_flags(values)
    flags.DEFINE_integer("batch_size", 32, "For --model: examples per step.", 1, flag_values=values)
    flags.DEFINE_integer("processes", 3, "For --model: processes that time the policies.", 1, flag_values=values)
    flags.DEFINE_integer("seeds", 3, "How many seeds to train with.", 1, flag_values=values)
    flags.DEFINE_integer("steps", None, "Training steps. Default: the task's own, or 300.", 1, flag_values=values)


def _plan_study(values: flags.FlagValues) -> tuple[dict[str, Any], list[str]]:
    saved = model_files.parse_model_files(values, "task", "batch_size", "processes")
    tasks = [] if saved else common.parse_task_names(values.task, list(cases.NUMERICS))
    from lossscale_bench.runner import host

    job = {
        "tasks": tasks,
        "saved": saved and saved.model_dump(),
        "seeds": values.seeds,
        "steps": values.steps,
        "processes": values.processes,
        "settings": [
            (name, scaling)
            for name, policy in cases.POLICIES.items()
            for scaling in ("none", *(cases.SCALES if policy.is_scaled else ()))
        ],
        "advice_runs": 2 * values.seeds,  # The weight of the cure search in the progress bar.
        "device_type": host.get_available_devices(values.device_type)[0],
    }
    return job, []


def main(values: flags.FlagValues) -> int:
    return studies.run_study("numerics", values, _plan_study)
