"""The site's ledger: an append-only, hash-chained log in SQLite, beside a copy of every update that left."""

import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from pydantic import TypeAdapter

from pleura_node.privacy.events import Account, Entry, Event, Limits, Opened, Recovered
from pleura_node.privacy.witness import Witness, witness_path
from pleura_shared.errors import PleuraError
from pleura_shared.files import write_atomically
from pleura_shared.identity import digest
from pleura_shared.locks import exclusively, lock
from pleura_shared.progress import say
from pleura_shared.protocol import wire
from pleura_shared.protocol.messages import Update
from pleura_shared.records import check_version

FORMAT_VERSION = 2  # it adds to version 1 only, which is raised at its first new entry
_UPDATE = TypeAdapter(Update)
_SCHEMA = """
CREATE TABLE log (number INTEGER PRIMARY KEY, entry TEXT NOT NULL, hash TEXT NOT NULL);
CREATE TABLE updates (sha256 TEXT PRIMARY KEY, body BLOB NOT NULL);
CREATE TRIGGER no_change BEFORE UPDATE ON log BEGIN SELECT RAISE(ABORT, 'the log is append-only'); END;
CREATE TRIGGER no_removal BEFORE DELETE ON log BEGIN SELECT RAISE(ABORT, 'the log is append-only'); END;
"""


class LedgerError(PleuraError):
    """The ledger cannot be trusted or written, so nothing more may leave."""


class Transaction:
    """The ledger inside one transaction. Reading it checks the whole chain."""

    account: Account

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        self.entries: list[Entry] = []
        self.hashes: list[str] = []
        self.witnessed = True
        for text, stored_hash in database.execute("SELECT entry, hash FROM log ORDER BY number"):
            if self._chained(text) != stored_hash:
                raise sqlite3.DatabaseError(f"entry {len(self.hashes) + 1} does not match its hash")
            self._follow(Entry.model_validate_json(text), stored_hash)

    def add(self, event: Event) -> None:
        entry = Entry(time=datetime.now(UTC), what=event)
        text = entry.model_dump_json(exclude_none=True)
        chained = self._chained(text)
        self.database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        self.database.execute("INSERT INTO log (entry, hash) VALUES (?, ?)", (text, chained))
        self._follow(entry, chained)
        if isinstance(event, Recovered):
            lost = sum(charge.epsilon for charge in event.charges)
            say(f"This ledger was behind, as if restored from a backup. ε = {lost:.3f} has been charged again.")

    def keep_update(self, update: Update) -> str:
        """Returns its digest."""
        body = wire.encode(update)
        sha256 = digest(body)
        self.database.execute("INSERT OR IGNORE INTO updates VALUES (?, ?)", (sha256, body))
        return sha256

    def kept_update(self, sha256: str) -> Update:
        row = self.database.execute("SELECT body FROM updates WHERE sha256 = ?", (sha256,)).fetchone()
        if row is None or not isinstance(row[0], bytes) or digest(row[0]) != sha256:
            raise sqlite3.DatabaseError("a stored update is missing or changed")
        is_json = row[0].startswith(b"{")  # as format 1 kept it
        return Update.model_validate_json(row[0]) if is_json else wire.decode(_UPDATE, row[0])

    def _chained(self, text: str) -> str:
        previous = self.hashes[-1] if self.hashes else ""
        return digest(f"{previous}\n{text}".encode())

    def _follow(self, entry: Entry, chained: str) -> None:
        if isinstance(entry.what, Opened):
            self.account = Account(entry.what, entry.what.limits, entry.what.structures)
        self.account.apply(entry)
        self.entries.append(entry)
        self.hashes.append(chained)


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._last: tuple[Transaction, tuple[int, ...]] | None = None  # as we left it, with the file's stamp then
        with self._opened() as tx:
            self._witness = witness_path(tx.account.opened.ledger)

    @classmethod
    def create(cls, path: Path, site: str, structures: tuple[str, ...], limits: Limits) -> "Ledger":
        """It is built in memory, so that a crash cannot leave half of one."""
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
            database.executescript(_SCHEMA)
            tx = Transaction(database)
            tx.add(Opened(ledger=secrets.token_hex(8), site=site, structures=structures, limits=limits))
            _write_witness(witness_path(tx.account.opened.ledger), tx)
            write_atomically(path, database.serialize(), private=True)
        return cls(path)

    def sole_spender(self) -> AbstractContextManager[None]:
        """The lock lies beside the witness, so it also keeps out a copy of this home."""
        return exclusively(self._witness.with_suffix(".running"), "Another node is already running on this ledger.")

    @contextmanager
    def transaction(self, *, need_witness: bool = True) -> Iterator[Transaction]:
        """All that is added is on disk when the block ends, or none of it is."""
        with lock(self._witness.with_suffix(".lock")):
            with self._opened() as tx:
                known = len(tx.hashes)
                if witness := Witness.load_if_there(self._witness):
                    known = witness.entries if witness.last_hash == tx.hashes[-1] else 0
                    for event in witness.repairs(tx.account, tx.hashes):
                        tx.add(event)
                elif need_witness:
                    raise LedgerError(UNWITNESSED)
                else:
                    tx.witnessed = False
                yield tx
            if len(tx.hashes) != known:
                _write_witness(self._witness, tx)

    def verify(self) -> Transaction:
        """Checks the chain, the witness and every stored update, and returns the ledger to read."""
        self._last = None
        with self.transaction(need_witness=False) as tx:
            for run in tx.account.runs.values():
                for sha256 in run.updates.values():
                    tx.kept_update(sha256)
        return tx

    @contextmanager
    def _opened(self) -> Iterator[Transaction]:
        try:
            address = f"{self._path.absolute().as_uri()}?mode=rw"  # never create one: that would reset the budget
            with closing(sqlite3.connect(address, timeout=60, isolation_level=None, uri=True)) as database:
                database.execute("PRAGMA synchronous = EXTRA")
                database.execute("BEGIN IMMEDIATE")
                check_version(database.execute("PRAGMA user_version").fetchone()[0], FORMAT_VERSION, self._path)
                tx = self._unchanged(database) or Transaction(database)
                if not tx.entries:
                    raise sqlite3.DatabaseError("its log is empty")
                yield tx
                database.execute("COMMIT")
            self._last = tx, self._stamp()
        except sqlite3.DatabaseError as error:
            raise LedgerError(
                f"The ledger {self._path} is damaged, missing or cannot be written ({error}). It is never reset. "
                "If the disk is full, free some space and start again. Otherwise restore the home from a backup: "
                "later spending will be charged again."
            ) from error

    def _unchanged(self, database: sqlite3.Connection) -> Transaction | None:
        """Saves checking the chain again, as long as nothing else has touched the file."""
        if self._last is None:
            return None
        (tx, stamp), self._last = self._last, None
        end = database.execute("SELECT hash FROM log ORDER BY number DESC LIMIT 1").fetchone()
        if stamp != self._stamp() or end != (tx.hashes[-1],):
            return None
        tx.database, tx.witnessed = database, True
        return tx

    def _stamp(self) -> tuple[int, ...]:
        status = self._path.stat()
        return status.st_ino, status.st_size, status.st_ctime_ns


UNWITNESSED = (
    "This ledger's witness is not on this machine, so the home may be an old copy that shows too little spent. "
    "Look up the site's true total, then run `pleura node recover --spent EPSILON`."
)


def _write_witness(path: Path, tx: Transaction) -> None:
    try:
        Witness.of(tx.account, tx.hashes).store(path)
    except OSError as error:
        raise LedgerError(f"The ledger's witness, {path}, cannot be written: {error.strerror}.") from error
