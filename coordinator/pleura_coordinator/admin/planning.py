"""A run's settings, from its ε and the sites' rough sizes, and what such a run can be expected to give."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pleura_shared.errors import PleuraError
from pleura_shared.protocol.messages import DEFAULT_CAP, MAX_PATIENTS
from pleura_shared.protocol.sizing import check_settings, effective_patients

MIN_ROUNDS, SAMPLE_RATE = 24, 0.2
TOO_WEAK = 150  # a strength
_MAX_CHOSEN_ROUNDS = 200
_USUAL_STRENGTH = 500  # above it, a run takes more rounds
_ENOUGH_DRAWN = 300  # patients in a step
_LEAST_USEFUL_NOISE = 1.2  # with a smaller multiplier, drawing fewer patients no longer saves privacy
_SECONDS_A_ROUND, _SECONDS_A_DRAW, _SECONDS_A_SCORE = 2.0, 0.02, 0.012  # at a site with two cores


class Trial(NamedTuple):
    """From docs/benchmarks.md: the gain over the bundled weights on other children than those who took part."""

    patients: tuple[int, ...]
    epsilon: float
    gain: float


TRIALS = (
    Trial((40, 40, 40), 1, 0.2),
    Trial((100, 100, 100), 1, 0.4),
    Trial((250, 250, 250), 1, 0.6),
    Trial((250, 250, 250), 8, 1.0),
)


@dataclass(frozen=True)
class Settings:
    patients: tuple[int, ...]
    epsilon: float
    rounds: int
    sample_rate: float

    @property
    def is_too_weak(self) -> bool:
        return strength(self.patients, self.epsilon) < TOO_WEAK

    @property
    def minutes(self) -> int:
        """Each round waits for the largest site."""
        largest = max(self.patients)
        a_round = _SECONDS_A_ROUND + _SECONDS_A_DRAW * self.sample_rate * largest
        return math.ceil((self.rounds * a_round + _SECONDS_A_SCORE * largest) / 60)

    def in_words(self) -> list[str]:
        own = strength(self.patients, self.epsilon)
        trial = min(TRIALS, key=lambda one: abs(math.log(strength(one.patients, one.epsilon) / own)))
        lines = [
            f"For sites of about {_listed(self.patients)} patients at ε = {self.epsilon:g}: {self.rounds} rounds, "
            f"each drawing {self.sample_rate:.1%} of them. With two cores a site, that takes {self.minutes} min.",
            f"The plan's strength is {own:.0f}. The nearest measured runs, of strength "
            f"{strength(trial.patients, trial.epsilon):.0f} ({_listed(trial.patients)} children at ε = "
            f"{trial.epsilon:g}), gained {trial.gain:+.1f} Jaccard points on other children's lungs.",
            "A new structure, or another way of drawing one, gains more. Adults' usual labels, or none, gain less.",
        ]
        epsilon = self.epsilon
        if self.is_too_weak:
            times = TOO_WEAK / own
            epsilon = math.ceil(10 * self.epsilon * times) / 10
            lines.append(
                f"Below {TOO_WEAK}, noise drowns the patients, and a run can teach next to nothing. It would take "
                f"{times:.1f} times the patients, or ε = {epsilon:g}."
            )
        if epsilon > DEFAULT_CAP:
            lines.append(f"A site refuses ε = {epsilon:g} unless its operator has raised its cap from {DEFAULT_CAP:g}.")
        return lines


def strength(patients: Sequence[int], epsilon: float) -> float:
    """The size of the one site whose run, at ε = 1, would be about as noisy.

    >>> round(strength([250, 250, 250], 1)), round(strength([100], 2))
    (433, 200)
    """
    return epsilon * effective_patients(patients)


def choose_settings(patients: Sequence[int], epsilon: float, rounds: int | None = None) -> Settings:
    """A stronger run has signal for more steps. Large sites draw a smaller share, which costs little accuracy."""
    check_settings(rounds, epsilon)
    check_sizes(patients)
    if rounds is None:
        longer = math.sqrt(max(1, strength(patients, epsilon) / _USUAL_STRENGTH))
        rounds = min(_MAX_CHOSEN_ROUNDS, round(MIN_ROUNDS * longer))
    least_useful = _LEAST_USEFUL_NOISE * epsilon / (4 * math.sqrt(rounds))
    sample_rate = min(SAMPLE_RATE, max(least_useful, _ENOUGH_DRAWN / max(patients)))
    return Settings(tuple(patients), epsilon, rounds, math.ceil(1000 * sample_rate) / 1000)


def check_sizes(patients: Sequence[int]) -> None:
    if not patients or not all(1 <= count <= MAX_PATIENTS for count in patients):
        raise PleuraError(f"Each site must have from 1 to {MAX_PATIENTS} patients.")


def _listed(patients: Sequence[int]) -> str:
    if len(patients) > 6:
        return f"{min(patients)} to {max(patients)} ({len(patients)} sites)"
    return ", ".join(map(str, patients))
