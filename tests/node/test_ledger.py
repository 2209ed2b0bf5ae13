"""The budget, through the boundary that spends it."""

import random
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from boundaries import ask, new_home, restore, spent
from pleura_node.federation import admin, boundary
from pleura_node.federation.boundary import Boundary
from pleura_node.federation.home import NodeHome
from pleura_node.federation.join import keep_policy
from pleura_node.privacy.events import Limits
from pleura_node.privacy.ledger import LedgerError, Transaction
from pleura_node.privacy.witness import FOLDER_VARIABLE
from pleura_node.training.example import Example
from pleura_shared.errors import PleuraError
from pleura_shared.model import weights
from pleura_shared.protocol import wire
from pleura_shared.protocol.accounting import epsilon_of
from pleura_shared.protocol.messages import Charge, Code, Offer, Refusal
from support import plan_of, round_of


@pytest.fixture
def home(tmp_path):
    return new_home(tmp_path / "home")


def test_runs_add_up_until_the_budget_refuses(home):
    assert ask(home, Offer(plan=plan_of(1))).kind == "acceptance"
    assert spent(home) == 0
    first = [ask(home, round_of(plan_of(1), number)) for number in (1, 2, 3)]
    assert len({update.noised_patients for update in first}) == 1
    assert spent(home) == pytest.approx(1, abs=0.01)
    assert ask(home, Offer(plan=plan_of(3))).kind == "acceptance"
    ask(home, round_of(plan_of(2)))
    assert ask(home, round_of(plan_of(3))) == Refusal(code=Code.OVER_BUDGET)
    assert spent(home) == pytest.approx(2, abs=0.02)
    assert "3 of 3 rounds sent" in "\n".join(admin.status_in_words(admin.status(home)))


def test_a_round_starts_from_the_weights_that_were_sent_and_not_from_the_last_step(home, monkeypatch):
    started_from = []

    def step(objective, *_):
        found = weights.flatten(objective.network.parameters())
        started_from.append(weights.encode(found))
        weights.assign(objective.network.parameters(), found + 1)

    monkeypatch.setattr(boundary, "private_step", step)
    node = Boundary(NodeHome(home), NodeHome(home).ledger(), [], None)
    for number in (1, 2):
        node.answer(wire.encode(round_of(plan_of(), number)))
    assert started_from == [round_of(plan_of()).weights] * 2


def test_many_small_runs_stop_at_the_lifetime_delta(home):
    history = tuple(Charge(run=f"{100 + number:016x}", epsilon=0.01) for number in range(9))
    assert ask(home, round_of(plan_of(1), history=history)).kind == "update"
    assert ask(home, Offer(plan=plan_of(2))) == Refusal(code=Code.OVER_BUDGET)
    assert ask(home, round_of(plan_of(1), 3)).kind == "update"
    figures = admin.status(home)
    assert figures["epsilon_left"] > 1
    assert figures["delta_spent"] == figures["delta_budget"] == pytest.approx(1e-4)
    assert f"ε = {epsilon_of(plan_of(1), 1e-7):.3f} at δ = 1e-07" in "\n".join(admin.status_in_words(figures))
    admin.set_limits(home, budget=8, cap=None)
    assert ask(home, Offer(plan=plan_of(2))).kind == "acceptance"


def test_only_the_operators_logged_act_raises_the_budget(home):
    keep_policy(NodeHome(home).ledger(), "north", ("lungs",), budget=100, cap=1.5)
    assert [admin.status(home)[limit] for limit in ("budget", "cap")] == [2.5, 1.5]
    admin.set_limits(home, budget=9, cap=None)
    assert admin.verified_log(home).entries[-1].what == Limits(budget=9, cap=1.5)


def test_a_pause_stops_even_the_round_in_progress(home, monkeypatch):
    monkeypatch.setattr(boundary, "private_step", lambda *_: admin.switch(home, "paused"))
    assert ask(home, round_of(plan_of())) == Refusal(code=Code.PAUSED)
    assert admin.status(home)["runs"][0]["rounds_sent"] == 0


def fail(*_, **__):
    raise RuntimeError("a fault")


