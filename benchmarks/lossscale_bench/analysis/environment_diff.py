"""What differs between the environments of two runs."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from lossscale_bench.store import schema
from lossscale_bench.store.schema import Host, Run

# The packages whose code every step runs, besides those in its breakdown.
_STEP_PACKAGES = re.compile(r"(tensorflow(-cpu)?|tf-nightly.*|(tf-)?keras(-nightly)?|lossscale|numpy|ml-dtypes|optree)")
_GPU_PACKAGES = re.compile(r"nvidia-.*")


class EnvironmentChange(NamedTuple):
    name: str
    before: str  # Empty if it was not installed or not set.
    after: str
    affects_step: bool = True  # False for a package whose code the step does not run.


def find_host_change(base: Host, new: Host) -> EnvironmentChange | None:
    """Returns the change of "hardware", or else of the "host" name."""
    if base.summary != new.summary:
        return EnvironmentChange("hardware", base.summary, new.summary)
    if base.name and new.name and base.name != new.name:
        return EnvironmentChange("host", base.name, new.name)
    return None


def assign_host_ids(runs: Sequence[Run]) -> list[int]:
    """Returns an index for each run's host.

    Host names count only if they recur throughout: hosted CI generates one for each job, and reuses a few by chance.
    """
    name_counts = Counter(run.host.name for run in runs)
    are_names_stable = len(name_counts) <= len(runs) / 2
    ids: dict[tuple[str, str | None], int] = {}
    host_ids = []
    for run in runs:
        name = run.host.name if are_names_stable and name_counts[run.host.name] > 1 else None
        host_ids.append(ids.setdefault((run.host.summary, name), len(ids)))
    return host_ids


def get_commit(run: Run) -> str | None:
    return run.project_commit or run.commit


def _get_gpu_software(run: Run) -> dict[str, str | None]:
    versions: dict[str, str | None] = {
        "the driver": "/".join(sorted({gpu.get("driver_version", "") for gpu in run.host.gpus}))
    }
    if run.software and run.host.gpus:
        versions |= {"CUDA": run.software.cuda, "cuDNN": run.software.cudnn, "NCCL": run.software.nccl}
    return versions


def _get_platform(run: Run) -> dict[str, str | None]:
    software = run.software.model_dump(exclude={"packages"}) if run.software else {}
    return {
        **{name: software.get(name) for name in ("tensorflow", "keras", "python")},
        "hardware": run.host.summary,
        "system": run.host.system,
        **_get_gpu_software(run),
        "lossscale": run.lossscale,
        "lossscale's source": software.get("library"),
    }


def _compare_recorded(base: Mapping[str, str | None], new: Mapping[str, str | None]) -> list[EnvironmentChange]:
    """Returns the changes of the values that both sides recorded."""
    return [
        EnvironmentChange(name, before, after)
        for name, before in base.items()
        if before and (after := new.get(name)) and after != before
    ]


def _compare_listings(base: Mapping[str, str], new: Mapping[str, str]) -> list[EnvironmentChange]:
    """Returns the changed values first, and then the names that only one side has."""
    names = sorted(base.keys() | new.keys(), key=lambda name: (name not in base or name not in new, name))
    changes = [EnvironmentChange(name, base.get(name, ""), new.get(name, "")) for name in names]
    return [change for change in changes if change.before != change.after]


def _collect_source_packages(runs: Iterable[Run]) -> set[str]:
    breakdowns = (sample.breakdown or {} for run in runs for result in run.results for sample in result.samples)
    locations = {location for breakdown in breakdowns for rows in breakdown.values() for location in rows}
    return {re.split(r"[/.]", location)[0].lower().replace("_", "-") for location in locations}


def find_changes(base: Run, new: Run) -> list[EnvironmentChange]:
    """Returns all that the runs record differently except `get_commit`. What affects the step comes first."""
    changes = _compare_recorded(_get_platform(base), _get_platform(new))
    if (base.commit, new.commit) != (get_commit(base), get_commit(new)):
        changes += _compare_recorded({"lossscale's commit": base.commit}, {"lossscale's commit": new.commit})
    if base.format == new.format:
        changes += _compare_listings(base.variables, new.variables)
    if base.software and new.software and base.software.packages != new.software.packages:
        named = {change.name for change in changes}
        source_packages = _collect_source_packages([base, new])
        for change in _compare_listings(base.software.packages, new.software.packages):
            is_run = _STEP_PACKAGES.fullmatch(change.name) or (new.host.gpus and _GPU_PACKAGES.fullmatch(change.name))
            if change.name not in named:
                changes.append(change._replace(affects_step=bool(is_run) or change.name in source_packages))
    return sorted(changes, key=lambda change: not change.affects_step)


def find_gpu_software_changes(base: Run, new: Run) -> list[EnvironmentChange]:
    return _compare_recorded(_get_gpu_software(base), _get_gpu_software(new))


def find_setting_changes(base: Run, new: Run, is_timed: bool) -> list[EnvironmentChange]:
    """Returns the changes of the environment variables and, if `is_timed`, of how much was sampled."""
    if not base.format == new.format == schema.FORMAT:
        return []
    fields = {"processes", "rounds", "seconds"} if is_timed else set()

    def get_settings(run: Run) -> dict[str, str]:
        return run.variables | {name: str(value) for name, value in run.settings.model_dump(include=fields).items()}

    return _compare_listings(get_settings(base), get_settings(new))


def find_workload_changes(base: Run, new: Run) -> list[EnvironmentChange]:
    return _compare_recorded(base.workloads, new.workloads)
