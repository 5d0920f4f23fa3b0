"""The stored form of a run (see docs/formats.md). A change that old readers cannot parse increments `VERSION`."""

import datetime
import itertools
from typing import Annotated, Literal, Self

import pydantic

from lossscale_bench.cases import Case

FORMAT, VERSION = "lossscale-run", 1

_FAIL_FAST = pydantic.Field(fail_fast=True)  # One error for a list, and not one for each of a million rows.
Seconds = Annotated[float, pydantic.Field(gt=1e-30, lt=1e30, allow_inf_nan=False)]


# What a row of a breakdown counts: an operation, an operation inside a function that XLA compiled, or a GPU launch.
Level = Literal["op", "compiled", "kernel"]


class Plan(pydantic.BaseModel):
    """The `plan` of a LossScaleOptimizer."""

    run: str
    reason: str
    description: str = ""  # Also names the choices other than `run`.


class Sample(pydantic.BaseModel):
    """One case in one process. Samples with the same `process` were interleaved, so their rounds are paired."""

    process: int
    seconds: Annotated[list[Seconds], _FAIL_FAST]  # Empty in a run of counts only.
    builds: Annotated[list[pydantic.PositiveInt], _FAIL_FAST] | None = None  # The rounds of each of several builds.
    steps_per_round: int = 1
    cpu_seconds: float | None = None
    first_step_seconds: float | None = None
    warmup_seconds: float | None = None
    examples: int | None = None
    worker_peak_bytes: int | None = None
    device_peak_bytes: int | None = None
    costs: dict[str, int] = {}
    plan: Plan | None = None
    # Both map a level, then "file:function:line", then the name of an operation or a kernel, to a value for one step.
    breakdown: dict[Level, dict[str, dict[str, pydantic.PositiveInt]]] | None = None
    profile: dict[Level, dict[str, dict[str, Annotated[float, pydantic.Field(ge=0, lt=1e30)]]]] | None = (
        None  # Seconds.
    )

    @pydantic.model_validator(mode="after")
    def _check_build_rounds(self) -> Self:
        if self.builds and sum(self.builds) != len(self.seconds):
            raise ValueError(f"its builds have {sum(self.builds)} rounds, but it has {len(self.seconds)} times")
        return self

    def split_by_build(self, rounds: list[float]) -> list[list[float]]:
        """Splits `rounds`, which has one value for each round, by build."""
        edges = [0, *itertools.accumulate(self.builds or [len(rounds)])]
        return [rounds[start:stop] for start, stop in itertools.pairwise(edges) if start < len(rounds)]


class IsolatedMeasurement(pydantic.BaseModel):
    """One case alone in a process."""

    first_step_seconds: float
    peak_bytes: int
    device_peak_bytes: int | None = None


class Result(pydantic.BaseModel):
    case_id: str
    case: Case | None = None  # None for another tool's.
    status: Literal["ok", "failed", "unsupported"] = "ok"
    reason: str = ""
    samples: Annotated[list[Sample], _FAIL_FAST] = []
    alone: IsolatedMeasurement | None = None

    @pydantic.model_validator(mode="after")
    def _check_case_id(self) -> Self:
        if self.case is not None and self.case.case_id != self.case_id:
            raise ValueError(f"the case_id {self.case_id!r} differs from its axes, which give {self.case.case_id!r}")
        return self

    @property
    def costs(self) -> dict[str, int]:
        """The highest of each count that its samples hold."""
        highest: dict[str, int] = {}
        for name, count in (item for sample in self.samples for item in sample.costs.items()):
            highest[name] = max(count, highest.get(name, count))
        return highest

    @property
    def plan(self) -> Plan | None:
        return next((sample.plan for sample in self.samples if sample.plan), None)

    @property
    def waiting(self) -> bool:
        """Whether the sweep has not reached it yet."""
        return self.status == "ok" and not self.samples


