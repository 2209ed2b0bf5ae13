"""Progress and notices for the person at the terminal, or in a service's log."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from pleura_shared.imports import random_state_kept

with random_state_kept():
    from rich import progress
    from rich.console import Console

Item = TypeVar("Item")
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_SECONDS_BETWEEN_LINES = 15


def say(text: str) -> None:
    console.print(text)


def track(items: Iterable[Item], label: str, total: int, done: int = 0) -> Iterator[Item]:
    """A bar on a terminal; elsewhere, a line now and then."""
    if console.is_terminal:
        yield from progress.track(items, label, total=total, completed=done, console=console)
        return
    last = time.monotonic()
    for count, item in enumerate(items, done + 1):
        yield item
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES or count == total:
            say(f"{label}: {count} of {total}")
            last = time.monotonic()
