"""What the coordinator makes of the sites' noised scores, and of their sizes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pleura_coordinator.admin.planning import choose_settings
from pleura_coordinator.state.runs import RunState
from pleura_coordinator.training.verdict import judge
from pleura_shared.protocol.messages import GAINS_SCALE, LABELLED_SCALE, Scores, Sums
from support import plan_of, pleura

BOUND = 4.0


def state_of(gains, rng=None, patients=250, labelled=250, structure="lungs"):
    """`gains` has each site's true means, for the two candidates. With `rng`, they get the plan's noise."""
    plan = plan_of()

    def noise(deviation):
        return rng.normal(0, deviation) if rng else 0

    def sums(means):
        totals = [labelled * mean + noise(plan.gain_noise * BOUND / GAINS_SCALE) for mean in means]
        return Sums(labelled=labelled + noise(plan.gain_noise / LABELLED_SCALE), gains=tuple(totals))

    return RunState(
        plan=plan,
        epsilon=1,
        min_sites=1,
        participants=dict.fromkeys(gains, (structure,)),
        rounds_by_site=dict.fromkeys(gains, 3),
        noised_patients={site: round(patients + noise(plan.count_noise)) for site in gains},
        bounds={structure: BOUND},
        scores={site: Scores(run=plan.run, sums={structure: sums(means)}) for site, means in gains.items() if means},
    )


@pytest.mark.parametrize(
    ("gains", "step"),
    [
        ({"a": (0.6, 0.8), "b": (0.4, 0.5)}, 0.5),
        ({"a": (1.5, 3), "b": (1.2, 2.5)}, 1),
        ({"a": (3, 3.3), "b": (3, 3.2)}, 1),
        ({"a": (-0.5, -1.5), "b": (-0.3, -1)}, 0),
        ({"a": (2, 3.5), "b": (2, 3.5), "c": (-1.5, -3)}, 0),
        ({"a": (1, 3.5), "b": (1, 3.5), "c": (-0.2, -1.5)}, 0.5),
        ({"a": None}, 0.5),
    ],
)
def test_the_model_goes_as_far_as_the_gains_allow(gains, step):
    verdict = judge(state_of(gains), ["lungs"])
    assert verdict.steps == {"lungs": step}
    assert ["may have harmed lungs" in note for note in verdict.notes] == [True] * (not step)
    expected = [means[step == 1] if step else 0 for means in gains.values() if means]
    assert [one.gain for one in verdict.gains] == pytest.approx(expected)


def test_a_new_structure_goes_the_whole_way():
    assert judge(state_of({"a": (1, 1)}, structure="ribs"), ["lungs"]).steps == {"ribs": 1}


def test_a_site_that_declares_a_structure_and_has_no_labels_shows_no_gain():
    verdict = judge(state_of({"a": (0, 0)}, labelled=0), ["lungs"])
    assert (verdict.steps, verdict.gains) == ({}, ())


@pytest.mark.parametrize(("patients", "labelled"), [(250, 250), (2000, 500)])
def test_the_margin_holds_the_true_gain_nineteen_times_in_twenty(patients, labelled):
    rng = np.random.default_rng(0)
    verdicts = [judge(state_of({"a": (2, 2)}, rng, patients, labelled), ["lungs"]) for _ in range(600)]
    held = [abs(one.gain - 2) <= one.margin for verdict in verdicts for one in verdict.gains]
    assert len(held) > 590
    assert 0.91 < np.mean(held) < 0.98


@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=8), st.floats(0.01, 50))
def test_larger_sites_never_get_a_weaker_plan(patients, epsilon):
    small, large = choose_settings(patients, epsilon), choose_settings([10 * count for count in patients], epsilon)
    assert large.rounds >= small.rounds
    assert small.is_too_weak or not large.is_too_weak
    assert 1e-4 <= large.sample_rate <= 0.2
    assert large.in_words()


def test_the_plan_command():
    assert "next to nothing" in pleura("coordinator", "plan", "--patients=40,40,40")
    usual, large = (pleura("coordinator", "plan", "--patients", sizes) for sizes in ("250; 250; 250", "5000,5000,5000"))
    assert "24 rounds" in usual
    assert "next to nothing" not in usual
    assert "100 rounds" in large
    assert "no thousands mark" in pleura("coordinator", "plan", "--patients=1,000", status=1)
