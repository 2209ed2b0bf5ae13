"""Output folders, in which nothing is overwritten but our own earlier work."""

import os
import re
from contextlib import suppress
from pathlib import Path

from pleura_shared.errors import PleuraError
from pleura_shared.files import write_atomically
from pleura_shared.identity import digest

RESULTS_MARKER, TRANSLATIONS_MARKER = ".pleura-results", ".pleura-translations"
LISTENER_MARKER, RECEIPTS, EARLIER = ".listening", ".receipts", "earlier"
REVIEWS, LISTING, TABLE_LOCK = ".reviews", ".listing.json", ".table.lock"
RESULTS_CONTENTS = [
    *("results.csv", "report.html", "masks", "seg", "sr", "overlays", "crops"),
    *(EARLIER, RECEIPTS, REVIEWS, LISTING),
]


def is_results_folder(path: Path) -> bool:
    """What is in one is a model's output, and must never be taken for a film or a label."""
    return os.path.exists(path / RESULTS_MARKER)  # noqa: PTH110 (Path.exists raises where access is denied)


def is_output(path: Path) -> bool:
    """Whether this entry of a folder is ours. Films may lie beside the outputs in a results folder, and are not."""
    if path.name in (*RESULTS_CONTENTS, RESULTS_MARKER) or (path.name.startswith(".") and path.suffix == ".lock"):
        return is_results_folder(path.parent)
    return os.path.exists(path / LISTENER_MARKER)  # noqa: PTH110


def claim_folder(out: Path, marker: str, names: list[str] | None = None, source: Path | None = None) -> None:
    """Make `out`, and mark it as ours. `names` are what will be written in it; None means that any name may be."""
    written = [out] if names is None else [out / name for name in names]
    if source and (
        out.resolve() == source.resolve() or any(source.resolve().is_relative_to(p.resolve()) for p in written)
    ):
        raise PleuraError(f"Writing to {out} would mix outputs with the films in {source}. Choose another --out.")
    present = list(out.iterdir()) if out.is_dir() else []  # first, for another shard may be claiming it just now
    if not (out / marker).exists():
        for path in present:
            if names is None or path.name in names:
                raise PleuraError(f"{path} was not written by this command, and could be lost. Choose another --out.")
    make_folders(out)
    (out / marker).touch(0o600)
    for path in present:  # an earlier release left these open to all
        if names is None or path.name in names:
            with suppress(OSError):  # some file systems have no permissions
                path.chmod(path.stat().st_mode & 0o700)


def make_folders(folder: Path) -> None:
    """Those that are missing become their owner's alone. `mkdir` would leave the parents open."""
    if not folder.is_dir():
        make_folders(folder.parent)
        folder.mkdir(0o700, exist_ok=True)


def write_output(path: Path, content: bytes, *, durable: bool = False) -> None:
    """It shows or names a patient, so it is its owner's alone."""
    make_folders(path.parent)
    write_atomically(path, content, private=True, durable=durable)


def flat_name(file: str) -> str:
    """A short, safe name for one input's outputs. It differs for equal names in different folders."""
    readable = re.sub(r"[^\w-]+", "_", Path(file).stem)[-48:]
    return f"{readable}-{digest(file.encode(errors='surrogateescape'))[:12]}"
