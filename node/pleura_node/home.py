"""A node's state folder."""

import ssl
from dataclasses import dataclass
from pathlib import Path

from pleura_node.privacy.ledger import Ledger
from pleura_shared.errors import PleuraError
from pleura_shared.identity import Address
from pleura_shared.records import Stored


class Membership(Stored):
    coordinator: Address
    invite_sha256: str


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
    def has_joined(self) -> bool:
        return self.membership_file.exists() or self.ledger_file.exists()

    def membership(self) -> Membership | None:
        path = self.membership_file
        return Membership.parse(path.read_bytes(), path) if path.exists() else None

    def ledger(self) -> Ledger:
        if not self.has_joined:
            raise PleuraError(f"No site has joined from {self.root}. Run `pleura node join`, or check --home.")
        return Ledger(self.ledger_file)


def trusting_only(coordinator: Address) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_verify_locations(cadata=coordinator.authority)
    return context
