"""The worker's end of the socket to the runner."""

import contextlib
import os
import queue
import signal
import socket
import threading

from lossscale_bench import protocol


class Channel:
    """Receives the `launch` message, and from then on kills this process group as soon as the runner exits."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._lines = self._socket.makefile("rb")
        self._releases = queue.SimpleQueue[protocol.BarrierRelease]()
        self.launch: protocol.Launch = protocol.decode_message(self._lines.readline())
        threading.Thread(target=self._receive_until_closed, daemon=True).start()

    def send(self, event: protocol.Event) -> None:
        self._socket.sendall(protocol.encode_message(event))

    def wait_at_barrier(self, value: float, exclusive: bool = True) -> float:
        """Waits for the workers in lockstep with this one, if any, and returns the maximum of all their values.

        With `exclusive`, the others stay blocked until this worker reaches its next barrier.
        """
        if not self.launch.in_lockstep:
            return value
        self.send(protocol.BarrierReached(value, exclusive))
        return self._releases.get().value

    def _receive_until_closed(self) -> None:
        with contextlib.suppress(ConnectionError):
            for line in self._lines:
                self._releases.put(protocol.decode_message(line))
        os.killpg(0, signal.SIGKILL)
