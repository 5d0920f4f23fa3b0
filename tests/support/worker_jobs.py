"""Jobs that exercise the channel between the runner and a worker."""

import dataclasses
import time

from lossscale_bench import protocol


@dataclasses.dataclass(frozen=True)
class HangingJob(protocol.Job):
    entry_point = f"{__name__}:hang_forever"


@dataclasses.dataclass(frozen=True)
class EchoJob(protocol.Job):
    entry_point = f"{__name__}:echo_payload"
    payload: dict


def hang_forever(job, channel):
    channel.send(protocol.Started("the one that hangs"))
    time.sleep(999)


def echo_payload(job, channel):
    channel.send(protocol.TrainingFinished(job.payload))
