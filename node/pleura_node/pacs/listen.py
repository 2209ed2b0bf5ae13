"""A film's way through the listener: inbox, results, outbox. It leaves one place only when it is safe in the next."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from pleura_node.pacs.peers import Caller, Destination, check_title
from pleura_node.pacs.receiver import receiving
from pleura_node.pacs.sender import keep_sending
from pleura_node.parallel import in_parallel
from pleura_node.results.store import Store
from pleura_shared.errors import PleuraError
from pleura_shared.files import private_folder, write_atomically
from pleura_shared.locks import exclusively

_BATCH = 64
log = logging.getLogger(__name__)


def listen(
    out: Path,
    allow: Sequence[str],
    send_to: str,
    model: Path | None = None,
    *,
    port: int = 11112,
    bind: str = "127.0.0.1",
    title: str = "PLEURA",
) -> None:
    """Runs until stopped. `out` is a results folder, which also holds the inbox and the outbox."""
    callers, destination = [Caller.parse(text, bind) for text in allow], Destination.parse(send_to)
    title, inbox, outbox = check_title(title), out / "inbox", out / "outbox"
    if not (out / ".listening").exists() and out.is_dir() and any(out.iterdir()):
        raise PleuraError(f"{out} holds files that `pleura listen` did not write. Choose another --out.")
    (private_folder(out) / ".listening").touch()
    store = Store(out, model)
    with ExitStack() as running:
        running.enter_context(exclusively(out / ".listening.lock", f"Another listener is writing to {out}."))
        store.sweep(private_folder(inbox), private_folder(outbox))
        running.enter_context(receiving(inbox, title, bind, port, callers))
        running.callback((stop := threading.Event()).set)
        threading.Thread(target=keep_sending, args=(outbox, title, destination, stop), daemon=True).start()
        log.info("Listening as %s on %s, port %d. Results go to %s.", title, bind, port, destination)
        _keep_segmenting(store, inbox, outbox)


def _keep_segmenting(store: Store, inbox: Path, outbox: Path) -> None:
    def pass_on(path: Path) -> None:
        """A film that comes again gets the same objects, with the same UIDs, so the PACS keeps one copy."""
        row = store.recall(path.name, "") or store.segment(path.name, "", path)
        for column in row.outputs.keys() & {"seg", "sr"}:
            content = (store.out / row.outputs[column]).read_bytes()
            write_atomically(outbox / f"{path.stem}-{column}.dcm", content, private=True)
        path.unlink()
        log.info("%s: %s.", path.name, ", ".join([row.status, *row.reasons]))

    report_due, report_seconds = 0.0, 0.0
    while True:
        films = sorted(inbox.glob("*.dcm"), key=lambda path: path.stat().st_mtime)[:_BATCH]
        try:
            if films:
                list(in_parallel(pass_on, films))
                report_due = min(report_due, time.monotonic() + 20 * report_seconds)  # a long report waits longer
            if (began := time.monotonic()) >= report_due:
                store.publish(sorted(store.rows(), key=lambda row: row.file))
                report_due, report_seconds = math.inf, time.monotonic() - began
        except OSError as error:
            log.warning("Cannot write to %s: %s. Films wait in the inbox.", store.out, error.strerror)
            time.sleep(5)
        time.sleep(0 if films else 0.1)
