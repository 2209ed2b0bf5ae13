"""The federation's model, and how the sites' updates move it. All of it is post-processing, at no cost in privacy."""

import math
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from pleura_coordinator.state.runs import RunState
from pleura_shared.files import write_atomically
from pleura_shared.model.card import Card, Spend
from pleura_shared.model.file import Model
from pleura_shared.model.networks import SiteStyle
from pleura_shared.model.weights import assign, flatten, is_sane, made_sane
from pleura_shared.protocol.messages import DELTA, ROUNDS
from pleura_shared.protocol.weighting import contribution, is_site_style, selection, trained_by, vote

MOMENTUM = 0.5
AVERAGING = 0.8  # the paper's 0.999 would leave a run of 24 rounds at its starting weights
# A run's signal-to-noise ratio, were all patients to agree. The sites' step sizes suit the first. Below the second
# there is little to learn, so the steps shrink fast enough that the noise in the model falls too.
_TUNED_SIGNAL, _FAINT_SIGNAL = 110.0, 50.0
_SITE_STYLE_SIZE = sum(weight.numel() for weight in SiteStyle().parameters())


class BadSum(Exception):
    """Masks hide which site is at fault."""


class Aggregator:
    def __init__(self, start: Model, state: RunState) -> None:
        self._start, self._plan = start, state.plan
        founders = sorted(state.cohort.keys() - set(state.late))
        earlier_sites = () if start.card.kind == "starting" else start.card.sites
        self.sites = tuple(dict.fromkeys([*founders, *earlier_sites]))
        declared = sorted({name for site in founders for name in state.cohort[site]})
        self.structures = tuple(dict.fromkeys([*start.card.structures, *declared]))
        self._network = start.grown(self.structures, self.sites)
        self.weights = flatten(self._network.parameters())
        self._average, self._velocity = self.weights.clone(), torch.zeros_like(self.weights)
        self._trained: dict[str, Tensor] = {}
        self.follow(state)

    def follow(self, state: RunState) -> None:
        """Gives each site that came late a look. Looks are the last weights, so the others keep their places."""
        if self._trained.keys() == state.cohort.keys():
            return
        self.sites = tuple(dict.fromkeys([*self.sites, *state.late]))
        self._network = self._start.grown(self.structures, self.sites)
        self._trained = {
            site: trained_by(self._network, self.sites.index(site), self.structures, labelled)
            for site, labelled in state.cohort.items()
        }
        self._extend(self.weights, self._average, self._velocity)

    def check_length(self, length: int) -> None:
        """A step that was taken before others came late lacks their looks."""
        if divmod(len(self.weights) - length, _SITE_STYLE_SIZE) not in [
            (looks, 0) for looks in range(len(self._trained))
        ]:
            raise ValueError("the wrong number of weights")

    def contribution(self, site: str, after: Tensor, noised_patients: int) -> Tensor:
        return contribution(self.weights, after, noised_patients, self._trained[site])

    def merge(self, total: Tensor, noised_patients: dict[str, int]) -> None:
        """Each weight moves by the mean step of the sites that train it. `total` is the sum of their contributions."""
        votes = torch.zeros_like(total)
        for site, patients in noised_patients.items():
            votes += vote(patients) * self._trained[site]
        step = total / votes.clamp(min=1e-9)
        if not is_sane(step / 2):  # no two sane weights are further apart; a wrong mask gives far more
            raise BadSum("the sum of the masked updates was out of range, so a site sent a bad one")
        self._velocity.lerp_(step, 1 - MOMENTUM)
        paced = self._pace(list(noised_patients.values())) * self._velocity
        self.weights = made_sane(self.weights + torch.where(selection(self._network, is_site_style), step, paced))
        self._average.lerp_(self.weights, 1 - AVERAGING)

    def model(self, state: RunState) -> Model:
        """CoDA-Few's averaged generator, with the rest of the network averaged alike."""
        assign(self._network.parameters(), self._average)
        plan, sites = state.plan, sorted(state.noised_patients)
        origin = (
            f"Run {plan.run}: {state.rounds_done} of {plan.rounds} rounds of DP-SGD at {', '.join(sites)}, "
            f"with sampling rate {plan.sample_rate:g} and noise multiplier {plan.noise_multiplier:.3f}"
            f"{', under secure aggregation' * state.masked}."
        )
        spends = [Spend(run=plan.run, site=site, epsilon=state.epsilon, delta=DELTA) for site in sites]
        card = Card(
            kind="federated",
            structures=self.structures,
            sites=self.sites,
            privacy=(*self._start.card.privacy, *spends),
            origin=(*self._start.card.origin, origin),
        )
        return Model(card, self._network)

    def save(self, path: Path) -> None:
        tensors = {"weights": self.weights, "average": self._average, "velocity": self._velocity}
        write_atomically(path, safetensors.torch.save(tensors), private=True)

    def restore(self, path: Path) -> None:
        tensors = safetensors.torch.load(path.read_bytes())
        self._extend(tensors["weights"], tensors["average"], tensors["velocity"])

    def _extend(self, weights: Tensor, average: Tensor, velocity: Tensor) -> None:
        added = flatten(self._start.grown(self.structures, self.sites).parameters())[len(weights) :]
        self.weights, self._average = torch.cat([weights, added]), torch.cat([average, added])
        self._velocity = torch.cat([velocity, torch.zeros_like(added)])

    def _pace(self, patients: list[int]) -> float:
        """A noisier run takes shorter steps, and so does one with more rounds in which to cover the distance."""
        plan = self._plan
        noise = math.hypot(*(vote(count) / count for count in patients)) / sum(map(vote, patients))
        signal = plan.sample_rate * math.sqrt(plan.rounds) / (plan.noise_multiplier * noise)
        return min(2, (signal / _TUNED_SIGNAL) ** 0.75) * min(1, signal / _FAINT_SIGNAL) * min(1, ROUNDS / plan.rounds)
