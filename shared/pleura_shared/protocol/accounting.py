"""The ε of a plan, by Opacus's PRV accountant (Gopi, Lee and Wutschitz, NeurIPS 2021)."""

import math
import warnings
from functools import lru_cache

from opacus.accountants import PRVAccountant, RDPAccountant

from pleura_shared.errors import PleuraError
from pleura_shared.protocol.messages import DELTA, Plan

_MIN_NOISE = 0.3  # below it ε is in the hundreds, and the PRV accountant's grid outgrows memory
_HOPELESS = 100.0


@lru_cache(64)
def epsilon_of(plan: Plan) -> float:
    """An upper bound on ε at δ = 1e-5, for the noised count and every round together."""
    if min(plan.noise_multiplier, plan.count_noise) < _MIN_NOISE:
        return math.inf
    rough, exact = RDPAccountant(), PRVAccountant()
    rough.history = exact.history = [(plan.count_noise, 1.0, 1), (plan.noise_multiplier, plan.sample_rate, plan.rounds)]
    with warnings.catch_warnings(action="ignore"):  # Opacus takes log(1 - rate), and remarks on its RDP orders
        bound = rough.get_epsilon(DELTA)
        if bound > _HOPELESS:
            return math.inf
        return max(0.0, float(exact.get_epsilon(DELTA, eps_error=bound / 400)))


def check_settings(rounds: int, epsilon: float) -> None:
    if not (0.01 <= epsilon <= 50 and 1 <= rounds <= 2000):
        raise PleuraError("--epsilon must be from 0.01 to 50, and --rounds from 1 to 2000.")


def calibrate(run: str, epsilon: float, rounds: int, sample_rate: float) -> Plan:
    """The plan with the least noise that stays within `epsilon`, to half a percent."""
    check_settings(rounds, epsilon)
    plan = Plan(
        run=run,
        epsilon=epsilon,
        rounds=rounds,
        sample_rate=sample_rate,
        noise_multiplier=max(1, 4 * sample_rate * math.sqrt(rounds) / epsilon),
        count_noise=max(20 / epsilon, 5),  # costs about 2% more noise on the gradients
    )
    low, high = 0.0, math.inf
    while True:
        noise, spent = plan.noise_multiplier, epsilon_of(plan)
        if spent <= epsilon and (spent >= 0.995 * epsilon or noise - low < 1e-3):
            return plan
        low, high = (noise, high) if spent > epsilon else (low, noise)
        guess = noise * min(2, spent / (0.998 * epsilon)) ** 0.8  # ε falls a little faster than 1 / noise
        plan = plan.model_copy(update={"noise_multiplier": guess if low < guess < high else (low + high) / 2})
