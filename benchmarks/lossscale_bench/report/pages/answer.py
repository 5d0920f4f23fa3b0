"""The opening of a sweep's page: what scaling costs, and how lossscale compares with stock, in time or in counts."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pandas as pd

from lossscale_bench import metrics
from lossscale_bench.report.page import (
    Section,
    Table,
    format_count,
    format_duration,
    format_list,
    format_megabytes,
    format_number,
    format_percent,
    is_known,
)
from lossscale_bench.report.pages import settings
from lossscale_bench.report.pages.settings import Setting
from lossscale_bench.store import schema

_TERMS = (
    "Bare is the unscaled baseline: the same step with no loss scaling. Stock is the optimizer's built-in loss "
    "scaling, such as Keras's LossScaleOptimizer."
)
_TIME_LEGEND = (
    f"{_TERMS} 'A over B' is the fraction by which A's step takes longer than B's, so a negative value is faster. "
    "Brackets hold 95% confidence intervals."
)
_COMPILED_TIME_LEGEND = (
    "A gain comes from compiling or stacking the update. 'over compiled' is what scaling adds to an update that is "
    "compiled or stacked in the same way."
)
_COUNT_LEGEND = f"{_TERMS} A read blocks the host until the device is done. Parentheses hold the difference from bare."
_LAUNCH_LEGEND = "Launches are kernels, library calls and copies within a device."
_COMPILED_COUNT_LEGEND = "'compiled' is the update compiled or stacked as lossscale's is, but not scaled."
_BYTE_LEGEND = (
    "These steps are one XLA program each. Bytes moved are what the program reads and writes in device memory, which "
    "determines a large model's time. Device bytes are the total of its buffers. Both are counted from the program."
)


def format_overhead(row: Any, column: str = "overhead") -> str:
    if row is None or row.status != "ok":
        return "" if row is None or row.status == "unsupported" or column != "overhead" else "failed"
    return format_percent(*(getattr(row, column + end) for end in ("", "_low", "_high")))


def choose_main_count(frame: pd.DataFrame) -> str:
    """Returns the first of `metrics.MAIN_COUNTS` that every row with a kernel count has, or `ops` on a CPU."""
    on_gpu = frame[frame[metrics.KERNELS.name].notna()]
    if on_gpu.empty:
        return metrics.OPS.name
    return next(name for name in metrics.MAIN_COUNTS if on_gpu[name].notna().all())


def describe_failures(frame: pd.DataFrame) -> list[str]:
    """Returns a sentence on one run's failures, without its capital, or none. lossscale's failures come first."""
    failed = list(frame[frame.status == "failed"].itertuples())
    if not failed:
        return []
    ours = [row for row in failed if str(row.implementation).startswith("lossscale")]
    ok_ids = set(frame[frame.status == "ok"].case_id)
    only_ours = [row for row in ours if row.case_id.replace(f"/{row.implementation}/", "/stock/") in ok_ids]
    first = (only_ours or ours or failed)[0]
    text = f"{format_count(len(failed), 'case')} failed."
    if ours:
        text = f"lossscale failed {format_count(len(ours), 'case')}"
        if only_ours:
            text += f", of which stock ran {len(only_ours)}"
        text += f", and {len(failed) - len(ours)} more failed." if len(failed) > len(ours) else "."
    reason = textwrap.shorten(first.reason, 200, placeholder=" …").rstrip(".") or "no reason was given"
    return [f"{text} {'The first' if len(failed) > 1 else 'It'} is {first.case_id}: {reason}."]


def list_failure_sentences(frame: pd.DataFrame) -> list[str]:
    return [f"Not everything ran: {text}" for text in describe_failures(frame)]


def build_headline(frame: pd.DataFrame, run: schema.Run) -> list[str]:
    """Returns a sentence on what scaling costs in one run. Another tool's run has none."""
    main = settings.group_settings(frame)[0] if run.format == schema.FORMAT else []
    return (_describe_counts(main, choose_main_count(frame)) if run.settings.counts_only else _describe_times(main))[:1]


