"""Atomic writes. After a full disk, a crash or a kill, a path holds either its old contents or its new ones."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replace_atomically(path: Path, suffix: str | None = None) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block succeeds. Creates the parent directory.

    The temporary path ends in `suffix`. That defaults to the suffix of `path`, from which some writers infer a format.
    """
    target = path.resolve()  # A symbolic link stays one.
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".partial-{os.getpid()}{path.suffix if suffix is None else suffix}")
    try:
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())  # Some file systems report a full disk only here.
        temporary.replace(target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with replace_atomically(path, suffix="") as temporary:  # No reader takes a leftover for a result.
        temporary.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    """Writes `text` as UTF-8."""
    write_bytes(path, text.encode())
