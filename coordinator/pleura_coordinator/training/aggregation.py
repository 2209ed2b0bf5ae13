"""The federation's model, and how the sites' updates move it. All of it is post-processing, at no cost in privacy."""

import math
from collections import Counter
from collections.abc import Collection
from copy import deepcopy
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from pleura_coordinator.admin.planning import MIN_ROUNDS
from pleura_coordinator.state.runs import RunState
from pleura_coordinator.training.phantom_checks import unharmed
from pleura_coordinator.training.verdict import HALF, WHOLE, Verdict
from pleura_shared.errors import PleuraError
from pleura_shared.files import write_atomically
from pleura_shared.model.card import Spend
from pleura_shared.model.file import Model
from pleura_shared.model.networks import CoDAFew
from pleura_shared.model.weights import assign, flatten, is_sane, made_sane
from pleura_shared.protocol.messages import DELTA, SMALL_DELTA, STEPS, Plan
from pleura_shared.protocol.sizing import aggregation_weight, effective_patients
from pleura_shared.protocol.weighting import (
    contribution,
    is_segmenter,
    is_site_style,
    selection,
    trained_by,
)

MOMENTUM = 0.5
AVERAGING = 0.8  # the paper's 0.999 would leave a run of 24 rounds at its starting weights
# A run's signal-to-noise ratio, were all patients to agree. The sites' step sizes suit the first. Below the second
# there is little to learn, so the steps shrink fast enough that the noise in the model falls too.
_TUNED_SIGNAL, _FAINT_SIGNAL, _STRONG_SIGNAL = 110.0, 50.0, 250.0
_SIGNAL_EXPONENT, _MAX_LEARNING_RATE = 0.75, 2.0


class BadSum(Exception):
    """Pads hide which site is at fault."""


class Aggregator:
    def __init__(self, start: Model, state: RunState) -> None:
        self.start, self._plan, self.dimensions = start, state.plan, start.card.dimensions
        founders = sorted(state.participants.keys() - set(state.late))
        earlier_sites = () if start.card.kind == "starting" else start.card.sites
        self.sites = tuple(dict.fromkeys([*founders, *earlier_sites]))
        declared = sorted(state.declared_by(founders))
        self.structures = tuple(dict.fromkeys([*start.card.structures, *declared]))

        self._source = _network_to_train(start, declared)
        self._network = start.grown(self.structures, self.sites, self._source)
        self.weights = flatten(self._network.parameters())
        self._average, self._velocity = self.weights.clone(), torch.zeros_like(self.weights)
        self._trained: dict[str, Tensor] = {}
        self.follow(state)

    def follow(self, state: RunState) -> None:
        """Gives each site that came late a style. Styles are the last weights, so the others keep their places."""
        if self._trained.keys() == state.participants.keys():
            return
        self.sites = tuple(dict.fromkeys([*self.sites, *state.late]))
        self._network = self.start.grown(self.structures, self.sites, self._source)
        self._trained = {
            site: trained_by(self._network, self.sites.index(site), self.structures, labelled)
            for site, labelled in state.participants.items()
        }
        self._extend(self.weights, self._average, self._velocity)

    def check_length(self, length: int) -> None:
        """Weights from before other sites came late lack their styles."""
        style_length = len(flatten(self._network.site_style(0).parameters()))
        possible = [len(self.weights) - lacking * style_length for lacking in range(len(self._trained))]
        if length not in possible:
            raise ValueError("the wrong number of weights")

    def contribution(self, site: str, after: Tensor, noised_patients: int) -> Tensor:
        return contribution(self.weights, after, noised_patients, self._trained[site])

    def merge(self, total: Tensor, noised_patients: dict[str, int]) -> None:
        """Each weight moves by the mean step of the sites that train it. `total` is the sum of their contributions."""
        divisor = torch.zeros_like(total)
        for site, patients in noised_patients.items():
            divisor += aggregation_weight(patients) * self._trained[site]
        mean_step = total / divisor.clamp(min=1e-9)
        if not is_sane(mean_step / 2):  # no two sane weights are further apart; a wrong pad gives far more
            raise BadSum("the sum of the padded updates was out of range, so a site sent a bad one")

        self._velocity.lerp_(mean_step, 1 - MOMENTUM)
        shared_step = server_learning_rate(self._plan, noised_patients.values()) * self._velocity
        step = torch.where(selection(self._network, is_site_style), mean_step, shared_step)
        self.weights = made_sane(self.weights + step)
        self._average.lerp_(self.weights, 1 - AVERAGING)

    def candidate(self, step: float) -> CoDAFew:
        """CoDA-Few's averaged network, with its segmenter only `step` of the way from the start."""
        network = self.start.grown(self.structures, self.sites, self._source)
        blended = flatten(network.parameters()).lerp(self._average, step)
        assign(network.parameters(), torch.where(selection(network, is_segmenter), blended, self._average))
        return network

    def model(self, state: RunState, verdict: Verdict) -> Model:
        """Labels pull the network in ways that nothing can check on the other structures, so those stay as they were.

        A run with no labels at all moves each structure halfway, if phantoms show that it is none the worse.
        """
        start, halfway = self.start, self.candidate(HALF)
        steps = verdict.steps or dict.fromkeys(unharmed(start, halfway), HALF)
        candidates = {HALF: halfway, WHOLE: self.candidate(WHOLE)}
        votes = Counter(verdict.steps.values())
        network = candidates[max(STEPS, key=votes.__getitem__)] if any(steps.values()) else self.candidate(0)
        payers = sorted(state.spent.items())
        return start.succeeded_by(
            network,
            "federated",
            " ".join([_origin(state), *verdict.notes]),
            structures=self.structures,
            sites=self.sites,
            labelled=verdict.steps,
            taught=steps,
            spends=[Spend(run=state.plan.run, site=site, epsilon=spent, delta=DELTA) for site, spent in payers],
            gains=verdict.gains,
            drawn_by={name: candidates[step] if step else start.network_for(name) for name, step in steps.items()},
        )

    def save(self, path: Path) -> None:
        tensors = {"weights": self.weights, "average": self._average, "velocity": self._velocity}
        write_atomically(path, safetensors.torch.save(tensors), private=True)

    def restore(self, path: Path) -> None:
        try:
            tensors = safetensors.torch.load(path.read_bytes())
            vectors = tensors["weights"], tensors["average"], tensors["velocity"]
            for vector in vectors:
                self.check_length(len(vector))
                if not is_sane(vector / 2):
                    raise ValueError("a value is out of range")
        except (FileNotFoundError, SafetensorError, KeyError, ValueError) as error:
            raise PleuraError(f"The checkpoint {path} is damaged or missing.") from error
        self._extend(*vectors)

    def _extend(self, weights: Tensor, average: Tensor, velocity: Tensor) -> None:
        """Takes these on, with the starting values of any weights that they lack."""
        added = flatten(self._network.parameters())[len(weights) :]
        self.weights = torch.cat([weights, added])
        self._average = torch.cat([average, added])
        self._velocity = torch.cat([velocity, torch.zeros_like(added)])


