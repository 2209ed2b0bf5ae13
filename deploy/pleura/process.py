"""Settings that are for the whole process, so the command makes them, and the library does not."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_NEW_OBJECTS = 20_000  # between two searches for garbage; highdicom loads large tables at its first use


def reuse_freed_memory() -> None:
    """Otherwise large arrays, such as a film's or a message's, go back to the kernel and are zeroed anew."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_TRIM_THRESHOLD, 256 * 2**20)


@contextmanager
def importing() -> Iterator[None]:
    """Libraries make a great many objects and no garbage, and the collector would search them again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(_NEW_OBJECTS)
        gc.enable()


def skip_teardown() -> None:
    """For a command that has succeeded. Threads end and exit handlers run, but no library is taken apart."""

    def leave() -> None:
        atexit.unregister(leave)
        atexit._run_exitfuncs()
        with suppress(OSError, ValueError, AttributeError):  # Python's own exit then deals with the stream
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    atexit.register(leave)
