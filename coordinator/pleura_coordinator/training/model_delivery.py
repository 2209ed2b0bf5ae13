"""Taking each run's model to the sites that trained it, whenever they are next online."""

from pathlib import Path

from pleura_coordinator.state.runs import RunFolder, all_runs
from pleura_coordinator.transport.messaging import Exchange, Sites
from pleura_shared.protocol.messages import Delivery, Receipt

_RETRY_SECONDS = 600


class _OneModel:
    def __init__(self, folder: RunFolder, sites: Sites) -> None:
        state = folder.read()
        self.exchange = Exchange(sites, lambda _: Delivery(plan=state.plan, model=folder.result.read_bytes()))
        self._folder, self._due = folder, set(state.noised_patients) - set(folder.delivered())

    def advance(self) -> None:
        if not self._due:
            return
        self.exchange.advance(self._due)
        for site in self._due & self.exchange.replies.keys():
            if isinstance(self.exchange.replies[site], Receipt):
                self._folder.mark_delivered(site)
                self._due.remove(site)
            else:
                self.exchange.ask_again(site, _RETRY_SECONDS)


class ModelDelivery:
    def __init__(self, home: Path, sites: Sites) -> None:
        self._home, self._sites = home, sites
        self._models: dict[RunFolder, _OneModel] = {}

    def advance(self) -> bool:
        """Sends and collects what it can. Returns whether a site is receiving a model just now."""
        finished = {folder for folder in all_runs(self._home) if folder.result.exists()}
        for moved_away in self._models.keys() - finished:
            self._models.pop(moved_away).exchange.close()
        for folder in finished - self._models.keys():
            self._models[folder] = _OneModel(folder, self._sites)
        for model in self._models.values():
            model.advance()
        return any(model.exchange.is_waiting for model in self._models.values())
