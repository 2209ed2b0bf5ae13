"""Films that wait to be segmented. None is deleted until there is a verdict on it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pleura_node.pacs.retries import Retries
from pleura_shared.files import private_folder, write_atomically
from pleura_shared.identity import digest

MAX_CRASHES = 3
_BATCH = 64


def image_uid(name: str) -> str:
    """From a film's name in the inbox."""
    return name.rpartition("-")[0]


class Inbox:
    def __init__(self, out: Path) -> None:
        self.folder, self._aside = private_folder(out / "inbox"), out / "set-aside"
        self._retries = Retries()

    def add(self, sop_instance_uid: str, content: bytes) -> None:
        """The name holds the UID, to find the film in the PACS, and a digest, for UIDs can repeat."""
        safe_uid = re.sub(r"[^0-9.]", "", sop_instance_uid).strip(".")[:64] or "0"
        write_atomically(self.folder / f"{safe_uid}-{digest(content)[:12]}.dcm", content, private=True)

    def batch(self) -> list[Path]:
        """The next films that may be worked on at once, the oldest first."""
        arrivals = {}
        for path in self.folder.glob("*.dcm"):
            with suppress(FileNotFoundError):  # the operator took it away
                arrivals[path] = path.stat().st_mtime
        by_uid: dict[str, Path] = {}  # a second copy waits, and then finds the results of the first
        for path in self._retries.due(sorted(arrivals, key=arrivals.__getitem__)):
            by_uid.setdefault(image_uid(path.name), path)
        films = list(by_uid.values())[:_BATCH]
        suspects = [path for path in films if self.crashes(path)]
        return suspects[:1] or films  # alone, so that a further crash is plainly its own

    def crashes(self, path: Path) -> int:
        """How often the listener died while it worked on this film."""
        try:
            return _tally(path).stat().st_size
        except FileNotFoundError:
            return 0

    @contextmanager
    def working_on(self, path: Path) -> Iterator[None]:
        """Leaves a mark that only a crash or a kill would not remove."""
        write_atomically(_tally(path), b"x" * (self.crashes(path) + 1), private=True, durable=False)
        try:
            yield
        finally:
            _tally(path).unlink(missing_ok=True)

    def postpone(self, path: Path) -> None:
        self._retries.postpone(path)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        (self._aside / path.name).unlink(missing_ok=True)
        self._retries.forget(path)

    def set_aside(self, path: Path) -> None:
        path.replace(private_folder(self._aside) / path.name)
        self._retries.forget(path)


def _tally(path: Path) -> Path:
    return path.with_name(f".{path.stem}.tries")
