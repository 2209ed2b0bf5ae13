"""Working on films in a process for each core. Threads keep only a few busy, for they take turns to run Python."""

import math
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import cv2
import torch

from pleura_node.parallel import in_order, in_parallel
from pleura_shared.errors import PleuraError

Item = TypeVar("Item")
Result = TypeVar("Result")
_BYTES_A_PROCESS = 2**29
_ITEMS_A_PROCESS = 2  # fewer would not repay its start
_GROUP = Path("/sys/fs/cgroup")  # a container's limits
_work: Callable[[Any], Any]  # in a worker, which inherits it, so that no model is copied


@contextmanager
def in_processes(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Iterable[Result]]:
    """Gives the results in order. It forks, so it is for a program that has no other threads and has run no network."""
    count = min(usable_cores(), len(items) // _ITEMS_A_PROCESS) if sys.platform == "linux" else 1
    if count < 2 or torch.cuda.is_available():
        yield in_parallel(work, items)
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _become_worker, (work,))
    try:
        pool.submit(int).result()  # it forks now, before the caller's progress bar starts a thread
        yield in_order(pool, _do, items, ahead=8 * count)
    except BrokenProcessPool:
        raise PleuraError(
            "A worker process died, perhaps for lack of memory. What was done is kept. "
            "Run it again, with fewer processes if need be: OMP_NUM_THREADS=2."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def usable_cores() -> int:
    """As many as this process may run on and has the memory for, or as OMP_NUM_THREADS says."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [len(os.sched_getaffinity(0)), memory // _BYTES_A_PROCESS]
    with suppress(OSError, ValueError):  # each is absent, or "max", where there is no limit
        quota, period = map(int, (_GROUP / "cpu.max").read_text().split())
        limits.append(math.ceil(quota / period))
    with suppress(OSError, ValueError):
        limits.append(int((_GROUP / "memory.max").read_text()) // _BYTES_A_PROCESS)
    return max(1, min(limits))


def _become_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    for number in (signal.SIGINT, signal.SIGHUP):  # a terminal tells every process, and the parent stops the rest
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _do(item: Any) -> Any:
    return _work(item)
