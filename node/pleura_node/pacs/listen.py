"""A film's way through the listener: inbox, results, outbox. It leaves one place only when it is safe in the next."""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from pleura_node.imaging.faults import DamagedFile, PassingFault
from pleura_node.imaging.film import UnusableFile
from pleura_node.outputs import LISTENER_MARKER, make_folders
from pleura_node.pacs.inbox import MAX_CRASHES, Inbox, image_uid
from pleura_node.pacs.peers import Caller, Destination, check_title
from pleura_node.pacs.receiver import receiving
from pleura_node.pacs.sender import Sender
from pleura_node.pacs.tls import Tls
from pleura_node.parallel import in_parallel
from pleura_node.results.store import Store
from pleura_node.results.table import Extras, Row
from pleura_shared.errors import PleuraError
from pleura_shared.files import private_folder, write_atomically
from pleura_shared.locks import exclusively

_SENT_BACK = ("seg", "sr", "capture")
_IDLE_SECONDS, _SECONDS_AFTER_A_FAULT = 0.1, 5
_REPORT_PATIENCE = 20  # the report waits this many times as long as it took, so a long one does not hold films up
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
    tls: Tls | None = None,
) -> None:
    """Runs until stopped. `out` is a results folder, which also holds the inbox and the outbox."""
    callers = [Caller.parse(text, bind) for text in allow]
    destination, title = Destination.parse(send_to), check_title(title)
    if not (out / LISTENER_MARKER).exists() and out.is_dir() and any(out.iterdir()):
        raise PleuraError(f"{out} holds files that `pleura listen` did not write. Choose another --out.")
    make_folders(out)
    (private_folder(out) / LISTENER_MARKER).touch(0o600)
    store = Store(out, model, extras=Extras(captures=True))
    with ExitStack() as running:
        running.enter_context(exclusively(out / ".listening.lock", f"Another listener is writing to {out}."))
        inbox, outbox = Inbox(out), private_folder(out / "outbox")
        store.sweep(inbox.folder, outbox, out / "capture")
        running.enter_context(receiving(inbox, title, bind, port, callers, tls))
        stop = threading.Event()
        running.callback(stop.set)
        threading.Thread(target=Sender(outbox, title, destination, tls).run, args=(stop,), daemon=True).start()
        security = "with TLS" if tls else "without TLS"
        log.info("Listening as %s on %s, port %d, %s. Results go to %s.", title, bind, port, security, destination)
        _Relay(inbox, store, outbox).run()


class _Relay:
    def __init__(self, inbox: Inbox, store: Store, outbox: Path) -> None:
        self._inbox, self._store, self._outbox = inbox, store, outbox
        self._files_by_uid: dict[str, set[str]] = defaultdict(set)
        for row in store.rows():
            self._files_by_uid[image_uid(row.file)].add(row.file)

    def run(self) -> None:
        report_due, report_seconds = 0.0, 0.0
        while True:
            try:
                if films := self._inbox.batch():
                    list(in_parallel(self._pass_on, films))
                    report_due = min(report_due, time.monotonic() + _REPORT_PATIENCE * report_seconds)
                if (began := time.monotonic()) >= report_due:
                    self._store.publish(self._store.rows())
                    report_due, report_seconds = math.inf, time.monotonic() - began
                time.sleep(0 if films else _IDLE_SECONDS)
            except (OSError, MemoryError) as error:
                self._cannot_write(error)
                time.sleep(_SECONDS_AFTER_A_FAULT)

    def _pass_on(self, path: Path) -> None:
        try:
            with self._inbox.working_on(path):
                try:
                    row = self._segment(path)
                except UnusableFile as reason:
                    row = self._skip(path, reason)
        except (OSError, MemoryError) as error:
            self._cannot_write(error)
            self._inbox.postpone(path)
        else:
            log.info("%s: %s.", path.name, ", ".join([row.status, *row.reasons]))

    def _segment(self, path: Path) -> Row:
        """A film that comes again gets the same objects, with the same UIDs, so the PACS keeps one copy."""
        if self._inbox.crashes(path) > MAX_CRASHES:  # this try is counted too
            raise DamagedFile(f"the listener died {MAX_CRASHES} times while it worked on this film")
        files = self._files_by_uid[image_uid(path.name)]
        row = self._store.recall_twin(files, path) or self._store.segment(path.name, path)
        files.add(row.file)
        for column in row.outputs.keys() & _SENT_BACK:
            content = (self._store.out / row.outputs[column]).read_bytes()
            write_atomically(self._outbox / f"{Path(row.file).stem}-{column}.dcm", content, private=True)
        self._store.forget_skip(path.name)
        self._inbox.remove(path)
        return row

    def _skip(self, path: Path, reason: UnusableFile) -> Row:
        row = self._store.skip(path.name, path, reason)
        if isinstance(reason, PassingFault):
            self._inbox.postpone(path)
        elif isinstance(reason, DamagedFile):
            self._inbox.set_aside(path)
        else:
            self._inbox.remove(path)
        return row

    def _cannot_write(self, error: OSError | MemoryError) -> None:
        reason = getattr(error, "strerror", "no memory")
        log.warning("Cannot write to %s: %s. Films wait in the inbox.", self._store.out, reason)