def build_sections(frame: pd.DataFrame, counts_only: bool) -> list[Section]:
    """Returns the section of the main scaling, and one for the other scales and the tape if any were run."""
    main, others = settings.group_settings(frame)
    if not main:
        return [Section("The answer", [*list_failure_sentences(frame), "No scaled case has been measured."])]
    count = choose_main_count(frame)

    def build_table(selected: Sequence[Setting]) -> Table:
        return _build_count_table(selected, count) if counts_only else build_time_table(selected)

    sentences = _describe_counts(main, count) if counts_only else _describe_times(main)
    legend = [_COUNT_LEGEND if counts_only else _TIME_LEGEND]
    if counts_only and count == metrics.LAUNCHES.name:
        legend.append(_LAUNCH_LEGEND)
    if any(setting.get_value("compiled", "status") == "ok" for setting in main + others):
        legend.append(_COMPILED_COUNT_LEGEND if counts_only else _COMPILED_TIME_LEGEND)
    parts: list[Any] = [*list_failure_sentences(frame), *filter(None, sentences), build_table(main), " ".join(legend)]
    if with_bytes := [s for s in main + others if any(is_known(row.bytes_moved) for row in s.by.values())]:
        parts += [_build_byte_table(with_bytes), _BYTE_LEGEND]
    sections = [Section("The answer", parts)]
    if others:
        sections.append(Section("Other ways to scale", [build_table(others)]))
    return sections


def build_time_table(selected: Sequence[Setting]) -> Table:
    columns = {
        "bare step": lambda s: format_duration(s.get_value("bare", "step_seconds")),
        "lossscale over bare": lambda s: format_overhead(s.by.get("lossscale")),
        "plain lossscale over bare": lambda s: format_overhead(s.by.get("lossscale_plain")),
        "stock over bare": lambda s: format_overhead(s.by.get("stock")),
        "lossscale over stock": lambda s: format_overhead(s.by.get("lossscale"), "over_stock"),
        "lossscale over compiled": lambda s: format_overhead(s.by.get("lossscale"), "over_compiled"),
    }
    return settings.build_table(selected, columns, "Step time")


def _build_count_table(selected: Sequence[Setting], count: str) -> Table:
    def format_cell(setting: Setting, implementation: str) -> str:
        if setting.get_value(implementation, "status") == "failed":
            return "failed"
        value = setting.get_value(implementation, count)
        bare = setting.get_value("bare", count)
        has_difference = implementation != "bare" and is_known(value) and is_known(bare)
        return format_number(value) + (f" ({value - bare:+,})" if has_difference else "")

    columns = {
        "bare": lambda s: format_cell(s, "bare"),
        "compiled": lambda s: format_cell(s, "compiled"),
        "lossscale": lambda s: format_cell(s, "lossscale"),
        "lossscale, plain": lambda s: format_cell(s, "lossscale_plain"),
        "stock": lambda s: format_cell(s, "stock"),
        "reads: bare": lambda s: format_number(s.get_value("bare", metrics.MAIN_COUNTS[count])),
        "reads: lossscale": lambda s: format_number(s.get_value("lossscale", metrics.MAIN_COUNTS[count])),
        "reads: stock": lambda s: format_number(s.get_value("stock", metrics.MAIN_COUNTS[count])),
    }
    return settings.build_table(
        selected, columns, f"{metrics.COUNTS[count].plural.capitalize()} in one step, over all devices"
    )


def _build_byte_table(selected: Sequence[Setting]) -> Table:
    columns = {
        "bytes moved: bare": lambda s: format_megabytes(s.get_value("bare", "bytes_moved")),
        "moved: lossscale over bare": lambda s: format_percent(s.get_value("lossscale", "bytes_moved_over_bare")),
        "moved: stock over bare": lambda s: format_percent(s.get_value("stock", "bytes_moved_over_bare")),
        "device bytes: bare": lambda s: format_megabytes(s.get_value("bare", "device_bytes")),
        "device: lossscale over bare": lambda s: format_percent(s.get_value("lossscale", "device_bytes_over_bare")),
        "device: stock over bare": lambda s: format_percent(s.get_value("stock", "device_bytes_over_bare")),
    }
    return settings.build_table(selected, columns, "Memory traffic and device memory of one step")


