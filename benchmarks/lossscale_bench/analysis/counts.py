"""Which of a result's stored counts are known."""

from collections.abc import Iterable

from lossscale_bench import metrics
from lossscale_bench.store.schema import Result

BYTES = tuple(count.name for count in metrics.COUNTS.values() if count.is_bytes)
_DRIVER_COUNTS = {count.name for count in metrics.COUNTS.values() if count.origin is metrics.Origin.DRIVER}


def get_known_counts(result: Result | None) -> dict[str, int]:
    """Returns the stored counts, without those of a tool that missed the step and reported 0 kernels or 0 bytes."""
    stored = result.costs if result else {}
    unknown = {name for name in BYTES if stored.get(name) == 0}
    if stored.get(metrics.KERNELS.name) == 0:
        unknown |= _DRIVER_COUNTS
    return metrics.add_launches({name: count for name, count in stored.items() if name not in unknown})


def lacks_kernels(result: Result) -> bool:
    """Returns whether `result` should have a kernel count and has none. Kernels are never counted across hosts."""
    on_gpu = result.case is not None and result.case.device_type == "GPU" and result.case.hosts == 1
    return (on_gpu or metrics.KERNELS.name in result.costs) and metrics.KERNELS.name not in get_known_counts(result)


def choose_main_count(results: Iterable[Result]) -> str:
    """Returns the first of `metrics.MAIN_COUNTS` that every result with a kernel count has, or `ops` on a CPU."""
    on_gpu = [known for known in map(get_known_counts, results) if metrics.KERNELS.name in known]
    if not on_gpu:
        return metrics.OPS.name
    return next(name for name in metrics.MAIN_COUNTS if all(name in known for known in on_gpu))
