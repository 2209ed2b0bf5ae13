"""Taking each run's model to the sites that trained it, whenever they are next online."""

from pathlib import Path

from pleura_coordinator.state.runs import RunFolder, all_runs
from pleura_coordinator.transport.messaging import Exchange, Sites
from pleura_shared.protocol.messages import Delivery, Receipt

_RETRY_SECONDS = 600


class Courier:
    def __init__(self, home: Path, sites: Sites) -> None:
        self._home, self._sites = home, sites
        self._deliveries: dict[RunFolder, tuple[Exchange, set[str]]] = {}

    def advance(self) -> bool:
        """Sends and collects what it can. Returns whether a site is receiving a model just now."""
        for folder in all_runs(self._home):
            if folder not in self._deliveries and folder.result.exists():
                self._deliveries[folder] = self._begin(folder)
        for folder, (exchange, due) in self._deliveries.items():
            if due:
                exchange.advance(due)
            for site in due & exchange.replies.keys():
                if isinstance(exchange.replies[site], Receipt):
                    folder.mark_delivered(site)
                    due.remove(site)
                else:
                    exchange.ask_again(site, _RETRY_SECONDS)
        return any(exchange.is_waiting for exchange, _ in self._deliveries.values())

    def _begin(self, folder: RunFolder) -> tuple[Exchange, set[str]]:
        state = folder.read()
        exchange = Exchange(self._sites, lambda _: Delivery(plan=state.plan, model=folder.result.read_bytes()))
        return exchange, set(state.noised_patients) - set(folder.delivered())
