"""A node's state folder."""

import logging
import ssl
from dataclasses import dataclass
from pathlib import Path

from pleura_node.privacy.ledger import Ledger
from pleura_shared.errors import PleuraError
from pleura_shared.files import private_folder, write_atomically
from pleura_shared.identity import Address
from pleura_shared.model.card import read_card
from pleura_shared.model.signature import read_signer
from pleura_shared.records import Stored

_WHOLE = "whole"  # a marker in the cache, which goes if the cache is cleared
log = logging.getLogger(__name__)


class Membership(Stored):
    coordinator: Address
    invite_sha256: str


class LocalGains(Stored):
    """The exact mean gain of each candidate, by structure. It is patient data, so it stays out of the log."""

    gains: dict[str, tuple[float, ...]]


@dataclass(frozen=True)
class NodeHome:
    root: Path

    @property
    def key(self) -> Path:
        return self.root / "site.key"

    @property
    def certificate(self) -> Path:
        return self.root / "site.crt"

    @property
    def membership_file(self) -> Path:
        return self.root / "membership.json"

    @property
    def ledger_file(self) -> Path:
        return self.root / "ledger.sqlite"

    @property
    def running_lock(self) -> Path:
        return self.root / "node.lock"

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    @property
    def has_joined(self) -> bool:
        return self.membership_file.exists() or self.ledger_file.exists()

    def membership(self) -> Membership | None:
        return Membership.load_if_there(self.membership_file)

    def model_file(self, run: str) -> Path:
        return self.root / "models" / f"{run}.safetensors"

    def teacher_file(self, run: str) -> Path:
        return self.root / "teacher" / f"{run}.safetensors"

    def keep_gains(self, run: str, gains: LocalGains) -> None:
        gains.store(private_folder(self.root / "gains") / f"{run}.json")

    def local_gains(self, run: str) -> LocalGains | None:
        return LocalGains.load_if_there(self.root / "gains" / f"{run}.json")

    def accept_model(self, run: str, content: bytes) -> bool:
        """Keeps a run's model, if the coordinator that this site enrolled with has signed it."""
        membership, arrived = self.membership(), private_folder(self.root / "models") / ".arriving"
        write_atomically(arrived, content, private=True)
        try:
            is_of_the_run = any(spend.run == run for spend in read_card(arrived).privacy)
            is_signed = membership and read_signer(arrived) == membership.coordinator.fingerprint
            if not (is_of_the_run and is_signed):
                return False
            write_atomically(self.model_file(run), content, private=True)
        except PleuraError:
            return False
        finally:
            arrived.unlink()
        log.info("The run's model has come, and is kept at %s.", self.model_file(run))
        return True

    def mark_cache_whole(self) -> None:
        write_atomically(self.cache / _WHOLE, b"", private=True, durable=False)

    def check_cache(self) -> None:
        """It looks only at the marker: a look at each film would take a time that shows how many there are."""
        if not (self.cache / _WHOLE).exists():
            raise FileNotFoundError(f"The film cache {self.cache} was removed. Start the node again to rebuild it")

    def ledger(self) -> Ledger:
        if not self.has_joined:
            raise PleuraError(f"No site has joined from {self.root}. Run `pleura node join`, or check --home.")
        return Ledger(self.ledger_file)


def trusting_only(coordinator: Address) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_verify_locations(cadata=coordinator.authority)
    return context
