import math

import dp_accounting
import pytest
from dp_accounting.pld import PLDAccountant

from pleura_shared.errors import PleuraError
from pleura_shared.protocol.accounting import calibrate, epsilon_of
from pleura_shared.protocol.messages import DELTA, SMALL_DELTA


@pytest.mark.parametrize(
    ("epsilon", "rounds", "rate"), [(1, 30, 0.25), (0.1, 5, 0.25), (0.5, 200, 0.02), (1, 1, 1.0), (8, 30, 0.25)]
)
def test_epsilon_agrees_with_googles_accountant(epsilon, rounds, rate):
    plan = calibrate("0" * 16, epsilon, rounds, rate)
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(plan.noise_multiplier))
    accountant = PLDAccountant().compose(dp_accounting.GaussianDpEvent(plan.count_noise)).compose(step, rounds)
    accountant.compose(dp_accounting.GaussianDpEvent(plan.gain_noise))
    independent = accountant.get_epsilon(DELTA)
    assert independent <= epsilon_of(plan) <= min(epsilon, 1.02 * independent)
    assert epsilon_of(plan) > 0.99 * epsilon
    at_small_delta = accountant.get_epsilon(SMALL_DELTA)
    assert epsilon < at_small_delta <= epsilon_of(plan, SMALL_DELTA) <= 1.02 * at_small_delta


def test_a_census_is_added_to_the_rest_of_the_plan():
    plan = calibrate("0" * 16, 1, 24, 0.2, census_epsilon=0.04)
    assert 0.99 < epsilon_of(plan) <= 1
    assert epsilon_of(plan) == pytest.approx(0.04 + epsilon_of(plan.model_copy(update={"census_epsilon": 0})))


@pytest.mark.parametrize(
    "change",
    [{"noise_multiplier": 0}, {"count_noise": 0}, {"gain_noise": 0}, {"noise_multiplier": 0.31, "rounds": 2000}],
)
def test_a_plan_with_hardly_any_noise_has_no_bound(change):
    assert epsilon_of(calibrate("0" * 16, 1, 30, 0.25).model_copy(update=change)) == math.inf


@pytest.mark.parametrize(("epsilon", "rounds"), [(0, 3), (-1, 3), (math.nan, 3), (math.inf, 3), (1, 0)])
def test_impossible_settings_are_named(epsilon, rounds):
    with pytest.raises(PleuraError, match="epsilon must be"):
        calibrate("0" * 16, epsilon, rounds, 0.25)
