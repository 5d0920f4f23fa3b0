"""Warnings about the differences that make two runs hard to compare."""

from collections.abc import Iterable

from lossscale_bench.analysis import environment_diff
from lossscale_bench.analysis.environment_diff import EnvironmentChange
from lossscale_bench.store.schema import Run

_TIMED_EFFECTS = {
    "time": "Times cannot be compared across machines.",
    "overhead": "Only overhead is judged, which depends less on the machine than time does.",
}


def _format_changes(changes: Iterable[EnvironmentChange]) -> str:
    return ", ".join(f"{each.name} ({each.before or 'unset'} against {each.after or 'unset'})" for each in changes)


def list_warnings(base: Run, new: Run, metric: str) -> list[str]:
    """Returns the warnings for a comparison by `metric`: "time", "overhead", "counts" or the name of one count."""
    warnings = []
    is_timed = metric in _TIMED_EFFECTS
    host = environment_diff.find_host_change(base.host, new.host)
    if host and (is_timed or base.host.gpus or new.host.gpus):
        effect = _TIMED_EFFECTS.get(metric, "Another GPU model may launch other kernels.")
        warnings.append(f"The {host.name} differs: {host.before} against {host.after}. {effect}")
    if base.host.stand_in != new.host.stand_in and base.host.gpus and new.host.gpus:
        warnings.append("A real GPU's kernels include those of cuBLAS and cuDNN, and the mock CUDA driver's do not.")
    if changes := environment_diff.find_gpu_software_changes(base, new):
        warnings.append(f"The GPU software differs: {_format_changes(changes)}.")
    if changes := environment_diff.find_setting_changes(base, new, is_timed):
        warnings.append(f"The settings differ: {_format_changes(changes)}.")
    for change in environment_diff.find_workload_changes(base, new):
        warnings.append(f"The workload {change.name} differs: {change.before} against {change.after}.")
    if is_timed:
        shared = [warning for warning in base.warnings if warning in new.warnings]
        warnings += shared
        warnings += [f"{run.title}: {text}" for run in (base, new) for text in run.warnings if text not in shared]
    return warnings