@pytest.mark.parametrize(
    ("faulty", "second_step"),
    [
        ("pleura_shared.model.weights.made_sane", [0]),
        ("pleura_node.privacy.ledger.Transaction.keep_update", [0]),
        ("pleura_shared.protocol.secure_aggregation.Pads.pad", []),
    ],
)
def test_whatever_fails_after_a_step_the_round_never_draws_patients_again(home, monkeypatch, faulty, second_step):
    peers = {"north": ask(home, Offer(plan=plan_of())).exchange_key, "south": b"s" * 32, "west": b"w" * 32}
    asked, patients, stepped_on = round_of(plan_of(), peers=peers), [[], [], []], []
    monkeypatch.setattr(boundary, "private_step", lambda _, patients, *__: stepped_on.append(len(patients)))
    with monkeypatch.context() as patch:
        patch.setattr(faulty, fail)
        assert ask(home, asked, patients) == Refusal(code=Code.FAILED)
    assert ask(home, asked, patients).kind == "masked"
    assert stepped_on == [3, *second_step]


def test_a_peer_key_that_agrees_no_secret_is_refused_before_anything_is_spent(home):
    peers = {"north": ask(home, Offer(plan=plan_of())).exchange_key, "south": b"s" * 32}
    for low_order in (bytes(32), (1).to_bytes(32, "little")):
        assert ask(home, round_of(plan_of(), peers=peers | {"west": low_order})) == Refusal(code=Code.MALFORMED)
    assert spent(home) == 0


def test_a_site_whose_step_would_fail_pays_nothing(home, monkeypatch):
    node = NodeHome(home)
    node.cache.mkdir()
    node.mark_cache_whole()
    assert ask(home, Offer(plan=plan_of()), check_films=node.check_cache).kind == "acceptance"
    shutil.rmtree(node.cache)
    for instruction in (Offer(plan=plan_of()), round_of(plan_of())):
        assert ask(home, instruction, check_films=node.check_cache) == Refusal(code=Code.FAILED)
    monkeypatch.setattr(boundary.Objective, "gradients", fail)
    assert ask(home, round_of(plan_of())) == Refusal(code=Code.FAILED)
    assert spent(home) == 0


def test_a_reply_is_recorded_only_after_its_slot_has_ended(home):
    sent_by_then = []

    @contextmanager
    def slot(*_):
        yield
        sent_by_then.append(admin.status(home)["runs"][0]["rounds_sent"])

    Boundary(NodeHome(home), NodeHome(home).ledger(), [], SimpleNamespace(step_slot=slot)).answer(
        wire.encode(round_of(plan_of()))
    )
    assert (sent_by_then, admin.status(home)["runs"][0]["rounds_sent"]) == ([0], 1)


def test_an_undeclared_structures_masks_are_not_used(home, monkeypatch):
    used = []
    monkeypatch.setattr(
        boundary, "private_step", lambda objective, *_: used.extend(objective.lessons([Example.phantom(0)], [0]))
    )
    ask(home, round_of(plan_of()))
    assert used[0].labelled.tolist() == [name == "lungs" for name in round_of(plan_of()).structures]


def test_an_update_and_its_entry_are_stored_together_or_not_at_all(home, monkeypatch):
    def full_disk(tx, event, add=Transaction.add):
        if event.event == "trained":
            raise sqlite3.OperationalError("database or disk is full")
        add(tx, event)

    monkeypatch.setattr(Transaction, "add", full_disk)
    with pytest.raises(LedgerError):
        ask(home, round_of(plan_of()))
    with closing(sqlite3.connect(home / "ledger.sqlite")) as database:
        assert database.execute("SELECT count(*) FROM updates").fetchone() == (0,)
    assert admin.status(home)["runs"][0]["rounds_sent"] == 0


def test_a_restored_home_regains_nothing(home, tmp_path):
    ask(home, round_of(plan_of(1), 1))
    backup = shutil.copytree(home, tmp_path / "backup")
    ask(home, round_of(plan_of(1), 2))
    ask(home, round_of(plan_of(2), 1))
    admin.set_limits(home, budget=2.1, cap=None)
    before = spent(home)
    restore(backup, home)
    assert (spent(home), admin.status(home)["budget"]) == (before, 2.1)
    assert ask(home, round_of(plan_of(1), 2)) == Refusal(code=Code.RUN_CLOSED)  # fresh noise would be a second look


def test_a_home_on_another_machine_waits_for_its_operator(home, tmp_path, monkeypatch):
    ask(home, round_of(plan_of(1)))
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "another machine"))
    assert not admin.status(home)["witnessed"]
    with pytest.raises(LedgerError, match="node recover"):
        ask(home, Offer(plan=plan_of(2)))
    with pytest.raises(PleuraError, match="cannot be"):
        admin.recover(home, 0.5)
    admin.recover(home, 2.0)
    assert ask(home, Offer(plan=plan_of(2))) == Refusal(code=Code.OVER_BUDGET)


def test_the_coordinators_memory_mends_a_whole_machine_rolled_back(home):
    history = (Charge(run=plan_of(1).run, epsilon=2),)
    assert ask(home, Offer(plan=plan_of(2), history=history)) == Refusal(code=Code.OVER_BUDGET)
    assert spent(home) == 2


