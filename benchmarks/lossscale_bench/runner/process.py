"""Starts a worker process, streams its events, and terminates it."""

import collections
import contextlib
import dataclasses
import errno
import importlib.util
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path

from lossscale_bench import protocol
from lossscale_bench.errors import find_host_failure
from lossscale_bench.runner import gpus
from lossscale_bench.store import text

# Importing TensorFlow and connecting to the other hosts count towards no case's timeout.
START_SECONDS = 120
_POLL_SECONDS = 0.2
_STACK_DUMP_SECONDS = 5
_MIN_FREE_BYTES = 2**20
WORKER = "lossscale_bench.worker.entry"


@dataclasses.dataclass
class WorkerError(Exception):
    reason: str
    case_id: str | None  # The name of the last `Started` event.
    log: str
    is_usage_error: bool = False

    def __str__(self) -> str:
        return self.reason


@dataclasses.dataclass(frozen=True)
class Spawned(protocol.Event):
    """The first event of a worker in lockstep, so that all workers can start up concurrently."""


@dataclasses.dataclass(frozen=True)
class Blocked(protocol.BarrierReached):
    """`BarrierReached`, with the function that sends its `BarrierRelease`."""

    release: Callable[[float], None]


def stream_events(
    job: protocol.Job,
    *,
    timeout: float,
    python: str = sys.executable,
    environment: Mapping[str, str | None] | None = None,
    overlay: Path | None = None,
    in_lockstep: bool = False,
) -> Generator[protocol.Event]:
    """Runs `job` in a worker and yields its events, or raises `WorkerError`.

    Args:
        job: what the worker does.
        timeout: the seconds that may be spent on each name of a `Started` event.
        python: the worker's interpreter.
        environment: variables to set, or with None to unset.
        overlay: a directory of packages that take precedence over the interpreter's own.
        in_lockstep: whether it yields `Spawned` first, and `Blocked` at each barrier.
    """
    with tempfile.TemporaryDirectory(prefix="lossscale-") as name, contextlib.ExitStack() as stack:
        scratch = Path(name)
        suite_path = _link_package("lossscale_bench", scratch / "suite")
        library_path = _link_package("lossscale", scratch / "library")
        variables = {
            "TF_CPP_MIN_LOG_LEVEL": "2",
            **os.environ,
            "KERAS_BACKEND": "tensorflow",
            "PYTHONPATH": _build_python_path(python, suite_path, library_path, overlay),
            "PYTHONSAFEPATH": "1",
            **(environment or {}),
        }
        variables |= gpus.get_worker_variables(python, variables)
        runner_socket, worker_socket = map(stack.enter_context, socket.socketpair())
        try:
            process = subprocess.Popen(
                [python, "-m", WORKER, str(worker_socket.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context((scratch / "log").open("wb")),
                stderr=subprocess.STDOUT,
                env={key: value for key, value in variables.items() if value is not None},
                pass_fds=[worker_socket.fileno()],
                start_new_session=True,
            )
        except OSError as error:
            raise WorkerError(f"cannot start {python}: {error.strerror}", None, "") from error
        worker_socket.close()
        worker = _Worker(process, runner_socket, scratch / "log", in_lockstep)
        stack.callback(worker.kill_group)
        worker.send_message(protocol.Launch(job, [library_path, os.getcwd()], in_lockstep))
        if in_lockstep:
            yield Spawned()
        yield from worker.stream_events(timeout)


def _link_package(package: str, directory: Path) -> str:
    """Creates a `directory` that holds only `package`, so that another interpreter sees none of our dependencies."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(package)
    directory.mkdir()
    (directory / package).symlink_to(Path(spec.origin).absolute().parent)
    return str(directory)


def _build_python_path(python: str, suite_path: str, library_path: str, overlay: Path | None) -> str:
    paths = [suite_path]
    if overlay is not None:
        paths.append(str(overlay))
    inherited = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if python == sys.executable:
        paths += [library_path, *inherited]
    else:  # If that interpreter has its own lossscale, that is the one to measure.
        paths += [path for path in inherited if not Path(path, "lossscale").is_dir()]
    return os.pathsep.join(paths)


@dataclasses.dataclass
class _Worker:
    """The runner's view of one worker process."""

    process: subprocess.Popen[bytes]
    connection: socket.socket
    log_path: Path
    in_lockstep: bool
    _partial_line: bytes = b""

    def send_message(self, message: protocol.Launch | protocol.BarrierRelease) -> None:
        self.connection.settimeout(START_SECONDS)
        with contextlib.suppress(ConnectionError, TimeoutError):  # `stream_events` reports the exit or the timeout.
            self.connection.sendall(protocol.encode_message(message))

    def release_barrier(self, value: float) -> None:
        self.send_message(protocol.BarrierRelease(value))

    def read_log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def stream_events(self, timeout: float) -> Iterator[protocol.Event]:
        current_name: str | None = None
        has_started = False
        has_finished = False
        elapsed: dict[str | None, float] = collections.defaultdict(float)
        while True:
            start = time.monotonic()
            exit_status = self._wait_for_events()
            wait_seconds = time.monotonic() - start  # Excludes the time that the runner spends on other workers.
            for event in self._receive_events():
                match event:
                    case protocol.JobFailed() if not has_finished:
                        raise self._create_error(event.reason, current_name, event.is_usage_error)
                    case protocol.Started():
                        if not has_started:
                            elapsed.clear()
                        current_name = event.name
                        has_started = True
                    case protocol.CaseFailed():
                        error = self._create_error(event.reason, event.case_id)
                        event = protocol.CaseFailed(event.case_id, error.reason, error.log)
                    case protocol.SampleMeasured() if event.sample.get("costs") and self._describe_host_failure():
                        error = self._create_error("its counts may lack programs that XLA could not dump", None)
                        event = protocol.CaseFailed(event.case_id, error.reason, error.log)
                    case protocol.BarrierReached():
                        event = Blocked(event.value, event.exclusive, self.release_barrier)
                    case protocol.JobFinished():
                        has_finished = True
                yield event
            if exit_status is not None:
                if has_finished:
                    return
                raise self._create_error(_describe_exit(exit_status, self.read_log()), current_name)
            elapsed[current_name] += wait_seconds
            limit = timeout if has_started else timeout + START_SECONDS
            if elapsed[current_name] > limit:
                self._dump_stacks()
                reason = f"timed out after {limit:g} s"
                raise self._create_error(reason if has_started else f"{reason} while starting", current_name)

    def _describe_host_failure(self) -> str | None:
        """XLA only logs a failed write, and with a full temporary directory a worker cannot even log one."""
        if shutil.disk_usage(self.log_path.parent).free < _MIN_FREE_BYTES:
            return f"{tempfile.gettempdir()}: {os.strerror(errno.ENOSPC)}"
        if host_failure := find_host_failure(self.read_log()):
            return f"the log says: {host_failure}"
        return None

    def _create_error(self, reason: str, name: str | None, is_usage_error: bool = False) -> WorkerError:
        """Adds to `reason` a failure of the host that may have caused it, so that `--resume` retries the case."""
        if not find_host_failure(reason) and (host_failure := self._describe_host_failure()):
            reason += f" ({host_failure})"
        return WorkerError(reason, name, self.read_log(), is_usage_error)

    def _wait_for_events(self) -> int | None:
        """Waits for up to one poll interval, and returns the exit status if the worker has exited.

        Waking up for each event would take CPU time from the timed steps, so it does that only when the worker may be
        blocked: at a barrier, or in the middle of a long message.
        """
        poller = select.poll()
        poller.register(self.connection, select.POLLIN if self.in_lockstep or self._partial_line else select.POLLHUP)
        if any(flags & select.POLLHUP for _, flags in poller.poll(1000 * _POLL_SECONDS)):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_POLL_SECONDS)
        return self.process.poll()

    def _receive_events(self) -> list[protocol.Event]:
        """Returns the events that have arrived, without blocking."""
        chunks = [self._partial_line]
        self.connection.setblocking(False)
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while chunk := self.connection.recv(2**16):
                chunks.append(chunk)
        *lines, self._partial_line = b"".join(chunks).split(b"\n")
        return [protocol.decode_message(line, text.escape_object_surrogates) for line in lines]

    def _dump_stacks(self) -> None:
        """On SIGUSR1 a worker writes each thread's stack to its log, and then terminates."""
        self.process.send_signal(signal.SIGUSR1)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_STACK_DUMP_SECONDS)


def _describe_exit(status: int, log: str) -> str:
    if status == -signal.SIGKILL:
        return "the worker was killed (SIGKILL), most likely for running out of memory"
    cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    if last_line := log.strip().rpartition("\n")[2][:300]:
        return f"the worker crashed ({cause}): {last_line}"
    return f"the worker crashed ({cause})"
