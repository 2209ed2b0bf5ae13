"""Working on several films at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")
WORKERS = min(4, torch.get_num_threads())  # decoders and torch release the GIL, but the code between them does not


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`. It reads only a little ahead, so memory does not grow with the number of items."""
    threads = torch.get_num_threads()
    with ExitStack() as stack:
        torch.set_num_threads(max(1, threads // WORKERS))
        stack.callback(torch.set_num_threads, threads)
        yield from in_order(stack.enter_context(ThreadPoolExecutor(WORKERS)), work, items, ahead=2 * WORKERS)


def in_order(pool: Executor, work: Callable[[Item], Result], items: Iterable[Item], ahead: int) -> Iterator[Result]:
    pending: deque[Future[Result]] = deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
