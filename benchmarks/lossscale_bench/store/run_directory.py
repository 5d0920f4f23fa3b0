"""The output directory of a command: its name, its lock, and the checks that protect stored results."""

import contextlib
import datetime
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import filelock

from lossscale_bench import files
from lossscale_bench.errors import UsageError
from lossscale_bench.store.schema import Run

RUN_FILE = "run.json"
STUDY_FILE = "study.json"
_RESULT_PATTERNS = (RUN_FILE, STUDY_FILE, f"*/{RUN_FILE}", "report.html", "summary.csv", "parity.csv", "numerics.csv")


def make_slug(text: str) -> str:
    """Returns a file name for any `text`. Distinct texts get distinct names."""
    plain = re.sub(r"[^A-Za-z0-9._-]+", "_", text.replace("/", "."))[:120].lstrip(".-")
    is_reversible = plain and plain in (text, text.replace("/", ".") if "." not in text else None)
    return (
        plain
        if is_reversible
        else f"{plain}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}".lstrip("-")
    )


def get_default_directory(kind: str) -> Path:
    """Returns a new path under results/, in Bazel's workspace or else in the working directory."""
    return Path(
        os.environ.get("BUILD_WORKSPACE_DIRECTORY", ""), "results", f"{kind}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    )


def check_unused(output_directory: Path, advice: str = "") -> None:
    if output_directory.exists() and not output_directory.is_dir():
        raise UsageError(f"--out={output_directory} is a file. Name a directory.")
    if existing := next((path for pattern in _RESULT_PATTERNS for path in output_directory.glob(pattern)), None):
        raise UsageError(f"{existing} exists, and results are never overwritten. Choose another --out{advice}.")


@contextlib.contextmanager
def lock_directory(output_directory: Path) -> Iterator[None]:
    """Creates the directory, and holds a lock that excludes other commands."""
    output_directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(output_directory / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise UsageError(f"Another lossscale command is writing to {output_directory}.") from error
    try:
        yield
    finally:
        (output_directory / ".lock").unlink(missing_ok=True)
        lock.release()


def save_run(run: Run, output_directory: Path) -> None:
    files.write_text(output_directory / RUN_FILE, run.model_dump_json(exclude_none=True) + "\n")


def check_report_target(output_directory: Path, sources: list[Path]) -> None:
    """A report may replace an earlier report, but the one in a run's directory only from that run alone."""
    holds_results = any(
        (output_directory / name).exists() for name in (RUN_FILE, STUDY_FILE, "parity.csv", "numerics.csv")
    )
    is_own_source = [
        source.resolve() in (output_directory.resolve() / name for name in ("", RUN_FILE, STUDY_FILE))
        for source in sources
    ]
    if output_directory.is_file() or (holds_results and is_own_source != [True]):
        raise UsageError(
            f"--out={output_directory} holds other results, whose report would be overwritten. Choose another."
        )
