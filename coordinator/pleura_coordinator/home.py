"""A coordinator's state folder. Whoever can write to it is the operator; there is no remote control."""

from dataclasses import dataclass
from pathlib import Path

from pleura_shared.errors import PleuraError
from pleura_shared.files import write_atomically
from pleura_shared.identity import Address
from pleura_shared.locks import is_held
from pleura_shared.records import Name, Stored

DEFAULT_PORT = 9443


class Settings(Stored):
    address: Address


class Presence(Stored):
    online: tuple[Name, ...] = ()


@dataclass(frozen=True)
class CoordinatorHome:
    root: Path

    @property
    def serving_lock(self) -> Path:
        return self.root / "serving.lock"

    @property
    def is_set_up(self) -> bool:
        return (self.root / "settings.json").exists()

    @property
    def is_serving(self) -> bool:
        return self.is_set_up and is_held(self.serving_lock)

    def address(self) -> Address:
        path = self.root / "settings.json"
        if not self.is_set_up:
            raise PleuraError(
                f"No coordinator is set up in {self.root}. Start `pleura coordinator serve`, or check --home."
            )
        return Settings.parse(path.read_bytes(), path).address

    def store_address(self, address: Address) -> None:
        write_atomically(
            self.root / "settings.json", Settings(address=address).model_dump_json().encode(), private=True
        )

    def require_serving(self) -> None:
        if not self.is_serving:
            raise PleuraError(
                f"No coordinator is serving from {self.root}. Start `pleura coordinator serve`, or check --home."
            )

    def online(self) -> tuple[str, ...]:
        path = self.root / "online.json"
        return Presence.parse(path.read_bytes(), path).online if path.exists() else ()

    def store_online(self, sites: set[str]) -> None:
        presence = Presence(online=tuple(sorted(sites)))
        write_atomically(self.root / "online.json", presence.model_dump_json().encode(), private=True, durable=False)
