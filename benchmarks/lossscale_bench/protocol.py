"""The messages between the runner and a worker process, and their encoding.

One socket carries them all, as one JSON object per line. The runner sends a `Launch`, which holds a `Job`, and then
one `BarrierRelease` for each `BarrierReached`. The worker sends `Event`s, and exits when the socket closes.

Workers also run in the environments of other releases, so this module imports only the standard library.
"""

import dataclasses
import json
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from lossscale_bench.cases import TIMED, Case

# The fields of a model in store/, whose class needs pydantic and is validated by the runner.
Fields = dict[str, Any]

_TYPE_KEY = "__dataclass__"


@dataclass(frozen=True)
class Job:
    """The work of one worker. `entry_point` is the module:function that is called with the job and a `Channel`."""

    entry_point: ClassVar[str]

    @property
    def unused_packages(self) -> tuple[str, ...]:
        """Optional dependencies of Keras that it need not import for this job."""
        return ()


@dataclass(frozen=True)
class SoftwareJob(Job):
    """Only imports TensorFlow and Keras. Every worker then sends `SoftwareImported`."""

    entry_point = "lossscale_bench.worker.entry:do_nothing"


@dataclass(frozen=True)
class GpuCountJob(Job):
    """Sends `GpusCounted`."""

    entry_point = "lossscale_bench.worker.entry:count_gpus"


@dataclass(frozen=True)
class DeviceCheckJob(Job):
    """Checks that each of `devices` computes a correct result."""

    entry_point = "lossscale_bench.worker.device_check:check_devices"
    devices: list[str]


@dataclass(frozen=True)
class InspectionJob(Job):
    """Checks the `saved` model's files, and sends `WorkloadInspected` for each of `workloads` that can be built."""

    entry_point = "lossscale_bench.worker.validation.references:inspect_workloads"
    workloads: list[str]
    saved: Fields | None
    policy: str


@dataclass(frozen=True)
class CaseJob(Job):
    """Measures `cases`, which share a baseline. `saved` holds the `ModelFiles` of `--model`."""

    cases: list[Case]
    saved: Fields | None

    @property
    def unused_packages(self) -> tuple[str, ...]:
        """These take two fifths of a worker's start-up. Only a user's workload may need Keras to import them."""
        return ("pandas", "sklearn", "matplotlib", "scipy") if self.cases[0].workload in TIMED else ()


@dataclass(frozen=True)
class CountingJob(CaseJob):
    """Sends a `SampleMeasured` with counts and no times for each case.

    Attributes:
        dump_directory: where XLA dumps the programs that it compiles.
        measure_memory: whether the sample also holds `device_peak_bytes`.
    """

    entry_point = "lossscale_bench.worker.benchmark:count_cases"
    dump_directory: str
    measure_memory: bool


@dataclass(frozen=True)
class TimingJob(CaseJob):
    """Checks and times the cases, interleaved, and sends a `SampleMeasured` for each.

    Attributes:
        process: the sample's index, which seeds the order of the cases.
        rounds: the maximum number of repetitions.
        seconds: the time budget of all repetitions.
        builds: the maximum number of times that each case is built.
        time_first_steps: whether samples hold `first_step_seconds`.
        count_operations: whether this worker also counts each case's operations.
        dump_directory: where XLA dumps the programs that it compiles, or None if it dumps none.
        counted: by case id, the sample fields that a `CountingJob` measured: `costs`, `breakdown`, `plan` and others.
        earlier_medians: by case id, the median step time of each earlier sample.
        profile: by case id, the directory for a profiler trace. Other cases are not profiled.
    """

    entry_point = "lossscale_bench.worker.benchmark:time_cases"
    process: int
    rounds: int
    seconds: float
    builds: int
    time_first_steps: bool
    count_operations: bool
    dump_directory: str | None
    counted: dict[str, Fields]
    earlier_medians: dict[str, list[float]]
    profile: dict[str, str]


@dataclass(frozen=True)
class IsolatedJob(CaseJob):
    """Sends `IsolatedMeasured` for its one case."""

    entry_point = "lossscale_bench.worker.benchmark:measure_isolated_case"


@dataclass(frozen=True)
class ParityJob(Job):
    """Trains each of `tasks` on `device_count` devices, and sends `TraceRecorded` for each training run.

    Attributes:
        device_counts: all device counts of the study, which determine the batch sizes.
        completed: the [task, reduction] pairs that are already stored.
        saved: the `ModelFiles` of `--model`, which is then the one task.
    """

    entry_point = "lossscale_bench.worker.experiments.parity:work"
    tasks: list[str]
    device_type: str
    device_count: int
    device_counts: list[int]
    dtype_policy: str
    steps: int
    trace_directory: str
    completed: list[list[str]]
    saved: Fields | None = None


