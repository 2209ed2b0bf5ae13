"""The ε of a plan, by Opacus's PRV accountant (Gopi, Lee and Wutschitz, NeurIPS 2021)."""

import math
import warnings
from functools import lru_cache

from pleura_shared.imports import root_logger_kept
from pleura_shared.protocol.messages import DELTA, Plan
from pleura_shared.protocol.sizing import check_settings

with root_logger_kept():
    from opacus.accountants import PRVAccountant, RDPAccountant

_MIN_NOISE = 0.3  # below it ε is in the hundreds, and the PRV accountant's grid outgrows memory
_MAX_BOUND = 100.0  # a plan whose rough bound is higher is not worked out exactly
_RELATIVE_ERROR = 1 / 400  # that the accountant may add to ε
_MIN_SPENT, _AIMED_SPENT = 0.995, 0.998  # the share of its ε that a calibrated plan uses
_NOISE_RESOLUTION = 1e-3
_CENSUS_SHARE, _MAX_CENSUS_EPSILON = 0.04, 0.1


@lru_cache(64)
def epsilon_of(plan: Plan, delta: float = DELTA) -> float:
    """An upper bound on ε at this δ, for the census, the noised count, every round and the gains together.

    The rest of a plan is chosen after its census, so their ε are added, which holds whatever that choice is.
    """
    releases = [(plan.count_noise, 1.0, 1), (plan.noise_multiplier, plan.sample_rate, plan.rounds)]
    if plan.gain_noise is not None:
        releases.append((plan.gain_noise, 1.0, 1))
    if min(noise for noise, _, _ in releases) < _MIN_NOISE:
        return math.inf
    rough, exact = RDPAccountant(), PRVAccountant()
    rough.history = exact.history = releases
    with warnings.catch_warnings(action="ignore"):  # Opacus takes log(1 - rate), and remarks on its RDP orders
        bound = rough.get_epsilon(DELTA)
        if bound > _MAX_BOUND:
            return math.inf
        return plan.census_epsilon + max(0.0, float(exact.get_epsilon(delta, eps_error=bound * _RELATIVE_ERROR)))


def census_epsilon(epsilon: float) -> float:
    return min(_CENSUS_SHARE * epsilon, _MAX_CENSUS_EPSILON)


def calibrate(run: str, epsilon: float, rounds: int, sample_rate: float, census_epsilon: float = 0) -> Plan:
    """The plan with the least noise that stays within `epsilon`, to half a percent."""
    check_settings(rounds, epsilon)
    plan = Plan(
        run=run,
        epsilon=epsilon,
        rounds=rounds,
        sample_rate=sample_rate,
        noise_multiplier=max(1, 4 * sample_rate * math.sqrt(rounds) / epsilon),
        count_noise=max(20 / epsilon, 5),  # costs about 2% more noise on the gradients
        gain_noise=max(14 / epsilon, 2.5),  # and this about 4%
        census_epsilon=census_epsilon,
    )
    low, high = 0.0, math.inf
    while True:
        noise, spent = plan.noise_multiplier, epsilon_of(plan)
        if spent > epsilon:
            low = noise
        elif spent >= _MIN_SPENT * epsilon or noise - low < _NOISE_RESOLUTION:
            return plan
        else:
            high = noise
        guess = noise * min(2, spent / (_AIMED_SPENT * epsilon)) ** 0.8  # ε falls a little faster than 1 / noise
        if not low < guess < high:
            guess = (low + high) / 2
        plan = plan.model_copy(update={"noise_multiplier": guess})
