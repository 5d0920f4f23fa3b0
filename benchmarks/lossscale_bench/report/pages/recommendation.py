"""The top of the report of `numerics --model`: the dtype policy to use on this host, and why."""

from typing import Any

import pandas as pd

from lossscale_bench.analysis.recommendation import PolicyOutcome
from lossscale_bench.cases import REFERENCE_POLICY
from lossscale_bench.report.page import Code, Section, Table, format_duration, format_number, format_percent, is_known
from lossscale_bench.report.pages import advice, answer, policies, sweep
from lossscale_bench.store.schema import Run

_CPU_CAVEAT = (
    "These times are a CPU's, and say nothing of a GPU's. Run the same command on the GPU's host to choose for it."
)
_TIMED_OUTCOMES = {
    PolicyOutcome.FASTER: "is faster",
    PolicyOutcome.SMALLER: "needs less memory",
    PolicyOutcome.SLOWER: "is slower",
    PolicyOutcome.NO_GAIN: "shows no clear gain",
}


def _describe_recipe(recipe: dict[str, Any]) -> str:
    text = "no loss scaling" if recipe["loss_scaling"] == "none" else f"a {recipe['loss_scaling']} loss scale"
    if recipe["keep_float32"]:
        text += f" and {advice.format_kept_layers(recipe['keep_float32'])} kept in float32"
    return text


def _describe_outcome(policy: str, outcome: PolicyOutcome, row: Any) -> str:
    if outcome == PolicyOutcome.TRAINS_WORSE:
        return f"{policy} does not train as well as float32."
    if outcome == PolicyOutcome.TRAINING_INCONCLUSIVE:
        return f"For {policy} the runs are too noisy to tell whether it trains as well. More --seeds may tell."
    if outcome == PolicyOutcome.NOT_TIMED:
        cause = row.reason if row is not None and row.status != "ok" else "float32 has no time to compare it with"
        return f"{policy} trains as well, but could not be timed: {cause.rstrip('.')}."
    change = f"changes the step time by {answer.format_overhead(row, 'over_float32')}"
    if is_known(row.device_peak_bytes_over_float32):
        change += f" and peak memory by {format_percent(row.device_peak_bytes_over_float32)}"
    return f"{policy} trains as well as float32 and {_TIMED_OUTCOMES[outcome]}: it {change}."


def _build_table(entry: dict[str, Any], rows: dict[str, Any], trained: pd.DataFrame) -> Table:
    def format_row(policy: str, recipe: dict[str, Any]) -> list[str]:
        row = rows.get(policy)
        figures = ["not timed", "", "", ""]
        if row is not None and row.status == "ok":
            figures = [format_duration(row.step_seconds), answer.format_overhead(row, "over_float32")]
            figures += [format_number(row.examples_per_second), policies.format_size(row, "device_peak_bytes")]
        runs = trained[(trained.dtype_policy == policy) & (trained.loss_scaling == recipe["loss_scaling"])]
        is_cured = policy == "mixed_float16" and entry["cure_verdict"]
        loss = format_number(entry["cure_loss"] if is_cured else runs.settled_loss.median(skipna=False), ".4g")
        return [policy, _describe_recipe(recipe), loss or "not finite", recipe["verdict"] or "", *figures]

    headers = ["policy", "with", "loss", "trains", "step", "over float32", "examples/s", "peak memory"]
    return Table(headers, [format_row(*item) for item in entry["recipes"].items()])


def build_section(entry: dict[str, Any], trained: pd.DataFrame, run: Run, timed: pd.DataFrame) -> Section:
    """`trained` is the table of the training runs, and `timed` the summary of `run`."""
    rows = {row.policy: row for row in timed.itertuples()}
    best = entry["recommended"]
    reasons = {policy: _describe_outcome(policy, each, rows.get(policy)) for policy, each in entry["reasons"].items()}
    if not entry["trains"][REFERENCE_POLICY]:
        headline = "Stay with float32: the model diverges in it too, so the dtype policy is not the cause."
        reasons = {}
    elif best == REFERENCE_POLICY:
        headline = "Use float32 on this host, with no loss scaling. No other policy was shown to gain anything here."
    else:
        headline = f"Use {best} on this host, with {_describe_recipe(entry['recipes'][best])}. {reasons.pop(best)}"
    section = Section("Recommendation", [headline, *reasons.values()])
    if entry["recommended_code"]:
        section.parts.append(Code(entry["recommended_code"]))
    section.parts += [_build_table(entry, rows, trained), policies.LEGEND]
    if "CPU" in set(timed.device_type):
        section.parts.append(_CPU_CAVEAT)
    sweep.annotate_step_kind([section], run)
    return section
