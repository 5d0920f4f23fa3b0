"""`bisect` on real repositories, with fake workers."""

import pytest

from lossscale_bench.runner import commits, sweeps
from tests.support.git_repositories import (
    BROKEN,
    CASE,
    create_repository,
    run_git,
)
from tests.support.run_factory import run_cli

pytestmark = pytest.mark.usefixtures("fake_workers")
SLOW = "SLOWDOWN = 1.3"


@pytest.fixture
def bisect(tmp_path, capsys):
    def run_bisect(good, bad, *flags):
        locations = [f"--repo={tmp_path / 'repo'}", f"--out={tmp_path / 'out'}"]
        status = run_cli("bisect", good, bad, *CASE, "--implementation=lossscale", *locations, *flags)
        printed = capsys.readouterr()
        return status, printed.out.rstrip().rpartition("\n")[2], printed.out + printed.err

    return run_bisect


def test_skips_a_broken_commit_and_resumes(bisect, tmp_path, monkeypatch):
    hashes = create_repository(tmp_path / "repo", "", "", "", BROKEN, "", SLOW, SLOW)
    (tmp_path / "repo/planted/__init__.py").write_text("work in progress")
    started = []
    follow = sweeps.follow_worker

    def interrupt_15th_worker(task, *arguments):
        started.append(task)
        if len(started) == 15:
            raise KeyboardInterrupt
        return follow(task, *arguments)

    monkeypatch.setattr(sweeps, "follow_worker", interrupt_15th_worker)
    assert bisect(hashes[0], "main")[0] == 130
    assert bisect(hashes[0], "main")[0] == 2
    assert bisect(hashes[1], "main", "--resume")[0] == 2
    assert bisect(hashes[0], "main", "--resume", "--seconds=9")[0] == 2
    status, last, printed = bisect(hashes[0], "main", "--resume")
    assert (status, last.split()[-1], "no wheel today" in printed) == (0, hashes[5], True)
    tried = list((tmp_path / "out").glob("*/run.json"))
    assert len(started) == 10 * len(tried) + 1  # No sample was taken twice.
    assert f"The cause\nBetween {hashes[0][:12]} and {hashes[5][:12]}" in printed
    assert "<b>" not in (tmp_path / "out/report.html").read_text()
    assert (tmp_path / "repo/planted/__init__.py").read_text() == "work in progress"


def test_a_small_slowdown_is_found_before_a_large_one(bisect, tmp_path):
    hashes = create_repository(tmp_path / "repo", "", "SLOWDOWN = 1.1", "SLOWDOWN = 2")
    status, last, printed = bisect(hashes[0], "HEAD")
    assert (status, last.split()[-1], f"again later, at {hashes[2][:12]}" in printed) == (0, hashes[1], True)


def test_counts_and_commits_that_cannot_be_judged(bisect, tmp_path):
    hashes = create_repository(tmp_path / "repo", "", "", "FAILS = 'no step'", "OPS = 1", "OPS = 1")
    status, last, _ = bisect(hashes[0], "HEAD", "--metric=ops")
    assert (status, last.split()[-3:]) == (3, ["of", hashes[2], hashes[3]])


def test_no_commit_is_blamed_without_evidence(bisect, tmp_path):
    hashes = create_repository(tmp_path / "repo", "", "", SLOW, BROKEN)
    for index, (arguments, expected, cause) in enumerate(
        [
            ([hashes[0], hashes[1], "--counts_only"], 2, "not slower"),
            ([hashes[0], hashes[2], "--budget=0.0001"], 3, "it would need"),
            ([hashes[0], hashes[3]], 2, "must both install"),
            ([hashes[2], hashes[0]], 2, "not an ancestor"),
            (["HEAD", "main"], 2, "the same commit"),
            (["nowhere", "main"], 2, "no commit 'nowhere'"),
            (["a", "b", f"--repo={tmp_path / 'none'}"], 2, "none"),
        ]
    ):
        status, _, printed = bisect(*arguments, f"--out={tmp_path / str(index)}")
        assert (status, cause in printed, "first slow commit" in printed) == (expected, True, False)


def test_search_finds_every_commit_of_a_history_with_a_merge(tmp_path):
    path = tmp_path / "repo"
    good = create_repository(path, "")[0]
    for branch, start in (("side", good), ("main", good)):
        run_git(path, "checkout", "--quiet", "-B", branch, start)
        for index in range(4):
            run_git(path, "commit", "--quiet", "--allow-empty", f"--message={branch} {index}")
    run_git(path, "merge", "--quiet", "--no-ff", "--message=merge", "side")
    bad, *others = run_git(path, "rev-list", f"{good}..main").split()
    for culprit in (bad, *others):
        tested = []

        def is_slow(commit, culprit=culprit, tested=tested):
            tested.append(commit)
            return culprit in run_git(path, "rev-list", commit)

        result = commits.search_commits(commits.Repository(path, tmp_path), good, bad, is_slow)
        assert (result.slow, result.undecided, len(tested) <= 4) == (culprit, [], True)
