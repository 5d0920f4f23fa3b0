"""The page of a search for the first slow commit."""

from collections.abc import Sequence

from lossscale_bench.analysis import verdicts
from lossscale_bench.analysis.trial import Trial
from lossscale_bench.report.page import Page, Section, make_compact_table
from lossscale_bench.report.pages import causes, comparison

_VERDICTS = {True: "slow", False: "good", None: "skipped"}


def describe_trial(trial: Trial) -> list[str]:
    """Returns the trial's verdict and its change."""
    if trial.case is None:
        change = ""
    elif verdicts.is_count_metric(trial.metric):
        change = comparison.format_count_changes(trial.case.counts)
    else:
        change = comparison.format_change(getattr(trial.case, trial.metric))
    return [_VERDICTS[trial.is_slow], change]


def build_page(
    label: str, good: str, trials: Sequence[Trial], notes: list[str], answer: str, first_slow: Trial | None
) -> tuple[Page, list[Section]]:
    """Returns the page, and the sections that a terminal shows before the answer."""
    rows = [
        [trial.commit[:12], trial.subject, *describe_trial(trial), trial.case.case_id if trial.case else "", trial.note]
        for trial in trials
    ]
    table = make_compact_table(["commit", "subject", "verdict", "change", "case", "note"], rows)
    trial_section = Section("The commits, in the order tried", [table])
    regressions = first_slow.regressions if first_slow else []
    cause_sections = [Section("The cause", [*causes.build_cause_parts(regressions)])] if regressions else []
    sections = [Section("The answer", [answer]), *cause_sections, trial_section]
    sections += causes.build_folded_sections(regressions)
    page = Page(label or "Bisection", f"Each commit is compared with {good[:12]}.", notes, sections)
    return page, [trial_section, *cause_sections]
