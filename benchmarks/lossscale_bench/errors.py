"""The errors that commands expect."""

import errno
import os

_HOST_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.EMFILE, errno.ENOMEM)


class UsageError(Exception):
    """Invalid arguments or unusable input. The command prints the message and exits 2."""


class UnsupportedError(Exception):
    """A case cannot run in this environment, or with this workload."""


def find_host_failure(text: str) -> str | None:
    """Returns the system's error message in `text` if it reports a failure of the host, such as a full disk.

    It searches text because TensorFlow, XLA and uv pass on `strerror`, but not `errno`.
    """
    return next((message for message in map(os.strerror, _HOST_ERRNOS) if message in text), None)
