"""These run on a clock of their own, so they do not depend on the machine's speed."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pleura_node.privacy import reply_timing
from pleura_node.privacy.reply_timing import Schedule, most_drawn, restart_slot, slot_seconds
from support import plan_of

PER_PATIENT = 0.05


def slot_for(noised_patients):
    return slot_seconds(most_drawn(plan_of(), noised_patients, plan_of().sample_rate), PER_PATIENT)


def seconds_until_release(drawn, *, fails=False):
    clock = SimpleNamespace(now=0.0)

    def pass_time(seconds):
        clock.now += seconds

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reply_timing, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=pass_time))
        patch.setattr(reply_timing, "clipped_gradients", lambda _, patients: [pass_time(PER_PATIENT) for _ in patients])
        try:
            with Schedule().step_slot(SimpleNamespace(translating=False, kernels=False), plan_of(), 400):
                start = clock.now
                pass_time(drawn * PER_PATIENT)
                if fails:
                    raise ArithmeticError
        except ArithmeticError:
            assert fails
    return clock.now - start


@given(st.integers(0, 160), st.booleans())
def test_the_release_time_does_not_show_how_many_were_drawn(drawn, fails):
    assert seconds_until_release(drawn, fails=fails) == pytest.approx(slot_for(400))


def test_an_overrun_shows_only_a_doubling():
    assert seconds_until_release(220) == pytest.approx(seconds_until_release(320))
    assert seconds_until_release(220) == pytest.approx(2 * seconds_until_release(0))


@given(st.integers(0, 470))
def test_the_time_that_scoring_takes_does_not_show_how_many_patients_there_are(patients):
    passed = []
    scorer = SimpleNamespace(bounds={}, of_patients=lambda some: [passed.append(PER_PATIENT) for _ in some])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reply_timing, "time", SimpleNamespace(monotonic=lambda: sum(passed), sleep=passed.append))
        with Schedule().scoring_slot(scorer, plan_of(), 400):
            start = sum(passed)
            scorer.of_patients(range(patients))
    assert sum(passed) - start == pytest.approx(slot_seconds(most_drawn(plan_of(), 400, 1), PER_PATIENT))


@pytest.mark.parametrize(("reading", "away"), [(0.01, 4), (3.9, 4), (33, 64), (63, 64)])
def test_a_restart_shows_only_a_doubling_of_the_time_to_read_the_films(monkeypatch, reading, away):
    passed = []
    monkeypatch.setattr(reply_timing, "time", SimpleNamespace(monotonic=lambda: sum(passed), sleep=passed.append))
    with restart_slot():
        passed.append(reading)
    assert sum(passed) == pytest.approx(away)


@given(st.integers(1, 20_000))
def test_a_slot_is_almost_never_too_short(patients):
    unlucky_count = max(10, round(patients - 3 * plan_of().count_noise))
    fits = slot_for(unlucky_count) / PER_PATIENT
    assert stats.binom.sf(fits, patients, plan_of().sample_rate) < 1e-6
