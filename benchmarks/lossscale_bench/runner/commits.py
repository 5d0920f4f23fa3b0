"""The commits of a git repository: which to try next, and each installed beside this Python's packages."""

import dataclasses
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from lossscale_bench.errors import UsageError
from lossscale_bench.runner import installers
from lossscale_bench.runner.installers import InstallError


@dataclasses.dataclass
class Repository:
    """A repository that is never modified. Commits are checked out and installed under `scratch`."""

    path: Path
    scratch: Path

    def _run_git(self, *arguments: str, cwd: Path | None = None) -> str:
        try:
            process = subprocess.run(
                ["git", "-C", str(cwd or self.path), *arguments], capture_output=True, errors="backslashreplace"
            )
        except FileNotFoundError as error:
            raise UsageError("Comparing commits needs git, which is not on the PATH.") from error
        if process.returncode:
            raise UsageError(f"git {arguments[0]} failed in {self.path}: {' '.join(process.stderr.split())}")
        return process.stdout.strip()

    def resolve_endpoints(self, good: str, bad: str) -> tuple[str, str]:
        """Returns the hashes of `good` and `bad`. Raises `UsageError` unless `good` is an ancestor of `bad`."""
        first, last = map(self.resolve_revision, (good, bad))
        if first == last:
            raise UsageError(f"GOOD and BAD are the same commit, {first[:12]}.")
        if self._run_git("rev-list", "-1", first, f"^{last}"):
            raise UsageError(
                f"{good} is not an ancestor of {bad}. Name the older commit first, and for two branches take their "
                "`git merge-base` as GOOD."
            )
        return first, last

    def resolve_revision(self, name: str) -> str:
        self._run_git("rev-parse", "--git-dir")
        try:
            return self._run_git("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        except UsageError as error:
            raise UsageError(
                f"{self.path} has no commit {name!r}. A shallow clone needs `git fetch --unshallow`."
            ) from error

    def get_subject(self, commit: str) -> str:
        return self._run_git("log", "-1", "--no-show-signature", "--format=%s", commit)

    def list_candidates(self, good_commits: Sequence[str], bad: str) -> list[str]:
        """Returns the commits other than `bad` that may be the first slow one, the best midpoint first."""
        lines = self._run_git("rev-list", "--bisect-all", bad, *(f"^{good}" for good in good_commits)).splitlines()
        return [commit for line in lines if (commit := line.split()[0]) != bad]

    def filter_newest(self, commits: Sequence[str]) -> list[str]:
        """Returns those of `commits` that are not an ancestor of another."""
        return self._run_git("merge-base", "--independent", *commits).split()

    def install_commit(self, commit: str, reference_commit: str) -> Path:
        """Returns a directory for the import path, with the commit's own packages and none of its dependencies.

        Raises `InstallError`, also if the commit lacks a package that `reference_commit` has, since this Python's own
        copy of that package would be measured instead.
        """
        target = self._install_packages(commit)
        reference = self._install_packages(reference_commit)
        packages = {path.parent.name for path in reference.glob("*/__init__.py")} - {"lossscale_bench"}
        if missing := sorted(name for name in packages if not (target / name).exists()):
            raise InstallError(f"{commit[:12]} does not install the package {missing[0]}")
        return target

    def _install_packages(self, commit: str) -> Path:
        source = self.scratch / "source"
        target = self.scratch / commit
        if target.exists():
            return target
        if not source.exists():
            self._run_git(
                "clone",
                "--quiet",
                "--shared",
                "--no-checkout",
                self._run_git("rev-parse", "--path-format=absolute", "--git-common-dir"),
                str(source),
            )
        self._run_git("checkout", "--quiet", "--force", "--detach", commit, cwd=source)
        self._run_git("clean", "--quiet", "-ffdx", cwd=source)
        try:
            # --reinstall, or uv would take the wheel that it built from this directory for another commit.
            installers.install_into(target, "--python", sys.executable, "--no-deps", "--reinstall", "--", str(source))
        except InstallError as error:
            raise InstallError(f"{commit[:12]} does not install: {error}") from error
        return target


@dataclasses.dataclass
class SearchResult:
    slow: str  # The first commit known to be slow.
    undecided: list[str]  # Those before it that could not be judged. Any of them may be the first.
    good: list[str]


def search_commits(repository: Repository, good: str, bad: str, is_slow: Callable[[str], bool | None]) -> SearchResult:
    """Bisects from `good` to `bad`, across merges too. It skips those for which `is_slow` gives None."""
    good_commits = [good]
    undecided = set()
    while commit := next((c for c in repository.list_candidates(good_commits, bad) if c not in undecided), None):
        verdict = is_slow(commit)
        if verdict is None:
            undecided.add(commit)
        elif verdict:
            bad = commit
        else:
            good_commits.append(commit)
    return SearchResult(bad, repository.list_candidates(good_commits, bad), good_commits)
