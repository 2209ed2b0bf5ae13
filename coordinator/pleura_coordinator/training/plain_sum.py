"""A round without secure aggregation: the coordinator sees each site's noised step, and adds them up."""

import time

import torch
from torch import Tensor

from pleura_coordinator.training.active_run import ActiveRun
from pleura_coordinator.training.aggregation import Aggregator
from pleura_coordinator.training.rounds import Rounds
from pleura_shared.model import weights
from pleura_shared.protocol.messages import Update


class PlainSum:
    def __init__(self, run: ActiveRun, rounds: Rounds, aggregator: Aggregator) -> None:
        self._run, self._rounds, self._aggregator = run, rounds, aggregator

    def collect(self, number: int) -> tuple[Tensor, list[str]]:
        """The sum of the sites' contributions, and whose they are."""
        began = time.monotonic()
        updates: dict[str, Update] = {}
        while len(updates) < self._run.state.quorum:
            sites = self._rounds.select_sites(number, began)
            updates = self._rounds.attempt(self._rounds.instruction(number, peers={}), sites, Update, self._check)

        total = torch.zeros_like(self._aggregator.weights)
        for site, update in updates.items():
            patients = self._run.state.noised_patients[site]
            total += self._aggregator.contribution(site, weights.decode(update.weights), patients)
        return total, list(updates)

    def _check(self, _site: str, update: Update) -> None:
        try:
            self._aggregator.check_length(len(weights.decode(update.weights)))
        except ValueError as error:
            raise ValueError(f"it sent {error}") from error
