"""Reads a run, or a history: a directory of runs, among which there may be links, copies, notes and damaged files."""

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from lossscale_bench.errors import UsageError
from lossscale_bench.store import run_directory, run_files, schema, text
from lossscale_bench.store.schema import Run

_STUDY_FILES = (run_directory.STUDY_FILE, "parity.csv", "numerics.csv")
_MAX_RUN_SECONDS = 12 * 3600  # Files whose dates are further apart are not repetitions of one run.
_DATE_DIRECTORY = re.compile(r"\d+(-\d+)*")  # Such as 2026, 01 or 2026-01-31.


@dataclasses.dataclass
class HistoryEntry:
    run: Run
    paths: list[Path]  # Each link to it and each copy of it.


@dataclasses.dataclass
class StoredHistory:
    entries: list[HistoryEntry] = dataclasses.field(default_factory=list)
    read_errors: list[str] = dataclasses.field(default_factory=list)
    _by_key: dict[object, HistoryEntry] = dataclasses.field(default_factory=dict)

    def find_entry(self, path: Path, run: Run) -> HistoryEntry | None:
        """Returns the entry that `path` links to, or of which `run` is a copy."""
        return next(filter(None, map(self._by_key.get, _make_keys(path, run))), None)

    def add_run(self, path: Path, run: Run) -> HistoryEntry:
        """Adds `run`, or only its path if the history has it already."""
        keys = _make_keys(path, run)
        entry = next(filter(None, map(self._by_key.get, keys)), None)
        if entry is None:
            entry = HistoryEntry(run, [])
            self.entries.append(entry)
        entry.paths.append(path)
        self._by_key |= dict.fromkeys(keys, entry)
        return entry

    def find_named_run(self, name: str) -> Run:
        """Returns the run whose directory, file or label is `name`."""
        resolved = _resolve_run_path(Path(name))
        matches = [
            entry
            for entry in self.entries
            if any(
                name.rstrip("/") in (path.name, path.name.removesuffix(".json")) or _resolve_run_path(path) == resolved
                for path in entry.paths
            )
        ]
        matches = matches or [entry for entry in self.entries if entry.run.title == name]
        if not matches:
            examples = ", ".join(entry.paths[0].name for entry in self.entries[-3:])
            raise UsageError(
                f"--accept={name} names no readable run of the history. Give a label or a directory's name, such as "
                f"{examples}."
            )
        if len(matches) > 1:
            raise UsageError(
                f"--accept={name} names {len(matches)} runs. Give the path of one, such as {matches[-1].paths[0]}."
            )
        return matches[0].run


def _resolve_run_path(path: Path) -> Path:
    resolved = path.resolve()
    return resolved.parent if resolved.name == run_directory.RUN_FILE else resolved


def _make_keys(path: Path, run: Run) -> list[object]:
    """Returns what identifies a run. Two files without a date may be equal and still be two runs."""
    keys: list[object] = [_resolve_run_path(path)]
    if run.created:
        excluded = None if run.format == schema.FORMAT else {"label"}  # Another tool's label is its file's name.
        keys.append(hashlib.sha256(run.model_dump_json(exclude=excluded).encode()).digest())
    return keys


def read_runs(path: Path) -> list[Run]:
    """Returns the runs of a history, or the one run that `path` is."""
    return [entry.run for entry in read_combined_history([path]).entries]


def read_combined_history(paths: Iterable[Path]) -> StoredHistory:
    """Reads runs and histories into one history, in which each run appears once."""
    combined = StoredHistory()
    for path in paths:
        stored = read_history(path)
        if stored is None:
            combined.add_run(path, read_run(path))
            continue
        combined.read_errors += stored.read_errors
        for entry in stored.entries:
            combined.add_run(entry.paths[0], entry.run)
    return combined


def read_history(path: Path, new_path: Path | None = None) -> StoredHistory | None:
    """Returns the runs in `path`, or None if it is one run. `new_path` is the run that will be compared with it."""
    if not path.is_dir() or (path / run_directory.RUN_FILE).exists():
        return None
    if any((path / name).exists() for name in _STUDY_FILES):
        return None
    directories = list(_walk_directories(path))
    files = [file for file in _list_result_files(path) if not _links_into(file, directories)]
    if own := [directory for directory in directories if (directory / run_directory.RUN_FILE).exists()]:
        stored = _read_paths(own)
        for entry in _read_paths(files).entries:
            if entry.run.format == schema.FORMAT:  # A run.json that was kept under another name.
                stored.add_run(entry.paths[0], entry.run)
        return _require_runs(stored)
    stored = _read_paths(files)
    if stored.entries:
        return stored if _are_separate_runs(stored, new_path) else None
    directories = [each for each in directories if _list_result_files(each) and not (each / "report.html").exists()]
    return _require_runs(_read_paths(directories)) if directories else None


