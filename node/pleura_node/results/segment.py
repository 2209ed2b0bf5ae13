"""`pleura segment`: a folder of films to a results folder."""

import re
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from zlib import crc32

from pleura_node.imaging.discovery import find_files
from pleura_node.imaging.film import UnusableFile
from pleura_node.outputs import TABLE_LOCK, is_output
from pleura_node.parallel import in_parallel
from pleura_node.processes import in_processes
from pleura_node.results.store import Store
from pleura_node.results.table import NO_EXTRAS, Extras, Row
from pleura_shared.errors import PleuraError
from pleura_shared.locks import exclusively, lock
from pleura_shared.progress import say, track


@dataclass(frozen=True)
class Shard:
    """One of `count` parts of a folder. A file's part follows from its name, so it stays put as others are added."""

    index: int = 0
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        """Schedulers count from 0 or from 1, so 0/4 and 4/4 are the same part."""
        found = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
        index, count = map(int, found.groups()) if found else (0, 0)
        if not 0 <= index <= count > 0:
            raise PleuraError(f"--shard takes a part and the number of parts, such as 2/8, not {text!r}.")
        return cls(index % count, count)

    def __contains__(self, file: str) -> bool:
        return crc32(file.encode(errors="surrogateescape")) % self.count == self.index


def segment_folder(
    folder: Path,
    out: Path,
    model: Path | None = None,
    shard: str = "1/1",
    structures: str | Iterable[str] | None = None,
    extras: Extras = NO_EXTRAS,
    *,
    fork: bool = False,
) -> list[Row]:
    """Every file gets a row. One that cannot be segmented gets the reason, and the run goes on.

    Work that is already in `out` is kept. The table and the rows that are returned cover every shard that is there.
    A program that may `fork` uses every core, and not only the few that threads can.
    """
    part = Shard.parse(shard)
    files = [path.relative_to(folder).as_posix() for path in find_files(folder, skip=is_output)]
    if not files:
        raise PleuraError(f"{folder} holds no files.")
    store = Store(out, model, folder, structures, extras)

    def recall(file: str) -> Row | None:
        return store.recall(file, folder / file)

    def segment(file: str) -> Row:
        try:
            return store.segment(file, folder / file)
        except UnusableFile as reason:
            return store.skip(file, folder / file, reason)

    with exclusively(out / f".{part.index}-of-{part.count}.lock", f"Another `pleura segment` is writing to {out}."):
        known = {file: recall(file) for file in files if file in part}
        # A skipped file is tried again, for it may have been a network drive that failed.
        due = [file for file, row in known.items() if row is None or not row.outputs]
        if done := len(known) - len(due):
            say(f"{done} of {len(known)} files were done already.")
        with in_processes(segment, due) if fork else nullcontext(in_parallel(segment, due)) as made:
            known |= {row.file: row for row in track(made, "Segmenting", len(known), done)}

        with lock(out / TABLE_LOCK):  # so that the last shard to finish is the last to write
            rows = [row for file in files if (row := known.get(file) or recall(file))]
            missing = len(files) - len(rows)
            store.publish(rows, missing)
            if missing:
                say(f"{missing} files are left to other shards. The last to finish here completes the report.")
            else:
                store.sweep()
    return rows
