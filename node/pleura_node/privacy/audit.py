"""`pleura audit`: attacks on what really leaves a site, which bound ε from below (Jagielski et al., NeurIPS 2020).

The attacker knows all the other patients, and plants a canary whose gradient, and whose gains, are huge and point in a
known direction. Each trial makes a release with or without it, and the attacker guesses which. The training step spends
nearly the whole ε at once, with every patient drawn, which is where an attack is strongest.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.stats import beta
from torch import Tensor

from pleura_node.privacy.gains import Scorer, private_gains
from pleura_node.privacy.mechanism import Patient, census, private_step
from pleura_node.training.example import Example
from pleura_node.training.objective import Objective
from pleura_node.training.teacher import Teacher
from pleura_shared.device import best_device
from pleura_shared.model.file import Model
from pleura_shared.model.weights import assign, flatten
from pleura_shared.progress import track
from pleura_shared.protocol.accounting import calibrate, census_epsilon, epsilon_of
from pleura_shared.protocol.messages import DELTA, Plan
from pleura_shared.records import Record

_CANARY_SIZE = 1000.0  # times its real gradient: clipping must undo this
_ONE_SIDED_CONFIDENCE = 0.975  # two such limits hold together at 95%
_OTHER_PATIENTS = 100_000  # so that a census is never raised to its floor
Attack = Callable[[bool], float]  # what the attacker sees of one release, without or with the canary


class AuditResult(Record):
    claimed_epsilon: float
    lower_bound: float  # on ε, with 95% confidence: the highest of `releases`
    releases: dict[str, float]
    trials: int
    detectable: float  # the bound that a perfect attack would show in so many trials

    @property
    def passed(self) -> bool:
        return self.lower_bound <= self.claimed_epsilon

    def in_words(self) -> list[str]:
        return [
            f"Claimed ε: {self.claimed_epsilon:.3f}, at δ = {DELTA:g}",
            f"95% lower bound on ε from {self.trials} trials: {self.lower_bound:.3f}",
            *(f"  From {release}: {bound:.3f}" for release, bound in self.releases.items()),
            f"A release that hid nothing would show {self.detectable:.3f}.",
            "An audit can expose a fault, but cannot prove the guarantee.",
        ]


class _WithCanary(Objective):
    canary: Example
    known: dict[int, list[Tensor]]

    def gradients(self, examples: Sequence[Example], seeds: Sequence[int]) -> list[list[Tensor]]:
        """Each film's is worked out once, for every trial starts from the same weights."""
        patients = [example for example in examples if example.masks]  # the rest only fill the batch
        for example in patients:
            if id(example) not in self.known:
                size = _CANARY_SIZE if example is self.canary else 1
                self.known[id(example)] = [size * part for part in super().gradients([example], [0])[0]]
        return [self.known[id(example)] for example in patients]


class _HugeGains(Scorer):
    def scores(self, example: Example) -> Tensor:
        return torch.full((1, 3), _CANARY_SIZE)


def audit(epsilon: float = 1.0, trials: int = 200) -> AuditResult:
    plan = calibrate("0" * 16, epsilon, rounds=1, sample_rate=1.0, census_epsilon=census_epsilon(epsilon))
    attacks: dict[str, Attack] = {
        "a training step": _attack_on_a_step(plan),
        "the gains": _attack_on_the_gains(plan),
        "the census": lambda with_canary: census(_OTHER_PATIENTS + with_canary, plan),
    }
    pairs = trials // 2
    observed = [[(one(False), one(True)) for one in attacks.values()] for _ in track(range(pairs), "Auditing", pairs)]
    releases = {
        name: lower_bound(*own) for name, own in zip(attacks, np.array(observed).transpose(1, 2, 0), strict=True)
    }
    return AuditResult(
        claimed_epsilon=epsilon_of(plan),
        lower_bound=max(releases.values()),
        releases=releases,
        trials=2 * pairs,
        detectable=lower_bound(np.zeros(pairs), np.ones(pairs)),
    )


def _attack_on_the_gains(plan: Plan) -> Attack:
    model, canary = Model.load(), Example.phantom(2)
    scorer = _HugeGains(Teacher(model), [], model.card.structures, {"lungs": 1.0})

    def observe(with_canary: bool) -> float:
        sums, _ = private_gains(scorer, [[lambda: canary]] * with_canary, plan.gain_noise or 0)
        return sum(sums["lungs"].gains)

    return observe


def _attack_on_a_step(plan: Plan) -> Attack:
    model = Model.load()
    structures = model.card.structures
    objective = _WithCanary(
        model.network.to(best_device()),
        structures,
        structures,
        Teacher(Model.load()),
        0,
        translating=True,
        kernels=True,
    )
    objective.known = {}
    other, mislabelled = Example.phantom(1), Example.phantom(2)
    objective.canary = Example(mislabelled.image, {name: 1 - mask for name, mask in mislabelled.masks.items()})
    parameters = [parameter for group in objective.groups for parameter in group.parameters]
    start = flatten(parameters)
    aims = zip(objective.gradients([objective.canary], [0])[0], objective.groups, strict=True)
    direction = torch.cat([-part / part.norm() * group.share / group.rate for part, group in aims])

    def observe(with_canary: bool) -> float:
        assign(parameters, start)
        patients: list[Patient] = [[lambda: other]]
        if with_canary:
            patients.append([lambda: objective.canary])
        private_step(objective, patients, plan, noised_patients=10)
        return float((flatten(parameters) - start) @ direction)

    return observe


def lower_bound(absent: np.ndarray, present: np.ndarray) -> float:
    """(ε, δ)-DP forces TPR ≤ e^ε FPR + δ. A tenth of the trials set the threshold, and the rest test it."""
    held = max(2, len(absent) // 10)
    threshold = (absent[:held].mean() + present[:held].mean()) / 2
    count = len(absent) - held
    false_positives = _at_most(int((absent[held:] > threshold).sum()), count)
    false_negatives = _at_most(int((present[held:] <= threshold).sum()), count)
    ratios = (1 - DELTA - false_negatives) / false_positives, (1 - DELTA - false_positives) / false_negatives
    return math.log(max(1, *ratios))


def _at_most(errors: int, count: int) -> float:
    """The Clopper-Pearson upper limit."""
    return 1.0 if errors == count else float(beta.ppf(_ONE_SIDED_CONFIDENCE, errors + 1, count - errors))
