"""The stored form of the results of `parity` and `numerics`. docs/formats.md describes it."""

import datetime
import json
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from lossscale_bench import files
from lossscale_bench.errors import UsageError
from lossscale_bench.store import run_directory, text
from lossscale_bench.store.schema import Host, Software

VERSION = 1
TRACES = "traces"  # The directory of parity's arrays, beside the file.
SPEED = "speed"  # The directory of the run that times the policies.
LARGEST_BYTES = 512 * 2**20
_FAIL_FAST = pydantic.Field(fail_fast=True)
Floats = Annotated[list[float], _FAIL_FAST]


class _StoredModel(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(ser_json_inf_nan="strings")  # JSON has no NaN, and a loss may be one.


class Training(_StoredModel):
    """One run of `numerics`. `trial` names the recipe, if the run belongs to the cure search."""

    task: str
    dtype_policy: str
    loss_scaling: str
    seed: int
    trial: str | None = None
    note: str = ""
    error: str = ""
    starts_non_finite: bool = False
    start_loss: float
    final_loss: float
    late_losses: Floats
    losses: Floats
    scales: Floats
    skipped: Floats
    probes: Annotated[list[dict[str, int | str]], _FAIL_FAST] = []


class Trace(_StoredModel):
    """One run of `parity`. Its arrays are in `file`, under `TRACES`."""

    task: str
    devices: int
    reduction: str
    file: Annotated[str, pydantic.Field(pattern=r"^[\w-]+\.npz$")]
    variables: list[str]
    batch_sizes: list[int]
    is_random: bool
    unsynchronized: list[str]
    skipped_steps: int
    note: str
    epoch: dict[str, float]


class Study(_StoredModel):
    format: Literal["lossscale-study"] = "lossscale-study"
    version: int = VERSION
    command: Literal["parity", "numerics"]
    created: datetime.datetime
    lossscale: str
    host: Host
    software: Software | None = None
    flags: dict[str, Any]  # As they were given, or their defaults.
    job: dict[str, Any]  # The resolved settings, as the workers get them.
    notes: list[str] = []
    stopped: str | None = "It has not ended."  # The reason, or None if it finished.
    trainings: Annotated[list[Training], _FAIL_FAST] = []
    advice: dict[str, dict[str, Any]] = {}
    traces: Annotated[list[Trace], _FAIL_FAST] = []

    @property
    def has_results(self) -> bool:
        return bool(self.trainings or self.traces)

    @property
    def warnings(self) -> list[str]:
        if self.stopped:
            return [*self.notes, f"This is only what finished. {self.stopped} Add --resume to complete it."]
        return list(self.notes)

    @property
    def setting(self) -> str:
        versions = f" TensorFlow {self.software.tensorflow}, Keras {self.software.keras}." if self.software else ""
        return f"{self.job['device_type']} devices of {self.host.summary}.{versions}"


def find_study(path: Path) -> Path | None:
    """Returns the study's directory, if `path` is that directory or the study's file."""
    file = path if path.name == run_directory.STUDY_FILE else path / run_directory.STUDY_FILE
    return file.parent if file.is_file() else None


def save_study(study: Study, directory: Path) -> None:
    files.write_text(directory / run_directory.STUDY_FILE, study.model_dump_json() + "\n")


def read_study(directory: Path) -> Study:
    path = directory / run_directory.STUDY_FILE
    try:
        if path.stat().st_size > LARGEST_BYTES:
            raise ValueError(f"it is larger than the limit of {LARGEST_BYTES // 2**20} MiB")
        document = json.loads(path.read_bytes(), object_pairs_hook=text.escape_object_surrogates)
        if isinstance(document, dict) and isinstance(version := document.get("version"), int) and version > VERSION:
            raise ValueError(f"it has the newer format version {version}. Upgrade lossscale")
        return Study.model_validate(document)
    except OSError as error:
        cause = str(error.strerror).lower()
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        cause = f"it is not what parity or numerics stores: {location}: {first_error['msg']}"
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        cause = f"it is cut off or is not JSON in UTF-8 or UTF-16 ({error})"
    except ValueError as error:
        cause = str(error)
    raise UsageError(text.escape_surrogates(f"Cannot read {path}: {cause}."))