def _choose_lead_setting(main: Sequence[Setting], column: str) -> Setting | None:
    """Returns the first setting with a value for lossscale, and for stock too if any has one."""
    measured = [s for s in main if is_known(s.get_value("lossscale", column))]
    return next((s for s in measured if is_known(s.get_value("stock", column))), measured[0] if measured else None)


def _summarize_outcomes(outcomes: Sequence[str], main: Sequence[Setting]) -> str:
    """Returns a sentence on how many settings had each outcome against stock, the most frequent first."""
    failed = sum((s.get_value("lossscale", "status"), s.get_value("stock", "status")) == ("failed", "ok") for s in main)
    if not outcomes or len(outcomes) + failed < 2:
        return ""
    clauses = [f"{outcome} in {count}" for outcome, count in Counter(outcomes).most_common()]
    if failed:
        clauses.insert(0, f"fails in {failed}")
    return f"Of the {len(outcomes) + failed} settings with stock, lossscale {format_list(clauses)}."


def _compare_with_stock(row: Any) -> str:
    if row.over_stock_high < 0:
        return "is faster"
    return "is slower" if row.over_stock_low > 0 else "does not differ significantly"


def _describe_times(main: Sequence[Setting]) -> list[str]:
    if (lead := _choose_lead_setting(main, "overhead")) is None:
        return []
    ours = lead.by["lossscale"]
    stock = lead.by.get("stock")
    first = f"On {settings.describe_setting(lead)}, lossscale's {ours.loss_scaling} scaling changes the step time"
    first += f" by {format_overhead(ours)}"
    first += (
        f", and stock scaling by {format_overhead(stock)}." if is_known(lead.get_value("stock", "overhead")) else "."
    )
    details = []
    if is_known(ours.over_compiled):
        details.append(
            f"Against the compiled update with no scaling, that is {format_overhead(ours, 'over_compiled')}."
        )
    if is_known(ours.over_stock):
        details.append(f"Against stock it is {format_overhead(ours, 'over_stock')}.")
    if is_known(ours.first_step_seconds) and is_known(stock_seconds := lead.get_value("stock", "first_step_seconds")):
        text = f"The first step takes {format_duration(ours.first_step_seconds)}, and stock's"
        text += f" {format_duration(stock_seconds)}"
        if is_known(ours.steps_to_break_even) and ours.steps_to_break_even:
            text += f"; about {format_count(ours.steps_to_break_even, 'step')} amortize the difference"
        details.append(f"{text}.")
    # The interval over the rounds of one process is too narrow to tell which is faster.
    compared = [s.by["lossscale"] for s in main if is_known(s.get_value("lossscale", "over_stock_low"))]
    outcomes = [_compare_with_stock(row) for row in compared if row.processes > 1]
    return [first, " ".join([*details, _summarize_outcomes(outcomes, main)]).strip()]


def _describe_counts(main: Sequence[Setting], count: str) -> list[str]:
    if (lead := _choose_lead_setting(main, count)) is None:
        return []
    baselines = {"bare": "with no scaling", "stock": "with stock scaling", "compiled": "compiled but not scaled"}
    against = [
        f"{format_number(value)} {phrase}"
        for name, phrase in baselines.items()
        if is_known(value := lead.get_value(name, count))
    ]
    first = (
        f"On {settings.describe_setting(lead)}, a step with lossscale's {lead.row.loss_scaling} scaling takes "
        + metrics.COUNTS[count].format_value(lead.get_value("lossscale", count))
        + (f", against {format_list(against)}." if against else ".")
    )
    pairs = [(s.get_value("lossscale", count), s.get_value("stock", count)) for s in main]
    pairs = [pair for pair in pairs if all(map(is_known, pair))]
    outcomes = ["takes fewer" if ours < stock else "takes more" if ours > stock else "ties" for ours, stock in pairs]
    return [first, _summarize_outcomes(outcomes, main)]
