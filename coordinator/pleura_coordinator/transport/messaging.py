"""Getting one answer from each site, over links that drop. Flower delivers a message only once."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pleura_coordinator.state.home import CoordinatorHome
from pleura_coordinator.state.roster import Roster
from pleura_coordinator.transport.flower import FleetGrid
from pleura_shared.identity import PublicKey
from pleura_shared.protocol import wire
from pleura_shared.protocol.messages import REPLY, Code, Instruction, Refusal, Reply


@dataclass(frozen=True)
class Session:
    node_id: int
    since: str
    key: PublicKey


class Sites:
    """The roster, joined with who is connected."""

    def __init__(self, home: CoordinatorHome, grid: FleetGrid) -> None:
        self._home, self.grid, self.roster = home, grid, Roster(home.root)
        self._published: set[str] | None = None

    def online(self) -> dict[str, Session]:
        connected, sessions = self.grid.sessions(), {}
        for site, member in self.roster.read().members.items():
            if (node_id := self.grid.node_id(member)) in connected:
                sessions[site] = Session(node_id, connected[node_id], member.key)
        if set(sessions) != self._published:
            self._home.store_online(set(sessions))
            self._published = set(sessions)
        return sessions


class Exchange:
    """Asks a site again whenever it reconnects. Asking twice is free, because a site keeps its answers."""

    def __init__(self, sites: Sites, instruction: Callable[[str], Instruction]) -> None:
        self._sites, self._instruction = sites, instruction
        self._open: dict[str, str] = {}  # the message_id of each site's unanswered message
        self._asked_in: dict[str, Session] = {}
        self._not_before: dict[str, float] = {}  # unless it has reconnected
        self.replies: dict[str, Reply] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._open)

    def advance(self, wanted: Iterable[str]) -> set[str]:
        """Sends and collects what it can. Returns the sites that are online and have yet to answer."""
        online = self._sites.online()
        for site in list(self._open):
            self._collect(site)
            if site in self._open and online.get(site) != self._asked_in[site]:
                self._drop(site)
        pending = {site for site in wanted if site in online and site not in self.replies}
        for site in pending - set(self._open):
            if time.monotonic() >= self._not_before.get(site, 0) or online[site] != self._asked_in.get(site):
                self._asked_in[site] = online[site]
                body = wire.encode(self._instruction(site))
                self._open[site] = self._sites.grid.send(online[site].node_id, body)
        return pending

    def ask_again(self, site: str, after_seconds: float) -> None:
        del self.replies[site]
        self._not_before[site] = time.monotonic() + after_seconds

    def close(self) -> None:
        for site in list(self._open):
            self._drop(site)

    def _collect(self, site: str) -> None:
        try:
            if (body := self._sites.grid.receive(self._open[site], self._asked_in[site].key)) is None:
                return
            self.replies[site] = wire.decode(REPLY, body)
        except ConnectionError:
            self._not_before[site] = time.monotonic() + 1
        except ValueError:
            self.replies[site] = Refusal(code=Code.MALFORMED)
        self._drop(site)

    def _drop(self, site: str) -> None:
        self._sites.grid.forget(self._open.pop(site))
