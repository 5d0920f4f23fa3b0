"""Reads what this process has submitted to all mock GPUs together. It needs only the standard library."""

import contextlib
import ctypes
import functools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lossscale_bench import metrics

_STEADY_STEPS = 3
_MAX_STEPS = 30
_POLL_SECONDS = 0.02


class LogEntry(NamedTuple):
    name: str  # Empty for a device copy.
    thread_id: int
    time_ns: int  # On the clock of `time.time_ns`.


def is_active() -> bool:
    return "LOSSSCALE_STAND_IN_GPUS" in os.environ


@functools.cache
def _load_driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("liblossscale_mock_cuda.so")
    driver.mock_format_totals.restype = ctypes.c_char_p
    driver.mock_stop_log.restype = ctypes.c_char_p
    return driver


def _parse_rows(text: bytes) -> list[list[str]]:
    return [line.split("\t") for line in text.decode().splitlines()]


def _read_totals() -> list[tuple[str, int, str]]:
    return [(kind, int(count), name) for kind, count, _, name in _parse_rows(_load_driver().mock_format_totals())]


def reset_counts() -> None:
    _load_driver().mock_reset()


def set_predicates(digits: str) -> None:
    """Makes the predicates that the host reads from a device cycle through `digits`, from each `reset_counts` on."""
    if digits.strip("01") or not 0 < len(digits) < 64:
        raise ValueError(f"digits must be 1 to 63 characters, each 0 or 1, but is {digits!r}.")
    _load_driver().mock_set_predicates(digits.encode())


def read_names(kind: str = "kernels") -> dict[str, int]:
    """Returns the count of each name since `reset_counts`, largest first.

    `kind` is a count's `driver_kind`, or "collectives".
    """
    counts = Counter({name: count for row_kind, count, name in _read_totals() if row_kind == kind and count})
    return dict(counts.most_common())


def read_counts() -> dict[str, int]:
    """Returns the counts since `reset_counts`."""
    by_kind: Counter[str] = Counter()
    for kind, count, _ in _read_totals():
        by_kind[kind] += count
    counts = {count.name: by_kind[count.driver_kind] for count in metrics.COUNTS.values() if count.driver_kind}
    counts[metrics.ALL_REDUCES.name] = read_names("collectives").get("ncclAllReduce", 0)
    return metrics.add_launches(counts)


@contextlib.contextmanager
def record_log() -> Iterator[list[LogEntry]]:
    """Yields a list that, after the block, holds its kernels, library calls and device copies in launch order."""
    kinds = {term.driver_kind for term in metrics.LAUNCH_TERMS}
    entries: list[LogEntry] = []
    _load_driver().mock_start_log()
    try:
        yield entries
    finally:
        rows = _parse_rows(_load_driver().mock_stop_log())
    entries += [LogEntry(name, int(thread), int(time_ns)) for kind, thread, time_ns, name in rows if kind in kinds]


def _wait_for_final_counts() -> dict[str, int]:
    """Waits for the threads that fetch the next batch or the last loss."""
    previous = None
    while (counts := read_counts()) != previous:
        previous = counts
        time.sleep(_POLL_SECONDS)
    return counts


def count_steady_step(step: Callable[[], object]) -> dict[str, int]:
    """Returns the counts of one call of `step`, once consecutive calls agree. `read_names` then describes the last."""
    history: list[dict[str, int]] = []
    _wait_for_final_counts()
    for _ in range(_MAX_STEPS):
        reset_counts()
        step()
        history.append(_wait_for_final_counts())
        if history[-_STEADY_STEPS:] == history[-1:] * _STEADY_STEPS:
            return history[-1]
    raise RuntimeError(f"the counts still differ after {_MAX_STEPS} steps: {history[-2]}, then {history[-1]}")
