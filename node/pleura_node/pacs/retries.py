"""Trying again later, file by file, so that one that fails holds up no other."""

import time
from collections.abc import Iterable
from pathlib import Path

SOONEST_RETRY, LATEST_RETRY = 1.0, 60.0  # seconds


def longer(pause: float) -> float:
    return min(LATEST_RETRY, max(SOONEST_RETRY, 2 * pause))


class Retries:
    def __init__(self) -> None:
        self._pauses: dict[Path, float] = {}
        self._due: dict[Path, float] = {}

    def due(self, paths: Iterable[Path]) -> list[Path]:
        """Those that have failed least come first, and otherwise the order is kept."""
        now = time.monotonic()
        ready = [path for path in paths if self._due.get(path, now) <= now]
        return sorted(ready, key=lambda path: self._pauses.get(path, 0))

    def postpone(self, path: Path) -> None:
        self._pauses[path] = longer(self._pauses.get(path, 0))
        self._due[path] = time.monotonic() + self._pauses[path]

    def forget(self, path: Path) -> None:
        self._pauses.pop(path, None)
        self._due.pop(path, None)