def _walk_directories(path: Path) -> Iterator[Path]:
    """Yields the subdirectories, and those below any that only group runs by date."""
    for directory in filter(Path.is_dir, _list_directory(path)):
        yield directory
        is_group = _DATE_DIRECTORY.fullmatch(directory.name) and not directory.is_symlink()
        if is_group and not (directory / run_directory.RUN_FILE).exists():
            yield from _walk_directories(directory)


def _links_into(file: Path, directories: Sequence[Path]) -> bool:
    return file.is_symlink() and file.resolve().parent in map(Path.resolve, directories)


def _read_paths(paths: Iterable[Path]) -> StoredHistory:
    stored = StoredHistory()
    for path in sorted(paths, key=Path.is_symlink):  # A link must not set the position of its target.
        try:
            stored.add_run(path, read_run(path))
        except UsageError as error:
            stored.read_errors.append(str(error))
    return stored


def _require_runs(stored: StoredHistory) -> StoredHistory:
    if not stored.entries:
        raise UsageError(stored.read_errors[0])
    return stored


def _are_separate_runs(stored: StoredHistory, new_path: Path | None) -> bool:
    """Returns whether each file is a run, and not a repetition or a shard of one run."""
    runs = [entry.run for entry in stored.entries]
    if any(run.format == schema.FORMAT for run in runs):
        return True
    is_new_file = new_path is not None and new_path.is_file()
    if new_path and is_new_file and stored.find_entry(new_path, read_run(new_path)):
        return True
    timestamps = [run.created.timestamp() for run in runs if run.created]
    is_dated = len(timestamps) == len(runs)
    if is_dated and max(timestamps) - min(timestamps) > _MAX_RUN_SECONDS:
        return True
    case_ids = [result.case_id for run in runs for result in run.results]
    if len(runs) > 1 and len(set(case_ids)) == len(case_ids):  # Shards.
        return False
    if new_path:
        return is_new_file and (is_dated or len(runs) > 1)  # Each file is a whole run, as NEW is.
    return is_dated and len(runs) > 1 and all(len(result.samples) != 1 for run in runs for result in run.results)


def read_run(path: Path) -> Run:
    """Reads a run's directory or file, another tool's file, or a directory of such files as repetitions."""
    if path.is_dir() and (path / run_directory.RUN_FILE).exists():
        path /= run_directory.RUN_FILE
    run = _read_directory(path) if path.is_dir() else run_files.read_file(path)
    if run.format != schema.FORMAT:
        run.label = text.escape_surrogates(path.resolve().name.removesuffix(".json"))
    return run


def _read_directory(path: Path) -> Run:
    if nested := sorted(file.parent for file in path.glob(f"*/{run_directory.RUN_FILE}")):
        raise UsageError(f"{path} holds {len(nested)} runs. Name one, such as {nested[0]}.")
    if any((path / name).exists() for name in _STUDY_FILES):
        raise UsageError(
            f"{path} holds the results of parity or numerics, and no run. `report` and `compare` read them from "
            f"{run_directory.STUDY_FILE}. An older release stored none, and its CSV file is all there is."
        )
    files = {file.resolve(): file for file in _list_result_files(path)}  # A link is no second repetition.
    runs = [run_files.read_file(file) for file in files.values()]
    if not runs:
        raise UsageError(f"{path} holds no {run_directory.RUN_FILE} and no other results.")
    if any(run.format == schema.FORMAT for run in runs):
        raise UsageError(
            f"{path} holds lossscale runs under other names than {run_directory.RUN_FILE}. Name the files."
        )
    merged: dict[str, schema.Result] = {}
    for result in (result for run in runs for result in run.results):
        first = merged.setdefault(result.case_id, result)
        if first is not result:
            for sample in result.samples:
                first.samples.append(sample.model_copy(update={"process": len(first.samples)}))
            if result.status != "ok" and first.status != "failed":
                first.status = result.status
                first.reason = result.reason
    hosts = list(dict.fromkeys(", ".join(filter(None, [run.host.name, run.host.summary])) for run in runs))
    warnings = [f"Its files come from {len(hosts)} hosts: {'; '.join(hosts[:5])}."] if len(hosts) > 1 else []
    return runs[0].model_copy(update={"results": list(merged.values()), "warnings": warnings})


def _list_directory(path: Path) -> list[Path]:
    """Returns the entries that are not hidden, in natural order: night-9 precedes night-10."""
    return sorted(path.glob("[!.]*"), key=lambda each: re.sub(r"\d+", lambda digits: digits[0].zfill(20), each.name))


def _list_result_files(path: Path) -> list[Path]:
    return [file for file in _list_directory(path) if file.is_file() and run_files.is_result_file(file)]
