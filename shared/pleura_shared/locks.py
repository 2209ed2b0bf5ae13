"""Locks that the operating system releases when their process dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from pleura_shared.errors import PleuraError


def lock(path: Path, timeout: float = -1) -> FileLock:
    return FileLock(path, timeout, mode=0o600)


@contextmanager
def exclusively(path: Path, busy: str) -> Iterator[None]:
    """Hold the lock, or fail with the message `busy`. The wait outlasts a look by `is_held`."""
    try:
        held = lock(path, timeout=1).acquire()
    except Timeout as error:
        raise PleuraError(busy) from error
    with held:
        yield


def is_held(path: Path) -> bool:
    try:
        with lock(path, timeout=0.1):
            return False
    except Timeout:
        return True