@dataclass(frozen=True)
class NumericsJob(Job):
    """Trains `tasks` or the `saved` model, and sends `TrainingFinished`, `AdviceUpdated` and `Progress`.

    Attributes:
        settings: the [dtype policy, loss scaling] pairs to train with.
        advice_runs: the total `Progress` of one task's search for a cure.
        completed: the `Training`s that are already stored.
        finished_tasks: the tasks whose advice is final.
    """

    entry_point = "lossscale_bench.worker.experiments.numerics:work"
    tasks: list[str]
    saved: Fields | None
    device_type: str
    seeds: int
    steps: int | None
    settings: list[list[str]]
    advice_runs: int
    completed: list[Fields]
    finished_tasks: list[str]


@dataclass(frozen=True)
class Launch:
    """The runner's first message.

    Attributes:
        fallback_paths: directories to append to `sys.path`.
        in_lockstep: whether the worker waits at barriers for the workers of other releases.
    """

    job: Job
    fallback_paths: list[str]
    in_lockstep: bool


@dataclass(frozen=True)
class BarrierRelease:
    """The runner's reply to `BarrierReached`, with the maximum of all workers' values."""

    value: float


@dataclass(frozen=True)
class Event:
    """A message from a worker."""


@dataclass(frozen=True)
class SoftwareImported(Event):
    software: Fields


@dataclass(frozen=True)
class Started(Event):
    """Until the next such event, time and any crash are attributed to `name`: a case id, or None for all cases."""

    name: str | None


@dataclass(frozen=True)
class BarrierReached(Event):
    """The worker blocks until `BarrierRelease`. With `exclusive`, the others stay blocked until its next barrier."""

    value: float
    exclusive: bool


@dataclass(frozen=True)
class GpusCounted(Event):
    count: int
    missing_libraries: list[str]


@dataclass(frozen=True)
class WorkloadInspected(Event):
    workload: str
    has_step: bool
    has_optimizer: bool


@dataclass(frozen=True)
class WorkloadDescribed(Event):
    """Entries for `Run.workloads`, under the key `job`, and for `Run.what_ran`."""

    job: str
    note: str
    what_ran: dict[str, str]


@dataclass(frozen=True)
class SampleMeasured(Event):
    """`sample` holds any fields of `Sample` but `process`, such as `seconds`, `costs`, `breakdown` and `plan`."""

    case_id: str
    sample: Fields


@dataclass(frozen=True)
class IsolatedMeasured(Event):
    case_id: str
    measurement: Fields


@dataclass(frozen=True)
class CaseUnsupported(Event):
    case_id: str
    reason: str


@dataclass(frozen=True)
class CaseFailed(Event):
    """The runner fills in `log`, the worker's output so far."""

    case_id: str
    reason: str
    log: str = ""


@dataclass(frozen=True)
class TraceRecorded(Event):
    trace: Fields


@dataclass(frozen=True)
class TrainingFinished(Event):
    training: Fields


@dataclass(frozen=True)
class AdviceUpdated(Event):
    task: str
    advice: Fields


@dataclass(frozen=True)
class Progress(Event):
    """Work that no result accounts for, in units of one training run."""

    advance: float


@dataclass(frozen=True)
class JobFinished(Event):
    """All results are sent. The runner ignores any later error."""


@dataclass(frozen=True)
class JobFailed(Event):
    reason: str
    is_usage_error: bool


def encode_message(message: Launch | BarrierRelease | Event) -> bytes:
    """Returns one line of ASCII, with its newline."""

    def encode_dataclass(value: Any) -> Fields:
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {_TYPE_KEY: f"{type(value).__module__}:{type(value).__qualname__}", **fields}

    return json.dumps(message, default=encode_dataclass).encode() + b"\n"


def decode_message(line: bytes, make_dict: Callable[[list[tuple[str, Any]]], Fields] = dict) -> Any:
    """Inverts `encode_message`. `make_dict` converts the key-value pairs of each JSON object."""

    def decode_object(pairs: list[tuple[str, Any]]) -> Any:
        fields = make_dict(pairs)
        if _TYPE_KEY not in fields:
            return fields
        return pkgutil.resolve_name(fields.pop(_TYPE_KEY))(**fields)

    return json.loads(line, object_pairs_hook=decode_object)
