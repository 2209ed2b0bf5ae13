"""A coordinator's state folder. Whoever can write to it is the operator; there is no remote control."""

from dataclasses import dataclass
from pathlib import Path

from pleura_shared.errors import PleuraError
from pleura_shared.identity import Address
from pleura_shared.locks import is_held
from pleura_shared.records import Name, Stored

DEFAULT_PORT = 9443


class Settings(Stored):
    address: Address
    page_port: int = 0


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

    def settings(self) -> Settings:
        if not self.is_set_up:
            raise PleuraError(
                f"No coordinator is set up in {self.root}. Start `pleura coordinator serve`, or check --home."
            )
        return Settings.load(self.root / "settings.json")

    def address(self) -> Address:
        return self.settings().address

    def store_settings(self, settings: Settings) -> None:
        settings.store(self.root / "settings.json")

    def require_serving(self) -> None:
        if not self.is_serving:
            raise PleuraError(
                f"No coordinator is serving from {self.root}. Start `pleura coordinator serve`, or check --home."
            )

    def online(self) -> tuple[str, ...]:
        return (Presence.load_if_there(self.root / "online.json") or Presence()).online

    def store_online(self, sites: set[str]) -> None:
        Presence(online=tuple(sorted(sites))).store(self.root / "online.json", durable=False)
