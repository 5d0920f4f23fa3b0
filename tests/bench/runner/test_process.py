"""The channel to a worker process, with a worker that imports no TensorFlow."""

import psutil
import pytest

from lossscale_bench import protocol
from lossscale_bench.runner import process
from tests.support.run_factory import OURS
from tests.support.worker_jobs import EchoJob, HangingJob

pytestmark = pytest.mark.usefixtures("fake_workers")


def test_messages_larger_than_the_socket_buffer_arrive_whole():
    payload = {"losses": [float("inf"), *range(300_000)], "case": OURS, "path": "caf\udce9\n"}
    _, echoed, finished = process.stream_events(EchoJob(payload), timeout=60)
    assert echoed == protocol.TrainingFinished({**payload, "path": "caf\\udce9\n"})
    assert finished == protocol.JobFinished()


def test_interpreter_that_exits_without_reading_its_job_is_reported():
    with pytest.raises(process.WorkerError, match=r"crashed \(exit status 1\)"):
        list(process.stream_events(EchoJob({"losses": list(range(300_000))}), timeout=60, python="false"))


def test_timeout_names_the_case_and_logs_each_threads_stack():
    with pytest.raises(process.WorkerError, match=r"timed out after 1 s$") as caught:
        list(process.stream_events(HangingJob(), timeout=1))
    assert caught.value.case_id == "the one that hangs"
    assert "in hang_forever" in caught.value.log
    assert "in _receive_until_closed" in caught.value.log
    assert not psutil.Process().children()
