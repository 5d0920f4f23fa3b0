"""What the jobs that measure cases share: their devices, and the reporting of each case's errors."""

import gc
from collections.abc import Callable
from typing import Any

from lossscale_bench import protocol
from lossscale_bench.cases import TIMED, Case
from lossscale_bench.errors import UnsupportedError
from lossscale_bench.worker import entry, task
from lossscale_bench.worker.channel import Channel
from lossscale_bench.worker.devices import Devices
from lossscale_bench.worker.saved_model import SavedModel
from lossscale_bench.worker.validation import references


def collect_garbage() -> None:
    """Freeing a traced function releases tensors that only the next collection finds."""
    for _ in range(3):
        if not gc.collect():
            break


class CaseRunner:
    def __init__(self, job: protocol.CaseJob, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._cases = list(job.cases)  # Those that have not failed and are not unsupported.
        first = self._cases[0]
        self._devices = Devices(first.device_type, first.devices, first.hosts)
        self._saved = SavedModel.from_files(job.saved) if job.saved else None

    def _start_case(self, case_id: str | None) -> None:
        self._channel.send(protocol.Started(case_id))

    def _finish_job(self) -> None:
        """Waits for the other hosts. An error during that no longer fails the job."""
        self._channel.send(protocol.JobFinished())
        self._devices.average_over_hosts(0.0)

    def _try_case(self, case: Case, action: Callable[..., Any], *args: Any) -> Any:
        """Returns `action(*args)`. If that raises, drops `case` and returns None."""
        self._start_case(case.case_id)
        try:
            return action(*args)
        except Exception as error:
            self._drop_cases([case], error)
        return None

    def _drop_cases(self, cases: list[Case], error: Exception) -> None:
        event: type[protocol.CaseUnsupported | protocol.CaseFailed]
        if isinstance(error, UnsupportedError):
            event = protocol.CaseUnsupported
            reason = str(error)
        elif self._devices.hosts > 1:
            raise error  # Otherwise the other hosts would wait for this one indefinitely.
        else:
            event = protocol.CaseFailed
            reason = entry.describe_error(error)
        for case in cases:
            self._channel.send(event(case.case_id, reason))
        self._cases = [case for case in self._cases if case not in cases]

    def _send_description(self, case: Case, loaded: task.Task) -> None:
        what_ran = {}
        if case.workload not in TIMED or case.optimizer == "own":
            what_ran[f"{case.workload}/{case.optimizer}"] = references.describe_step(case, loaded, self._saved)
        self._channel.send(protocol.WorkloadDescribed(case.job, loaded.note, what_ran))