class Host(pydantic.BaseModel):
    cpu: str = ""
    cores: int | None = None
    memory_bytes: int | None = None
    system: str = ""
    gpus: Annotated[list[dict[str, str]], _FAIL_FAST] = []
    name: str | None = None  # Only from other tools' files, which may record little else.

    @property
    def stand_in(self) -> bool:
        """Whether the GPUs are the mock CUDA driver's, which count launches and compute nothing."""
        return any(gpu.get("name", "").startswith("stand-in") for gpu in self.gpus)

    @property
    def summary(self) -> str:
        names = [gpu.get("name", "GPU") for gpu in self.gpus]
        gpus = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
        if self.stand_in:  # Its counts do not depend on the CPU.
            return gpus
        cpu = ", ".join(filter(None, [self.cpu, f"{self.cores} cores" if self.cores else ""])) or "unknown hardware"
        return f"{gpus}, {cpu}" if gpus else cpu


class Software(pydantic.BaseModel):
    """As the worker imported it."""

    python: str
    tensorflow: str
    keras: str
    cuda: str | None = None
    cudnn: str | None = None
    nccl: str | None = None
    packages: dict[str, str] = {}
    library: str | None = None  # A hash of lossscale's source, which changes more often than its version.

    def list_changes(self, now: "Software") -> list[str]:
        """Returns the differences that forbid pooling the samples of `now` with those of this software."""
        names = {"tensorflow": "TensorFlow", "keras": "Keras", "python": "Python", "library": "lossscale's source"}
        return [
            f"{name} was {getattr(self, field)} and is {getattr(now, field)}"
            for field, name in names.items()
            if getattr(self, field) not in (None, getattr(now, field))
        ]


class ModelFiles(pydantic.BaseModel):
    """A user's saved model and data, and how to use them."""

    model: str
    data: str
    loss: str | None = None
    batch_size: int = 32
    imports: list[str] = []
    keep_float32: list[str] = []  # In mixed_float16.
    digest: str = ""  # Of both files' contents.


class Settings(pydantic.BaseModel):
    processes: int = 1
    rounds: int = 1
    seconds: float = 0
    timeout: float = 0
    memory: bool = False
    profile: bool = False
    counts_only: bool | None = None  # Stored only where they are set.
    stand_in_gpus: int | None = None
    builds: int | None = None
    files: ModelFiles | None = None


class Pairing(pydantic.BaseModel):
    """Shared by runs that were sampled concurrently until a sequential test decided."""

    id: str
    metric: Literal["overhead", "time"]
    threshold: float
    overhead_only: bool | None = None  # Otherwise time is judged beside overhead.


class Run(pydantic.BaseModel):
    format: str = FORMAT
    version: int = VERSION
    label: str = ""
    created: datetime.datetime | None = None
    lossscale: str | None = None
    commit: str | None = None
    project_commit: str | None = None  # Of the repository that the command ran in, or that it installed.
    host: Host = Host()
    software: Software | None = None
    variables: dict[str, str] = {}
    warnings: Annotated[list[str], _FAIL_FAST] = []
    workloads: dict[str, str] = {}
    what_ran: dict[str, str] = {}  # By "workload/optimizer", for a user's own workload or a workload's own optimizer.
    settings: Settings = Settings()
    pairing: Pairing | None = None
    results: Annotated[list[Result], _FAIL_FAST]

    @pydantic.model_validator(mode="after")
    def _check_unique_ids(self) -> Self:
        if len({result.case_id for result in self.results}) < len(self.results):
            raise ValueError("a case_id appears twice")
        return self

    @pydantic.model_validator(mode="after")
    def _check_seconds(self) -> Self:
        for result in self.results:
            if not self.settings.counts_only and not all(sample.seconds for sample in result.samples):
                raise ValueError(f"a sample of {result.case_id!r} has no seconds")
        return self

    @property
    def title(self) -> str:
        return self.label or (self.software.tensorflow if self.software else "unnamed")

    @property
    def complete(self) -> bool:
        return all(len(r.samples) >= self.settings.processes for r in self.results if r.status == "ok")
