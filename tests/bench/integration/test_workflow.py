"""The workflows in docs/gating.md, step by step as GitHub would run them, with fake workers."""

import os
import re
import subprocess

import pytest

from tests.support.git_repositories import (
    create_repository,
    run_git,
)
from tests.support.run_factory import ROOT, run_cli

pytestmark = pytest.mark.usefixtures("fake_workers", "no_pictures")
WORKFLOWS = {
    text.split()[1]: text for text in re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/gating.md").read_text(), re.DOTALL)
}
# The shell only expands each command, which then runs in this process: a new one would import everything again.
RECORD = 'lossscale() { printf "%s\\0" "$@" >&2; }; '


def is_condition_met(condition, outcomes):
    failed = "failure" in outcomes.values()
    for term in (condition or "success()").split(" && "):
        if match := re.fullmatch(r"steps\.(\w+)\.outcome ([=!])= '(\w+)'", term):
            holds = (outcomes[match[1]] == match[3]) == (match[2] == "=")
        else:
            holds = {"always()": True, "failure()": failed, "success()": not failed}[term]
        if not holds:
            return False
    return True


@pytest.fixture
def workflow(tmp_path, capsys, monkeypatch):
    """Its function returns the status of each `lossscale` step, the last one's output, and the job's summary."""

    def run_workflow(name, flags="", **variables):
        monkeypatch.chdir(tmp_path / "repo")
        exported = tmp_path / "variables"
        exported.write_text("")
        variables |= {
            "CASES": f"{re.search('CASES: (.*)', WORKFLOWS[name])[1]} --device_type=CPU --rounds=5 {flags}",
            "GITHUB_ENV": str(exported),
            "GITHUB_STEP_SUMMARY": os.devnull,
        }
        outcomes, statuses, summary = {}, [], ""
        for number, text in enumerate(WORKFLOWS[name].split("\n      - ")[1:]):
            step = dict(re.findall(r"^ *(id|if|run): (.*)", text, re.MULTILINE))
            outcomes[step.get("id", number)] = "skipped"
            if not step.get("run", "").startswith(("lossscale", "echo")) or not is_condition_met(
                step.get("if"), outcomes
            ):
                continue
            environment = os.environ | variables | dict(line.split("=") for line in exported.read_text().split())
            command = ["bash", "-eu", "-c", RECORD + step["run"]]
            expanded = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
            if arguments := expanded.stderr.split("\0")[:-1]:
                statuses.append(run_cli(*arguments))
                outcomes[step.get("id", number)] = "failure" if statuses[-1] else "success"
                printed = capsys.readouterr().out
                if step["run"].endswith('>> "$GITHUB_STEP_SUMMARY"'):
                    summary += printed
        return statuses, printed, summary

    return run_workflow


@pytest.mark.parametrize("change, expected", [("SLOWDOWN = 1.2", [0, 1, 1, 0]), ("OPS = 1", [1, 0])])
def test_pull_request_fails_and_names_the_commit(workflow, tmp_path, change, expected):
    base, culprit = create_repository(tmp_path / "repo", "", change)
    run_git(tmp_path / "repo", "checkout", "--quiet", "--detach", base)
    run_git(tmp_path / "repo", "merge", "--quiet", "--no-ff", "--message=merge", culprit)
    statuses, printed, summary = workflow("pull-request", GITHUB_SHA=run_git(tmp_path / "repo", "rev-parse", "HEAD"))
    assert (statuses, printed.split()[-1]) == (expected, culprit)
    assert ("| regression |" in summary) == ("SLOWDOWN" in change)


def test_nightly_waits_for_a_baseline_and_fails_until_a_regression_is_accepted(workflow, tmp_path):
    good, bad = create_repository(tmp_path / "repo", "", "SLOWDOWN = 1.4")
    directories = {"HISTORY": str(tmp_path / "history"), "DASHBOARD": str(tmp_path / "dashboard")}
    nights = [(good, ""), (good, ""), (good, ""), (bad, ""), (bad, ""), (bad, "night-3")]
    statuses = []
    summaries = []
    for night, (commit, accepted) in enumerate(nights):
        run_git(tmp_path / "repo", "checkout", "--quiet", commit)  # The worker imports its settings from the checkout.
        step_statuses, _, summary = workflow(
            "nightly", "--processes=2", NIGHT=f"night-{night}", ACCEPTED=accepted, **directories
        )
        assert step_statuses[::2] == [0, 0]
        statuses.append(step_statuses[1])
        summaries.append(summary)
    assert statuses[:2] + statuses[3:] == [3, 3, 1, 1, 0]  # Two earlier runs decide only if they agree very closely.
    assert f"from {good[:12]} to {bad[:12]}" in summaries[4]
    assert "At night-3, the overhead of lossscale" in (tmp_path / "dashboard/report.html").read_text()