def server_learning_rate(plan: Plan, patients: Collection[int]) -> float:
    """A noisier run takes shorter steps, and so does one with more rounds in which to cover the distance."""
    signal = _signal(plan, patients)
    rate = (signal / _TUNED_SIGNAL) ** _SIGNAL_EXPONENT * min(1, signal / _FAINT_SIGNAL)
    return min(_MAX_LEARNING_RATE, rate * min(1, MIN_ROUNDS / plan.rounds) ** 0.5)


def trains_kernels(plan: Plan, patients: Collection[int]) -> bool:
    """They are most of the weights, so they take most of the noise. Only a strong run gains by them."""
    return bool(patients) and _signal(plan, patients) > _STRONG_SIGNAL


def _signal(plan: Plan, patients: Collection[int]) -> float:
    return plan.sample_rate * math.sqrt(plan.rounds) * effective_patients(patients) / plan.noise_multiplier


def _network_to_train(start: Model, declared: Collection[str]) -> CoDAFew:
    """The start's translator and styles, with the segmenter that draws most of what the sites label.

    An earlier run may have left a structure to an older network, because its own had drifted on it.
    """
    draws = Counter(start.network_for(name) for name in declared if name in start.card.structures)
    best = max((start.network, *start.originals), key=lambda network: draws[network])  # the latest, in a tie
    network = deepcopy(start.network)
    network.content, network.segmenter, network.heads = best.content, best.segmenter, best.heads
    return network


def _origin(state: RunState) -> str:
    plan, sites = state.plan, ", ".join(sorted(state.noised_patients))
    secure = ", under secure aggregation" if state.secure else ""
    sentences = [
        f"Run {plan.run}: {state.rounds_done} of {plan.rounds} rounds of DP-SGD at {sites}, "
        f"with sampling rate {plan.sample_rate:g} and noise multiplier {plan.noise_multiplier:.3f}{secure}."
    ]
    if state.epsilon_at_small_delta is not None:
        sentences.append(f"At δ = {SMALL_DELTA:g}, its ε is {state.epsilon_at_small_delta:.3f}.")
    if state.simulated:
        sentences.append("It was a simulation: no lasting ledger was charged, so no budget counts this ε.")
    return " ".join(sentences)
