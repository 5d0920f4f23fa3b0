"""What one steady step launches on the GPUs: from the mock CUDA driver, or from the profiler on real ones."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lossscale_bench import metrics
from lossscale_bench.worker.counters import kernels, mock_driver, traces
from lossscale_bench.worker.steps.case_step import Step

# The mock driver supplies the predicates that the host reads. True takes an optimizer's update. The tape's predicates
# only decide on a retry, so of its two sequences the one with fewer reads is the step with finite gradients. Each
# sequence ends with the opposite value, which ends any loop.
_UPDATE_PREDICATES = "1" * 62 + "0"
_TAPE_PREDICATES = ("0001", "1110")
_PROFILED_STEPS = 3


class StepLaunches(NamedTuple):
    """`counts` are over all GPUs, but `all_reduces` is for each. `launches` has `counts["launches"]` items."""

    counts: dict[str, int]
    launches: list[kernels.Launch]
    trace: traces.Trace


def prepare_counting(step: Step) -> None:
    """Sets the mock driver's predicates. Call it before the first step."""
    if mock_driver.is_active():
        is_tape = step.case.gradient_type == "gradient_tape"
        mock_driver.set_predicates(_TAPE_PREDICATES[0] if is_tape else _UPDATE_PREDICATES)


def measure_launches(step: Step, run_observed_step: Callable[[], object]) -> StepLaunches | None:
    """Returns None on a CPU, across hosts, and if the profiler cannot trace the GPU.

    The returned launches are those of the last call of `run_observed_step`, which takes one step.
    """
    if step.case.device_type != "GPU" or step.case.hosts > 1:
        return None
    if mock_driver.is_active():
        return _measure_on_mock_driver(step, run_observed_step)
    step.run(2)
    profiles = [count_gpu_events(traces.record_trace(lambda: step.run(1))) for _ in range(_PROFILED_STEPS)]
    if not (counts := get_median_counts(profiles)):
        return None
    for _ in range(_PROFILED_STEPS):  # A periodic step, such as one that reads the skip counters, launches more.
        trace = traces.record_trace(run_observed_step)
        launches = kernels.list_gpu_launches(trace)
        if len(launches) == counts[metrics.LAUNCHES.name]:
            return StepLaunches(counts, launches, trace)
    return StepLaunches(counts, [], trace)


def _measure_on_mock_driver(step: Step, run_observed_step: Callable[[], object]) -> StepLaunches:
    def count_with(predicates: str) -> tuple[dict[str, int], Counter[str], str]:
        mock_driver.set_predicates(predicates)
        counts = mock_driver.count_steady_step(lambda: step.launch(1))
        totals: Counter[str] = Counter()
        for term in metrics.LAUNCH_TERMS:
            for name, count in mock_driver.read_names(str(term.driver_kind)).items():
                totals[name or kernels.DEVICE_COPY] += count
        return counts, totals, predicates

    if step.case.gradient_type != "gradient_tape":
        sequences: Sequence[str] = [_UPDATE_PREDICATES]
    else:
        sequences = _TAPE_PREDICATES[:1] if step.case.loss_scaling == "none" else _TAPE_PREDICATES
    counts, totals, predicates = min(
        map(count_with, sequences),
        key=lambda candidate: (candidate[0][metrics.DEVICE_TO_HOST.name], -candidate[0][metrics.KERNELS.name]),
    )
    counts[metrics.ALL_REDUCES.name] = math.ceil(counts[metrics.ALL_REDUCES.name] / step.case.devices)
    mock_driver.set_predicates(predicates)
    with mock_driver.record_log() as log:
        trace = traces.record_trace(run_observed_step)
    return StepLaunches(counts, list(kernels.match_totals(kernels.list_mock_launches(trace, log), totals)), trace)


def count_gpu_events(trace: traces.Trace) -> dict[str, int]:
    """Returns no counts if the profiler saw no kernel, as when it may not use CUPTI: a 0 would pass any gate."""
    events = Counter(map(kernels.classify_gpu_event, trace.gpu_events))
    return {count.name: events[count] for count in kernels.PROFILER_COUNTS} if events[metrics.KERNELS] else {}


def get_median_counts(profiles: Sequence[dict[str, int]]) -> dict[str, int]:
    """Returns the median of each count, or no counts if the profiler missed a step: it may have missed parts too."""
    if not all(profiles):
        return {}
    return metrics.add_launches({name: statistics.median_low(each[name] for each in profiles) for name in profiles[0]})
