"""Standard streams whose reader may exit early, as `head` does."""

import io
import sys
from typing import Any

BROKEN_PIPE_STATUS = 141  # What a shell reports for SIGPIPE.


class PipeSafeStream(io.FileIO):
    """Discards output after a write error, so that the command still stores its results."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = error
            return len(data)


def get_exit_status(status: int, raw_streams: list[PipeSafeStream]) -> int:
    """Returns `status`, unless output was lost: then the status must not pass for a verdict."""
    if sys.stdout is not None:
        sys.stdout.flush()
    error = next((raw_stream.error for raw_stream in raw_streams if raw_stream.error), None)
    if error is None or isinstance(error, BrokenPipeError):
        return BROKEN_PIPE_STATUS if error else status
    print(f"lossscale: cannot write the output: {error.strerror}", file=sys.stderr)
    return 2


def install_streams() -> list[PipeSafeStream]:
    """Replaces stdout and stderr. Text that their encoding lacks is escaped."""
    raw_streams = []
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is not None:
            raw_stream = PipeSafeStream(stream.fileno(), "w", closefd=False)
            raw_streams.append(raw_stream)
            text = io.TextIOWrapper(
                io.BufferedWriter(raw_stream), stream.encoding, "backslashreplace", line_buffering=True
            )
            setattr(sys, name, text)
    return raw_streams
