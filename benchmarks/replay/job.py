"""The job of the worker that saves the steps."""

import dataclasses

from lossscale_bench import protocol


@dataclasses.dataclass(frozen=True)
class SaveJob(protocol.Job):
    entry_point = "replay.save:work"
    output_directory: str
    names: list[str]
