"""Each dtype policy against float32: time, examples per second and memory, or the mock CUDA driver's counts."""

from typing import Any

import pandas as pd

from lossscale_bench import metrics
from lossscale_bench.cases import DEFAULT_POLICY, POLICIES, REFERENCE_POLICY
from lossscale_bench.report.page import (
    Section,
    Table,
    format_duration,
    format_megabytes,
    format_number,
    format_percent,
    is_known,
    make_compact_table,
)
from lossscale_bench.report.pages import answer, settings

LEGEND = (
    "Parentheses and 'over float32' hold the change from float32, so a negative value is a gain. Brackets hold 95% "
    "intervals. Peak memory is the most that the tensors of one step take on a device, with the weights and the "
    "optimizer's state, and without TensorFlow itself."
)
_MOCK_LEGEND = (
    " Device bytes and bytes moved are XLA's own counts, for a step that is one program. A real GPU also needs memory "
    "for CUDA and for cuDNN's workspace."
)


def _get_workload(row: Any) -> str:
    return str(row.job.removesuffix(f"-{row.policy}"))


def _describe_scaling(row: Any) -> str:
    tape = " tape" if row.gradient_type == "gradient_tape" else ""
    return f"none{tape}" if row.loss_scaling == "none" else f"{row.implementation}{tape}, {row.loss_scaling}"


def format_size(row: Any, column: str) -> str:
    fraction = getattr(row, f"{column}_over_float32")
    return format_megabytes(getattr(row, column)) + (f" ({format_percent(fraction)})" if is_known(fraction) else "")


def _sort_rows(frame: pd.DataFrame) -> list[Any]:
    """Returns the rows in groups that can be compared, each with float32 first."""
    visible = frame[(frame.status != "unsupported") & (frame.implementation != "compiled")]
    groups: dict[tuple[Any, ...], list[Any]] = {}
    for row in settings.sort_rows(visible).itertuples():
        key = _get_workload(row), row.optimizer, row.devices, row.hosts, row.gradient_type, row.mode
        groups.setdefault(key, []).append(row)
    order = {policy: i for i, policy in enumerate(POLICIES)}
    return [row for group in groups.values() for row in sorted(group, key=lambda row: order.get(row.policy, 99))]


def build_table(frame: pd.DataFrame) -> Table:
    columns = {
        "workload": lambda r: (
            f"{_get_workload(r)}, {r.optimizer}" if frame.optimizer.nunique() > 1 else _get_workload(r)
        ),
        "devices": settings.describe_devices,
        "mode": lambda r: r.mode,
        "policy": lambda r: r.policy,
        "loss scaling": _describe_scaling,
        "step": lambda r: "failed" if r.status == "failed" else format_duration(r.step_seconds),
        "over float32": lambda r: answer.format_overhead(r, "over_float32"),
        "examples/s": lambda r: format_number(r.examples_per_second),
        metrics.LAUNCHES.plural: lambda r: format_number(r.launches),
        metrics.KERNELS.plural: lambda r: format_number(r.kernels),
        "peak memory": lambda r: format_size(r, "device_peak_bytes"),
        "device bytes": lambda r: format_size(r, "device_bytes"),
        "bytes moved": lambda r: format_size(r, "bytes_moved"),
    }
    rows = [[cell(row) for cell in columns.values()] for row in _sort_rows(frame)]
    return make_compact_table(list(columns), rows, 4, "One training step in each policy.")


def _describe_policies(frame: pd.DataFrame) -> list[str]:
    """Returns a sentence on the first workload, with lossscale's scaling in a policy that is scaled."""
    rows = [row for row in _sort_rows(frame) if row.status == "ok" and row.policy != REFERENCE_POLICY]
    rows = [
        r
        for r in rows
        if (_get_workload(r), r.devices, r.mode) == (_get_workload(rows[0]), rows[0].devices, rows[0].mode)
    ]
    rows.sort(key=lambda row: (row.gradient_type == "optimizer", row.implementation == "lossscale"))
    parts = []
    for policy, row in {row.policy: row for row in rows}.items():
        changes = {"the step time": row.over_float32, "peak memory": row.device_peak_bytes_over_float32}
        if clauses := [
            f"{quantity} by {format_percent(fraction)}" for quantity, fraction in changes.items() if is_known(fraction)
        ]:
            scale = f" with lossscale's {row.loss_scaling} scale" if row.implementation == "lossscale" else ""
            parts.append(f"{policy}{scale} changes {' and '.join(clauses)}")
    if not parts:
        return []
    setting = f"On {_get_workload(rows[0])} in {rows[0].mode} on {settings.describe_devices(rows[0])}"
    return [f"{setting}, against float32, {'; '.join(parts)}."]


def build_sections(frame: pd.DataFrame) -> list[Section]:
    """Returns no section for a sweep in the default policy alone."""
    if set(frame.policy) <= {DEFAULT_POLICY} or not _sort_rows(frame):
        return []
    legend = LEGEND + _MOCK_LEGEND if settings.is_mock_driver(frame) else LEGEND
    return [
        Section(
            "Policies", [*answer.list_failure_sentences(frame), *_describe_policies(frame), build_table(frame), legend]
        )
    ]
