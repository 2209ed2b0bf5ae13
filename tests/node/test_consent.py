"""A site's conditions, its census and its gains, through the boundary that enforces them."""

import base64
import re
import shutil

import pytest

from boundaries import ask, new_home, restore, spent
from pleura_node.federation import admin
from pleura_node.training.example import Example
from pleura_shared.protocol.accounting import calibrate
from pleura_shared.protocol.messages import Census, Charge, Code, Offer, Refusal
from support import plan_of, pleura, round_of, scoring_of

RUN = plan_of().run


@pytest.fixture
def home(tmp_path):
    return new_home(tmp_path / "home")


def counting_plan(rounds=3):
    return calibrate(RUN, 1.0, rounds, 0.25, census_epsilon=0.04)


def peers_of(home):
    return {"north": ask(home, Offer(plan=plan_of())).exchange_key, "south": b"s" * 32, "west": b"w" * 32}


def test_a_census_is_taken_once_and_is_part_of_its_runs_epsilon(home):
    first = ask(home, Census(plan=counting_plan()), [[]] * 5000)
    assert abs(first.noised_patients - 5000) < 400
    assert ask(home, Census(plan=counting_plan()), []) == first
    assert (spent(home), admin.status(home)["delta_spent"]) == (0.04, 0)

    assert ask(home, round_of(plan_of())) == Refusal(code=Code.OUTSIDE_PLAN)  # it leaves the census out
    admin.set_limits(home, budget=1, cap=None)
    assert ask(home, round_of(counting_plan(rounds=5))).kind == "update"
    assert 0.99 < spent(home) <= 1


@pytest.mark.parametrize("by_the_coordinator", [False, True])
def test_a_restore_to_just_after_the_census_regains_nothing(home, tmp_path, by_the_coordinator):
    ask(home, Census(plan=counting_plan()))
    backup = shutil.copytree(home, tmp_path / "backup")
    if by_the_coordinator:
        ask(home, Offer(plan=plan_of(2), history=(Charge(run=RUN, epsilon=0.998),)))
    else:
        ask(home, round_of(counting_plan()))
        restore(backup, home)
    assert spent(home) == pytest.approx(1, abs=0.01)
    assert ask(home, round_of(counting_plan())) == Refusal(code=Code.RUN_CLOSED)


def test_gains_leave_once_for_declared_structures_and_the_exact_ones_never(home):
    patients = [[lambda: Example.phantom(0)]]
    ask(home, round_of(plan_of()))
    before, first = spent(home), ask(home, scoring_of(plan_of()), patients)
    assert list(first.sums) == ["lungs"]
    assert ask(home, scoring_of(plan_of(), bounds={"lungs": 100}), patients) == first
    assert spent(home) == before
    assert pleura("node", "log", "--home", home).count("Took the noised gains") == 1

    without = plan_of(2).model_copy(update={"gain_noise": None})
    ask(home, round_of(without))
    assert ask(home, scoring_of(without), patients) == Refusal(code=Code.OUTSIDE_PLAN)


def test_a_site_that_requires_secure_aggregation_sends_nothing_without(home, tmp_path):
    backup = shutil.copytree(home, tmp_path / "backup")
    pleura("node", "require", "--secure-aggregation", "--home", home)
    restore(backup, home)
    refusal = Refusal(code=Code.NEEDS_SECURE_AGGREGATION)
    assert ask(home, Offer(plan=plan_of(), secure_aggregation=False)) == refusal
    assert ask(home, round_of(plan_of())) == refusal
    assert spent(home) == 0
    assert ask(home, round_of(plan_of(), peers=peers_of(home))).kind == "masked"


def test_nothing_is_spent_before_approval_or_beyond_what_was_shown(home):
    admin.require(home, secure_aggregation=None, approval=True)
    offer, waiting = Offer(plan=plan_of(), invited=("north", "south", "west")), Refusal(code=Code.AWAITING_APPROVAL)
    assert "None is waiting" in pleura("node", "approve", RUN, "--home", home, status=1)
    assert [ask(home, one) for one in (round_of(plan_of()), offer, Census(plan=counting_plan()))] == [waiting] * 3
    ask(home, Offer(plan=plan_of(epsilon=2.0)))  # the same run, now dearer
    for words in (["status"], ["approve", RUN]):
        shown = pleura("node", *words, "--home", home)
        assert "up to ε = 1 and" in shown
        assert "south, west" in shown

    peers = peers_of(home)
    assert ask(home, round_of(plan_of(epsilon=2.0), peers=peers)) == Refusal(code=Code.OUTSIDE_PLAN)
    assert ask(home, round_of(plan_of())) == Refusal(code=Code.NEEDS_SECURE_AGGREGATION)
    assert ask(home, round_of(plan_of(2))) == waiting
    assert spent(home) == 0
    assert ask(home, round_of(plan_of(), peers=peers)).kind == "masked"


def test_a_new_declaration_is_logged_and_holds_from_the_next_run(home):
    ask(home, round_of(plan_of()))
    pleura("node", "declare", "Heart, lungs", "--home", home)
    assert "declared that the site labels: heart, lungs" in pleura("node", "log", "--home", home)
    assert ask(home, Offer(plan=plan_of())).structures == ("lungs",)
    assert ask(home, Offer(plan=plan_of(2))).structures == ("heart", "lungs")


def test_the_statement_is_one_page_with_the_odds_and_the_hash(home, tmp_path, browser):
    history = tuple(Charge(run=f"{100 + number:016x}", epsilon=0.1) for number in range(12))
    admin.set_limits(home, budget=8, cap=None)
    ask(home, round_of(plan_of(), history=history))
    pleura("node", "status", "--statement", tmp_path / "statement.html", "--home", home)
    browser.get((tmp_path / "statement.html").as_uri())
    text = browser.execute_script("return document.body.innerText")
    assert admin.verified_log(home).hashes[-1] in text
    assert re.search(r"ε = 2\.[12]\d\d.*at most 9(\.\d+)? times.*1 in 7,692.*91 times in 100", text, re.S)
    assert len(re.findall(rb"/Type /Page\b", base64.b64decode(browser.print_page()))) == 1
