"""Prepares a stored run for `--resume`. Samples may be pooled only if they measure the same thing."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import lossscale_bench
from lossscale_bench.analysis import history, verdicts
from lossscale_bench.cases import Case
from lossscale_bench.errors import UsageError, find_host_failure
from lossscale_bench.runner import host, sweeps
from lossscale_bench.store import schema, text

# Environment variables that change a step's speed.
_TUNING_VARIABLE = re.compile("XLA_FLAGS|PLAN_DEVICE|THREAD|ONEDNN|MALLOC_|TF32|DETERMINISTIC")
_FIXED_SETTINGS = {"rounds", "seconds", "builds", "memory", "profile", "counts_only", "stand_in_gpus"}
# Reasons that depend on the host's load or its network at the time.
_TRANSIENT_REASON = re.compile(
    rf"out of memory|the worker was killed|timed out after|cannot start |{re.escape(history.NOT_INSTALLED)}"
)


def prepare_resume(sweep: sweeps.Sweep, cases: Sequence[Case] | None, requested: Mapping[str, Any]) -> None:
    """Raises `UsageError` unless `cases`, the `requested` flags and the environment match the stored run.

    Only `processes` may be raised, and `timeout` changed.
    """
    run = sweep.run
    if run.format != schema.FORMAT:
        raise UsageError(f"{sweep.out} holds another tool's results, which cannot be resumed.")
    if cases is not None and list(cases) != [result.case for result in run.results]:
        raise UsageError(f"These flags select other cases than {sweep.out} holds. With --resume, --out is enough.")
    if changes := _list_changed_settings(requested, run):
        raise UsageError(
            f"{sweep.out} was measured with {', '.join(changes)}. Omit these flags with --resume, or start a new "
            "run. Nothing was changed."
        )
    if changes := _list_environment_changes(sweep):
        raise UsageError(
            f"{sweep.out} cannot be resumed, since {'; '.join(changes)}. Start a new run. Nothing was changed."
        )
    if not run.settings.counts_only:
        run.settings.processes = requested.get("processes", run.settings.processes)
    run.settings.timeout = requested.get("timeout", run.settings.timeout)


def reset_host_failures(run: schema.Run) -> None:
    """Marks as pending each case that failed because of the host, such as its disk, its memory or its load."""
    for result in run.results:
        if result.status == "failed" and (find_host_failure(result.reason) or _TRANSIENT_REASON.match(result.reason)):
            unsupported_reason = result.case.unsupported if result.case else None
            result.status = "unsupported" if unsupported_reason else "ok"
            result.reason = unsupported_reason or ""


def _list_changed_settings(requested: Mapping[str, Any], run: schema.Run) -> list[str]:
    settings = run.settings
    stored = settings.model_dump(include=_FIXED_SETTINGS) | {"builds": settings.builds or 1, "label": run.label}
    if run.pairing:
        stored |= run.pairing.model_dump(exclude={"id"})
    if not settings.counts_only:
        stored["until_decided"] = run.pairing is not None
    elif not verdicts.is_count_metric(requested.get("metric")):
        stored["metric"] = "counts"
    if requested.get("processes", settings.processes) < settings.processes:
        stored["processes"] = settings.processes
    requested = {**requested, "label": text.escape_surrogates(requested.get("label", run.label))}
    return [
        f"--{name}={value or False}, not {requested[name]}"
        for name, value in stored.items()
        if name in requested and (requested[name] or None) != (value or None)
    ]


def _list_environment_changes(sweep: sweeps.Sweep) -> list[str]:
    run = sweep.run
    device_type = next((result.case.device_type for result in run.results if result.case), "auto")
    pairs: dict[str, tuple[str | None, str | None]] = {
        "the hardware": (run.host.summary, host.describe_host(run.settings.stand_in_gpus, device_type).summary),
        "lossscale": (run.lossscale or lossscale_bench.__version__, lossscale_bench.__version__),
    }
    if run.commit:
        pairs["lossscale's commit"] = (run.commit, host.get_own_commit())
    variables = host.get_recorded_variables()
    for name in filter(_TUNING_VARIABLE.search, run.variables | variables):
        pairs[name] = (run.variables.get(name), variables.get(name))
    changes = [
        f"{name} was {old or 'unset'} and is {new or 'unset'}" for name, (old, new) in pairs.items() if old != new
    ]
    if changes or run.software is None:
        return changes
    return run.software.list_changes(sweeps.query_software(sweep))
