"""Reads one result file of any format, within limits on its size."""

import json
import re
from pathlib import Path
from typing import Any

import pydantic

from lossscale_bench.errors import UsageError
from lossscale_bench.store import benchmark_entries, google_benchmark, schema, text
from lossscale_bench.store.schema import Run

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 32
MAX_ROWS = 400_000  # Objects and lists. Each takes far more memory than its two bytes in a file.
MAX_VALUES = 5_000_000
MAX_KEYS = 10_000
_ENTRIES_TAG = b"\n"  # The first byte of a BenchmarkEntries file: the tag of its only field.


def is_result_file(path: Path) -> bool:
    """Returns whether `path` has the name or the content of a result, and is not a README, a log or a plot."""
    if path.suffix.lower() == ".json":
        return True
    try:
        with path.open("rb") as file:
            head = file.read(4096)
    except OSError:
        return True  # `read_file` reports the cause.
    if head.startswith(_ENTRIES_TAG) and re.search(rb"[\x00-\x08\x0e-\x1a]", head):
        return True
    return bool(re.match(r'\s*\{\s*"', head.decode(json.detect_encoding(head), errors="replace")))


def read_file(path: Path) -> Run:
    try:
        with path.open("rb") as file:
            run = _parse_run(file.read(MAX_BYTES + 1), path.suffix.lower() == ".json")
        if not run.results:
            raise ValueError("it holds no benchmarks")
        return run
    except OSError as error:
        cause = str(error.strerror).lower()
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = (
            f"it is not a lossscale run or Google Benchmark's JSON: {'.'.join(map(str, first['loc']))}: {first['msg']}"
        )
    except RecursionError:
        cause = f"it is nested deeper than the limit of {MAX_DEPTH} levels"
    except ValueError as error:
        cause = str(error)
    raise UsageError(text.escape_surrogates(f"Cannot read {path}: {cause}."))


def _parse_run(data: bytes, has_json_suffix: bool) -> Run:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")
    if not data.strip():
        raise ValueError("it is empty")
    is_binary = data.startswith(_ENTRIES_TAG) and not has_json_suffix
    try:
        document = _parse_json(data)
    except ValueError:
        if is_binary:
            return benchmark_entries.read_entries(data, MAX_ROWS)
        raise
    _check_depth(document)
    if isinstance(document, dict) and document.get("format") == schema.FORMAT:
        version = document.get("version")
        if isinstance(version, int) and version > schema.VERSION:
            raise ValueError(
                f"it has the newer format version {version}, and this lossscale reads up to {schema.VERSION}. "
                "Upgrade lossscale"
            )
        return Run.model_validate(document)
    if isinstance(document, dict) and "benchmarks" in document:
        return google_benchmark.read_document(document)
    raise ValueError("it is JSON, but not a lossscale run or Google Benchmark's")


def _parse_json(data: bytes) -> Any:
    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(pairs) > MAX_KEYS:
            raise ValueError(f"an object in it has more than the limit of {MAX_KEYS:,} keys")
        return text.escape_object_surrogates(pairs)

    if data.count(b"{") + data.count(b"[") > MAX_ROWS:
        raise ValueError(f"it has more than the limit of {MAX_ROWS:,} rows and lists")
    if data.count(b",") > MAX_VALUES:
        raise ValueError(f"it has more than the limit of {MAX_VALUES:,} values")
    try:
        return json.loads(data, object_pairs_hook=build_object)
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not JSON in UTF-8 or UTF-16 ({error}). Save it as UTF-8") from error
    except json.JSONDecodeError as error:
        raise ValueError(f"it is cut off or is not JSON ({error})") from error


def _check_depth(document: Any) -> None:
    level = [document]
    for _ in range(MAX_DEPTH):
        containers = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, (dict, list))
        )
        level = [child for children in containers for child in children if isinstance(child, (dict, list))]
    if level:
        raise RecursionError
