"""Which cases the flags select.

With --workload, --model, --mode or --size, that is every combination of the axes. Without, it is a preset that
finishes in minutes. The other flags still set their axes throughout.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags

from lossscale_bench import cases as axes
from lossscale_bench import protocol
from lossscale_bench.cases import Case
from lossscale_bench.cli import common, model_files
from lossscale_bench.store import text


class SweepPart(NamedTuple):
    workload: str
    gradient_type: str
    modes: str
    scales: str = "dynamic"
    devices: str = "fewest"  # Or "several", or "ends": the fewest and the most.


# Tracing takes most of the time, and grows with variables times devices. So several devices get the smaller models.
DEFAULT = (
    SweepPart("resnet50", "optimizer", "fit"),
    SweepPart("transformer", "optimizer", "fit", devices="ends"),
    SweepPart("scalars", "optimizer", "eager tf_function fit"),
    SweepPart("scalars", "gradient_tape", "tf_function"),
    SweepPart("dense", "optimizer", "graph", devices="several"),
)
# The model comes first, for the first report. The others are the 15 cases of TensorFlow's own benchmark.
QUICK = (
    SweepPart("autoencoder", "optimizer", "tf_function fit", "fixed dynamic"),
    SweepPart("scalars", "optimizer", "eager tf_function graph", "fixed dynamic"),
    SweepPart("scalars", "gradient_tape", "eager tf_function", "fixed dynamic"),
)


def select_cases(values: flags.FlagValues, python: str = sys.executable) -> list[Case]:
    placements = _list_placements(values, python)
    axis_values = {axis.name: axis.check(getattr(values, axis.name)) for axis in axes.AXES}
    sizes = {"size": values.size and common.parse_counts("size", values.size), "batch_size": values.batch_size}
    all_cases = []
    for workload, inspected in _inspect_workloads(values, axis_values, python).items():
        # A user's workload sets the defaults: its own optimizer, and a step that runs as it does in fit.
        defaults = {}
        workload_placements = placements
        if inspected and inspected.has_optimizer:
            defaults["optimizer"] = ["own"]
        if inspected and inspected.has_step:
            defaults |= {"mode": ["fit"], "gradient_type": ["optimizer"]}
            if placements[0]["device_type"] == "CPU" and not (values["devices"].present or values.rehearse_gpus):
                workload_placements = placements[:1]  # Logical CPUs say nothing about a user's training.
        overrides = {name: value for name, value in defaults.items() if not values[name].present}
        all_cases += axes.expand_cases(axis_values | overrides | {"workload": [workload]}, workload_placements, **sizes)
    placement_order = [(placement["devices"], placement["hosts"]) for placement in placements]
    all_cases.sort(key=lambda case: placement_order.index((case.devices, case.hosts)))
    if not values["gradient_type"].present:  # fit makes its own tape.
        all_cases = [case for case in all_cases if (case.gradient_type, case.mode) != ("gradient_tape", "fit")]
    preset_cases = []
    for part in _list_preset_parts(values):
        overrides = {"workload": [part.workload], "gradient_type": [part.gradient_type]}
        if not values["loss_scaling"].present:
            overrides["loss_scaling"] = part.scales.split()
        uses_all_placements = values["devices"].present or values.quick
        for placement in placements if uses_all_placements else _filter_placements(part, placements):
            # Neither fit nor a v1 graph runs across hosts.
            overrides["mode"] = ["tf_function"] if placement["hosts"] > 1 else part.modes.split()
            preset_cases += axes.expand_cases(axis_values | overrides, [placement], **sizes)
    if values.benchmark_filter is not None:
        return axes.filter_cases(list(dict.fromkeys(all_cases + preset_cases)), values.benchmark_filter)
    return preset_cases or all_cases


def _list_placements(values: flags.FlagValues, python: str) -> list[dict[str, Any]]:
    from lossscale_bench.runner import host

    device_counts = common.parse_counts("devices", values.devices) if values["devices"].present else None
    if values.quick and device_counts is None and host.get_cluster().hosts == 1:
        device_counts = [1]
    if values.rehearse_gpus:
        return host.list_dry_run_placements(values.rehearse_gpus, device_counts)
    return host.list_placements(values.device_type, device_counts, python, values.stand_in_gpus or 0)


def _inspect_workloads(
    values: flags.FlagValues, axis_values: dict[str, list[str]], python: str
) -> dict[str, protocol.WorkloadInspected | None]:
    """Returns what each workload provides. It starts no worker if the flags leave no default to choose."""
    from lossscale_bench.runner import sweeps

    policy = axes.DEFAULT_POLICY if axes.DEFAULT_POLICY in axis_values["policy"] else axis_values["policy"][0]
    if files := model_files.parse_model_files(values, "workload"):
        sweeps.inspect_workloads([], files, policy, python, values.timeout)
        name = text.escape_surrogates(Path(files.model).name)
        return {name: protocol.WorkloadInspected(name, has_step=True, has_optimizer=True)}
    user_workloads = [name for name in axis_values["workload"] if name not in axes.TIMED]
    inspected = {}
    if user_workloads and not (values["optimizer"].present and values["mode"].present):
        inspected = sweeps.inspect_workloads(user_workloads, None, policy, python, values.timeout)
    return {name: inspected.get(name) for name in axis_values["workload"]}


def _list_preset_parts(values: flags.FlagValues) -> list[SweepPart]:
    if any(values[name].present for name in ("workload", "model", "mode", "size")):
        return []
    gradient_types = [value.strip() for value in values.gradient_type]
    return [part for part in (QUICK if values.quick else DEFAULT) if part.gradient_type in gradient_types]


def _filter_placements(part: SweepPart, placements: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    fewest, *several = sorted(placements, key=lambda placement: placement["devices"])
    return {"fewest": [fewest], "several": several, "ends": [fewest, *several[-1:]]}[part.devices]