def edit(statement):
    def run(path):
        with closing(sqlite3.connect(path)) as database:
            database.executescript(f"DROP TRIGGER no_change; DROP TRIGGER no_removal; {statement}")

    return run


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:9000]),
        lambda path: path.write_bytes(b"x" * 9000),
        lambda path: path.rename(path.with_name("membership.json")),
        edit("UPDATE log SET entry = replace(entry, '2.5', '9.5')"),
        edit("DELETE FROM log WHERE number = 2"),
        edit("DELETE FROM log"),
        edit("UPDATE updates SET body = zeroblob(10)"),
    ],
)
def test_a_damaged_ledger_stops_the_node(home, damage):
    ask(home, round_of(plan_of()))
    damage(home / "ledger.sqlite")
    with pytest.raises(LedgerError):
        admin.verified_log(home)
    with pytest.raises(LedgerError):
        ask(home, round_of(plan_of()))


def test_a_running_node_sees_another_processs_changes_and_damage(home):
    ledger = NodeHome(home).ledger()
    admin.switch(home, "paused")
    with ledger.transaction() as tx:
        assert tx.account.state == "paused"
    edit("UPDATE log SET entry = replace(entry, '2.5', '9.5')")(home / "ledger.sqlite")
    with pytest.raises(LedgerError), ledger.transaction():
        pass


def test_a_secure_run_never_answers_without_pads_or_with_too_few_peers(home):
    peers = {"north": ask(home, Offer(plan=plan_of())).exchange_key, "south": b"s" * 32, "west": b"w" * 32}
    first = ask(home, round_of(plan_of(), peers=peers))
    assert first.kind == "masked"
    assert ask(home, round_of(plan_of(), peers=peers)) == first
    assert [ask(home, round_of(plan_of(), number)) for number in (2, 3)] == [Refusal(code=Code.OUTSIDE_PLAN)] * 2
    pair = {site: peers[site] for site in ("north", "south")}
    for bad in (pair, pair | {"west": peers["north"]}, peers | {"north": b"n" * 32}):
        assert ask(home, round_of(plan_of(), peers=bad)) == Refusal(code=Code.MALFORMED)
    assert [entry.what.event for entry in admin.verified_log(home).entries].count("trained") == 1


def test_cutting_off_the_logs_end_is_noticed(home):
    ask(home, round_of(plan_of()))
    edit("DELETE FROM log WHERE number > 1")(home / "ledger.sqlite")
    assert spent(home) == pytest.approx(1, abs=0.01)


SPENDER = """
import pathlib, secrets, sys
from pleura_node.privacy.events import Charged, Trained
from pleura_node.privacy.ledger import Ledger
from pleura_shared.model import weights
from pleura_shared.protocol import wire
from pleura_shared.protocol.messages import Plan, Update

ledger = Ledger(pathlib.Path(sys.argv[1]))
with ledger.sole_spender():
    for _ in range(5000):
        plan = Plan(run=secrets.token_hex(8), epsilon=1, rounds=1, sample_rate=1, noise_multiplier=9, count_noise=9)
        update = Update(run=plan.run, number=1, noised_patients=10, weights=secrets.token_bytes(100_000))
        with ledger.transaction() as tx:
            tx.add(Charged(plan=plan, epsilon=1, noised_patients=10))
            tx.add(Trained(run=plan.run, number=1, sha256=tx.keep_update(update)))
        print(plan.run, flush=True)
"""


def spender(home):
    return subprocess.Popen([sys.executable, "-c", SPENDER, home / "ledger.sqlite"], stdout=subprocess.PIPE, text=True)


def test_a_kill_at_any_instant_loses_no_entry(home):
    rng, released = random.Random(0), set()
    for _ in range(15):
        with spender(home) as process:
            released.add(process.stdout.readline().strip())
            time.sleep(rng.uniform(0, 0.05))
            process.kill()
            released.update(process.stdout.read().split())
        runs = admin.verified_log(home).account.runs
        assert released <= set(runs)
        assert all(len(run.updates) == 1 and not run.closed for run in runs.values())


def test_two_processes_cannot_spend_at_once_even_from_a_copy(home, tmp_path):
    copy = shutil.copytree(home, tmp_path / "copy")
    with spender(home) as process:
        try:
            assert process.stdout.readline()
            for folder in (home, copy):
                with pytest.raises(PleuraError, match="already running"), NodeHome(folder).ledger().sole_spender():
                    pass
        finally:
            process.kill()
