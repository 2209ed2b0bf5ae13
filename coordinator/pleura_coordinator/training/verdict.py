"""From the sites' noised scores: what each gained, and how far the model should go for each structure."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pleura_coordinator.state.runs import RunState
from pleura_shared.model.card import Gain
from pleura_shared.protocol.messages import GAINS_SCALE, LABELLED_SCALE, STEPS

HALF, WHOLE = STEPS
_CONFIDENCE = 1.96  # standard errors, for 95%
_PLAINLY = 3.0  # standard errors
_HARM = 0.7  # in Jaccard points, at any one site
_FAR = 2.0  # a gain this large, at halfway, shows that the start was far from the sites' labels
_OWN_HABITS = 0.5  # of what the second half of the way gains, this much is the sites' own habits in drawing


class Estimate(NamedTuple):
    gain: float
    error: float  # a standard error
    patients: float

    def in_words(self) -> str:
        return f"{self.gain:+.1f} ± {_CONFIDENCE * self.error:.1f}"


@dataclass(frozen=True)
class Verdict:
    steps: dict[str, float]  # for each structure that has labels
    gains: tuple[Gain, ...]
    notes: tuple[str, ...]


def judge(state: RunState, known: Collection[str]) -> Verdict:
    """`known` are the starting model's structures.

    Halfway to the trained network, a model has most of the gain and a quarter of the noise's harm. So that is where it
    goes, unless the sites show that the whole way is plainly better, or that the run does harm.
    """
    steps, gains, notes = {}, [], []
    for name in sorted(state.declared_by(state.rounds_by_site)):
        asked = [site for site in sorted(state.rounds_by_site) if name in state.participants[site]]
        found = {site: _estimates(state, site, name) for site in asked if _has_scored(state, site, name)}
        by_site = {site: estimates for site, estimates in found.items() if estimates}
        if name not in known:
            steps[name] = WHOLE
        elif by_site:
            steps[name] = _step(*zip(*by_site.values(), strict=True))
        elif len(found) < len(asked):
            steps[name] = HALF
        else:
            continue  # the sites declared it, and have no labels of it

        for site, estimates in by_site.items():
            gain, error, _ = estimates[STEPS.index(steps[name])] if steps[name] else (0, 0, 0)
            figures = {"gain": round(gain, 2), "margin": round(_CONFIDENCE * error, 2), "step": steps[name]}
            gains.append(Gain(run=state.plan.run, site=site, structure=name, **figures))
        if not steps[name]:
            shown = ", ".join(f"{site} {half.in_words()}" for site, (half, _) in by_site.items())
            notes.append(f"The run may have harmed {name} ({shown}), so the model draws it as its start did.")
    return Verdict(steps, tuple(gains), tuple(notes))


def _has_scored(state: RunState, site: str, name: str) -> bool:
    return site in state.scores and name in state.scores[site].sums and name in state.bounds


def _estimates(state: RunState, site: str, name: str) -> list[Estimate]:
    """One for each candidate; or none, if the site plainly has too few labels of this structure to tell."""
    sums, patients = state.scores[site].sums, state.noised_patients[site]
    noise = (state.plan.gain_noise or 0) * math.sqrt(len(sums))
    labelled, count_error = sums[name].labelled, noise / LABELLED_SCALE
    if labelled > patients - _PLAINLY * math.hypot(count_error, state.plan.count_noise):
        labelled, count_error = patients, state.plan.count_noise  # all may be labelled, and that count is the finer
    elif labelled <= _PLAINLY * count_error:
        return []
    sum_error = noise * state.bounds[name] / GAINS_SCALE
    means = [min(max(total / labelled, -100), 100) for total in sums[name].gains]
    return [Estimate(mean, math.hypot(sum_error, mean * count_error) / labelled, labelled) for mean in means]


def _step(halves: Sequence[Estimate], wholes: Sequence[Estimate]) -> float:
    half, whole = _pooled(halves), _pooled(wholes)
    is_better = whole.gain - half.gain > _OWN_HABITS + math.hypot(half.error, whole.error)
    is_on_its_way = half.gain - half.error > _FAR and whole.gain > half.gain
    if (is_better or is_on_its_way) and not _shows_harm(wholes):
        return WHOLE
    return 0.0 if _shows_harm(halves) else HALF


def _shows_harm(sites: Sequence[Estimate]) -> bool:
    """Probably over all sites, or surely at one."""
    pooled = _pooled(sites)
    return pooled.gain + pooled.error < 0 or any(one.gain + _CONFIDENCE * one.error < -_HARM for one in sites)


def _pooled(sites: Sequence[Estimate]) -> Estimate:
    patients = sum(one.patients for one in sites)
    gain = sum(one.gain * one.patients for one in sites) / patients
    return Estimate(gain, math.hypot(*(one.error * one.patients for one in sites)) / patients, patients)
