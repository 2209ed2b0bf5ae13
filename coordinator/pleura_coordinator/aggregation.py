"""The federation's model, and how the sites' updates move it. All of it is post-processing, at no cost in privacy."""

import math
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from pleura_coordinator.runs import RunState
from pleura_shared.card import Card, Spend
from pleura_shared.files import write_atomically
from pleura_shared.model import Model
from pleura_shared.weights import assign, flatten
from pleura_shared.wire import DELTA, ROUNDS

MOMENTUM = 0.5
AVERAGING = 0.8  # the paper's 0.999 would leave a run of 24 rounds at its starting weights
# A run's signal-to-noise ratio, were all patients to agree. The sites' step sizes suit the first. Below the second
# there is little to learn, so the steps shrink fast enough that the noise in the model falls too.
_TUNED_SIGNAL, _FAINT_SIGNAL = 110.0, 50.0


class Aggregator:
    def __init__(self, start: Model, state: RunState) -> None:
        self._start, self._cohort, self._plan = start.card, state.cohort, state.plan
        earlier_sites = () if start.card.kind == "starting" else start.card.sites
        self.sites = tuple(dict.fromkeys([*sorted(state.cohort), *earlier_sites]))
        declared = sorted({name for structures in state.cohort.values() for name in structures})
        self.structures = tuple(dict.fromkeys([*start.card.structures, *declared]))
        self._network = start.grown(self.structures, self.sites)
        self.weights = flatten(self._network.parameters())
        self._average, self._velocity = self.weights.clone(), torch.zeros_like(self.weights)
        self._is_look = self._selection(lambda name: name.endswith((".style", ".mean_feature")))

    def merge(self, updates: dict[str, Tensor], noised_patients: dict[str, int]) -> None:
        """Each weight moves by the mean step of the sites that train it."""
        total, votes = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        for site, weights in updates.items():
            vote = _vote(noised_patients[site]) * self._trained_by(site)
            total += vote * (weights - self.weights)
            votes += vote
        pace = self._pace([noised_patients[site] for site in updates])
        step = total / votes.clamp(min=1e-9)
        self._velocity.lerp_(step, 1 - MOMENTUM)
        self.weights = self.weights + torch.where(self._is_look, step, pace * self._velocity)
        self._average.lerp_(self.weights, 1 - AVERAGING)

    def model(self, state: RunState) -> Model:
        """CoDA-Few's averaged generator, with the rest of the network averaged alike."""
        assign(self._network.parameters(), self._average)
        plan, sites = state.plan, sorted(state.noised_patients)
        origin = (
            f"Run {plan.run}: {state.rounds_done} of {plan.rounds} rounds of DP-SGD at {', '.join(sites)}, "
            f"with sampling rate {plan.sample_rate:g} and noise multiplier {plan.noise_multiplier:.3f}."
        )
        spends = [Spend(run=plan.run, site=site, epsilon=state.epsilon, delta=DELTA) for site in sites]
        card = Card(
            kind="federated",
            structures=self.structures,
            sites=self.sites,
            privacy=(*self._start.privacy, *spends),
            origin=(*self._start.origin, origin),
        )
        return Model(card, self._network)

    def save(self, path: Path) -> None:
        tensors = {"weights": self.weights, "average": self._average, "velocity": self._velocity}
        write_atomically(path, safetensors.torch.save(tensors), private=True)

    def restore(self, path: Path) -> None:
        tensors = safetensors.torch.load(path.read_bytes())
        self.weights, self._average, self._velocity = tensors["weights"], tensors["average"], tensors["velocity"]

    def _pace(self, patients: list[int]) -> float:
        """A noisier run takes shorter steps, and so does one with more rounds in which to cover the distance."""
        plan = self._plan
        noise = math.hypot(*(_vote(count) / count for count in patients)) / sum(map(_vote, patients))
        signal = plan.sample_rate * math.sqrt(plan.rounds) / (plan.noise_multiplier * noise)
        return min(2, (signal / _TUNED_SIGNAL) ** 0.75) * min(1, signal / _FAINT_SIGNAL) * min(1, ROUNDS / plan.rounds)

    def _trained_by(self, site: str) -> Tensor:
        """A look belongs to its site, and a structure's head to the sites that label it."""
        others = [
            f"looks.{i}.{part}" for i, name in enumerate(self.sites) if name != site for part in ("style", "mean")
        ]
        unlabelled = [f"heads.{i}." for i, name in enumerate(self.structures) if name not in self._cohort[site]]
        return self._selection(lambda name: not name.startswith((*others, *unlabelled)))

    def _selection(self, chosen: Callable[[str], bool]) -> Tensor:
        return flatten(torch.full(weight.shape, chosen(name)) for name, weight in self._network.named_parameters())


def _vote(patients: int) -> float:
    """Small sites are noisy, so they count by their size. Beyond that, one large site's labels would dominate."""
    return min(patients, 200)
